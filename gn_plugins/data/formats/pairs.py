"""Pairs images with their annotation files, and sorts the pairs into splits."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path

from ...errors import InputError, capped
from ..inventory import FileKind, Inventory
from ..media import IMAGE_SUFFIXES, enclosing_folders, forward_slashes, is_media_name, normalized
from .source import Source, text_lines
from .splits import (
    CONTENT_WORDS,
    SPLIT_LIST,
    TRAINVAL,
    split_named,
    split_of_folders,
    without_content_words,
)

_Key = tuple[str, ...]


@dataclass(eq=False)
class Pair:
    """An image and its annotation file. Either may be missing."""

    image: Path | None
    labels: Path | None
    # Whether a list of a split names the image.
    listed: bool = False

    @property
    def files(self) -> list[Path]:
        return list(filter(None, (self.image, self.labels)))


Splits = dict[str, list[Pair]]


class FileIndex:
    """Finds the file that a path in another folder, or on another machine, stands for.

    Paths are compared without their extensions, their letter case and words such as "images" in
    their folders. One must then be the end of the other, so monday/a.xml is never tuesday/a.jpg's.
    """

    def __init__(self, paths: Iterable[Path], inventory: Inventory) -> None:
        self._inventory = inventory
        self._by_key: dict[_Key, list[Path]] = defaultdict(list)
        self._by_ending: dict[_Key, list[Path]] = defaultdict(list)
        for path in paths:
            key = self.key(path)
            self._by_key[key].append(path)
            self._by_key[(self._top(path), *key)].append(path)
            for start in range(1, len(key)):
                self._by_ending[key[start:]].append(path)

    def key(self, path: Path) -> _Key:
        name = self._inventory.name_of(path).rpartition(".")[0]
        *folders, stem = unicodedata.normalize("NFC", name).casefold().split("/")
        return (*filter(None, map(without_content_words, folders)), stem)

    def find(self, path: Path, exact: bool = False) -> Path | None:
        """With ``exact``, neither path may have folders that the other lacks."""
        key = self.key(path)
        # Each of many walked folders may have a file of this name.
        found = self._by_key.get((self._top(path), *key)) or self._by_key.get(key)
        if not found and not exact:
            shorter = (self._by_key.get(key[start:]) for start in range(1, len(key)))
            found = next(filter(None, shorter), None) or self._by_ending.get(key)
        if not found:
            return None
        if len(found) == 1:
            return found[0]
        return _nearest(found, path)

    def _top(self, path: Path) -> str:
        return str(path).removesuffix(self._inventory.name_of(path))


def _nearest(candidates: list[Path], path: Path) -> Path:
    def nearness(candidate: Path) -> tuple[object, ...]:
        return (
            candidate.parent == path.parent,
            candidate.name == path.name,
            candidate.stem == path.stem,
            "images" in candidate.parent.name.lower(),
            "masks" not in candidate.parent.name.lower(),
            len(os.path.commonprefix([candidate.parent.parts, path.parent.parts])),
        )

    best, second = sorted(candidates, key=nearness, reverse=True)[:2]
    if nearness(best) == nearness(second):
        raise InputError(
            f"{path} could stand for {best} or for {second}. Move or rename one of them."
        )
    return best


def images_of(source: Source) -> list[Path]:
    """Returns the images below the source's folder, or below its root if it has one."""
    if source.root is None:
        return source.inventory.with_suffix(IMAGE_SUFFIXES)
    source.inventory.tops.add(str(source.root))  # Their paths count from there.
    return Inventory(source.root).with_suffix(IMAGE_SUFFIXES)


def _pair_files(inventory: Inventory, images: Sequence[Path], labels: Sequence[Path]) -> list[Pair]:
    """Returns a pair for each image, and then one for each annotation file that has no image.

    Of two annotation files for one image, the one in the image's own place is taken. The other is
    in no pair, and so stays unused.
    """
    index = FileIndex(images, inventory)
    image_folders = {image.parent for image in images}
    pairs = {image: Pair(image, None) for image in images}
    without_image = []
    for path in labels:
        image = index.find(path, exact=path.parent in image_folders)
        if image is None:
            without_image.append(Pair(None, path))
            continue
        rival = pairs[image].labels
        in_place = index.key(path) == index.key(image)
        if rival is not None and in_place == (index.key(rival) == index.key(image)):
            raise InputError(
                f"{image} has two annotation files, {rival} and {path}. Move one away."
            )
        if rival is None or in_place:
            pairs[image].labels = path
    return [*pairs.values(), *without_image]


