"""Scores the model during a run, for its curves, model_best.pth and TEST.MEDIAN_EPOCHS."""

import logging
import math
import time
from copy import deepcopy
from statistics import median

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.utils.events import EventStorage
from fvcore.nn.precise_bn import get_bn_modules, update_bn_stats

from ...config import Values, as_lists, flatten
from ...data.dataset import Dataset
from ...data.sampling import Split
from ...errors import DamagedFile
from ...layers.batch_norm import measuring_population
from ...seeding import seeded
from ..batch_statistics import (
    has_precise_bn,
    restoring_statistics,
    share_statistics,
)
from ..checkpoint import Checkpoint, Scores, StateDict
from ..inference import Evaluation, evaluate_model
from ..job import Job

logger = logging.getLogger(__name__)

# More passes over a small dataset than this add nothing to BN's statistics.
_PRECISE_BN_PASSES = 4
_NO_EFFECT_ON_SCORES = ("TEST.MEDIAN_EPOCHS", "TEST.EVAL_PERIOD")


class Validation(HookBase):
    """Evaluates the model. The first validation set's scores are logged, and choose the best model.

    Attributes:
        best: That of model_best.pth, which only a higher score on the same data replaces.
        epoch_scores: For each of ``median_steps`` so far, the scores of each validation set.
    """

    def __init__(self, job: Job, epoch_size: int) -> None:
        self.job = job
        self.epoch_size = epoch_size
        self.best: Evaluation | None = None
        self.epoch_scores: dict[int, list[Scores]] = {}
        if job.state and _same_test_settings(job.cfg, job.state.settings):
            self.epoch_scores |= job.state.epoch_scores

    @property
    def median_steps(self) -> list[int]:
        """The steps done at the end of each epoch that TEST.MEDIAN_EPOCHS covers."""
        cfg = self.job.cfg
        return last_epoch_ends(
            cfg.TEST.MEDIAN_EPOCHS, self.epoch_size, cfg.SOLVER.IMS_PER_BATCH, self.trainer.max_iter
        )

    def before_train(self) -> None:
        # The checkpoint came before its step's validation, or is where a lengthened run had ended.
        if self.trainer.steps_done:
            with EventStorage(self.trainer.steps_done - 1):
                self.after_step()

    def after_step(self) -> None:
        trainer = self.trainer
        step = trainer.steps_done
        job = self.job
        period = job.cfg.TEST.EVAL_PERIOD
        # So close to the final validation, another could overrun --minutes.
        is_too_late = job.pace and trainer.max_iter - step < period / 2
        is_periodic = trainer.at_end_of(period) and not is_too_late
        is_for_median = step in self.median_steps and step not in self.epoch_scores
        if trainer.finished or not job.validation or not (is_periodic or is_for_median):
            return
        began = time.monotonic()
        trainer.checkpoints.save()
        with restoring_statistics(trainer.renorm_layers):
            self.update_bn_statistics()
            evaluations = self._evaluate(job.validation if is_for_median else job.validation[:1])
            first = evaluations[0]
            if is_periodic:
                self._save_if_best(first)
        if is_for_median:
            self.epoch_scores[step] = [evaluation.scores() for evaluation in evaluations]
        kind = "training" if "seen_in_training" in first.results else "validation"
        logger.info(f"Step {step}: {kind} score {first.headline or 0:.1f}")
        trainer.metrics.add_scores(first.scores())
        if job.pace and len(evaluations) == len(job.validation):
            job.pace.validation = time.monotonic() - began

    def evaluate_final_model(self) -> list[Evaluation]:
        """Scores the model after the training loop. With TEST.KEEP_BEST, an earlier one may win.

        Returns:
            An evaluation for each validation set.
        """
        trainer = self.trainer
        test = trainer.cfg.TEST
        evaluations = self._evaluate(self.job.validation)
        if not evaluations:
            return []
        # A finished run that is opened again may hold its best model in place of its last.
        state = self.job.state
        if state is None or state.last_model is None or state.steps_done < trainer.steps_done:
            trainer.metrics.add_final_scores(evaluations[0].scores())
        last = evaluations[0]
        if test.EVAL_PERIOD or self._has_best_model():
            self._save_if_best(last)
        best = self.best
        if test.KEEP_BEST and best and _score_of(best) > _score_of(last):
            trainer.model.load_state_dict(trainer.comm.run_on_main(self._make_best_final))
            logger.info(
                f"An earlier step scored {_score_of(best):.1f} and the last {_score_of(last):.1f}, "
                "so the earlier model is kept."
            )
            evaluations = [best, *self._evaluate(self.job.validation[1:])]
        if test.MEDIAN_EPOCHS:
            self._add_medians(evaluations)
        return evaluations

    def update_bn_statistics(self) -> None:
        """Gives every process the same BN statistics: precise ones, or else the main process's."""
        trainer = self.trainer
        job = self.job
        if not has_precise_bn(job.cfg, job.model):
            share_statistics(get_bn_modules(job.model), trainer.train_step.gradient_group)
            return
        size = job.micro_batch
        most = math.ceil(_PRECISE_BN_PASSES * len(job.repeats) / size)
        count = min(job.cfg.TEST.PRECISE_BN.NUM_ITER, most)
        batches = trainer.micro_batches(
            Split(size, size), range(count)
        )  # The same in each process.
        # A detector's forward pass writes to the storage.
        with seeded(job.cfg.SEED, trainer.device), EventStorage(), measuring_population(job.model):
            update_bn_stats(job.model, batches, count)

    def _evaluate(self, datasets: list[Dataset]) -> list[Evaluation]:
        return evaluate_model(self.job.cfg, self.job.model, datasets, self.trainer.comm)

    def _has_best_model(self) -> bool:
        return self.trainer.comm.run_on_main(self.trainer.folder.best.exists)

    def _save_if_best(self, evaluation: Evaluation) -> None:
        trainer = self.trainer
        if self.best is None and self._has_best_model():
            self.best = self._score_best_model()
        if _score_of(evaluation) > _score_of(self.best):
            self.best = evaluation
            trainer.comm.run_on_main(trainer.checkpoints.write_best)

    def _score_best_model(self) -> Evaluation | None:
        """After a resume it is scored again, since the data or the settings may have changed."""
        model = self.job.model
        path = self.trainer.folder.best
        try:
            best = self.trainer.comm.run_on_main(lambda: Checkpoint.load(path).model)
        except DamagedFile:
            logger.warning(f"{path.name} is damaged, so it is replaced.")
            return None
        current = deepcopy(model.state_dict())
        try:
            model.load_state_dict(best)
            return self._evaluate(self.job.validation[:1])[0]
        finally:
            model.load_state_dict(current)

    def _make_best_final(self) -> StateDict:
        """Puts the best weights into model_final.pth, and returns them."""
        folder = self.trainer.folder
        final = Checkpoint.load(folder.final)
        assert final.trainer is not None
        # A longer run goes on from the last weights.
        final.trainer.last_model = final.trainer.last_model or final.model
        final.model = Checkpoint.load(folder.best).model
        folder.save(folder.final, final)
        return final.model

    def _add_medians(self, final: list[Evaluation]) -> None:
        """Puts "median" into the results of the final evaluations, which are the last epoch's."""
        self.epoch_scores[self.median_steps[-1]] = [evaluation.scores() for evaluation in final]
        steps = [step for step in self.median_steps if step in self.epoch_scores]
        if steps != self.median_steps:
            logger.info(
                f"The median is over {len(steps)} of the last {len(self.median_steps)} epochs: "
                "the others ended before the run had its present length and test settings."
            )
        for index, evaluation in enumerate(final):
            epochs = [self.epoch_scores[step][index] for step in steps]
            medians = evaluation.scores()
            for kind, scores in medians.items():
                for name in scores:
                    scores[name] = median(own[kind][name] for own in epochs if name in own[kind])
            evaluation.results["median"] = {"steps": steps, **medians}


def _score_of(evaluation: Evaluation | None) -> float:
    if evaluation is None or evaluation.headline is None:
        return -math.inf
    return evaluation.headline


def last_epoch_ends(count: int, epoch_size: int, batch: int, max_iter: int) -> list[int]:
    """Returns the steps done after each of the last ``count`` epochs, the last at ``max_iter``."""
    if not count:
        return []
    epochs = round(max_iter * batch / epoch_size)
    first = max(epochs - count + 1, 1)
    ends = {math.ceil(epoch * epoch_size / batch) for epoch in range(first, epochs)}
    return sorted({*ends, max_iter})


def _same_test_settings(cfg: CfgNode, saved: Values) -> bool:
    return all(
        as_lists(value) == as_lists(saved.get(key))
        for key, value in flatten(cfg).items()
        if "TEST" in key and key not in _NO_EFFECT_ON_SCORES
    )
