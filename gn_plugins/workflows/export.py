"""Exports a run, and keeps the files only if they reproduce it on real inputs."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np
from detectron2.config import CfgNode
from PIL import Image

from ..config import Changes
from ..data.image import read_picture
from ..data.video.clips import probe_video, read_clips
from ..errors import InputError, UnreadableFile
from ..export import FORMATS, Subject
from ..export.check import compare, outputs_of
from ..files import require_folder, staging
from ..tasks import Results, task_of
from .datasets import open_dataset
from .inputs import gather_inputs
from .predictor import Predictor
from .request import Request
from .trained_weights import TrainedWeights
from .training_files import TrainingFiles

logger = logging.getLogger(__name__)

# The first file is checked as it is. Each further one is cut to this share of its width and then scaled.
_VARIANTS = ((1.0, 1.0), (0.6, 1.0), (1.0, 0.7), (0.9, 1.3))
_LONGEST_SIDE, _MOST_FRAMES = 1600, 150


def export(
    request: Request, name: str, out: Path, threshold: float | None, check_on: str | None
) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Choose another --out.")
    trained = TrainedWeights.open(request)
    settings = trained.settings.changed(_changes(trained, name, threshold))
    run = Predictor(settings, trained.weights, trained.classes_for(None))
    inputs = _real_inputs(run.cfg, check_on, request.root or "", out)
    files = TrainingFiles.of(trained.weights.files)
    subject = Subject(
        run.cfg,
        run.model,
        out.absolute(),
        inputs[0],
        cast(Results, trained.results()),
        trained.best_threshold(),
        tile=(trained.weights.config or {}).get("INPUT.TILE", 0),
        trained_on=list(files.contents) if files else [],
    )
    require_folder(out.parent)
    with staging(out) as folder:
        folder.mkdir()
        runner = FORMATS[name](subject, folder)
        got = runner(inputs) if runner else _outputs(_reopened(folder), inputs)
        finding = compare(_outputs(run, inputs), got)
    sizes = ", ".join(f"{pixels.shape[-2]}x{pixels.shape[-3]}" for pixels in inputs)
    logger.info(f"Checked against the run at {sizes}: {finding}.")
    logger.info(f"Wrote {', '.join(str(path) for path in sorted(out.iterdir()))}")


def _changes(trained: TrainedWeights, name: str, threshold: float | None) -> Changes:
    cfg = trained.settings.cfg
    if name != "hub" and cfg.INPUT.TILE:
        raise InputError(
            f"This run works on tiles of {cfg.INPUT.TILE} pixels, but this format does no tiling. To export "
            "the model and cut the tiles yourself, add: INPUT.TILE 0"
        )
    if name != "hub" and cfg.TEST.AUG.ENABLED:
        raise InputError("This format has no test-time augmentation. Add: TEST.AUG.ENABLED False")
    keys = task_of(cfg).threshold_keys(cfg)
    if threshold is not None and not keys:
        raise InputError("--threshold is for detectors. Leave it out.")
    # A GPU's faster arithmetic would blur the comparison.
    changes: Changes = {"MODEL.DEVICE": "cpu"}
    if name in (
        "onnx",
        "torch",
    ):  # This way takes equal proposals in their order, as the graphs do.
        changes["MODEL.GN.BATCHING"] = "together"
    return changes | ({} if threshold is None else dict.fromkeys(keys, threshold))


def _reopened(folder: Path) -> Predictor:
    trained = TrainedWeights.open(Request(str(folder), ["MODEL.DEVICE", "cpu"]))
    return Predictor(trained.settings, trained.weights, trained.classes_for(None))


def _outputs(predictor: Predictor, inputs: list[np.ndarray]) -> list[Any]:
    return [outputs_of(predictor(pixels)) for pixels in inputs]


def _real_inputs(cfg: CfgNode, check_on: str | None, root: str, out: Path) -> list[np.ndarray]:
    """RGB images or videos of several sizes, from the user's files or else from the run's own data."""
    task, records = task_of(cfg), []
    if check_on is not None:
        records = gather_inputs([check_on], task, root, out).records
    for source in () if check_on else (*cfg.DATASETS.TEST, *cfg.DATASETS.TRAIN):
        with suppress(InputError):
            records = records or task.learnable(open_dataset(cfg, source, None).records)
    spread = records[:: max(len(records) // len(_VARIANTS), 1)]
    files = list(islice(_decoded(cfg, [record["file_name"] for record in spread]), len(_VARIANTS)))
    if not files:
        raise InputError(
            f"The export is checked on real {task.files_name}, but found none. Give some with --check-on."
        )
    varied = [
        [_varied(frame, *own) for frame in files[place % len(files)]]
        for place, own in enumerate(_VARIANTS)
    ]
    return [np.stack(frames) if task.kind == "video" else frames[0] for frames in varied]


def _decoded(cfg: CfgNode, paths: list[str]) -> Iterator[list[Image.Image]]:
    for path in paths:
        with suppress(UnreadableFile):
            if task_of(cfg).kind != "video":
                yield [read_picture(path, None, cfg.INPUT.VALUE_RANGE)]
                continue
            video = probe_video(path)
            side = min(video.height, video.width, 2 * cfg.INPUT.MIN_SIZE_TEST)
            clip = read_clips(path, min(video.frames, _MOST_FRAMES), 1, 1, short_side=side)[0]
            yield [Image.fromarray(frame) for frame in clip.permute(1, 2, 3, 0).numpy()]


def _varied(picture: Image.Image, share: float, scale: float) -> np.ndarray:
    margin, scale = (
        round(picture.width * (1 - share) / 2),
        scale * min(_LONGEST_SIDE / max(picture.size), 1),
    )
    picture = picture.crop((margin, 0, picture.width - margin, picture.height))
    return np.array(
        picture.resize(
            (max(round(picture.width * scale), 1), max(round(picture.height * scale), 1))
        )
    )
