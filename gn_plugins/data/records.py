"""What a dataset holds for each file, and what a model is given for it."""

from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
from torch import Tensor

from ..files import Json

if TYPE_CHECKING:  # Videos are read without detectron2.
    from detectron2.structures import BoxMode, Instances

# Polygons, each as x, y, x, y and so on, or COCO's RLE with its "size" and "counts".
Mask = list[list[float]] | Json


class Annotation(TypedDict, total=False):
    """An annotated object in detectron2's format, or a detected one."""

    category_id: int  # An index into the classes.
    bbox: list[float]  # x, y, width, height
    bbox_mode: "BoxMode"
    iscrowd: int
    area: float
    segmentation: Any  # Polygons or RLE.
    keypoints: list[float]  # x, y and visibility or score of each.
    score: float


class Segment(TypedDict):
    """The pixels of a label image that have the value ``id``."""

    id: int
    category_id: int
    iscrowd: int


class Record(TypedDict, total=False):
    """One file of a dataset. Which keys it has depends on the dataset's kind."""

    file_name: str  # Absolute. For a sample that is held in memory, only its name.
    name: str  # As the user listed it.
    image_id: Any
    height: int
    width: int
    measured: bool  # The annotations gave no size, so it was read from the file.
    frames: int
    # A sample of a table or of Shapeset, or an image that a caller has decoded.
    values: np.ndarray
    picture: Any
    stream: int  # The seed of the endless stream that begins with this record.

    label: int
    annotations: list[Annotation]
    # In LVIS: the classes that were looked for in this image, and those that are marked in part.
    verified: list[int]
    partly_labelled: list[int]
    labels_file: str
    segments: list[Segment]

    # By these a run knows a file again: see digests.py.
    key: int
    digest: int
    stamp: list[int] | None  # The file's size and times when it had that digest.
    labels_digest: int | str
    # Whether the weights have been trained on it, and whether their run has held it out.
    seen: bool
    held_out: bool
    source: str  # By this a folder of predictions knows it again.


class Sample(TypedDict, total=False):
    """What a mapper makes of a record, and the loader adds to it."""

    image: Tensor
    views: Tensor  # In testing a classifier.
    height: int  # Before the resize.
    width: int

    label: int
    instances: "Instances"
    sem_seg: Tensor

    name: str
    file_name: str
    image_id: Any
    seed: int
    failed: dict[str, str]  # The unreadable files that this sample stands in for, with the reasons.
    index: int  # In testing, with "error" in place of the rest if the file is unreadable.
    error: str
