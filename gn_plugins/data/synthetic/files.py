"""Writes Shapeset as ordinary datasets: a COCO file, or class folders of videos."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as mask_utils

from ..dataset import Dataset
from ..findings import Findings
from ..formats.coco.writer import write_coco
from ..records import Annotation, Record
from ..video.clips import write_video
from .shapes import MOTIONS, SHAPES, draw_scene, moving_shapes


def write_scenes(
    json_file: Path, count: int, seed: int, sizes: Sequence[tuple[int, int]] = ((128, 128),)
) -> Path:
    """Writes a COCO dataset of scenes with one to four shapes, and their instance masks.

    Args:
        json_file: The annotation file. The images go to a folder of the same name.
        count: The number of images.
        seed: Decides the scenes.
        sizes: Each image takes one of these heights and widths at random.

    Returns:
        ``json_file``.
    """
    folder = json_file.with_suffix("")
    folder.mkdir(parents=True, exist_ok=True)
    records = []
    for index in range(count):
        rng = np.random.default_rng([seed, index])
        height, width = sizes[int(rng.integers(len(sizes)))]
        kinds = rng.integers(3, size=rng.integers(1, 5)).tolist()
        scene = draw_scene(rng, kinds, (height, width), (0.25, 0.6))
        name = f"{folder.name}/{index:05}.png"
        Image.fromarray(scene.image).save(json_file.parent / name)
        objects = []
        for kind, mask in zip(kinds, scene.masks, strict=True):
            rle = mask_utils.encode(np.asfortranarray(mask))
            box = mask_utils.toBbox(rle).tolist()
            area = int(mask.sum())
            objects.append(
                Annotation(category_id=kind, bbox=box, area=area, iscrowd=0, segmentation=rle)
            )
        records.append(
            Record(
                image_id=index + 1, file_name=name, height=height, width=width, annotations=objects
            )
        )
    dataset = Dataset(
        folder.name, "coco", records, list(SHAPES), Findings(json_file), category_ids=[1, 2, 3]
    )
    write_coco(dataset, json_file, f"Shapeset scenes, seed {seed}")
    return json_file


def write_motions(
    folder: Path, per_class: int, seed: int, frames: int = 24, side: int = 64
) -> Path:
    """Writes a class folder of videos for each direction in which the shapes move.

    Args:
        folder: Where the class folders go.
        per_class: The number of videos in each.
        seed: Decides the videos.
        frames: The length of each video.
        side: Its height and width.

    Returns:
        ``folder``.
    """
    for label, motion in enumerate(MOTIONS):
        (folder / motion).mkdir(parents=True, exist_ok=True)
        for index in range(per_class):
            rng = np.random.default_rng([seed, label, index])
            write_video(
                folder / motion / f"{motion}_{index:03}.mp4",
                moving_shapes(rng, motion, frames, side),
            )
    return folder
