"""Exports a run, and keeps the files only if they reproduce it on real inputs."""

import logging
import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import cast

import numpy as np
from detectron2.config import CfgNode
from PIL import Image

from ..config import Values
from ..data.dataset import Dataset
from ..data.records import Record
from ..data.sources import read_dataset
from ..errors import InputError, UnreadableFile
from ..export import FORMATS, Subject
from ..export.check import compare, outputs_of
from ..export.subject import Outputs
from ..files import require_folder, staging
from ..tasks import Results, task_of
from .inputs import check_files, read_validation_set, validation_names
from .predictor import Predictor, TrainedModel
from .request import Request
from .unlabelled import read_unlabelled
from .upgrade import files_seen_by

logger = logging.getLogger(__name__)

# The inputs of the check: the share of its width that a file is cut to, and its scale after that.
_VARIANTS = ((1.0, 1.0), (0.6, 1.0), (1.0, 0.7), (0.9, 1.3))
_LONGEST_SIDE = 1600
_FILES_TO_CALIBRATE = 32
_FILES_TO_SCORE = 1000


def export(
    request: Request,
    name: str,
    out: Path,
    threshold: float | None,
    check_on: str | None,
    precision: str = "fp32",
) -> None:
    """Exports a model.

    Args:
        request: Names the model.
        name: The format, one of ``FORMATS``.
        out: A new or empty folder.
        threshold: The lowest score of a detection, if not the config's.
        check_on: The files to check the export on, if not the run's own.
        precision: That of an ONNX file's convolutions: "fp32", "fp16" or "int8".
    """
    if precision != "fp32" and name != "onnx":
        raise InputError("--precision is for --format onnx. Leave it out.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Choose another --out.")
    trained = TrainedModel.open(request)
    weights = trained.weights
    trained.settings = trained.settings.changed(_values(trained.settings.cfg, name, threshold))
    run = trained.predictor()
    scored = None if precision == "fp32" else _labelled_data(trained, request, check_on)
    if check_on is None:
        records = _own_records(run.cfg)
    elif scored is not None:
        records = scored.records
    else:
        records = read_unlabelled([check_on], task_of(run.cfg), request.root or "").records
    files = _read_some(run.cfg, records, len(_VARIANTS) if scored is None else _FILES_TO_CALIBRATE)
    inputs = [_varied(pixels, *variant) for pixels, variant in zip(cycle(files), _VARIANTS)]
    subject = Subject(
        run.cfg,
        run.model,
        out.absolute(),
        inputs[0],
        cast(Results, trained.results()),
        trained.best_threshold(),
        tile=(weights.config or {}).get("INPUT.TILE", 0),
        trained_on=sorted(weights.files.contents) if weights.files else [],
    )
    require_folder(out.parent)
    with staging(out) as folder:
        folder.mkdir()
        runner = FORMATS[name](subject, folder)
        if runner is None:  # The plugin itself runs this format.
            reopened = TrainedModel.open(Request(str(folder), overrides={"MODEL.DEVICE": "cpu"}))
            exported = _outputs(reopened.predictor(), inputs)
        else:
            exported = runner(inputs)
        finding = compare(_outputs(run, inputs), exported)
        sizes = ", ".join(f"{pixels.shape[-2]}x{pixels.shape[-3]}" for pixels in inputs)
        logger.info(f"Checked against the run in fp32 at {sizes}: {finding}.")
        if scored is not None:
            from ..export.precision import compare_scores, lower_precision  # They need ONNX.

            lower_precision(folder / "model.onnx", precision, files)
            compare_scores(run.cfg, partial(_outputs, run), folder / "model.onnx", scored)
    logger.info(f"Wrote {', '.join(str(path) for path in sorted(out.iterdir()))}")


def _values(cfg: CfgNode, name: str, threshold: float | None) -> Values:
    if name != "hub" and cfg.INPUT.TILE:
        raise InputError(
            f"This run works on tiles of {cfg.INPUT.TILE} pixels, but this format does no tiling. "
            "To export the model and cut the tiles yourself, add: INPUT.TILE 0"
        )
    if name != "hub" and cfg.TEST.AUG.ENABLED:
        raise InputError("This format has no test-time augmentation. Add: TEST.AUG.ENABLED False")
    # A GPU's faster arithmetic would blur the comparison.
    values: Values = {"MODEL.DEVICE": "cpu"}
    if name != "hub":
        values["TEST.MIXED_PRECISION"] = False
    if name in ("onnx", "torch"):  # This takes equal proposals in their order, as the graphs do.
        values["MODEL.GN.BATCHING"] = "together"
    if threshold is not None:
        keys = task_of(cfg).inference.threshold_keys(cfg)
        if not keys:
            raise InputError("--threshold is for detectors. Leave it out.")
        values |= dict.fromkeys(keys, threshold)
    return values


def _outputs(predictor: Predictor, inputs: list[np.ndarray]) -> list[Outputs]:
    return [outputs_of(predictor(pixels)) for pixels in inputs]


def _own_records(cfg: CfgNode) -> list[Record]:
    """Returns the labelled files of the first of the run's datasets that can still be read."""
    data = task_of(cfg).data
    for name in (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST):
        with suppress(InputError):
            dataset = data.accept(cfg, read_dataset(name, cfg.DATASETS.ROOT))
            if records := data.with_labels(dataset.records):
                return records
    return []


def _labelled_data(trained: TrainedModel, request: Request, check_on: str | None) -> Dataset:
    """Returns the data on which a lower precision is scored."""
    settings = trained.settings
    names = [check_on] if check_on else validation_names(settings.cfg)
    no_labels = InputError("--precision is checked on labelled data. Give some with --check-on.")
    if not names:
        raise no_labels
    held_out = files_seen_by(trained).held_out
    request = replace(request, val=check_on)
    classes = trained.classes_for(None)
    dataset = read_validation_set(request, settings, names[0], classes, held_out)
    if not dataset.is_scored:
        raise no_labels
    dataset.records = dataset.records[:: math.ceil(len(dataset.records) / _FILES_TO_SCORE) or 1]
    check_files(task_of(settings.cfg), dataset, request.skip_bad)
    return dataset


def _read_some(cfg: CfgNode, records: list[Record], count: int) -> list[np.ndarray]:
    """Returns up to ``count`` RGB uint8 images or videos, from all over ``records``."""
    data = task_of(cfg).data
    files = []
    for record in records[:: max(len(records) // count, 1)]:
        with suppress(UnreadableFile):
            files.append(data.read_pixels(cfg, record["file_name"]))
        if len(files) == count:
            break
    if not files:
        raise InputError(
            f"The export is checked on real {data.files_name}, but found none. "
            "Give some with --check-on."
        )
    return files


def _varied(pixels: np.ndarray, share: float, scale: float) -> np.ndarray:
    if pixels.ndim == 4:
        return np.stack([_varied(frame, share, scale) for frame in pixels])
    height, width = pixels.shape[:2]
    margin = round(width * (1 - share) / 2)
    scale *= min(_LONGEST_SIDE / max(height, width), 1)
    picture = Image.fromarray(pixels[:, margin : width - margin])
    size = (max(round(picture.width * scale), 1), max(round(height * scale), 1))
    return np.array(picture.resize(size))
