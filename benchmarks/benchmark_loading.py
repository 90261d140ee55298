#!/usr/bin/env python
"""Prints the CPU time of a training sample from large photos and videos, beside release 0.3.0.

The files are made from the real clips and photos of --data, enlarged and with a sensor's noise.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image
from tabulate import tabulate

REPOSITORY = Path(__file__).resolve().parents[1]
SAMPLES = 8
VIDEO = "kinetics/i3d_R_50_gn_32x2.yaml"
DETECTOR = "coco/mask_rcnn_R_50_FPN_gn_2x.yaml"
FILES = {"1080p.mp4": VIDEO, "720p.mp4": VIDEO, "340x256.mp4": VIDEO, "4032x3024.jpg": DETECTOR}
# The bound of the cache. The second has room for nothing.
CACHES = {"Cached": "10", "Cache full": "1e-9", "CACHE_GB 0": "0"}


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


def time_samples(folder: Path, gigabytes: list[str]) -> None:
    """Prints each file's milliseconds for the first sample and the later ones, for each bound."""
    sys.path.insert(0, "")  # The checkout that is measured.
    from detectron2.config import get_cfg

    import gn_plugins
    from gn_plugins.data.loaders import seeded_everywhere
    from gn_plugins.tasks import task_of

    box = {"bbox": [99, 99, 900, 900], "bbox_mode": 1, "category_id": 0, "iscrowd": 0}
    box["segmentation"] = [[99, 99, 999, 99, 999, 999]]
    times: dict[str, list[float]] = {}
    for name, config in FILES.items():
        record = {"file_name": str(folder / name), "height": 3024, "width": 4032, "label": 0}
        if gigabytes:  # A run has hashed its files before it trains.
            from gn_plugins.data.digests import file_digest
            from gn_plugins.data.remembered import stamp_of

            record |= {"digest": file_digest(folder / name), "stamp": stamp_of(str(folder / name))}
        for bound in gigabytes or [""]:
            cfg = get_cfg()
            gn_plugins.add_gn_config(cfg)
            cfg.merge_from_file(f"configs/{config}")
            if bound:
                cfg.DATALOADER.CACHE_GB = float(bound)
            os.environ["GN_PLUGINS_CACHE"] = tempfile.mkdtemp(dir=folder)
            task: Any = task_of(cfg)
            mapper = getattr(task, "data", task).mapper(cfg, True)
            each = []
            for seed in range(SAMPLES + 1):
                began = time.process_time()
                with seeded_everywhere(seed):
                    mapper(record | {"annotations": [box]})
                each.append(1000 * (time.process_time() - began))
            times.setdefault(name, [each[0]]).append(float(np.mean(each[1:])))
    print(json.dumps(times))


def measure(checkout: Path, folder: Path, gigabytes: list[str]) -> dict[str, list[float]]:
    command = [sys.executable, str(Path(__file__).resolve()), "--time", str(folder), *gigabytes]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output(command, cwd=checkout, env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="as in docs/results/setup.md")
    parser.add_argument("--checkout", type=Path, required=True, help="that of release 0.3.0")
    parser.add_argument("--out", type=Path, required=True, help="a folder that keeps the files")
    args = parser.parse_args()
    folder = args.out.resolve()
    if not all((folder / name).exists() for name in FILES):
        folder.mkdir(parents=True, exist_ok=True)
        write_files(args.data, folder)
    before = measure(args.checkout, folder, [])
    today = measure(REPOSITORY, folder, list(CACHES.values()))
    rows = []
    for file, (first, *later) in today.items():
        old = before[file][1]
        rows.append(
            [file, round(old), *(f"{ms:.0f} ({old / ms:.1f}x)" for ms in later), round(first)]
        )
    print(tabulate(rows, ["ms a sample", "0.3.0", *CACHES, "Making the copy"], "github"))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--time"]:
        time_samples(Path(sys.argv[2]), sys.argv[3:])
    else:
        main()
