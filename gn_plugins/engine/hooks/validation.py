"""Scores the model during a run, for its curves, model_best.pth and the median of its last epochs."""

import logging
import math

from detectron2.engine import HookBase
from detectron2.utils.events import EventStorage, get_event_storage
from fvcore.nn.precise_bn import get_bn_modules

from ...data.sampling import Split
from ...seeding import seeded
from ..batch_statistics import (
    has_precise_bn,
    recompute_statistics,
    restoring_statistics,
    share_statistics,
)
from ..best_model import BestModel
from ..distributed import Comm
from ..inference import Evaluation, evaluate_model
from ..job import Job
from ..median import EpochScores
from ..run_folder import RunFolder

logger = logging.getLogger(__name__)

# More passes over a small dataset than this add nothing to BN's statistics.
_PRECISE_BN_PASSES = 4


class Validation(HookBase):
    def __init__(self, job: Job, folder: RunFolder, comm: Comm, epoch_size: int) -> None:
        self.job = job
        self.epoch_scores = EpochScores(job.cfg, epoch_size, job.state)
        self.best = BestModel(job.cfg, folder, comm, job.validation[:1])

    def before_train(self) -> None:
        # The checkpoint came before its step's validation, or is where a lengthened run had ended.
        if self.trainer.steps_done:
            with EventStorage(self.trainer.steps_done - 1):
                self.after_step()

    def after_step(self) -> None:
        """The first validation set's scores are logged. The others count only towards their medians."""
        trainer, job, step = self.trainer, self.job, self.trainer.steps_done
        periodic, for_median = trainer.ends(job.cfg.TEST.EVAL_PERIOD), self.epoch_scores.lacks(step)
        if trainer.finished or not job.validation or not (periodic or for_median):
            return
        trainer.checkpoints.save()
        datasets = job.validation if for_median else job.validation[:1]
        with restoring_statistics(trainer.renorm_layers):
            self.settle_statistics()
            evaluations = evaluate_model(job.cfg, job.model, datasets, trainer.comm)
            results = evaluations[0].results
            if periodic:
                self.best.offer(job.model, results, trainer.checkpoints.without_state)
        if for_median:
            self.epoch_scores.add(step, evaluations)
        kind = "training" if "seen_in_training" in results else "validation"
        logger.info(f"Step {step}: {kind} score {job.task.headline(results) or 0:.1f}")
        scores = _curve_points(evaluations[0])
        get_event_storage().put_scalars(**scores, smoothing_hint=False)
        trainer.metrics.add_scores(step - 1, scores)

    def evaluate_final_model(self) -> list[Evaluation]:
        """Scores the model after the training loop. With TEST.KEEP_BEST, an earlier one may win."""
        trainer = self.trainer
        job = self.job
        evaluations = evaluate_model(job.cfg, job.model, job.validation, trainer.comm)
        if not evaluations:
            return []
        # A finished run that is opened again may hold its best model in place of its last.
        state = job.state
        if state is None or state.last_model is None or state.steps_done < trainer.steps_done:
            trainer.metrics.add_last_scores(_curve_points(evaluations[0]))
        results = evaluations[0].results
        if job.cfg.TEST.EVAL_PERIOD or self.best.exists():
            self.best.offer(job.model, results, trainer.checkpoints.without_state)
        if job.cfg.TEST.KEEP_BEST and self.best.hand_back(job.model, results):
            evaluations = evaluate_model(job.cfg, job.model, job.validation, trainer.comm)
        if job.cfg.TEST.MEDIAN_EPOCHS:
            self.epoch_scores.add_medians(evaluations)
        return evaluations

    def settle_statistics(self) -> None:
        """Running averages lag behind the weights. Every process takes the same batches, so all agree."""
        trainer, job, size = self.trainer, self.job, self.job.micro_batch
        if not has_precise_bn(job.cfg, job.model):
            share_statistics(get_bn_modules(job.model), trainer.train_step.gradient_group)
            return
        count = min(
            job.cfg.TEST.PRECISE_BN.NUM_ITER,
            math.ceil(_PRECISE_BN_PASSES * len(job.repeats) / size),
        )
        with seeded(job.cfg.SEED, trainer.train_step.device):
            recompute_statistics(
                job.model, trainer.micro_batches(Split(size, size), range(count)), count
            )


def _curve_points(evaluation: Evaluation) -> dict[str, float]:
    """Returns the scores by names such as bbox/AP."""
    kinds = evaluation.scores().items()
    return {f"{kind}/{name}": score for kind, own in kinds for name, score in own.items()}
