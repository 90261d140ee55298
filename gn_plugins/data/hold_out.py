"""Chooses validation files so that none has a close relative among the training files.

Relatives are the copies of one photo, files that look alike, and neighbours in a numbered series.
"""

import logging
import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import networkx as nx
import numpy as np
from PIL import Image

from ..errors import UnreadableFile
from .dataset import Dataset
from .digests import identities
from .image import read_thumbnail
from .media import map_in_threads, natural_key
from .records import Record
from .video.clips import read_clips

logger = logging.getLogger(__name__)


_SIDE = 16
_MIN_SIMILARITY = 0.9
# Each file is compared with this many that follow it by name, so that the time stays linear.
_NEIGHBOURS = 8192
_BLOCK = 512
# A long series may be a video, or photos in some order. Several runs of it suit both.
_FEWEST_RUNS = 3
_LONGEST_RUN = 25
# Roboflow's photo_jpg.rf.HASH.jpg, and the usual marks of augmentation.
_COPY_MARK = re.compile(
    r"(_[a-z]{3,4}\.rf\.\w+"
    r"|[ _-](aug|augmented|flip|flipped|mirror|mirrored|rot|rotated|copy)[ _-]?\d*)+$",
    re.I,
)


# The positions of two related records.
Link = tuple[int, int]


def hold_out_groups(dataset: Dataset, share: float) -> set[int]:
    """Chooses files to validate on, in whole groups of relatives and the same every time.

    Args:
        dataset: Images or videos. Those that are "seen" stay in training with their relatives.
            Those that were "held_out" are so again, unless they have such a relative.
        share: Which part to choose of the other files. It comes out at half to twice that.

    Returns:
        The positions of the chosen records.
    """
    names = [natural_key(record["name"]) for record in dataset.records]
    order = sorted(range(len(names)), key=names.__getitem__)
    dataset = replace(dataset, records=[dataset.records[position] for position in order])
    records = dataset.records
    choice = _Choice(records, share)
    copies = [*_links(records, map(_copy_marks, records, identities(dataset)))]
    alike = [*copies, *_look_alikes(dataset)]
    series = _links(records, _series_marks(records, choice.total))
    # Names are the weakest evidence, so they give way first.
    named, unnamed = (_groups(len(records), links) for links in ([*alike, *series], alike))
    choice.keep(named + unnamed)
    choice.take(random.Random(0).sample(named, len(named)), choice.wanted)
    choice.take(random.Random(0).sample(unnamed, len(unnamed)), choice.lacking())
    unrelated = len(choice.chosen)
    if choice.lacking():
        in_order = _groups(len(records), copies)
        choice.keep(in_order)
        choice.take(in_order[::-1], choice.lacking(), is_last_resort=True)
    if len(choice.chosen) > unrelated:
        logger.warning(
            f"Files of {dataset.source} look like one scene, so a consecutive part of them is held "
            "out. The score will be higher than on other scenes. For a fair one, give those with "
            "--val."
        )
    return {order[index] for index in choice.chosen}


class _Choice:
    """The files that are held out so far. A classifier's are spread over its labels."""

    def __init__(self, records: Sequence[Record], share: float) -> None:
        self.records = records
        new = Counter(record.get("label") for record in records if _is_new(record))
        again = Counter(record.get("label") for record in records if record.get("held_out"))
        self.wanted = {label: again[label] + share * new[label] for label in new | again}
        self.total = sum(self.wanted.values())
        self.available = self._count_classes(range(len(records)))
        self.taken: Counter[Hashable] = Counter()
        self.chosen: set[int] = set()

    def lacking(self) -> set[int | None]:
        """Returns the labels with under half of their share. A small one may go without."""
        is_short = 2 * len(self.chosen) < self.total
        return {
            label
            for label, wanted in self.wanted.items()
            if 2 * self.taken[label] < wanted and (wanted >= 1 or is_short)
        }

    def keep(self, groups: list[list[int]]) -> None:
        """Takes the groups of the files that were held out before."""
        for group in filter(self._is_free, groups):
            if any(self.records[index].get("held_out") for index in group):
                self._add(group)

    def take(
        self, groups: list[list[int]], labels: Collection[int | None], is_last_resort: bool = False
    ) -> None:
        """Takes groups of these labels in turn."""
        for group in filter(self._is_free, groups):
            label = self.records[group[0]].get("label")
            is_only_way = is_last_resort and not self.chosen
            is_wanted = is_only_way or self._comes_closer(label, len(group))
            if label in labels and is_wanted and self._suits(self._count_classes(group)):
                self._add(group)

    def _is_free(self, group: list[int]) -> bool:
        return not any(self.records[index].get("seen") or index in self.chosen for index in group)

    def _add(self, group: list[int]) -> None:
        self.chosen.update(group)
        self.taken.update(self._count_classes(group))

    def _comes_closer(self, label: int | None, size: int) -> bool:
        taken = self.taken[label]
        is_closer = not taken or taken + size / 2 <= self.wanted[label]
        return is_closer and len(self.chosen) + size <= max(2 * self.total, 1)

    def _suits(self, counts: Counter[Hashable]) -> bool:
        """Half of each class stays in training, and a detector needs objects to be scored on."""
        scores_nothing = not self.chosen and [*counts] == [None] and len(self.available) > 1
        return not scores_nothing and all(
            2 * (self.taken[key] + count) <= self.available[key] for key, count in counts.items()
        )

    def _count_classes(self, group: Iterable[int]) -> Counter[Hashable]:
        """Counts the files of each label, which is None for a detector, and of each category."""
        counts: Counter[Hashable] = Counter()
        for index in group:
            record = self.records[index]
            categories = {item["category_id"] for item in record.get("annotations", ())}
            counts.update([record.get("label"), *categories])
        return counts


