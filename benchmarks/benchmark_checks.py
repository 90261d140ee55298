#!/usr/bin/env python
"""Times the quick checks of a COCO file of train2017's size against detectron2's load_coco_json.

Each reading runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import json
import logging
import math
import multiprocessing
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from detectron2.data.datasets import load_coco_json

from gn_plugins.data.sources import read_dataset

IMAGES, ANNOTATIONS = 118_000, 860_000
POINTS = 24  # About as many as COCO's polygons have on average.


def write_file(path: Path, share: float) -> None:
    rng, count = random.Random(0), round(IMAGES * share)
    circle = [
        (math.cos(2 * math.pi * k / POINTS), math.sin(2 * math.pi * k / POINTS))
        for k in range(POINTS)
    ]
    images = [
        {"id": i, "file_name": f"{i:012}.jpg", "width": 640, "height": 480} for i in range(count)
    ]
    categories = [{"id": i, "name": f"class {i}"} for i in range(1, 81)]
    with path.open("w") as file:
        file.write(
            json.dumps({"images": images, "categories": categories})[:-1] + ', "annotations": ['
        )
        for number in range(round(ANNOTATIONS * share)):
            x, y, radius = rng.uniform(100, 540), rng.uniform(100, 380), rng.uniform(5, 90)
            outline = [round(v, 2) for dx, dy in circle for v in (x + radius * dx, y + radius * dy)]
            box = [round(v, 2) for v in (x - radius, y - radius, 2 * radius, 2 * radius)]
            item = {
                "id": number + 1,
                "image_id": rng.randrange(count),
                "category_id": rng.randint(1, 80),
            }
            shape = {
                "bbox": box,
                "area": math.pi * radius**2,
                "iscrowd": 0,
                "segmentation": [outline],
            }
            file.write("," * (number > 0) + json.dumps(item | shape))
        file.write("]}")


def measure(path: Path, ours: bool) -> tuple[float, float]:
    """Seconds, and growth of the peak memory in MB."""
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    if ours:
        dataset = read_dataset(str(path))
        dataset.findings.require_sound()
    else:
        dataset = load_coco_json(str(path), str(path.parent), "benchmark")
    return time.perf_counter() - began, (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    ) / 1024


def in_new_process(path: Path, ours: bool) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measure, path, ours).result()


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    logging.disable()  # iopath logs a harmless telemetry traceback.
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        for share in (0.1, 1.0):
            path = Path(folder) / "instances.json"
            write_file(path, share)
            stock, ours = in_new_process(path, False), in_new_process(path, True)
            seconds.append(ours[0])
            print(
                f"{round(ANNOTATIONS * share):,} annotations: "
                f"{ours[0]:.1f} s against {stock[0]:.1f} s ({ours[0] / stock[0]:.2f}x), "
                f"{ours[1]:.0f} MB against {stock[1]:.0f} MB ({ours[1] / stock[1]:.2f}x)"
            )
    print(f"Ten times the records take {seconds[1] / seconds[0]:.1f} times as long.")


if __name__ == "__main__":
    main()
