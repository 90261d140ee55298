#!/usr/bin/env python
"""Prints the CPU time of a training sample from large photos and videos.

The files are made from the real clips and photos of --data, enlarged and with a sensor's noise.
"""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from detectron2.config import get_cfg
from PIL import Image
from tabulate import tabulate

import gn_plugins
from gn_plugins.data.digests import file_digest
from gn_plugins.data.loaders import seeded_everywhere
from gn_plugins.data.remembered import stamp_of
from gn_plugins.tasks import task_of

SAMPLES = 8
VIDEO = "kinetics/i3d_R_50_gn_32x2.yaml"
DETECTOR = "coco/mask_rcnn_R_50_FPN_gn_2x.yaml"
FILES = {"1080p.mp4": VIDEO, "720p.mp4": VIDEO, "340x256.mp4": VIDEO, "4032x3024.jpg": DETECTOR}
# The bound of the cache. The second has room for nothing.
CACHES = {"Cached": 10.0, "Cache full": 1e-9, "CACHE_GB 0": 0.0}


def noisy(picture: Image.Image, size: tuple[int, int], noise: np.ndarray) -> np.ndarray:
    return (np.asarray(picture.resize(size)) + noise).clip(0, 255).astype(np.uint8)


def write_files(data: Path, folder: Path) -> None:
    """The videos last five seconds, with a phone's bit rate and a keyframe every second."""
    generator = np.random.default_rng(0)
    clip = max((data / "clips").glob("*.mp4"), key=lambda path: path.stat().st_size)
    shutil.copy(clip, folder / "340x256.mp4")
    for height, megabits in ((720, 8), (1080, 16)):
        size = (height * 16 // 9, height)
        noise = generator.integers(-4, 5, (height + 150, size[0], 1), np.int16)
        with av.open(clip) as source, av.open(folder / f"{height}p.mp4", "w") as target:
            stream = target.add_stream("libx264", 30, options={"preset": "veryfast", "g": "30"})
            stream.width, stream.height = size
            stream.bit_rate = megabits * 10**6
            for shift, frame in zip(range(150), source.decode(video=0), strict=False):
                pixels = noisy(frame.to_image(), size, noise[shift : shift + height])
                target.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
            target.mux(stream.encode(None))
    photo = Image.open(min((data / "coco/train2017").iterdir())).convert("RGB")
    pixels = noisy(photo, (4032, 3024), generator.integers(-8, 9, (3024, 4032, 1), np.int16))
    Image.fromarray(pixels).save(folder / "4032x3024.jpg", quality=92)


def time_samples(path: Path, config: str, gigabytes: float) -> list[float]:
    """Returns the milliseconds of each sample, of which the first meets an empty cache."""
    box = {"bbox": [99, 99, 900, 900], "bbox_mode": 1, "category_id": 0, "iscrowd": 0}
    box["segmentation"] = [[99, 99, 999, 99, 999, 999]]
    record: Any = {"file_name": str(path), "height": 3024, "width": 4032, "label": 0}
    # A run has hashed its files before it trains.
    record |= {"digest": file_digest(path), "stamp": stamp_of(str(path)), "annotations": [box]}
    cfg = get_cfg()
    gn_plugins.add_gn_config(cfg)
    cfg.merge_from_file(config)
    cfg.DATALOADER.CACHE_GB = gigabytes
    os.environ["GN_PLUGINS_CACHE"] = tempfile.mkdtemp(dir=path.parent)
    mapper = task_of(cfg).data.mapper(cfg, True)
    times = []
    for seed in range(SAMPLES + 1):
        began = time.process_time()
        with seeded_everywhere(seed):
            mapper(record)
        times.append(1000 * (time.process_time() - began))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="as in docs/results/setup.md")
    data = parser.parse_args().data
    torch.set_num_threads(1)  # As in a loader's worker.
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        write_files(data, Path(folder))
        for name, config in FILES.items():
            times = [time_samples(Path(folder, name), config, bound) for bound in CACHES.values()]
            rows.append([name, *(np.mean(own[1:]) for own in times), times[0][0]])
    print(tabulate(rows, ["ms a sample", *CACHES, "Making the copy"], "github", floatfmt=".0f"))


if __name__ == "__main__":
    main()
