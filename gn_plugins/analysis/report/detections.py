"""Why a detector errs: what a report is given for one validation set, and its charts and tables."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from .charts import Line, colours, line_chart, picture_uri
from .comparison import Table
from .confusion import confusion_of

_MOST_CURVES = 10


@dataclass
class DetectorErrors:
    """All of it is for boxes, at an IoU of 0.5."""

    threshold: float
    # By class, at recalls from 0 to 1 in even steps.
    precisions: dict[str, np.ndarray]
    # For each kind of error: its meaning, its count at the threshold, and the AP50 that it costs.
    kinds: dict[str, tuple[str, int, float]]
    # The true class, the predicted one and the image, of each object and each detection at the threshold.
    answers: list[tuple[str, str, str]]
    # A file's name, a caption and a picture.
    worst: list[tuple[str, str, Image.Image]]


def page_parts(errors: DetectorErrors) -> dict[str, Any]:
    rows = [[kind, meaning, count, gain] for kind, (meaning, count, gain) in errors.kinds.items()]
    charts = []
    if errors.precisions:
        weakest = sorted(errors.precisions, key=lambda name: errors.precisions[name].mean())[
            :_MOST_CURVES
        ]
        mean = {"mean of the classes": np.mean([*errors.precisions.values()], axis=0)}
        title = (
            "Precision by class"
            if len(errors.precisions) <= _MOST_CURVES
            else "Precision of the weakest classes"
        )
        for name, curves in (
            ("Precision", mean),
            (title, {name: errors.precisions[name] for name in weakest}),
        ):
            lines = [
                Line(own, colour, np.linspace(0, 100, len(curve)), 100 * curve)
                for (own, curve), colour in zip(curves.items(), colours(len(curves)), strict=True)
            ]
            charts.append(line_chart(name, lines, "recall", y_range=(0, 102), counts=False))
    return {
        "threshold": errors.threshold,
        "errors": Table(
            "AP50 lost, by kind of error", ["error", "meaning", "count", "AP50 lost"], rows
        ),
        "charts": charts,
        "confusion": confusion_of(errors.answers, "boxes"),
        "examples": [
            (name, caption, picture_uri(picture, "jpeg")) for name, caption, picture in errors.worst
        ],
    }
