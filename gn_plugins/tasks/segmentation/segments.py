"""Reads a label image, and turns a map of segments into a prediction and back."""

from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image
from pycocotools import mask as mask_utils

from ...data.formats.label_images import IGNORED
from ...data.records import Annotation, Record
from ...errors import UnreadableFile, capped


def read_segments(record: Record, size: tuple[int, int]) -> np.ndarray:
    """For each pixel, one more than the place of its segment in the record. 0 is unlabelled."""
    path = record["labels_file"]
    try:
        with Image.open(path, formats=["PNG"]) as image:
            ids = np.asarray(image).astype(np.int32)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnreadableFile(path, f"its mask {path} cannot be read as a PNG: {error}") from None
    if ids.shape[:2] != size:
        raise UnreadableFile(
            path, f"its mask is {ids.shape[1]}x{ids.shape[0]}, not {size[1]}x{size[0]}"
        )
    if ids.ndim == 3:  # COCO spreads an id over the channels.
        ids = ids[..., :3] @ 256 ** np.arange(3, dtype=np.int32)[: ids.shape[2]]
    places = {0: 0, IGNORED: 0} | {
        segment["id"]: place for place, segment in enumerate(record["segments"], 1)
    }
    values, inverse = np.unique(ids, return_inverse=True)
    if unknown := [value for value in values.tolist() if value not in places]:
        raise UnreadableFile(
            path, f"its mask has values that are no class or segment: {capped(unknown)}"
        )
    return np.array([places[value] for value in values.tolist()], np.int32)[inverse].reshape(size)


def as_prediction(segment_map: np.ndarray, classes: Iterable[tuple[int, int]]) -> list[Annotation]:
    """``classes`` pairs each value of the map with its class."""
    prediction = []
    for value, label in classes:
        rle = mask_utils.encode(np.asfortranarray(segment_map == value, np.uint8))
        prediction.append(
            Annotation(category_id=label, segmentation=rle | {"counts": rle["counts"].decode()})
        )
    return prediction


def as_map(prediction: Sequence[Annotation], size: tuple[int, int]) -> np.ndarray:
    """In the form of ``read_segments``."""
    segment_map = np.zeros(size, np.int32)
    for place, segment in enumerate(prediction, 1):
        segment_map[mask_utils.decode(segment["segmentation"]) > 0] = place
    return segment_map


def overlaps(record: Record, prediction: Sequence[Annotation]) -> np.ndarray:
    """The pixels that each true segment shares with each predicted one. Row and column 0 are unlabelled."""
    size, columns = (record["height"], record["width"]), len(prediction) + 1
    pairs = read_segments(record, size) * columns + as_map(prediction, size)
    return np.bincount(pairs.ravel(), minlength=(len(record["segments"]) + 1) * columns).reshape(
        -1, columns
    )
