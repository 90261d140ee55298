"""The formats of datasets. Each is one module that registers itself."""

from .source import FORMATS, Source, register_format

# A later one is asked first, so the less evidence a format needs, the earlier it stands.
# isort: off
from .labelled import reader as _labelled  # noqa: F401
from . import vector_table, frame_list  # noqa: F401
from .coco import reader as _coco  # noqa: F401
from . import unreadable  # noqa: F401
from .coco import folder as _coco_folder  # noqa: F401
from . import yolo, voc, labelme, via, one_hot, tiny_imagenet, ucf, hmdb, something  # noqa: F401
from . import split_folders, label_images, lvis, panoptic, registered, shapeset  # noqa: F401

__all__ = ["FORMATS", "Source", "register_format"]
