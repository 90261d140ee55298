"""Follows the videos among predict's inputs through time."""

import logging
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import torch

from ..data.records import Record
from ..engine.devices import torch_settings
from ..errors import UnreadableFile
from ..tasks import task_of
from .predictor import Predictor

logger = logging.getLogger(__name__)


def watch_videos(
    predictor: Predictor, videos: Sequence[Record], out: Path, threshold: float
) -> list[tuple[str, str]]:
    """Returns the videos that failed, with reasons. No earlier output is replaced."""
    cfg, task, failed = predictor.cfg, task_of(predictor.cfg), []
    for video in videos:
        stems = (Path(video["file_name"]).stem + f"_{number}" * (number > 1) for number in count(1))
        choices = ([out / f"{stem}{ending}" for ending in task.video_outputs] for stem in stems)
        outputs = next(own for own in choices if not any(path.exists() for path in own))
        try:
            with torch_settings(cfg), torch.no_grad():
                summary = task.watch(cfg, predictor.model, video["file_name"], outputs, threshold)
        except UnreadableFile as error:
            failed.append((video["name"], error.reason))
        else:
            logger.info(f"{video['name']}: {summary}. Wrote {' and '.join(map(str, outputs))}.")
    return failed