def annotation_files(inventory: Inventory, images: Sequence[Path], kind: FileKind) -> list[Path]:
    """Returns the files of ``kind``, and the empty or damaged ones named after an image."""
    stems = {image.stem.casefold() for image in images}
    folders = {path.parent for path in inventory.of_kind(kind)}
    found = []
    for path in inventory.with_suffix(kind.suffixes):
        if inventory.annotations.get(path) is kind:
            found.append(path)
        elif path.stem.casefold() in stems:
            in_label_folder = path.parent in folders or path.parent.name.lower() in CONTENT_WORDS
            if in_label_folder or not path.stat().st_size:
                found.append(path)

    return found


@lru_cache(1)
def read_pairs(source: Source, kind: FileKind) -> Splits:
    """Returns the pairs of each split, for a folder with annotation files of ``kind``."""
    images = images_of(source)
    labels = annotation_files(source.inventory, images, kind)
    return split_pairs(source.inventory, images, labels, {})


def split_pairs(
    inventory: Inventory,
    images: Sequence[Path],
    labels: Sequence[Path],
    places: Mapping[str, Sequence[Path]],
) -> Splits:
    """Pairs images with their annotation files, and sorts them into "train", "val" and "test".

    A split is defined by ``places``, or else by a list such as val.txt, or else by the names of the
    pairs' folders. If none of these defines the train split, it takes what the others leave.

    Args:
        inventory: Holds the files.
        images: The images of all splits.
        labels: Their annotation files.
        places: The folders, lists and images of each split that the dataset's description names.
    """
    pairs = _pair_files(inventory, images, labels)
    finder = _PairFinder(inventory, pairs)
    splits = {split: finder.pairs_in(members) for split, members in places.items()}
    for split in ("val", "test"):
        # A dataset without this split may name its training images again.
        if set(splits.get(split, ())) == set(splits.get("train", ())):
            splits.pop(split, None)
    from_lists = {}
    for split, lists in _split_lists(inventory, pairs).items():
        if split in splits:
            inventory.pass_over(
                lists, "lists of splits that the dataset's description replaces: left out"
            )
        else:
            from_lists[split] = {path: finder.pairs_in([path]) for path in lists}
            splits[split] = list(dict.fromkeys(chain(*from_lists[split].values())))
    _require_no_alternatives(splits, from_lists)

    by_folder = defaultdict(list)
    for pair in pairs:
        named = (split_of_folders(inventory.name_of(path)) for path in pair.files)
        by_folder[next(filter(None, named), "")].append(pair)
    if _is_labelled(by_folder["val"] + by_folder["test"]):
        from_folders = {split: members for split, members in by_folder.items() if split and members}
        splits = from_folders | splits

    held_back = {*splits.get("val", ()), *splits.get("test", ())}
    if "train" not in splits:
        splits["train"] = [pair for pair in splits.pop(TRAINVAL, pairs) if pair not in held_back]
    elif TRAINVAL in splits:
        trained = set(splits["train"])
        splits.setdefault("val", [pair for pair in splits[TRAINVAL] if pair not in trained])
    tested = set(splits.get("test", ()))
    splits["train"] = [pair for pair in splits["train"] if pair not in tested]
    splits.pop(TRAINVAL, None)
    splits = {split: members for split, members in splits.items() if _is_labelled(members)}
    unused = [pair.labels for pair in pairs if pair.labels]
    if unused and not splits:
        raise InputError(
            f"These annotation files are in none of the dataset's splits: {capped(unused)}."
        )
    return splits


def take_split(source: Source, splits: Splits) -> list[Pair]:
    """Returns the pairs of the source's split, and reports all splits to its inventory."""
    for split, pairs in splits.items():
        files = [path for pair in pairs for path in pair.files]
        if split == source.split:
            source.inventory.use(files)
        else:
            source.inventory.assign(files, split)
    return splits.get(source.split, [])


