"""Which classes a classifier takes for which."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from PIL import Image

from ...files import read_json
from .charts import picture_uri
from .comparison import Table
from .runs import expecting_our_format

_MOST_IN_TABLE = 20
_MOST_PIXELS = 250
_MISTAKES_SHOWN = 20


@dataclass
class Confusion:
    classes: list[str]
    # For few classes: (count, share of the true class) by true and predicted class. For many: a picture.
    cells: list[list[tuple[int, float]]]
    picture: str
    mistakes: Table


def read_confusion(path: Path) -> Confusion | None:
    """From a predictions.json. None if no labelled file was scored."""
    with expecting_our_format(path):
        scored = [entry for entry in read_json(path) if entry.keys() >= {"label", "top"}]
        return confusion_of(
            [(str(e["label"]), str(e["top"][0]["class"]), str(e["file_name"])) for e in scored],
            "files",
        )


def confusion_of(found: list[tuple[str, str, str]], counted: str) -> Confusion | None:
    """From each true class, predicted class and file name."""
    answers, examples = (
        [answer[:2] for answer in found],
        {answer[:2]: answer[2] for answer in found},
    )
    if not answers:
        return None
    counts, totals = Counter(answers), Counter(label for label, _ in answers)
    # Shorter numerals first, so that 2 comes before 10.
    classes = sorted(
        {name for pair in counts for name in pair}, key=lambda n: (n.isdigit() and len(n), n)
    )
    wrong = [(pair, count) for pair, count in counts.most_common() if pair[0] != pair[1]]
    rows = [
        [*pair, count, totals[pair[0]], examples[pair]] for pair, count in wrong[:_MISTAKES_SHOWN]
    ]
    mistakes = Table(
        "Most frequent mistakes", ["true class", "predicted", counted, "of", "example"], rows
    )
    if len(classes) > _MOST_IN_TABLE:
        return Confusion(classes, [], _picture(classes, counts), mistakes)
    cells = [[(counts[a, b], counts[a, b] / max(totals[a], 1)) for b in classes] for a in classes]
    return Confusion(classes, cells, "", mistakes)


def _picture(classes: list[str], counts: Counter[tuple[str, str]]) -> str:
    """Neighbouring classes share a pixel where there are very many, so that each pixel can be seen."""
    side = min(len(classes), _MOST_PIXELS)
    place = {name: index * side // len(classes) for index, name in enumerate(classes)}
    matrix = np.zeros((side, side))
    for (label, predicted), count in counts.items():
        matrix[place[label], place[predicted]] += count
    shares = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    # The root keeps rare mistakes visible.
    return picture_uri(Image.fromarray(colormaps["Blues"](np.sqrt(shares), bytes=True)), "png")
