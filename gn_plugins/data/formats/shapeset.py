"""The built-in stream of generated pictures, which is read as its test set."""

from ...errors import InputError, capped
from ..dataset import Dataset
from ..synthetic.stream import SHAPESET, shapeset_test_set
from .source import Source, register_format


@register_format(lambda source: source.name == SHAPESET)
def read_shapeset(source: Source) -> Dataset:
    dataset = shapeset_test_set()
    if source.classes is not None and list(source.classes) != dataset.classes:
        raise InputError(
            f"The model's classes ({capped(source.classes)}) are not the nine of {SHAPESET}."
        )
    return dataset
