"""Chooses a detector for the data and the machine: its heads, image size, anchors and length."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from ...data.dataset import Dataset
from ...data.image import read_thumbnail, shown_size
from ...errors import InputError, UnreadableFile
from ..recipe import Hardware, Recipe, clamp, multiple_of_32

# An object at this percentile of size should reach the model at least this many pixels wide.
_SMALL_PERCENTILE = 20
_MIN_OBJECT_SIDE = 16
_MAX_ENLARGEMENT = 1.5
_MOST_ZOOM = 0.25
_FEWEST_FOR_A_RANGE = 5
_IMAGES_TO_MEASURE = 5000
_IMAGES_TO_DECODE = 20
_SLIM = {"MODEL.RESNETS.STEM_OUT_CHANNELS": 32, "MODEL.RESNETS.RES2_OUT_CHANNELS": 32}
_COCO_MODEL = "Misc/mask_rcnn_R_50_FPN_3x_gn"
_FINE_TUNING_RATES = {"SOLVER.BASE_LR": 2e-4, "SOLVER.BACKBONE_LR_FACTOR": 0.5}
# That of detectron2's COCO models, whose short sides run from 640 to 800.
_SMALLEST_SCALE = 0.8


def detection_recipe(data: Dataset, hardware: Hardware) -> Recipe:
    """Proposes a detector for a user who gave no config.

    Args:
        data: the training set.
        hardware: the machine that will train on it.

    Returns:
        A shipped config, the changes that fit it to both, and the reasons for them.
    """
    images, objects, labels = _measure_objects(data)
    short, long = np.sort(images).T
    sizes = np.sqrt(objects.prod(axis=1))
    if hardware.gpu_memory:
        recipe = Recipe("auto/detection_gpu.yaml", holds_out=True)
        _choose_heads(recipe, data, head_width=256)
        usual_side = multiple_of_32(clamp(np.median(short), 512, 800))
        growth = 1.3
    else:
        recipe = Recipe("auto/detection_cpu.yaml", from_scratch=_SLIM, holds_out=True)
        recipe.changes["SOLVER.AMP.ENABLED"] = hardware.cpu_has_bf16
        _choose_heads(recipe, data, head_width=64)
        usual_side = 256 if hardware.cores < 8 else 384
        growth = 1.75
        # With no classes to tell apart, large objects gain more from steps than from detail.
        if len(data.classes) == 1 and np.percentile(sizes / short, _SMALL_PERCENTILE) > 0.5:
            usual_side = usual_side * 3 // 4
    recipe.freezes_bn = True  # In equal time it learned more than wide groups.
    recipe.published = _COCO_MODEL
    recipe.from_published = _FINE_TUNING_RATES

    side, tile = _choose_side_and_tile(objects, sizes, short, usual_side, growth * usual_side)
    num_views = len(data.records)
    if tile:
        max_side = side
        sizes *= side / tile
        num_views *= min(np.median(short * long) / tile**2, 10)
        resizing = f"The objects are small, so the model sees tiles of {tile} pixels, resized to"
    else:
        max_side = multiple_of_32(side * np.clip(np.median(long / short), 5 / 3, 4))
        sizes *= np.minimum(side / short, max_side / long)
        resizing = "Images are resized to a short side of"
    recipe.changes |= {
        "INPUT.TILE": tile,
        "INPUT.SCALE_JITTER": _choose_zoom(sizes, labels[:, 0]),
        "INPUT.MIN_SIZE_TRAIN": (side,),
        "INPUT.MIN_SIZE_TEST": side,
        "INPUT.MAX_SIZE_TRAIN": max_side,
        "INPUT.MAX_SIZE_TEST": max_side,
    }
    small = np.percentile(sizes, _SMALL_PERCENTILE)
    recipe.reasons.append(
        f"{resizing} {side}. 80% of the objects are then over {small:.0f} pixels wide."
    )
    _choose_aspect_ratios(recipe, objects)
    if not tile and images.min() == images.max():
        _choose_shape_of_squares(recipe, data, int(images.max()))

    if hardware.gpu_memory:
        sides = range(multiple_of_32(_SMALLEST_SCALE * side), side + 1, 32)
        recipe.changes["INPUT.MIN_SIZE_TRAIN"] = tuple(sides)
        recipe.changes["INPUT.MIN_SIZE_TRAIN_SAMPLING"] = "choice"
        _choose_pyramid(recipe, sizes, range(2, 7))
        recipe.samples = clamp(40 * num_views, 8000, 3_000_000)
        gibibytes_each = 0.7 + 1.5 * side * max_side / 1e6
        recipe.changes["SOLVER.MICRO_BATCH"] = hardware.fitting(8, gibibytes_each)
    else:
        finest_level = 2 if small < _MIN_OBJECT_SIDE else 3
        _choose_pyramid(recipe, sizes, range(finest_level, 6))
        recipe.samples = clamp(10 * num_views, 1000, 20_000)
    return recipe


def _measure_objects(data: Dataset) -> list[np.ndarray]:
    """Returns the width and height (N, 2) of each object's image, its own, and its class (N, 1)."""
    labelled = [record for record in data.records if record["annotations"]]
    rows = []
    for record in labelled[:: max(len(labelled) // _IMAGES_TO_MEASURE, 1)]:
        with suppress(UnreadableFile):  # The run reports it.
            if "width" in record:
                size = (record["width"], record["height"])
            else:
                size = shown_size(record["file_name"])
            objects = [item for item in record["annotations"] if not item["iscrowd"]]
            rows += [(*size, *item["bbox"][2:], item["category_id"]) for item in objects]
    if not rows:
        raise InputError(
            f"No labelled image of {data.source} can be read. "
            "For the causes, run gn-plugins check on it."
        )
    return np.hsplit(np.array(rows, float).clip((1, 1, 1, 1, 0)), [2, 4])


def _choose_heads(recipe: Recipe, data: Dataset, head_width: int) -> None:
    learned = "boxes"
    recipe.changes["MODEL.MASK_ON"] = data.has_masks()
    if data.has_masks():
        learned += ", masks"
    if data.keypoints and any(any(item.get("keypoints", ())) for item in data.objects()):
        learned += ", keypoints"
        recipe.changes |= {
            "MODEL.ROI_KEYPOINT_HEAD.NAME": "GNKeypointHead",
            "MODEL.ROI_KEYPOINT_HEAD.NORM": "GN",
            "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": [head_width] * 4,
            "MODEL.KEYPOINT_ON": True,
        }
    recipe.reasons.append(f"The model learns the annotations that the data has: {learned}.")


def _choose_side_and_tile(
    objects: np.ndarray, sizes: np.ndarray, short: np.ndarray, usual_side: int, max_side: float
) -> tuple[int, int]:
    """Returns the short side of the model's input, and that of a tile or 0 for whole images.

    Args:
        objects: each object's width and height, of shape (N, 2).
        sizes: the square root of each object's area, of shape (N,).
        short: the short side of each object's image, of shape (N,).
        usual_side, max_side: the short side to prefer, and how far small objects may raise it.
    """
    native_side = np.median(short)
    needed = _MIN_OBJECT_SIDE / np.percentile(sizes / short, _SMALL_PERCENTILE)
    needed = min(needed, _MAX_ENLARGEMENT * native_side)
    if needed <= max_side:
        return multiple_of_32(max(needed, usual_side)), 0
    zoom = min(_MIN_OBJECT_SIDE / np.percentile(sizes, _SMALL_PERCENTILE), _MAX_ENLARGEMENT)
    # Most objects must fit into one tile.
    tile = max(usual_side / zoom, np.percentile(objects.max(axis=1), 90))
    side = multiple_of_32(min(tile * zoom, max_side))
    if tile < 0.75 * native_side:
        return side, round(tile)
    return side, 0


def _choose_zoom(sizes: np.ndarray, labels: np.ndarray) -> float:
    """Zooms no further than sizes vary within any class, since size may tell classes apart."""
    zoom = _MOST_ZOOM
    for label in np.unique(labels):
        own = sizes[labels == label]
        if len(own) >= _FEWEST_FOR_A_RANGE:
            low, high = np.percentile(own, [10, 90])
            zoom = min(zoom, (high / low) ** 0.5 - 1)
    return round(float(zoom), 2)


def _choose_shape_of_squares(recipe: Recipe, data: Dataset, side: int) -> None:
    """Prepares a model that learns from squares of ``side`` pixels for photos of other shapes."""
    if notes := _find_notes_of_stretching(data, side):
        recipe.changes["INPUT.STRETCH"] = True
        recipe.reasons.append(f"{notes} says that the images were stretched, so new ones are too.")
    elif not _is_letterboxed(data):
        recipe.changes["TEST.BOTH_SHAPES"] = True
        recipe.reasons.append(
            "The images are squares, which may be crops or stretched photos. So the model will "
            "look at an image of another shape both ways, and keep its more confident result."
        )


def _find_notes_of_stretching(data: Dataset, side: int) -> Path | None:
    # Roboflow puts its notes up to two folders above the images, as for train/images/.
    for folder in Path(data.records[0]["file_name"]).absolute().parents[:3]:
        for notes in sorted(folder.glob("README.*.txt")):
            with suppress(OSError):
                if f"Resize to {side}x{side} (Stretch)" in notes.read_text(errors="replace"):
                    return notes
    return None


def _is_letterboxed(data: Dataset) -> bool:
    """Returns whether most images have plain bars along two sides, as padded photos do."""
    barred = []
    for record in data.records[:: max(len(data.records) // _IMAGES_TO_DECODE, 1)]:
        with suppress(UnreadableFile):
            grey = read_thumbnail(record["file_name"], 32)
            barred.append(min(np.ptp(grey[[0, -1]]), np.ptp(grey[:, [0, -1]])) < 2)
    return 2 * sum(barred) > len(barred)


def _choose_aspect_ratios(recipe: Recipe, objects: np.ndarray) -> None:
    flat, tall = np.percentile(objects[:, 1] / objects[:, 0], [10, 90])
    ratios = [round(float(ratio), 1) for ratio in (np.clip(flat, 0.2, 0.5), 1, np.clip(tall, 2, 5))]
    recipe.changes["MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS"] = [ratios]
    recipe.reasons.append(f"The anchors span the objects' sizes, with the aspect ratios {ratios}.")


def _choose_pyramid(recipe: Recipe, sizes: np.ndarray, levels: range) -> None:
    """Puts two anchor sizes on each level, which together span the objects' sizes."""
    low, high = np.percentile(sizes, [10, 97])
    low = np.clip(low, 2 ** levels[0], 2 ** (levels[0] + 3))
    high = max(high, low * 2 ** (len(levels) - 0.5))
    anchors = np.geomspace(low, high, 2 * len(levels)).round().astype(int)
    stages = range(levels[0], 6)
    recipe.changes |= {
        "MODEL.FPN.IN_FEATURES": [f"res{stage}" for stage in stages],
        "MODEL.ROI_HEADS.IN_FEATURES": [f"p{stage}" for stage in stages],
        "MODEL.RPN.IN_FEATURES": [f"p{level}" for level in levels],
        "MODEL.ANCHOR_GENERATOR.SIZES": anchors.reshape(-1, 2).tolist(),
    }