def _is_new(record: Record) -> bool:
    return not record.get("seen") and not record.get("held_out")


def _groups(count: int, links: list[Link]) -> list[list[int]]:
    graph = nx.empty_graph(count)
    graph.add_edges_from(links)
    return sorted(map(sorted, nx.connected_components(graph)))


def _links(records: Sequence[Record], marks: Iterable[Iterable[Hashable]]) -> Iterator[Link]:
    """Links the records of one label that share any of their marks."""
    first: dict[Hashable, int] = {}
    for index, own in enumerate(marks):
        for mark in own:
            yield first.setdefault((records[index].get("label"), mark), index), index


def _copy_marks(record: Record, digests: set[int]) -> list[Hashable]:
    return [_original_name(record), *digests]


def _series_marks(records: Sequence[Record], wanted: float) -> Iterator[list[Hashable]]:
    """Marks a series as one if it could be held out whole, and else each run of its new files."""
    sizes = Counter(map(_series_name, records))
    length = min(math.ceil(wanted / _FEWEST_RUNS), _LONGEST_RUN)
    passed: Counter[str] = Counter()
    runs: dict[str, int] = {}
    for record in records:
        series = _series_name(record)
        if sizes[series] <= 2 * wanted:
            yield [series]
        elif _is_new(record):
            # The copies of a photo are in its run, or they would join two runs.
            yield [(series, runs.setdefault(_original_name(record), passed[series] // length))]
            passed[series] += 1
        else:
            yield []


def _look_alikes(dataset: Dataset) -> Iterator[Link]:
    thumbnails = _thumbnails(dataset)
    by_label = defaultdict(list)
    for index, record in enumerate(dataset.records):
        by_label[record.get("label")].append(index)
    for indexes in by_label.values():
        for first, second in _similar_pairs(thumbnails[indexes]):
            yield indexes[first], indexes[second]


def _original_name(record: Record) -> str:
    """The name without its extension, and without what marks a copy."""
    return _COPY_MARK.sub("", re.sub(r"\.\w{2,4}$", "", record["name"]))


def _series_name(record: Record) -> str:
    """Without the number at its end too, which leaves the name of a frame's video."""
    return _original_name(record).rstrip("0123456789")


def _thumbnails(dataset: Dataset) -> np.ndarray:
    """(files, 16, 16) of unit norm, less what all share, such as a fixed camera's background."""
    read = partial(_thumbnail, kind=dataset.kind)
    pictures = np.array([*map_in_threads(read, dataset.records, "Looking for copies")], np.float32)
    pictures -= pictures.mean(axis=(1, 2), keepdims=True)
    common = pictures.mean(axis=0)
    pictures -= (common + common[:, ::-1]) / 2
    return pictures / np.linalg.norm(pictures, axis=(1, 2), keepdims=True).clip(1e-6)


def _similar_pairs(thumbnails: np.ndarray) -> Iterator[Link]:
    """Pairs of positions that connect all thumbnails that are alike, in a mirror or not."""
    plain = thumbnails.reshape(len(thumbnails), -1)
    mirrored = thumbnails[:, :, ::-1].reshape(plain.shape)
    for start in range(0, len(plain), _BLOCK):
        block = slice(start, start + _BLOCK)
        others = plain[start : start + _NEIGHBOURS].T
        similarity = np.maximum(plain[block] @ others, mirrored[block] @ others)
        for row, alike in enumerate(np.triu(similarity > _MIN_SIMILARITY, 1), start):
            for column in np.flatnonzero(alike)[:8].tolist():
                yield row, start + column


def _thumbnail(record: Record, kind: str) -> np.ndarray:
    try:
        if kind != "video":
            return read_thumbnail(record["file_name"], _SIDE)
        frame = read_clips(record["file_name"], 1, 1, 1, short_side=2 * _SIDE)[0, :, 0]
        return read_thumbnail(Image.fromarray(frame.permute(1, 2, 0).numpy()), _SIDE)
    except UnreadableFile:  # Whoever decodes it reports that.
        return np.zeros((_SIDE, _SIDE), np.float32)
