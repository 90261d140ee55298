"""The one trainer, for every task."""

import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from detectron2.engine import TrainerBase
from detectron2.utils.events import EventStorage
from fvcore.nn.precise_bn import get_bn_modules

from ..config import flatten
from ..data.loaders import TrainingSamples, build_loader
from ..data.sampling import MicroBatches, SampleStream, Split
from ..errors import Diverged, InputError, capped
from ..seeding import seeded
from ..weights.provenance import describe
from .batch_statistics import (
    recompute_statistics,
    renorm_layers,
    require_whole_sub_batches,
    restoring_statistics,
    share_statistics,
)
from .best_model import BestModel
from .devices import set_float32_precision
from .distributed import World
from .divergence import with_remedy
from .inference import evaluate_model
from .job import Job
from .median import EpochScores, scores_of
from .metrics import LOG_PERIOD, Recorder
from .monitoring import Monitor
from .run_folder import RunFolder
from .step import Stepper
from .step_log import NonFiniteLoss, StepLog
from .stopping import Stopped, StopRequest
from .tasks import Samples, headline, task_of

logger = logging.getLogger(__name__)

# More passes over a small dataset than this add nothing to BN's statistics.
_PRECISE_BN_PASSES = 4


class Trainer(TrainerBase):
    """Takes a Job from its first step to model_final.pth. detectron2's hooks can be registered on it."""

    def __init__(self, job: Job, folder: RunFolder, world: World) -> None:
        super().__init__()
        self.job, self.cfg, self.folder, self.world = job, job.cfg, folder, world
        require_whole_sub_batches(self.cfg, job.micro_batch)
        device = world.device(self.cfg.MODEL.DEVICE)
        torch.backends.cudnn.benchmark = self.cfg.CUDNN_BENCHMARK
        set_float32_precision(self.cfg)
        self.model = job.model.to(device).train()
        self.stepper = Stepper(self.cfg, self.model, device, world)
        self.optimizer = self.stepper.optimizer
        self.split = Split(self.cfg.SOLVER.IMS_PER_BATCH, job.micro_batch, world.rank, world.size)
        self.samples = TrainingSamples(job.train.records, task_of(self.cfg).mapper(self.cfg, True))
        self.stream = SampleStream(job.repeats, self.cfg.SEED)
        self.stop_request, self.step_log = StopRequest(), StepLog()
        self.renorm_layers = renorm_layers(self.model)
        self.epoch_scores = EpochScores(self.cfg, self.stream.epoch_size, job.state)

        state = job.state or {"steps_done": 0, "failed": {}}
        self.steps_done: int = state["steps_done"]
        self.best = BestModel(self.cfg, folder, world, job.validation[:1])
        self.files = job.files.state()
        self.failed: dict[str, str] = state["failed"]
        if job.state is not None:
            self.stepper.load_state_dict(job.state)
        self.register_hooks([Monitor(self.cfg.MONITOR.PERIOD)])

    def run(self) -> None:
        """Raises Stopped, after saving, on Ctrl-C or SIGTERM."""
        end = self.cfg.SOLVER.MAX_ITER
        if self.steps_done == end and self.world.from_main(self.folder.final.exists):
            return
        self.batches = self._micro_batches(self.split, range(self.steps_done, end))
        self.recorder = Recorder(self.folder, self.steps_done, end) if self.world.is_main else None
        try:
            with self.stop_request:
                # The checkpoint came before its step's validation, or is where a lengthened run had ended.
                if 0 < self.steps_done < end:
                    with EventStorage(self.steps_done - 1) as self.storage:
                        self._validate_if_due()
                self.train(self.steps_done, end)
                self._recompute_batch_statistics()
                self._save(self.folder.final)
        except Diverged as error:
            raise (with_remedy(error, self.folder) if self.world.is_main else error) from None
        finally:
            del self.batches  # Ends the loader's workers.
            if self.recorder is not None:
                self.recorder.close()
        if self.failed:
            logger.warning(f"{len(self.failed)} training files were unreadable: {capped([*self.failed])}")

    def run_step(self) -> None:
        began = time.perf_counter()
        micro_batches = [next(self.batches) for _ in self.split.starts]
        data_time = time.perf_counter() - began
        failed = {name: why for batch in micro_batches for s in batch for name, why in s["failed"].items()}
        try:
            losses = self.stepper(self.iter, micro_batches)
        except NonFiniteLoss as error:
            if not self.world.is_main:  # The first process is in the middle of the step, and will be ended.
                raise with_remedy(error, self.folder) from None
            if self.world.size == 1:
                self._log_steps()
            raise
        self.steps_done = self.iter + 1
        # Or a resumed run would go another way.
        share_statistics(self.renorm_layers, self.stepper.gradient_group)
        reports = self.world.all_gather((failed, self.stop_request.signal, self.step_log.overdue))
        times = {"time": time.perf_counter() - began, "data_time": data_time}
        self.step_log.add(self.iter, losses, micro_batches, lr=self.stepper.rate, **times)
        if self.recorder is not None:
            self.recorder.advance()
        failures, signals, overdue = zip(*reports, strict=True)
        stop_signal = max(signals)
        too_many_failed = self._count_failures({name: why for own in failures for name, why in own.items()})

        # The last step is followed by the final checkpoint and the final evaluation.
        unfinished = self.steps_done < self.max_iter
        validates = unfinished and (self._ends_eval_period() or self._ends_scored_epoch())
        stopping = too_many_failed or (stop_signal and unfinished)
        # A launcher kills soon after its SIGTERM, so a checkpoint goes before anything slow.
        slow_work = validates or (not unfinished and self._has_precise_bn())
        saves = stopping or slow_work or (unfinished and self._ends(self.cfg.SOLVER.CHECKPOINT_PERIOD))
        logs = self._ends(LOG_PERIOD) or self._ends(self.cfg.MONITOR.PERIOD) or any(overdue)
        if logs or saves or not unfinished:
            self._log_steps()
        if saves:
            self._save(self.folder.checkpoint(self.iter))
        if too_many_failed:
            raise InputError(
                f"{len(self.failed)} of {len(self.job.repeats)} training files are unreadable, more than "
                f"DATALOADER.MAX_BAD_SHARE: {capped([*self.failed])}. "
                "Mend them and add --resume, or add --resume --skip-bad."
            )
        if stopping:
            raise Stopped(
                stop_signal, f"Stopped and saved after {self.steps_done} steps. Add --resume to go on."
            )
        if validates:
            self._validate_if_due()
        if self.recorder is not None and (validates or self._ends(LOG_PERIOD) or not unfinished):
            self.recorder.write_board()

    def _ends(self, period: int) -> bool:
        return period > 0 and self.steps_done % period == 0

    def _ends_eval_period(self) -> bool:
        return bool(self.job.validation) and self._ends(self.cfg.TEST.EVAL_PERIOD)

    def _log_steps(self) -> None:
        """Reads the steps since the last call. Nothing is saved or scored past a loss that is not finite."""
        self.steps_done -= len(self.step_log)  # The weights have stood still since any such loss.
        for step, values in self.step_log.read(self.world):
            self.storage.iter, self.steps_done = step, step + 1
            self.storage.put_scalars(**values)
            if self.recorder is not None:
                self.recorder.record(step, values)

    def _micro_batches(self, split: Split, steps: range) -> Iterator[Samples]:
        grouped = self.job.train.kind == "coco" and self.cfg.DATALOADER.ASPECT_RATIO_GROUPING
        ratios = (
            [record["width"] / record["height"] for record in self.job.train.records] if grouped else None
        )
        sampler = MicroBatches(self.stream, split, steps, ratios)
        for batch in build_loader(
            self.samples, sampler, self.cfg.DATALOADER.NUM_WORKERS, self.stepper.device
        ):
            for sample in batch:
                if "image" not in sample:
                    reasons = [f"{name} ({why})" for name, why in sample["failed"].items()]
                    raise InputError(f"No readable training file was found: {capped(reasons)}")
            yield batch

    def _count_failures(self, failed: dict[str, str]) -> bool:
        """Whether newly failed files take the count past the allowed share. One file never does."""
        new = sorted(failed.keys() - self.failed.keys())
        for name in new:
            logger.warning(f"Passing over {name}: {failed[name]}")
        self.failed |= failed
        allowed = max(self.cfg.DATALOADER.MAX_BAD_SHARE * len(self.job.repeats), 1)
        return bool(new) and len(self.failed) > allowed and not self.cfg.DATALOADER.SKIP_BAD

    def _ends_scored_epoch(self) -> bool:
        return bool(self.job.validation) and self.epoch_scores.lacks(self.steps_done)

    def _validate_if_due(self) -> None:
        """The first validation set's scores are logged. The others count only towards their medians."""
        periodic, for_median = self._ends_eval_period(), self._ends_scored_epoch()
        if not (periodic or for_median):
            return
        datasets = self.job.validation if for_median else self.job.validation[:1]
        with restoring_statistics(self.renorm_layers):
            self._recompute_batch_statistics()
            evaluations = evaluate_model(self.cfg, self.model, datasets, self.world)
            results = evaluations[0].results
            if periodic:
                self.best.offer(self.model, results, self.weights)
        if for_median:
            self.epoch_scores.add(self.steps_done, evaluations)
        kind = "training" if "seen_in_training" in results else "validation"
        logger.info(f"Step {self.steps_done}: {kind} score {headline(results) or 0:.1f}")
        scores = {
            f"{kind}/{name}": score for kind, own in scores_of(results).items() for name, score in own.items()
        }
        self.storage.put_scalars(**scores, smoothing_hint=False)
        if self.recorder is not None:
            self.recorder.add_scores(self.steps_done - 1, scores)

    def _has_precise_bn(self) -> bool:
        return self.cfg.TEST.PRECISE_BN.ENABLED and bool(get_bn_modules(self.model))

    def _recompute_batch_statistics(self) -> None:
        """Running averages lag behind the weights. Every process takes the same batches, so all agree."""
        if not self._has_precise_bn():
            share_statistics(get_bn_modules(self.model), self.stepper.gradient_group)
            return
        size = self.job.micro_batch
        count = min(
            self.cfg.TEST.PRECISE_BN.NUM_ITER, math.ceil(_PRECISE_BN_PASSES * len(self.job.repeats) / size)
        )
        with seeded(self.cfg.SEED, self.stepper.device):
            recompute_statistics(self.model, self._micro_batches(Split(size, size), range(count)), count)

    def weights(self) -> dict[str, Any]:
        tensors = self.model.state_dict()
        for name, tensor in tensors.items():
            tensors[name] = tensor.cpu()
            if not tensors[name].isfinite().all():
                raise Diverged(f"{name} is not finite after step {self.steps_done - 1}, so it was not saved.")
        return {"model": tensors, "gn_plugins": describe(self.cfg, self.model), "files": self.files}

    def _save(self, path: Path) -> None:
        def write() -> None:
            assert self.recorder is not None
            self.recorder.sync()
            state = self.stepper.state_dict() | {
                "steps_done": self.steps_done,
                "epoch_scores": self.epoch_scores.by_step,
                "failed": self.failed,
                "settings": flatten(self.cfg),
            }
            self.folder.save(path, self.weights() | {"trainer": state})
            self.folder.prune(self.cfg.SOLVER.KEEP_CHECKPOINTS)

        self.world.from_main(write)  # The others wait, so that none exits and ends the save.
