"""Runs a detector on each frame of a video."""

import json
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode
from PIL import Image
from torch import nn

from ...data.records import Annotation, Json, Record
from ...data.video.stream import Frame, FrameReader, writing_video
from ...files import replacing
from ...progress import progress
from ..base import VideoAnnotator, inference_batch_size
from .objects import count_classes, in_words, objects_among
from .pictures import draw_on


class DetectionVideo(VideoAnnotator):
    """Writes the video with its objects drawn, and a line of JSON for each frame."""

    endings = ("_pred.mp4", "_pred.jsonl")

    def annotate(
        self, cfg: CfgNode, model: nn.Module, path: str, outputs: Sequence[Path], threshold: float
    ) -> str:
        reader = FrameReader(path)
        mapper = self.task.data.mapper(cfg, False)
        classes = cfg.MODEL.CLASS_NAMES
        batch_size = inference_batch_size(cfg, model)
        frames = iter(progress(reader, Path(path).name, unit="frame"))
        num_frames = 0
        most = Counter[int]()
        with writing_video(outputs[0], reader) as add_frame, replacing(outputs[1]) as lines:
            while batch := list(islice(frames, batch_size)):
                pictures = [Image.fromarray(frame.pixels) for frame in batch]
                samples = [mapper(Record(file_name=path, picture=picture)) for picture in pictures]
                predictions = self.task.inference.predict(cfg, model, samples)
                for frame, found in zip(batch, predictions, strict=True):
                    objects = objects_among(found, threshold)
                    line = {
                        "frame": num_frames,
                        "seconds": round(frame.seconds, 6),
                        "detections": [_as_entry(cfg, item) for item in objects],
                    }
                    lines.write(json.dumps(line).encode() + b"\n")
                    add_frame(partial(_draw_frame, frame, objects, classes))
                    most |= count_classes(objects)
                    num_frames += 1
        if not most:
            return f"{num_frames} frames; nothing scores {threshold:g} or more"
        return f"{num_frames} frames; at most {in_words(most, classes)} at a time"


def _as_entry(cfg: CfgNode, item: Annotation) -> Json:
    label = item["category_id"]
    ids = cfg.MODEL.CATEGORY_IDS
    category_id = ids[label] if ids and None not in ids else label + 1
    return {**item, "category_id": category_id, "category_name": cfg.MODEL.CLASS_NAMES[label]}


def _draw_frame(frame: Frame, objects: Sequence[Annotation], classes: Sequence[str]) -> Frame:
    picture = Image.fromarray(frame.pixels)
    draw_on(picture, objects, classes, frame.pixels.shape[:2])
    return frame._replace(pixels=np.asarray(picture))
