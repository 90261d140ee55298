"""A COCO export given as its folder, with one JSON file or one for each split."""

import os
import re
from pathlib import Path

from ....errors import InputError, capped
from ...dataset import Dataset
from ..source import SPLITS, Source, head_of, read_source, register_format

_END = 2**16


def _is_coco(path: Path) -> bool:
    """Without parsing it, since it may be large. Its sections may come in any order."""
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _END, 0))
        text = head_of(path) + file.read().decode("utf-8", "replace")
    return (
        text.lstrip().startswith("{")
        and '"file_name"' in text
        and ('"category_id"' in text or '"categories"' in text)
    )


def _files(source: Source) -> dict[str, list[Path]]:
    """By split, or under "" for a file whose name has none."""
    files = [path for path in source.files(".json", "annotations") if _is_coco(path)]
    by_split: dict[str, list[Path]] = {}
    for path in [path for path in files if path.name.startswith("instances_")] or files:
        words = re.findall(r"[a-z]+", path.stem.lower())
        by_split.setdefault(next((SPLITS[word] for word in words if word in SPLITS), ""), []).append(path)
    return by_split


@register_format(lambda source: bool(_files(source)), lambda source: _files(source).keys() - {""})
def read_coco_folder(source: Source) -> Dataset:
    files = _files(source)[source.split]
    if len(files) > 1:
        raise InputError(f"{source.name} has several COCO files. Give one of them: {capped(files)}.")
    return read_source(Source(str(files[0]), source.root, source.classes))
