"""Times our trainer and detectron2's DefaultTrainer, and their models' inference."""

import gc
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog
from detectron2.engine import DefaultTrainer, HookBase, hooks
from detectron2.utils.env import seed_all_rng
from torch import nn

from gn_plugins.engine.distributed import Comm
from gn_plugins.engine.job import Job
from gn_plugins.tasks.detection.mapper import DetectionMapper
from gn_plugins.workflows.request import Request
from gn_plugins.workflows.train import prepare_job
from gn_plugins.workflows.trainer import Trainer

from .models import FROZEN, STOCK, as_stock, tame_frozen_bn

CONFIG = "coco/d2_mask_rcnn_R_50_FPN_gn_3x.yaml"
# Random weights, which barely move, so that no variant diverges.
_UNTRAINED = [
    "MODEL.WEIGHTS=",
    "MODEL.BACKBONE.FREEZE_AT=0",
    "MODEL.PIXEL_STD=[57,57,57]",
    "SOLVER.BASE_LR=1e-6",
]
_DATASET = "benchmark_photos"
# The boxes of an image that pass the score threshold in inference.
_CANDIDATES = 300
PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Setting:
    photos: str
    batch: int
    # The dtype of autocast, or None for fp32.
    half: torch.dtype | None
    # The first quarter of these fills the loader's queue and is not timed.
    steps: int
    options: tuple[str, ...]


@dataclass
class Figures:
    """Images a second, and the peak of allocated memory in MB on a GPU."""

    training: float
    training_peak: float | None
    inference: float
    inference_peak: float | None


class _Clock(HookBase):
    def __init__(self, first: int) -> None:
        self.first = first

    def before_step(self) -> None:
        if self.trainer.iter == self.first:
            self.began = _start()

    def after_step(self) -> None:
        if self.trainer.iter + 1 == self.trainer.max_iter:
            self.seconds, self.peak = _stop(self.began)


class _StockTrainer(DefaultTrainer):
    """Without the final checkpoint and evaluation. detectron2 0.6 has no bf16 of its own."""

    def build_hooks(self) -> list[HookBase]:
        return [
            hooks.IterationTimer(),
            hooks.LRScheduler(),
            hooks.PeriodicWriter(self.build_writers()),
        ]

    @classmethod
    def build_model(cls, cfg: CfgNode) -> nn.Module:
        model = tame_frozen_bn(super().build_model(cfg))
        if cfg.MODEL.BF16:
            model.forward = torch.autocast(model.device.type, torch.bfloat16)(model.forward)
        return model


def measure(variant: str, setting: Setting) -> Figures:
    """Takes the same steps twice, and times them once cuDNN has planned their shapes."""
    for _ in range(2 if torch.cuda.is_available() else 1):
        trainer = job = None
        gc.collect()
        with tempfile.TemporaryDirectory() as folder:
            job, clock = _job(setting, Path(folder)), _Clock(setting.steps // 4)
            if variant in (FROZEN, STOCK):
                trainer = _stock_trainer(job, variant == FROZEN, setting.half)
            else:
                trainer = Trainer(job.cfg, job)
            trainer.register_hooks([clock])
            trainer.train()
    assert trainer is not None and job is not None
    model = trainer.model
    model.zero_grad()
    del trainer
    gc.collect()
    images = setting.batch * (setting.steps - clock.first)
    return Figures(images / clock.seconds, clock.peak, *_inference(model, job, setting))


def _job(setting: Setting, folder: Path) -> Job:
    options = [*_UNTRAINED, "SEED=0", f"SOLVER.MAX_ITER={setting.steps}", *setting.options]
    options += [f"SOLVER.{key}={setting.batch}" for key in ("IMS_PER_BATCH", "MICRO_BATCH")]
    options.append(f"SOLVER.AMP.ENABLED={setting.half is not None}")
    if setting.half is not None:
        options.append(f"SOLVER.AMP.DTYPE={str(setting.half).removeprefix('torch.')}")
    request = Request(CONFIG, options, train=setting.photos, out=str(folder))
    with ExitStack() as claims:
        return prepare_job(request, Comm(), claims)


def _stock_trainer(job: Job, frozen: bool, half: torch.dtype | None) -> DefaultTrainer:
    cfg = as_stock(job.cfg, frozen)
    cfg.DATASETS.TRAIN = (_DATASET,)
    cfg.SOLVER.AMP.ENABLED = half == torch.float16
    cfg.MODEL.BF16 = half == torch.bfloat16
    DatasetCatalog.pop(_DATASET, None)
    DatasetCatalog.register(_DATASET, lambda: job.train.records)
    seed_all_rng(0)
    return _StockTrainer(cfg)


@torch.no_grad()
def _inference(model: Any, job: Job, setting: Setting) -> tuple[float, float | None]:
    """From decoded photos on the host to masks at the photos' size, on the device."""
    mapper, size = DetectionMapper(job.cfg, False), setting.batch
    records = sorted(
        job.train.records[: size * setting.steps], key=lambda r: r["width"] / r["height"]
    )
    samples = [mapper(record) for record in records]
    batches = [
        samples[start : start + size] for start in range(0, len(samples) - size + 1, size)
    ] or [samples]

    def set_threshold(predictor: Any, _: Any, output: Any) -> None:
        scores = output[0].float().softmax(dim=1)[:, :-1].flatten()
        predictor.test_score_thresh = scores.topk(min(_CANDIDATES, len(scores))).values[-1].item()

    model.eval()
    with torch.autocast(model.device.type, setting.half, enabled=setting.half is not None):
        with model.roi_heads.box_predictor.register_forward_hook(set_threshold):
            model(samples[:1])
        for _ in range(2):
            began = _start()
            for batch in batches:
                model(batch)
            seconds, peak = _stop(began)
    return sum(map(len, batches)) / seconds, peak


def _start() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    return time.perf_counter()


def _stop(began: float) -> tuple[float, float | None]:
    if not torch.cuda.is_initialized():
        return time.perf_counter() - began, None
    torch.cuda.synchronize()
    return time.perf_counter() - began, torch.cuda.max_memory_allocated() / 2**20
