"""Top-1, top-5 and per-class accuracy."""

from collections.abc import Sequence

import numpy as np

from ...data.dataset import Dataset
from ...data.records import Json
from ..results import ClassificationScores


def classification_scores(
    dataset: Dataset, probabilities: Sequence[np.ndarray]
) -> ClassificationScores:
    """Scores a classifier's output.

    Args:
        dataset: the labelled files.
        probabilities: for each of its records, an array of shape (classes,).

    Returns:
        Accuracies in percent over the files that were scored, and the counts of the files.
    """
    labels = np.array([record["label"] for record in dataset.records], int)
    pairs = zip(probabilities, labels, strict=True)
    ranks = np.array([_ranking(row).index(label) for row, label in pairs])
    return {
        "top1": _percent(ranks < 1),
        "top5": _percent(ranks < 5),
        "listed": len(labels) + len(dataset.skipped),
        "scored": len(labels),
        "failed": [name for name, _ in dataset.skipped],
        "per_class": {
            dataset.classes[label]: _percent(ranks[labels == label] < 1)
            for label in np.unique(labels)
        },
    }


def as_predictions(dataset: Dataset, probabilities: Sequence[np.ndarray]) -> list[Json]:
    """Builds the entries of predictions.json.

    Args:
        dataset, probabilities: as in :func:`classification_scores`, but labels are optional.

    Returns:
        For each file its five likeliest classes and any label, or why it failed.
    """
    entries = []
    for record, row in zip(dataset.records, probabilities, strict=True):
        entry: Json = {"file_name": record["name"], "top": top_classes(row, dataset.classes)}
        if "label" in record:
            entry["label"] = dataset.classes[record["label"]]
            entry["label_score"] = float(row[record["label"]])
        entries.append(entry)
    return entries + [{"file_name": name, "error": reason} for name, reason in dataset.skipped]


def top_classes(probabilities: np.ndarray, classes: Sequence[str]) -> list[Json]:
    """Returns the "class" and "score" of the top five ``probabilities``, of shape (classes,)."""
    return [
        {"class": classes[label], "score": float(probabilities[label])}
        for label in _ranking(probabilities)[:5]
    ]


def _ranking(probabilities: np.ndarray) -> list[int]:
    return np.argsort(-probabilities, kind="stable").tolist()


def _percent(hits: np.ndarray) -> float | None:
    if not len(hits):
        return None
    return float(100 * hits.mean())
