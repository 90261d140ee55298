"""A folder of images/, masks/ and classes.txt. A mask's pixel is its class's line number."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from ...errors import InputError, capped
from ..dataset import Dataset
from ..inventory import FileKind
from ..media import IMAGE_SUFFIXES
from ..records import Record, Segment
from .objects import UNLABELLED
from .pairs import Splits, split_pairs, take_split
from .source import Source, register_format, stripped_lines

IGNORED = 255
_MASK = FileKind("a mask", (".png",), Path.is_file)


def _parts(source: Source) -> dict[str, Path]:
    return {path.name.lower(): path for path in source.entries}


@lru_cache(1)
def _splits(source: Source) -> Splits:
    inventory = source.inventory
    images = inventory.below(_parts(source)["images"]).with_suffix(IMAGE_SUFFIXES)
    masks = inventory.below(_parts(source)["masks"]).with_suffix(_MASK.suffixes)
    # Only its place tells a mask from an image.
    inventory.annotations.update(dict.fromkeys(masks, _MASK))
    return split_pairs(inventory, images, masks, {})


@register_format(lambda source: _parts(source).keys() >= {"images", "masks"}, _splits)
def read_label_images(source: Source) -> Dataset:
    parts = _parts(source)
    if "classes.txt" not in parts:
        source.require_supported()
        raise InputError(
            f"{source.name} needs a classes.txt in UTF-8, with one class name on each line."
        )
    names = stripped_lines(parts["classes.txt"])
    pairs = take_split(source, _splits(source))
    complete = [(pair.image, pair.labels) for pair in pairs if pair.image and pair.labels]
    dataset = with_label_images(source, complete, names, parts["images"])
    for pair in pairs:
        name = source.inventory.name_of(pair.files[0])
        if pair.image is None:
            dataset.skipped.append((name, "no image has the name of this mask"))
        elif pair.labels is None:
            dataset.findings.note(UNLABELLED, name)
    return dataset


def with_label_images(
    source: Source, pairs: Sequence[tuple[Path, Path]], names: Sequence[str], top: Path = Path("/")
) -> Dataset:
    """``names`` are the classes of the values 0, 1 and so on."""
    classes = list(source.classes or names)
    if len(set(names)) != len(names) or not all(names) or len(names) > IGNORED:
        raise InputError(
            f"{source.name}: its classes must be at most {IGNORED} names, none empty or repeated."
        )
    unknown = [name for name in names if name not in classes]
    if unknown:
        raise InputError(
            f"{source.name} has classes that the model does not have: {capped(unknown)}."
        )
    if not pairs:
        raise InputError(f"{source.name} has no images.")
    segments = [
        Segment(id=value, category_id=classes.index(name), iscrowd=0)
        for value, name in enumerate(names)
    ]
    records = [
        Record(
            file_name=str(image),
            name=str(image.relative_to(top)),
            image_id=number,
            labels_file=str(mask),
            segments=segments,
        )
        for number, (image, mask) in enumerate(pairs, 1)
    ]
    return Dataset(
        source.name, "segments", records, classes, source.findings, list(range(len(classes)))
    )
