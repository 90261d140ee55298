"""Shows scores and tables among the messages."""

import logging
from collections.abc import Sequence

from tabulate import tabulate

from ..engine.inference import Evaluation
from ..errors import InputError, capped
from ..tasks import Table

logger = logging.getLogger(__name__)

_FEWEST_FOR_A_STEADY_SCORE = 30


def show_evaluations(evaluations: Sequence[Evaluation]) -> None:
    """Shows the scores. Then raises if files failed, or if the scores are not as expected."""
    for evaluation in evaluations:
        if not evaluation.is_scored:
            continue
        if seen := evaluation.results.get("seen_in_training"):
            logger.info(
                f"This is a training score: {seen} of these files, or copies, were in the "
                "training data.\n"
            )
        if evaluation.num_files and evaluation.num_files < _FEWEST_FOR_A_STEADY_SCORE:
            logger.info(
                f"This score is from only {evaluation.num_files} files, so chance can move it by "
                "many points.\n"
            )
        if evaluation.results.get("precision") == "bf16":
            logger.info("The model ran in bf16. For fp32, add: TEST.MIXED_PRECISION False\n")
        for table in evaluation.task.evaluator.tables(evaluation.results):
            show_table(table)
        _show_median(evaluation)
        trivial = evaluation.results.get("most_frequent_class", 0)
        if 0 < trivial < 100 and (evaluation.headline or 0) <= trivial + 1e-6:
            logger.warning(
                "The model is no better than always answering the most frequent class of these "
                f"files, which scores {trivial:.1f}. It may need more data or a longer run.\n"
            )
    for evaluation in evaluations:
        require_none_failed(evaluation.failed, evaluation.skip_bad)
        if evaluation.misses:
            raise InputError(
                f"The scores miss TEST.EXPECTED_RESULTS: {'; '.join(evaluation.misses)}."
            )


def require_none_failed(failed: Sequence[tuple[str, str]], skip_bad: bool) -> None:
    if not failed:
        return
    listing = capped([f"{name}: {reason}" for name, reason in failed], 10, "\n  ")
    message = f"{len(failed)} files failed, and the results leave them out:\n  {listing}"
    if not skip_bad:
        raise InputError(
            f"{message}\nFix them, or accept that with --skip-bad. After train, also add --resume."
        )
    logger.info(message)


def show_table(table: Table) -> None:
    if table.rows:
        text = tabulate(
            table.rows, table.headers, floatfmt=".1f", missingval="-", disable_numparse=[0]
        )
        logger.info(f"{text}\n")


def _show_median(evaluation: Evaluation) -> None:
    median = evaluation.results.get("median") or {}
    scores = [
        f"{title} {median[kind][name]:.1f}"
        for title, (kind, name) in evaluation.task.headlines.items()
        if name in median.get(kind, {})
    ]
    if (count := len(median.get("steps", ()))) > 1:
        logger.info(
            f"Median of the last {count} epochs: {', '.join(scores)}. "
            "The scores above are the final checkpoint's.\n"
        )
