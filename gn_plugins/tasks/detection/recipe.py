"""Chooses a detector for the data and the machine: its heads, its image size, its anchors and its length."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from ...config import Changes
from ...data.dataset import Dataset
from ...data.image import read_thumbnail, shown_size
from ...errors import InputError, UnreadableFile
from ..recipe import Hardware, Recipe, clamp, multiple_of_32

# All but a fifth of the objects should reach the model at least this many pixels wide.
_SMALL, _ENOUGH_PIXELS = 20, 16
_MOST_ENLARGED = 1.5
_IMAGES_TO_MEASURE, _IMAGES_TO_LOOK_AT = 5000, 20
_SLIM = {"MODEL.RESNETS.STEM_OUT_CHANNELS": 32, "MODEL.RESNETS.RES2_OUT_CHANNELS": 32}


def detection_recipe(data: Dataset, hardware: Hardware) -> Recipe:
    gpu, (images, objects) = bool(hardware.gpu_memory), _measure(data)
    recipe = Recipe(
        f"auto/detection_{'gpu' if gpu else 'cpu'}.yaml", from_scratch={} if gpu else _SLIM, holds_out=True
    )
    _choose_heads(recipe, data, 256 if gpu else 64)
    short, long = images.min(axis=1), images.max(axis=1)
    usual = multiple_of_32(clamp(np.median(short), 512, 800)) if gpu else 256 if hardware.cores < 8 else 384
    side, tile = _side_and_tile(objects, short, usual, growth=1.3 if gpu else 1.75)
    longest = side if tile else multiple_of_32(side * np.clip(np.median(long / short), 5 / 3, 4))
    recipe.changes |= {
        "INPUT.TILE": tile,
        "INPUT.MIN_SIZE_TRAIN": (side,),
        "INPUT.MIN_SIZE_TEST": side,
        **dict.fromkeys(("INPUT.MAX_SIZE_TRAIN", "INPUT.MAX_SIZE_TEST"), longest),
    }
    sizes = np.sqrt(objects.prod(axis=1)) * (
        side / tile if tile else np.minimum(side / short, longest / long)
    )
    small = np.percentile(sizes, _SMALL)
    resized = (
        f"The objects are small, so the model sees tiles of {tile} pixels, resized to"
        if tile
        else "Images are resized to a short side of"
    )
    recipe.reasons.append(f"{resized} {side}. 80% of the objects are then over {small:.0f} pixels wide.")
    if not tile and images.min() == images.max():
        _choose_shape_of_squares(recipe, data, int(images.max()))
    _choose_pyramid(
        recipe, sizes, objects, range(2, 7) if gpu else range(2 if small < _ENOUGH_PIXELS else 3, 6)
    )

    views = len(data.records) * (min(np.median(short * long) / tile**2, 10) if tile else 1)
    recipe.samples = clamp(40 * views, 8000, 3_000_000) if gpu else clamp(10 * views, 1000, 20_000)
    if gpu:
        recipe.changes["SOLVER.MICRO_BATCH"] = hardware.fitting(8, 0.7 + 1.5 * side * longest / 1e6)
    return recipe


def _measure(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """The width and height of each object's image, and of the object."""
    rows, labelled = [], [record for record in data.records if record["annotations"]]
    for record in labelled[:: max(len(labelled) // _IMAGES_TO_MEASURE, 1)]:
        with suppress(UnreadableFile):  # The run reports it.
            size = (
                (record["width"], record["height"]) if "width" in record else shown_size(record["file_name"])
            )
            rows += [(*size, *item["bbox"][2:]) for item in record["annotations"] if not item["iscrowd"]]
    if not rows:
        raise InputError(
            f"No labelled image of {data.source} can be read. For the causes, run gn-plugins check on it."
        )
    table = np.array(rows, float).clip(1)
    return table[:, :2], table[:, 2:]


def _choose_shape_of_squares(recipe: Recipe, data: Dataset, side: int) -> None:
    """Prepares a model that learns from squares of ``side`` pixels for photos of other shapes."""
    if notes := _notes_of_stretching(data, side):
        recipe.changes["INPUT.STRETCH"] = True
        recipe.reasons.append(f"{notes} says that the images were stretched, so new ones are too.")
    elif not _have_bars(data):
        recipe.changes["TEST.BOTH_SHAPES"] = True
        recipe.reasons.append(
            "The images are squares, which may be crops or stretched photos. So the model will "
            "look at an image of another shape both ways, and keep its more confident result."
        )


def _notes_of_stretching(data: Dataset, side: int) -> Path | None:
    """Returns the export's notes, if they say that it stretched its images to this square."""
    # Roboflow puts its notes up to two folders above the images, as for train/images/.
    for folder in Path(data.records[0]["file_name"]).absolute().parents[:3]:
        for notes in sorted(folder.glob("README.*.txt")):
            with suppress(OSError):
                if f"Resize to {side}x{side} (Stretch)" in notes.read_text(errors="replace"):
                    return notes
    return None


def _have_bars(data: Dataset) -> bool:
    """Returns whether most images have plain bars along two sides, as padded photos do."""
    barred = []
    for record in data.records[:: max(len(data.records) // _IMAGES_TO_LOOK_AT, 1)]:
        with suppress(UnreadableFile):
            grey = read_thumbnail(record["file_name"], 32)
            barred.append(min(np.ptp(grey[[0, -1]]), np.ptp(grey[:, [0, -1]])) < 2)
    return 2 * sum(barred) > len(barred)


def _choose_heads(recipe: Recipe, data: Dataset, width: int) -> None:
    masks, keypoints = (
        data.has_masks(),
        bool(data.keypoints) and any(any(o.get("keypoints", ())) for o in data.objects()),
    )
    recipe.changes["MODEL.MASK_ON"] = masks
    if keypoints:
        head = {"NAME": "GNKeypointHead", "NORM": "GN", "CONV_DIMS": [width] * 4}
        recipe.changes |= {f"MODEL.ROI_KEYPOINT_HEAD.{key}": value for key, value in head.items()}
        recipe.changes["MODEL.KEYPOINT_ON"] = True
    found = ["boxes", *["masks"] * masks, *["keypoints"] * keypoints]
    recipe.reasons.append(f"The model learns the annotations that the data has: {', '.join(found)}.")


def _side_and_tile(objects: np.ndarray, short: np.ndarray, usual: int, growth: float) -> tuple[int, int]:
    """The short side of the model's input, and the side of a tile in the image, or 0 for whole images."""
    sizes, native = np.sqrt(objects.prod(axis=1)), float(np.median(short))
    needed = min(_ENOUGH_PIXELS / np.percentile(sizes / short, _SMALL), _MOST_ENLARGED * native)
    if needed <= growth * usual:
        return multiple_of_32(max(needed, usual)), 0
    zoom = min(_ENOUGH_PIXELS / np.percentile(sizes, _SMALL), _MOST_ENLARGED)
    tile = max(usual / zoom, np.percentile(objects.max(axis=1), 90))  # Most objects must fit into one.
    side = multiple_of_32(min(tile * zoom, growth * usual))
    return side, round(tile) if tile < 0.75 * native else 0


def _choose_pyramid(recipe: Recipe, sizes: np.ndarray, objects: np.ndarray, levels: range) -> None:
    """Two anchor sizes on each level, which together span the objects' sizes."""
    low, high = np.percentile(sizes, [10, 97])
    low, count = np.clip(low, 2 ** levels[0], 2 ** (levels[0] + 3)), 2 * len(levels)
    anchors = np.geomspace(low, max(high, low * 2 ** ((count - 1) / 2)), count).round().astype(int)
    flat, tall = np.percentile(objects[:, 1] / objects[:, 0], [10, 90])
    ratios = [round(float(ratio), 1) for ratio in (np.clip(flat, 0.2, 0.5), 1, np.clip(tall, 2, 5))]
    changes: Changes = {
        "MODEL.FPN.IN_FEATURES": [f"res{level}" for level in levels if level < 6],
        "MODEL.ROI_HEADS.IN_FEATURES": [f"p{level}" for level in levels if level < 6],
        "MODEL.RPN.IN_FEATURES": [f"p{level}" for level in levels],
        "MODEL.ANCHOR_GENERATOR.SIZES": anchors.reshape(-1, 2).tolist(),
        "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [ratios],
    }
    recipe.changes |= changes
    recipe.reasons.append(
        f"Anchors run from {anchors[0]} to {anchors[-1]} pixels, with the aspect ratios {ratios}."
    )
