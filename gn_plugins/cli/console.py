"""What reaches the terminal: our own messages, and no library's."""

import logging
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..errors import InputError, capped

if TYPE_CHECKING:
    from ..engine.inference import Evaluation

_MAX_CLASSES_SHOWN = 20
_HEADLINES = {
    "top-1": ("classification", "top1"),
    "top-5": ("classification", "top5"),
    "box AP": ("bbox", "AP"),
    "mask AP": ("segm", "AP"),
}


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # Not at the top: the message for a missing stack must work without it.

        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        tqdm.write(record.getMessage(), file=stream)  # Keeps a progress bar whole.
        stream.flush()


def set_up_console() -> None:
    """Warnings and libraries' logs go to the root logger, where only a run's log file listens."""
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # On a full disk, the log file would bury the real message.
    ours = logging.getLogger("gn_plugins")
    if not any(isinstance(handler, _Terminal) for handler in ours.handlers):
        logging.getLogger().addHandler(logging.NullHandler())
        ours.addHandler(_Terminal(logging.INFO))
    ours.setLevel(logging.DEBUG)


def print_evaluations(evaluations: "Sequence[Evaluation] | None") -> None:
    """Prints the scores, and then raises if files failed without leave, or the scores are not as expected."""
    for evaluation in evaluations or ():
        results = evaluation.results
        if seen := results.get("seen_in_training"):
            print(f"This is a training score: {seen} of these files, or copies, were in the training data.\n")
        if "classification" in results:
            _print_classification(results["classification"])
        else:
            _print_ap(results)
        if "median" in results:
            _print_median(results["median"])
    for evaluation in evaluations or ():
        require_none_failed(evaluation.failed, evaluation.skip_bad)
        if evaluation.misses:
            raise InputError(f"The scores miss TEST.EXPECTED_RESULTS: {'; '.join(evaluation.misses)}.")


def require_none_failed(failed: Sequence[tuple[str, str]], skip_bad: bool) -> None:
    if not failed:
        return
    listing = capped([f"{name}: {reason}" for name, reason in failed], 10, "\n  ")
    message = f"{len(failed)} files failed, and the results leave them out:\n  {listing}"
    if not skip_bad:
        raise InputError(
            f"{message}\nMend them, or accept that with --skip-bad. After train, also add --resume."
        )
    print(message)


def print_table(rows: Sequence[Sequence[Any]], headers: Sequence[str]) -> None:
    from tabulate import tabulate

    print(tabulate(rows, headers, floatfmt=".1f", missingval="-", disable_numparse=[0]), end="\n\n")


def _print_median(median: dict[str, Any]) -> None:
    scores = ", ".join(
        f"{title} {median[kind][name]:.1f}"
        for title, (kind, name) in _HEADLINES.items()
        if name in median.get(kind, {})
    )
    count = len(median["steps"])
    if count > 1:
        print(f"Median of the last {count} epochs: {scores}. The scores above are the final checkpoint's.\n")


def _print_ap(results: dict[str, Any]) -> None:
    kinds = {title: results[kind] for kind, title in (("bbox", "box"), ("segm", "mask")) if kind in results}
    names = [name for name in kinds["box"] if not name.startswith("AP-")]
    print_table([[title, *(scores[name] for name in names)] for title, scores in kinds.items()], ["", *names])
    classes = [name for name in kinds["box"] if name.startswith("AP-")]
    if len(classes) <= _MAX_CLASSES_SHOWN:
        rows = [[name.removeprefix("AP-"), *(scores[name] for scores in kinds.values())] for name in classes]
        print_table(rows, ["class", *(f"{title} AP" for title in kinds)])


def _print_classification(scores: dict[str, Any]) -> None:
    row = ["all", scores["top1"], scores["top5"], scores["listed"], scores["scored"], len(scores["failed"])]
    print_table([row], ["", "top-1", "top-5", "listed", "scored", "failed"])
    if 0 < len(scores["per_class"]) <= _MAX_CLASSES_SHOWN:
        print_table(list(scores["per_class"].items()), ["class", "top-1"])
