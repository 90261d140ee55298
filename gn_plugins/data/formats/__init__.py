"""The formats of datasets. Each is one module that registers itself."""

from .source import FORMATS, Source, register_format

# A later one is asked first, so the less evidence a format needs, the earlier it stands.
# isort: off
from .labelled import reader as _labelled  # noqa: F401
from . import vector_table, one_hot, frame_list, split_folders  # noqa: F401
from .coco import reader as _coco  # noqa: F401
from . import unreadable, tiny_imagenet, ucf, hmdb, something  # noqa: F401
from .coco import folder as _coco_folder  # noqa: F401
from . import yolo, voc, labelme, via, label_images, lvis, panoptic, registered, shapeset  # noqa: F401

__all__ = ["FORMATS", "Source", "register_format"]
