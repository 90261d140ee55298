"""Why a model errs on one validation set: its confusions, and a detector's kinds of error."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from PIL import Image

from ...data.media import natural_key
from ...errors import InputError
from ...files import read_json
from .charts import Chart, line_chart, picture_uri
from .comparison import Table
from .runs import Run, Validation, expecting_our_format

_WEAKEST_SHOWN = 9
_MOST_IN_TABLE = 20
_MOST_PIXELS = 250
_MISTAKES_SHOWN = 20


@dataclass
class DetectorErrors:
    """What a report is given about a detector's boxes, at an IoU of 0.5 and a score threshold."""

    threshold: float
    # By class, at recalls from 0 to 1 in even steps.
    precisions: dict[str, np.ndarray]
    # For all classes, and then for each: falling scores, and the precision and the recall at each.
    by_threshold: list[tuple[str, np.ndarray]]
    # Each kind of error with its meaning, its count at the threshold, and the AP50 that it costs.
    kinds: list[list]
    # The true class, the predicted one and the image, of each object and of each detection.
    answers: list[tuple[str, str, str]]
    # A file's name, a caption and a picture.
    worst: list[tuple[str, str, Image.Image]]


@dataclass
class Confusion:
    classes: list[str]
    mistakes: Table
    # By true and predicted class. A shade, from 0 to 1, grows with the share of the true class.
    counts: np.ndarray
    shades: np.ndarray
    # Takes the table's place if the classes are many.
    picture: str


@dataclass
class Section:
    """The part of the page about one validation set's predictions."""

    # Why there is nothing to show.
    absent: str = ""
    confusion: Confusion | None = None
    # The rest is only a detector's.
    threshold: float = 0
    errors: Table | None = None
    thresholds: Table | None = None
    charts: Sequence[Chart] = ()
    # A file's name, a caption and a data URI.
    examples: Sequence[tuple[str, str, str]] = ()


# Raises InputError to say why it cannot.
FindErrors = Callable[[Run, Validation], DetectorErrors]


def prediction_section(run: Run, validation: Validation, find_errors: FindErrors) -> Section:
    if not validation.predictions.exists():
        return Section(f"The folder has no {validation.predictions.name}.")
    if "classification" in validation.scores:
        return _classifier_section(validation.predictions)
    if "bbox" not in validation.scores:
        return Section("gn-plugins predict draws this model's segments.")
    try:
        return _detector_section(find_errors(run, validation))
    except InputError as error:
        return Section(f"No pictures. {error}")


def _classifier_section(path: Path) -> Section:
    with expecting_our_format(path):
        answers = [
            (str(entry["label"]), str(entry["top"][0]["class"]), str(entry["file_name"]))
            for entry in read_json(path)
            if entry.keys() >= {"label", "top"}
        ]
    if not answers:
        return Section("No file was scored.")
    return Section(confusion=_confusion(answers, "files"))


def _detector_section(errors: DetectorErrors) -> Section:
    charts = [_precision_chart(errors.precisions)] if errors.precisions else []
    # matplotlib leaves out the points that would not show.
    scores, precision, recall = errors.by_threshold[0][1]
    lines = {"precision": (scores, 100 * precision), "recall": (scores, 100 * recall)}
    charts.append(line_chart("By threshold", lines, "threshold", y_range=(0, 102)))
    columns = ["error", "meaning", "count", "AP50 lost"]
    return Section(
        confusion=_confusion(errors.answers, "boxes"),
        threshold=errors.threshold,
        errors=Table("AP50 lost, by kind of error", columns, errors.kinds),
        thresholds=_threshold_table(errors),
        charts=charts,
        examples=[
            (name, caption, picture_uri(picture, "jpeg")) for name, caption, picture in errors.worst
        ],
    )


def _threshold_table(errors: DetectorErrors) -> Table:
    thresholds = sorted({*np.arange(1, 10) / 10, errors.threshold})
    rows = []
    for name, curves in errors.by_threshold:
        row = [name]
        for threshold in thresholds:
            reached = curves[:, curves[0] >= threshold].T
            row.append("{1:.0f} / {2:.0f}".format(*100 * reached[-1]) if len(reached) else "- / 0")
        rows.append(row)
    columns = ["class", *(f"{threshold:.3g}" for threshold in thresholds)]
    return Table("Precision / recall in percent, by threshold", columns, rows)


def _precision_chart(precisions: dict[str, np.ndarray]) -> Chart:
    mean = np.mean(list(precisions.values()), axis=0)
    weakest = sorted(precisions.items(), key=lambda item: item[1].mean())[:_WEAKEST_SHOWN]
    recalls = np.linspace(0, 100, len(mean))
    lines = {name: (recalls, 100 * curve) for name, curve in [("mean of all", mean), *weakest]}
    return line_chart(
        "Precision: the mean and the weakest classes", lines, "recall", y_range=(0, 102)
    )


def _confusion(answers: list[tuple[str, str, str]], counted: str) -> Confusion | None:
    """From each true class, predicted class and file name."""
    if not answers:
        return None
    counts = Counter(answer[:2] for answer in answers)
    totals = Counter(answer[0] for answer in answers)
    examples = {answer[:2]: answer[2] for answer in answers}
    classes = sorted(dict.fromkeys(chain(*counts)), key=natural_key)
    rows = [
        [true, predicted, count, totals[true], examples[true, predicted]]
        for (true, predicted), count in counts.most_common()
        if true != predicted
    ]
    columns = ["true class", "predicted", counted, "of", "example"]
    mistakes = Table("Most frequent mistakes", columns, rows[:_MISTAKES_SHOWN])

    # Where classes are very many, neighbours share a pixel, so that each pixel can be seen.
    side = min(len(classes), _MOST_PIXELS)
    place = {name: index * side // len(classes) for index, name in enumerate(classes)}
    matrix = np.zeros((side, side), int)
    for true, predicted, _ in answers:
        matrix[place[true], place[predicted]] += 1
    # The root keeps rare mistakes visible.
    shades = np.sqrt(matrix / matrix.sum(axis=1, keepdims=True).clip(min=1))
    picture = ""
    if len(classes) > _MOST_IN_TABLE:
        picture = picture_uri(Image.fromarray(colormaps["Blues"](shades, bytes=True)), "png")
    return Confusion(classes, mistakes, matrix, shades, picture)
