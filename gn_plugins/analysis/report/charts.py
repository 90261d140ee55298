"""Charts as data URIs. Users' names never enter one: the page sets legends as text, in any script."""

import base64
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from PIL import Image

_STYLE = {
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-3, 4),
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "svg.hashsalt": "report",  # The same runs give the same page.
}
_MARKED_POINTS = 12


@dataclass
class Line:
    name: str
    colour: str
    x: Any
    y: Any
    style: str = "-"


@dataclass
class Chart:
    title: str
    uri: str
    # (name, colour)
    legend: list[tuple[str, str]] = field(default_factory=list)


def colours(count: int) -> list[str]:
    if count <= 10:
        return [to_hex(colormaps["tab10"](index)) for index in range(count)]
    return [to_hex(colormaps["turbo"](place)) for place in np.linspace(0.03, 0.97, count)]


def line_chart(
    title: str,
    lines: Sequence[Line],
    x_label: str,
    *,
    y_range: tuple[float, float | None] | None = None,
    ticks: dict[int, str] | None = None,
    counts: bool = True,
) -> Chart:
    """Values that span orders of magnitude get a log scale, unless ``y_range`` is given.

    ``counts`` says that x is in whole numbers.
    """
    values = np.concatenate([np.asarray(line.y, float) for line in lines])
    values = values[np.isfinite(values) & (values != 0)]
    spread = y_range is None and len(values) and 0 < 50 * values.min() < values.max()
    with _axes() as axes:
        for line in lines:
            y = np.asarray(line.y, float)
            y = np.where(y > 0, y, np.nan) if spread else y
            marker = "o" if ticks or len(y) <= _MARKED_POINTS else ""
            axes.plot(
                line.x, y, line.style, color=line.colour, linewidth=1.2, marker=marker, markersize=2
            )
        axes.set_xlabel(x_label)
        if spread:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
            axes.yaxis.set_minor_formatter("")
        if y_range is not None:
            axes.set_ylim(*y_range)
        if ticks:
            axes.set_xticks(
                list(ticks), list(ticks.values()), rotation=45, ha="right", rotation_mode="anchor"
            )
        elif counts:
            axes.xaxis.set_major_locator(
                MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
            )
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        else:
            axes.xaxis.set_major_locator(MaxNLocator(4))
        return Chart(title, _svg(axes), list({line.name: line.colour for line in lines}.items()))


def picture_uri(picture: Image.Image, kind: str) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, kind, quality=85)
    return _uri(kind, buffer)


@contextmanager
def _axes() -> Iterator[Axes]:
    # A user's matplotlibrc might ask for LaTeX or a dark theme.
    with matplotlib.style.context(["default", _STYLE]):
        yield Figure(figsize=(4, 2.7), layout="constrained").subplots()


def _svg(axes: Any) -> str:
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="svg", metadata={"Date": None})
    return _uri("svg+xml", buffer)


def _uri(kind: str, buffer: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
