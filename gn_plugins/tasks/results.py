"""What results.json holds."""

from typing import Any, NamedTuple, TypedDict, cast

# In percent, by name. None where there was nothing to score.
Scores = dict[str, float | None]


class Table(NamedTuple):
    """Scores or counts to print."""

    headers: list[str]
    rows: list[list[Any]]


class ClassificationScores(TypedDict):
    top1: float | None
    top5: float | None
    listed: int
    scored: int
    failed: list[str]
    per_class: Scores


class Results(TypedDict, total=False):
    """A task of the user's may add its own kinds of score."""

    bbox: Scores
    segm: Scores
    keypoints: Scores
    sem_seg: Scores
    panoptic_seg: Scores
    classification: ClassificationScores

    best_f1: Scores  # A detector's "threshold", and the "F1", "precision" and "recall" at it.
    max_detections: int
    precision: str  # "fp32" or "bf16"
    # How a video was sampled: its "frames", "stride", "fps", "clips" and "crops".
    protocol: dict[str, float | None]
    most_frequent_class: float  # The top-1 of always giving that answer.
    failed: list[str]
    seen_in_training: int
    median: dict[str, Any]  # The "steps" that it is over, and each kind's scores.
    # Each has a "path" and a "digest".
    data: dict[str, str]
    weights: dict[str, str]
    predictions: dict[str, str]


def scores_in(results: Results, kind: str) -> Scores:
    """Returns the scores of one kind, such as "bbox". Empty if the results have none of it."""
    return cast(Scores, results.get(kind, {}))


def as_percent(share: float) -> float | None:
    """Converts a score of hotcoco's, which is -1 where there was nothing to score."""
    return 100 * share if share >= 0 else None
