"""Scores a trained model, or a file of predictions."""

import logging
from pathlib import Path

from detectron2.config import CfgNode
from torch import nn

from ..data.dataset import Dataset
from ..data.sources import read_dataset
from ..errors import InputError
from ..evaluation.coco_results import read_results
from ..evaluation.coco_scores import coco_scores
from ..files import require_folder, write_json
from .datasets import check_files, open_dataset, open_validation, require_objects
from .distributed import World
from .inference import Evaluation, evaluate_model
from .request import Request
from .trained import Trained

logger = logging.getLogger(__name__)


def evaluate(request: Request, world: World) -> list[Evaluation]:
    cfg, model, datasets = world.from_main(lambda: _prepare(request))
    out = Path(cfg.OUTPUT_DIR).expanduser()
    evaluations = evaluate_model(cfg, model.to(world.device(cfg.MODEL.DEVICE)), datasets, world, out)
    logger.info(f"Wrote {out / 'results.json'}")
    return evaluations


def evaluate_predictions(predictions: Path, val: str, root: str, out: Path | None) -> Evaluation:
    """Scores a COCO results file. The images themselves are not needed."""
    dataset = read_dataset(val, root)
    if dataset.kind != "coco":
        raise InputError(f"--predictions scores detections, so {val} must be a COCO file.")
    dataset.findings.require_sound()
    require_objects(dataset)
    if out is not None and (out / "results.json").resolve() in (predictions.resolve(), Path(val).resolve()):
        raise InputError(
            f"{out / 'results.json'} is an input and would be overwritten. Choose another --out."
        )
    results = coco_scores(dataset, *read_results(predictions, dataset))
    if out is not None:
        write_json(out / "results.json", results, indent=2)
    return Evaluation(results, [])


def _prepare(request: Request) -> tuple[CfgNode, nn.Module, list[Dataset]]:
    trained = Trained.open(request)
    cfg = trained.cfg
    if not cfg.DATASETS.TEST:
        raise InputError("There is no data to evaluate on: give --val DATA.")
    classes = trained.class_names or trained.classes_for(open_dataset(cfg, cfg.DATASETS.TEST[0], None))
    datasets = [open_validation(cfg, source, classes) for source in cfg.DATASETS.TEST]
    model = trained.build(classes)
    for dataset in datasets:
        check_files(dataset, cfg.DATALOADER.SKIP_BAD)
    require_folder(Path(cfg.OUTPUT_DIR).expanduser())
    return cfg, model, datasets
