"""A folder of folders named like train, val and test, each in any format."""

from pathlib import Path

from ..dataset import Dataset
from .source import SPLITS, Source, read_source, register_format


def _folders(source: Source) -> dict[str, Path]:
    """None if it also holds other folders, among which one named "test" may be a class."""
    folders = [path for path in source.entries if path.is_dir()]
    splits = {SPLITS.get(path.name.lower(), ""): path for path in folders}
    return splits if "train" in splits and "" not in splits and len(splits) == len(folders) else {}


@register_format(lambda source: bool(_folders(source)), _folders)
def read_split_folder(source: Source) -> Dataset:
    return read_source(Source(str(_folders(source)[source.split]), source.root, source.classes))
