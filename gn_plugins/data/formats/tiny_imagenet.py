"""Tiny ImageNet's validation folder: images/, and a list with each one's class and box."""

from pathlib import Path

from ..dataset import Dataset
from .labelled.labels import labelled_dataset, locate_rows
from .labelled.table import read_table
from .source import Source, register_format

_LIST = "val_annotations.txt"
_ROW_FORM = f"{_LIST} needs an image, its class and its box, with tabs between"


def _list(source: Source) -> Path:
    if source.path.name == _LIST:
        return source.path
    return source.path / _LIST


@register_format(
    lambda source: _list(source).is_file() and _list(source).with_name("images").is_dir()
)
def read_tiny_imagenet(source: Source) -> Dataset:
    path = _list(source)
    root = source.root or path.with_name("images")
    listed = []
    _, lines = read_table(path, str(root))
    for line, cells in lines:
        if len(cells) == 6:
            listed.append((line, cells[0], cells[1]))
        else:
            source.findings.error_at(_ROW_FORM, line, " ".join(cells))
    source.inventory.use([path])
    return labelled_dataset(source, locate_rows(listed, path, root), kind="image")