def listed_paths(listing: Path) -> list[Path]:
    """Returns the paths in a list of a split. Relative ones start from the list's folder."""
    folder = listing.parent
    for above in listing.parents[:2]:
        if above.name.lower() == "imagesets":  # Pascal VOC keeps its lists in ImageSets/Main/.
            folder = above.parent
    return [normalized(folder / forward_slashes(line)) for _, line in text_lines(listing)]


def _is_labelled(pairs: Iterable[Pair]) -> bool:
    return any(pair.labels for pair in pairs)


def _split_lists(inventory: Inventory, pairs: Sequence[Pair]) -> dict[str, list[Path]]:
    labels = {pair.labels for pair in pairs}
    lists = [path for path in inventory.of_kind(SPLIT_LIST) if path not in labels]
    # Pascal VOC has lists for its other challenges beside those for detection.
    main = [path for path in lists if path.parent.name.lower() == "main"]
    if main:
        others = (path for path in lists if path.parent.parent == main[0].parent.parent)
        inventory.pass_over(others, "lists of splits for other tasks: left out")
    by_split = defaultdict(list)
    for path in main or lists:
        by_split[split_named(path.stem)].append(path)
    return by_split


def _require_no_alternatives(
    splits: Splits, from_lists: Mapping[str, Mapping[Path, list[Pair]]]
) -> None:
    """A split's lists are its parts only if they share no image, not even with the other side."""
    for split, lists in from_lists.items():
        parts = set(map(frozenset, lists.values()))
        other_side = {"train": ("val", "test"), TRAINVAL: ("test",)}.get(split, ("train",))
        opposed = {pair for other in other_side for pair in splits.get(other, ())}
        overlap = sum(map(len, parts)) > len(splits[split])
        if len(parts) > 1 and (overlap or opposed.intersection(splits[split])):
            raise InputError(
                "These lists hold alternatives, which would be joined into one split: "
                f"{capped(list(chain(*from_lists.values())), 10)}. Keep one list for each split, "
                "and move the others out of the folder."
            )


class _PairFinder:
    """Finds the pairs that a folder holds or a list names."""

    def __init__(self, inventory: Inventory, pairs: Sequence[Pair]) -> None:
        self._inventory = inventory
        self._pairs = {pair.files[0]: pair for pair in pairs}
        self._index = FileIndex(self._pairs, inventory)
        self._below: dict[str, list[Pair]] = defaultdict(list)
        for path, pair in self._pairs.items():
            for folder in enclosing_folders(str(path)):
                self._below[folder].append(pair)

    def pairs_in(self, places: Sequence[Path]) -> list[Pair]:
        found = []
        for place in places:
            if place.is_dir():
                found += self._in_folder(place)
            elif is_media_name(place.name):
                found.append(self._listed(place))
            else:
                found += self._in_list(place)
        return list(dict.fromkeys(found))

    def _in_folder(self, folder: Path) -> list[Pair]:
        """An annotation file without an image goes with the others in its folder."""
        pairs = list(self._below[str(folder)])
        for labels in dict.fromkeys(pair.labels.parent for pair in pairs if pair.labels):
            for pair in self._below[str(labels)]:
                if pair.image is None and pair.files[0].parent == labels:
                    pairs.append(pair)
        return pairs

    def _in_list(self, listing: Path) -> list[Pair]:
        self._inventory.use([listing])
        paths = listed_paths(listing)
        pairs = [self._listed(path) for path in paths]
        if pairs and not any(pair.files[0] in self._pairs for pair in pairs):
            raise InputError(
                f"{listing} lists images that are not in the dataset: {capped(paths)}. "
                "If they are elsewhere, give that folder with --root."
            )
        return pairs

    def _listed(self, path: Path) -> Pair:
        pair = self._pairs.get(path)
        if pair is None:
            # The index drops an extension, so a bare stem needs one.
            has_suffix = is_media_name(path.name)
            found = self._index.find(path if has_suffix else path.with_name(f"{path.name}.jpg"))
            pair = self._pairs[found] if found else Pair(path, None)
        pair.listed = True
        return pair
