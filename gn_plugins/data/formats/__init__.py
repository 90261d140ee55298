"""The formats of datasets. Each is one module that registers itself."""

from .source import FORMATS, Source, register_format

# A later one is asked first, so the format that takes any folder or list comes first.
# isort: off
from .labelled import reader as _labelled  # noqa: F401
from . import vector_table, label_images  # noqa: F401
from .coco import reader as _coco  # noqa: F401
from . import panoptic, registered, shapeset  # noqa: F401

__all__ = ["FORMATS", "Source", "register_format"]
