"""A folder of images/, masks/ and classes.txt, in which each pixel of a mask is its class's line number."""

from collections.abc import Sequence
from pathlib import Path

from ...errors import InputError, capped
from ..dataset import Dataset
from ..findings import Findings
from ..media import IMAGE_SUFFIXES, files_with
from ..records import Record, Segment
from .source import Source, register_format

IGNORED = 255


def _recognises(source: Source) -> bool:
    return all((source.path / name).is_dir() for name in ("images", "masks"))


@register_format(_recognises)
def read_label_images(source: Source) -> Dataset:
    images, masks, listing = (source.path / name for name in ("images", "masks", "classes.txt"))
    try:
        names = [line.strip() for line in listing.read_text("utf-8-sig").strip().splitlines()]
    except (FileNotFoundError, UnicodeDecodeError):
        raise InputError(
            f"{source.name} needs a classes.txt in UTF-8, with one class name on each line."
        ) from None
    pairs = [
        (path, (masks / path.relative_to(images)).with_suffix(".png"))
        for path in files_with(IMAGE_SUFFIXES, images)[0]
    ]
    return with_label_images(source, pairs, names, images)


def with_label_images(
    source: Source, pairs: Sequence[tuple[Path, Path]], names: Sequence[str], top: Path = Path("/")
) -> Dataset:
    """``names`` are the classes of the values 0, 1 and so on."""
    classes = list(source.classes or names)
    if len(set(names)) != len(names) or not all(names) or len(names) > IGNORED:
        raise InputError(
            f"{source.name}: its classes must be at most {IGNORED} names, none empty or repeated."
        )
    if unknown := [name for name in names if name not in classes]:
        raise InputError(f"{source.name} has classes that the model does not have: {capped(unknown)}.")
    if not pairs:
        raise InputError(f"{source.name} has no images.")
    segments = [
        Segment(id=value, category_id=classes.index(name), iscrowd=0) for value, name in enumerate(names)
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
        source.name, "segments", records, classes, Findings(source.name), list(range(len(classes)))
    )
