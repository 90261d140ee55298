"""The one trainer, for every task. Its step only steps, and its hooks do the rest."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing

from detectron2.engine import HookBase, TrainerBase

from ..data.loaders import TrainingSamples, build_loader
from ..data.records import Sample
from ..data.sampling import MicroBatches, SampleStream, Split
from ..errors import Diverged, InputError, capped
from ..signals import handling_signals
from .batch_statistics import renorm_layers, require_whole_sub_batches, share_statistics
from .devices import torch_settings
from .distributed import Comm
from .divergence import with_remedy
from .hooks.checkpoints import Checkpoints, FinalModel
from .hooks.interruptions import Interruptions
from .hooks.metrics import Metrics
from .hooks.monitor import Monitor
from .hooks.validation import Validation
from .job import Job
from .run_folder import RunFolder
from .step import TrainStep
from .step_log import NonFiniteLoss, StepLog


class Trainer(TrainerBase):
    """Takes a Job from its first step to model_final.pth. ``hooks`` run before a step is saved or scored."""

    def __init__(
        self, job: Job, folder: RunFolder, comm: Comm, hooks: Sequence[HookBase] = ()
    ) -> None:
        super().__init__()
        self.job, self.cfg, self.folder, self.comm = job, job.cfg, folder, comm
        require_whole_sub_batches(self.cfg, job.micro_batch)
        device = comm.device(self.cfg.MODEL.DEVICE)
        self.model = job.model.to(device).train()
        self.train_step = TrainStep(self.cfg, self.model, device, comm, job.lr_multiplier)
        self.optimizer = self.train_step.optimizer
        self.split = Split(
            self.cfg.SOLVER.IMS_PER_BATCH, job.micro_batch, comm.rank, comm.world_size
        )
        mapper = job.task.data.mapper(self.cfg, True, job.extra_augmentations, job.augmentations)
        self.samples = TrainingSamples(job.train.records, mapper)
        self.stream = SampleStream(job.repeats, self.cfg.SEED)
        self.renorm_layers = renorm_layers(self.model)
        self.step_log = StepLog()
        self.latest_batches: list[list[Sample]] = []
        self.steps_done: int = job.state.steps_done if job.state else 0
        if job.state is not None:
            self.train_step.load_state(job.state.optimizer, job.state.scaler)

        self.metrics, self.interruptions = Metrics(), Interruptions(job)
        self.checkpoints = Checkpoints(hooks)
        self.validation = Validation(job, folder, comm, self.stream.epoch_size)
        later = [
            Monitor(self.cfg.MONITOR.PERIOD),
            self.interruptions,
            self.checkpoints,
            self.validation,
        ]
        self.register_hooks([self.metrics, FinalModel(), *hooks, *later])

    def run(self) -> None:
        """Raises Stopped, after saving, on Ctrl-C or SIGTERM."""
        end = self.cfg.SOLVER.MAX_ITER
        if self.steps_done == end and self.comm.run_on_main(self.folder.final.exists):
            return
        self.batches = self.micro_batches(self.split, range(self.steps_done, end))
        try:
            with (
                torch_settings(self.cfg),
                closing(self.metrics),
                handling_signals(self.interruptions.note_signal),
            ):
                self.train(self.steps_done, end)
        except Diverged as error:
            raise (
                with_remedy(error, self.folder) if self.comm.is_main_process else error
            ) from None
        finally:
            del self.batches  # Ends the loader's workers.

    def run_step(self) -> None:
        began = time.perf_counter()
        self.latest_batches = [next(self.batches) for _ in self.split.starts]
        data_time = time.perf_counter() - began
        try:
            losses = self.train_step(self.iter, self.latest_batches)
        except NonFiniteLoss as error:
            if (
                not self.comm.is_main_process
            ):  # The first process is in the middle of the step, and will be ended.
                raise with_remedy(error, self.folder) from None
            if self.comm.world_size == 1:  # An earlier step may be the first that went wrong.
                self.metrics.read_losses()
            raise
        self.steps_done = self.iter + 1
        # Or a resumed run would go another way.
        share_statistics(self.renorm_layers, self.train_step.gradient_group)
        times = {"time": time.perf_counter() - began, "data_time": data_time}
        self.step_log.add(self.iter, losses, self.latest_batches, lr=self.train_step.rate, **times)

    def ends(self, period: int) -> bool:
        """Whether the steps that are done fill a whole number of these periods."""
        return period > 0 and self.steps_done % period == 0

    @property
    def finished(self) -> bool:
        return self.steps_done == self.cfg.SOLVER.MAX_ITER

    def micro_batches(self, split: Split, steps: range) -> Iterator[list[Sample]]:
        loading, records = self.cfg.DATALOADER, self.job.train.records
        grouped = self.job.task.data.sizes_vary and loading.ASPECT_RATIO_GROUPING
        ratios = [record["width"] / record["height"] for record in records] if grouped else None
        sampler = MicroBatches(self.stream, split, steps, ratios)
        for batch in build_loader(
            self.samples, sampler, loading.NUM_WORKERS, self.train_step.device
        ):
            for sample in batch:
                if "image" not in sample:
                    reasons = [f"{name} ({why})" for name, why in sample["failed"].items()]
                    raise InputError(f"No readable training file was found: {capped(reasons)}")
            yield batch
