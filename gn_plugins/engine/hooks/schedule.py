"""Sets the learning rates of each step."""

from detectron2.engine import hooks
from detectron2.solver import LRMultiplier

from ...files import Json


class Schedule(hooks.LRScheduler):
    """detectron2's hook. Its own schedules are read at the run's position, and have no state.

    So a resume may change the rate or the length, and a run may follow the clock.
    """

    def before_step(self) -> None:
        trainer = self.trainer
        scheduler = self.scheduler
        if isinstance(scheduler, LRMultiplier):
            pace = trainer.job.pace
            scheduler.last_epoch = trainer.iter
            if pace:
                scheduler.last_epoch = pace.progress * trainer.cfg.SOLVER.MAX_ITER
            rates = scheduler.get_lr()
        else:
            rates = scheduler.get_last_lr()  # A resume does not load the optimizer's own.
        for group, rate in zip(trainer.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        trainer.storage.put_scalar("lr", rates[0], smoothing_hint=False)

    def after_step(self) -> None:
        if not isinstance(self.scheduler, LRMultiplier):
            self.scheduler.step()

    def state_dict(self) -> Json:
        return {} if isinstance(self.scheduler, LRMultiplier) else self.scheduler.state_dict()

    def load_state_dict(self, state: Json) -> None:
        self.scheduler.load_state_dict(state)
