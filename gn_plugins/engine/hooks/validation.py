"""Scores the model during a run, for its curves, model_best.pth and TEST.MEDIAN_EPOCHS."""

import logging
import math
import time
from copy import deepcopy
from statistics import median
from typing import cast

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils.events import EventStorage
from fvcore.nn.precise_bn import get_bn_modules, update_bn_stats

from ...config import Values, differing
from ...data.sampling import Split
from ...errors import DamagedFile
from ...layers.batch_norm import measuring_population
from ...seeding import seeded
from ...tasks import Results
from ..batch_statistics import (
    has_precise_bn,
    renorm_layers,
    restoring_statistics,
    share_statistics,
)
from ..checkpoint import Checkpoint, Scores, StateDict
from ..inference import Evaluation, by_dataset, write_results
from ..job import Job
from ..loader import TrainLoader
from ..results_folder import holds_other_results, move_results_aside, provenances_of

logger = logging.getLogger(__name__)

# More passes over a small dataset than this add nothing to BN's statistics.
_PRECISE_BN_PASSES = 4
_NO_EFFECT_ON_SCORES = ("TEST.MEDIAN_EPOCHS", "TEST.EVAL_PERIOD")


class Validation(HookBase):
    """Calls the trainer's ``test``. The first validation set's score chooses the best model.

    Attributes:
        best: Those of model_best.pth, which only a higher score on the same data replaces.
        epoch_scores: For each of ``median_steps`` so far, the scores of each validation set.
        results: What ``test`` has returned for the final model.
        evaluations: The same in full, for each set that our own evaluator has scored.
    """

    def __init__(self) -> None:
        self.best: list[Evaluation] = []
        self.epoch_scores: dict[int, list[Scores]] = {}
        self.results: dict = {}
        self.evaluations: list[Evaluation] = []

    @property
    def job(self) -> Job:
        return self.trainer.job

    @property
    def median_steps(self) -> list[int]:
        """The steps done at the end of each epoch that TEST.MEDIAN_EPOCHS covers."""
        cfg = self.job.cfg
        return last_epoch_ends(
            cfg.TEST.MEDIAN_EPOCHS, self.epoch_size, cfg.SOLVER.IMS_PER_BATCH, self.trainer.max_iter
        )

    def before_train(self) -> None:
        job = self.job
        self.epoch_size = round(math.fsum(job.repeats))
        if job.state and _same_test_settings(job.cfg, job.state.settings):
            self.epoch_scores |= job.state.epoch_scores
        # The checkpoint came before its step's validation, or is where a lengthened run had ended.
        if job.state:
            self.trainer.storage.iter -= 1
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
        if step > trainer.start_iter:  # A kill follows SIGTERM soon.
            trainer.checkpointer.save_step()
        with restoring_statistics(renorm_layers(job.model)):
            self.update_bn_statistics()
            evaluations = self._evaluate()
            if is_periodic:
                self._save_if_best(evaluations)
        if is_for_median:
            self.epoch_scores[step] = [evaluation.scores() for evaluation in evaluations]
        kind = "training" if "seen_in_training" in evaluations[0].results else "validation"
        logger.info(f"Step {step}: {kind} score {evaluations[0].headline or 0:.1f}")
        self._put_scores(evaluations)
        if job.pace:
            job.pace.validation = time.monotonic() - began

    def after_train(self) -> None:
        """Scores the final model, and writes the results. With TEST.KEEP_BEST, another may win."""
        trainer = self.trainer
        test = trainer.cfg.TEST
        if not trainer.has_ended:
            return
        logger.info(f"Saved {trainer.folder.final}")
        if not self.job.validation:
            return
        evaluations = self._evaluate()
        # A finished run that is opened again may hold its best model in place of its last.
        state = self.job.state
        if state is None or state.last_model is None or state.steps_done < trainer.steps_done:
            self._put_scores(evaluations)
        if test.EVAL_PERIOD or self._has_best_model():
            self._save_if_best(evaluations)
        is_worse = _score_of(self.best) > _score_of(evaluations)
        is_best_ours = trainer.comm.run_on_main(lambda: trainer.checkpointer.keeps_best)
        if test.KEEP_BEST and is_worse and is_best_ours:
            trainer.model.load_state_dict(trainer.comm.run_on_main(self._make_best_final))
            logger.info(
                f"An earlier step scored {_score_of(self.best):.1f} and the last "
                f"{_score_of(evaluations):.1f}, so the earlier model is kept."
            )
            evaluations = self.best
        if test.MEDIAN_EPOCHS:
            self._add_medians(evaluations)
        self.results = by_dataset(trainer.cfg.DATASETS.TEST, [*map(dict, evaluations)])
        if all(evaluation.num_files is not None for evaluation in evaluations):
            self.evaluations = evaluations
            trainer.comm.run_on_main(self._write_results)

    def _write_results(self) -> None:
        folder = self.trainer.folder
        origins = provenances_of(self.job.validation, folder.final)
        if holds_other_results(folder.path, origins):
            move_results_aside(folder.path)
        write_results(self.job.cfg, self.evaluations, origins, folder.path)

    def _put_scores(self, evaluations: list[Evaluation]) -> None:
        """Stores them as detectron2 does. The first set's also go by names such as bbox/AP."""
        by_name = by_dataset(self.job.cfg.DATASETS.TEST, evaluations)
        scores = flatten_results_dict(evaluations[0] | by_name)
        self.trainer.storage.put_scalars(**scores, smoothing_hint=False)

    def update_bn_statistics(self) -> None:
        """Gives every process the same BN statistics: precise ones, or else the main process's."""
        trainer = self.trainer
        job = self.job
        if not has_precise_bn(job.cfg, job.model):
            share_statistics(get_bn_modules(job.model), trainer._trainer.gradient_group)
            return
        size = job.micro_batch
        most = math.ceil(_PRECISE_BN_PASSES * len(job.repeats) / size)
        count = min(job.cfg.TEST.PRECISE_BN.NUM_ITER, most)
        # The same in each process.
        batches = TrainLoader(job.cfg, job).micro_batches(Split(size, size), range(count))
        # A detector's forward pass writes to the storage.
        with seeded(job.cfg.SEED, job.device), EventStorage(), measuring_population(job.model):
            update_bn_stats(job.model, batches, count)

    def _evaluate(self) -> list[Evaluation]:
        trainer = self.trainer
        names = trainer.cfg.DATASETS.TEST
        results = trainer.test(trainer.cfg, trainer.model)
        if len(names) == 1:
            results = {names[0]: results}
        return [self._evaluation_of(results.get(name, {})) for name in names]

    def _evaluation_of(self, results: dict) -> Evaluation:
        if isinstance(results, Evaluation):
            return results
        # Another evaluator has results only in the main process.
        results = self.trainer.comm.run_on_main(lambda: dict(results or {}))
        evaluation = Evaluation(self.job.task, cast(Results, results), [])
        evaluation.update(results)
        return evaluation

    def _has_best_model(self) -> bool:
        return self.trainer.comm.run_on_main(self.trainer.folder.best.exists)

    def _save_if_best(self, evaluations: list[Evaluation]) -> None:
        trainer = self.trainer
        if not self.best and self._has_best_model():
            self.best = self._score_best_model()
        if _score_of(evaluations) > _score_of(self.best):
            self.best = evaluations
            trainer.comm.run_on_main(trainer.checkpointer.save_best)

    def _score_best_model(self) -> list[Evaluation]:
        """After a resume it is scored again, since the data or the settings may have changed."""
        model = self.job.model
        path = self.trainer.folder.best
        try:
            best = self.trainer.comm.run_on_main(lambda: Checkpoint.load(path).model)
        except DamagedFile:
            logger.warning(f"{path.name} is damaged, so it is replaced.")
            return []
        current = deepcopy(model.state_dict())
        try:
            model.load_state_dict(best)
            return self._evaluate()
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


def _score_of(evaluations: list[Evaluation]) -> float:
    if not evaluations or evaluations[0].headline is None:
        return -math.inf
    return evaluations[0].headline


def last_epoch_ends(count: int, epoch_size: int, batch: int, max_iter: int) -> list[int]:
    """Returns the steps done after each of the last ``count`` epochs, the last at ``max_iter``."""
    if not count:
        return []
    epochs = round(max_iter * batch / epoch_size)
    first = max(epochs - count + 1, 1)
    ends = {math.ceil(epoch * epoch_size / batch) for epoch in range(first, epochs)}
    return sorted({*ends, max_iter})


def _same_test_settings(cfg: CfgNode, saved: Values) -> bool:
    changes = differing(cfg, saved).keys() - _NO_EFFECT_ON_SCORES
    return not any("TEST" in key for key in changes)
