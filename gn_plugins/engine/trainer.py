"""The one trainer, for every task. Its step only steps, and its hooks do the rest."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing

from detectron2.engine import HookBase, TrainerBase
from detectron2.utils.events import EventStorage
from fvcore.nn.precise_bn import get_bn_modules

from ..data.loaders import TrainingSamples, build_loader
from ..data.records import Sample
from ..data.sampling import MicroBatches, SampleStream, Split
from ..errors import Diverged, InputError, capped
from ..layers.batch_norm import BatchRenorm
from ..signals import handling_signals
from .batch_statistics import require_whole_sub_batches, share_statistics
from .devices import torch_settings
from .distributed import Comm
from .hooks.checkpoints import Checkpoints, FinalModel
from .hooks.clock import Clock
from .hooks.data_wait import DataWait
from .hooks.interruptions import Interruptions
from .hooks.metrics import Metrics, StepMetrics
from .hooks.monitor import Monitor
from .hooks.validation import Validation
from .job import Job
from .run_folder import RunFolder
from .step import TrainStep

logger = logging.getLogger(__name__)


class Trainer(TrainerBase):
    """Takes a job from its first step, or from its checkpoint, to model_final.pth.

    Args:
        job: What to train, and on which data.
        folder: Where the run is written.
        comm: This process's place in the run.
        hooks: The user's hooks, which run before a step is saved or scored.

    Attributes:
        max_iter: The run's length. With --minutes it is an estimate until the last step.
        steps_done: The number of optimizer steps so far, also before a resume.
        renorm_layers: The layers whose running statistics take part in training.
        latest_batches: This process's micro-batches of the latest step.
    """

    def __init__(
        self, job: Job, folder: RunFolder, comm: Comm, hooks: Sequence[HookBase] = ()
    ) -> None:
        super().__init__()
        self.job = job
        self.cfg = cfg = job.cfg
        self.folder = folder
        self.comm = comm
        require_whole_sub_batches(cfg, job.micro_batch)
        self.device = comm.device(cfg.MODEL.DEVICE)
        self.model = job.model.to(self.device).train()
        self.renorm_layers = [
            bn for bn in get_bn_modules(self.model) if isinstance(bn, BatchRenorm)
        ]
        self.train_step = TrainStep(cfg, self.model, self.device, comm, job.lr_multiplier)
        self.optimizer = self.train_step.optimizer
        self.max_iter = cfg.SOLVER.MAX_ITER
        self.steps_done = 0
        if job.state:
            self.steps_done = job.state.steps_done
            self.train_step.load_state(job.state.optimizer, job.state.scaler)
        if job.pace:
            self.max_iter = self.steps_done + max(job.pace.steps_left(), 1)

        mapper = job.task.data.mapper(cfg, True, job.extra_augmentations, job.augmentations)
        self.samples = TrainingSamples(job.train.records, mapper)
        self.stream = SampleStream(job.repeats, cfg.SEED)
        self.split = Split(cfg.SOLVER.IMS_PER_BATCH, job.micro_batch, comm.rank, comm.world_size)
        self.latest_batches: list[list[Sample]] = []

        self.metrics = Metrics()
        self.interruptions = Interruptions(job)
        self.checkpoints = Checkpoints(hooks)
        self.validation = Validation(job, self.stream.epoch_size)
        self.register_hooks(
            [
                job.pace and Clock(job.pace),
                DataWait(),
                self.metrics,
                FinalModel(),
                *hooks,
                Monitor(cfg.MONITOR.PERIOD),
                self.interruptions,
                self.checkpoints,
                self.validation,
            ]
        )

    @property
    def finished(self) -> bool:
        return self.steps_done == self.max_iter

    def at_end_of(self, period: int) -> bool:
        """Whether the steps done are a multiple of ``period``. They never are of 0."""
        return period > 0 and self.steps_done % period == 0

    def run(self) -> None:
        """Takes the steps that are left. Raises ``Stopped``, after saving, on Ctrl-C or SIGTERM."""
        if self.finished and self.comm.run_on_main(self.folder.final.exists):
            return
        end = sys.maxsize if self.job.pace else self.max_iter
        self.batches = self.micro_batches(self.split, range(self.steps_done, end))
        try:
            with (
                torch_settings(self.cfg),
                closing(self.metrics),
                handling_signals(self.interruptions.note_signal),
                EventStorage(self.steps_done) as self.storage,
            ):
                self._train_until_finished()
        except Diverged as error:
            if self.comm.is_main_process:
                raise self.folder.set_aside_diverged(error) from None
            raise
        finally:
            del self.batches  # Ends the loader's workers.

    def _train_until_finished(self) -> None:
        """``TrainerBase.train``, for a length that may change."""
        self.iter = self.start_iter = self.steps_done
        try:
            self.before_train()
            while not self.finished:
                self.before_step()
                self.run_step()
                self.after_step()
                self.iter += 1
        except Exception:
            logger.debug(f"Step {self.iter} has failed.", exc_info=True)  # For log.txt.
            raise
        finally:
            self.after_train()

    def run_step(self) -> None:
        start = time.perf_counter()
        self.latest_batches = [next(self.batches) for _ in self.split.starts]
        data_time = time.perf_counter() - start
        position: float = self.iter
        if self.job.pace:
            position = self.job.pace.progress * self.cfg.SOLVER.MAX_ITER
        self.train_step.set_rates(position)
        try:
            losses = self.train_step(self.iter, self.latest_batches)
        except Diverged as error:
            # The main process is in the middle of the step, and will be ended.
            if not self.comm.is_main_process:
                raise self.folder.set_aside_diverged(error) from None
            if self.comm.world_size == 1:  # An earlier step may be the first that went wrong.
                self.metrics.read_losses()
            raise
        self.steps_done = self.iter + 1
        # Or a resumed run would go another way.
        share_statistics(self.renorm_layers, self.train_step.gradient_group)
        scalars = {
            "lr": self.optimizer.param_groups[0]["lr"],
            "time": time.perf_counter() - start,
            "data_time": data_time,
        }
        names = [[sample["name"] for sample in batch] for batch in self.latest_batches]
        self.metrics.unread.append(StepMetrics(losses, names, scalars))

    def micro_batches(self, split: Split, steps: Sequence[int]) -> Iterator[list[Sample]]:
        """Loads training data.

        Args:
            split: Which micro-batches of each global batch this process takes.
            steps: The steps whose micro-batches to yield, in their order.
        """
        options = self.cfg.DATALOADER
        ratios = None
        if self.job.task.data.sizes_vary and options.ASPECT_RATIO_GROUPING:
            ratios = [record["width"] / record["height"] for record in self.job.train.records]
        sampler = MicroBatches(self.stream, split, steps, ratios)
        for batch in build_loader(self.samples, sampler, options.NUM_WORKERS, self.device):
            for sample in batch:
                if "image" not in sample:
                    reasons = [f"{name} ({why})" for name, why in sample["failed"].items()]
                    raise InputError(f"No readable training file was found: {capped(reasons)}")
            yield batch
