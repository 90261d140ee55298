"""Sets the learning rates of each step."""

from typing import Any

from detectron2.engine import hooks
from detectron2.solver import LRMultiplier
from torch.optim import Optimizer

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
        rates = set_rates(trainer.optimizer, scheduler)
        trainer.storage.put_scalar("lr", rates[0], smoothing_hint=False)

    def after_step(self) -> None:
        if not isinstance(self.scheduler, LRMultiplier):
            self.scheduler.step()

    def state_dict(self) -> Json:
        return {} if isinstance(self.scheduler, LRMultiplier) else self.scheduler.state_dict()

    def load_state_dict(self, state: Json) -> None:
        self.scheduler.load_state_dict(state)


def set_rates(optimizer: Optimizer, scheduler: Any) -> list[float]:
    """Gives the optimizer the scheduler's present rates. A resume does not load its own."""
    rates = scheduler.get_lr() if isinstance(scheduler, LRMultiplier) else scheduler.get_last_lr()
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
    return rates
