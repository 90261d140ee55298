"""Runs a detector on each frame of a video, and writes the annotated video and a JSON line a frame."""

import json
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from PIL import Image

from ...config.schedule import recipe_micro_batch
from ...data.records import Annotation, Json
from ...data.video.stream import Frame, FrameReader, writing_video
from ...files import replacing
from ...progress import progress
from ..base import Task
from ..fonts import keyed
from .pictures import draw_quickly, worth_drawing


def annotate_video(
    task: Task, cfg: CfgNode, model: Any, path: str, outputs: Sequence[Path], threshold: float
) -> str:
    reader, mapper, classes = FrameReader(path), task.mapper(cfg, False), cfg.MODEL.CLASS_NAMES
    size, most = recipe_micro_batch(cfg) if task.batches_in_testing(model) else 1, Counter[int]()
    frames, number = iter(progress(reader, Path(path).name, unit="frame")), 0
    with writing_video(outputs[0], reader) as add, replacing(outputs[1]) as lines:
        while batch := list(islice(frames, size)):
            samples = [
                mapper({"file_name": path, "picture": Image.fromarray(frame.pixels)})
                for frame in batch
            ]
            for frame, found in zip(batch, task.predict(cfg, model, samples), strict=True):
                objects = worth_drawing(found, threshold)
                line = {
                    "frame": number,
                    "seconds": round(frame.seconds, 6),
                    "detections": [_entry(cfg, o) for o in objects],
                }
                lines.write(json.dumps(line).encode() + b"\n")
                add(partial(_drawn, frame, objects, classes))
                most, number = most | Counter(item["category_id"] for item in objects), number + 1
    counts = ", ".join(f"{count} {keyed(classes)[label]}" for label, count in most.most_common())
    return f"{number} frames; " + (
        f"at most {counts} at a time" if counts else f"nothing scores {threshold:g} or more"
    )


def _entry(cfg: CfgNode, item: Annotation) -> Json:
    label, ids = item["category_id"], cfg.MODEL.CATEGORY_IDS
    number = ids[label] if ids and None not in ids else label + 1
    return dict(item) | {"category_id": number, "category_name": cfg.MODEL.CLASS_NAMES[label]}


def _drawn(frame: Frame, objects: Sequence[Annotation], classes: Sequence[str]) -> Frame:
    return frame._replace(pixels=draw_quickly(frame.pixels, objects, classes))
