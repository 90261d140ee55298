"""The datasets on which the automatic recipes are measured, each as training and test data."""

from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from gn_plugins.data.sources import read_dataset
from gn_plugins.data.synthetic.shapes import MOTIONS, SHAPES, draw_scene
from gn_plugins.data.video.clips import write_video

DETECTION = {
    "car_parts": ("car_parts/train", "car_parts/test"),
    "bccd": ("bccd#train", "bccd#test"),
    "raccoon": ("raccoon#train", "raccoon#test"),
    "chess": ("chess#train", "chess#test"),
    "traffic": ("traffic#train", "traffic#test"),
    "fruits_nuts": ("fruits_nuts/train.json", "fruits_nuts/val.json"),
}
FOOTAGE = {name: (f"{name}/train", f"{name}/val") for name in ("fights", "weizmann")}
_SMALLEST_CROP = 16
_VIDEOS_PER_CLASS = {"train": 20, "test": 10, "tune": 10}
_FRAMES = 24
_SIDE = 64


def write_car_crops(data: Path, folder: Path, split: str) -> None:
    """Writes each part in the Car Parts photos to its class folder."""
    dataset = read_dataset(str(data / "car_parts" / split), "")
    for number, record in enumerate(dataset.records):
        photo = Image.open(record["file_name"]).convert("RGB")
        for index, item in enumerate(record["annotations"]):
            x, y, width, height = item["bbox"]
            if min(width, height) >= _SMALLEST_CROP:
                name = dataset.classes[item["category_id"]]
                (folder / name).mkdir(parents=True, exist_ok=True)
                crop = photo.crop((x, y, x + width, y + height))
                crop.save(folder / name / f"{number:03}{index:02}.jpg", quality=95)


def write_car_videos(data: Path, folder: Path, split: str) -> None:
    """Writes videos that pan over those crops at random, so that classes differ in looks alone."""
    rng = np.random.default_rng(0)
    write_car_crops(data, folder, split)
    for own in sorted(folder.iterdir()):
        for index, path in enumerate(sorted(own.iterdir())):
            if index < _VIDEOS_PER_CLASS[split]:
                pixels = np.asarray(Image.open(path).resize((_SIDE + 16, _SIDE + 16)))
                first, last = rng.integers(17, size=(2, 2))
                corners = np.linspace(first, last, _FRAMES).round().astype(int)
                frames = np.stack([pixels[y : y + _SIDE, x : x + _SIDE] for y, x in corners])
                write_video(path.with_suffix(".mp4"), frames)
            path.unlink()


def write_moving_shapes(_: Path, folder: Path, split: str) -> None:
    """Writes noisy videos in twelve classes, which need both the shape and its direction."""
    seed = list(_VIDEOS_PER_CLASS).index(split)
    for label, (shape, motion) in enumerate(product(SHAPES, MOTIONS)):
        own = folder / f"{shape}_{motion}"
        own.mkdir(parents=True, exist_ok=True)
        for index in range(_VIDEOS_PER_CLASS[split]):
            rng = np.random.default_rng([seed, label, index])
            image = draw_scene(rng, [SHAPES.index(shape)], (_SIDE, _SIDE), (0.3, 0.6)).image
            start = rng.integers(_SIDE, size=2)
            velocity = np.array(MOTIONS[motion]) * rng.uniform(0.5, 2)
            shifts = (start + velocity * np.arange(_FRAMES)[:, None]).round().astype(int)
            frames = np.stack([np.roll(image, shift, axis=(0, 1)) for shift in shifts])
            noisy = frames[..., None] + rng.normal(0, 10, (*frames.shape, 3))
            write_video(own / f"{label:02}{index:02}.mp4", noisy.clip(0, 255).astype(np.uint8))


CLASSIFICATION: dict[str, Callable[[Path, Path, str], None]] = {
    "car_videos": write_car_videos,
    "moving_shapes": write_moving_shapes,
}


def training_and_test_data(name: str, data: Path, scratch: Path) -> list[Path]:
    """Returns the two sources of a set. One that is made here is written below ``scratch`` once."""
    if sources := (DETECTION | FOOTAGE).get(name):
        return [data / source for source in sources]
    folders = [scratch / name / split for split in ("train", "test")]
    for folder in folders:
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            CLASSIFICATION[name](data, partial, folder.name)
            partial.rename(folder)
    return folders
