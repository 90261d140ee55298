"""Charts as data URIs. The page sets their legends as text, so names may be in any script."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

import matplotlib.style
import numpy as np
from matplotlib import colormaps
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
    x: Sequence[float] | np.ndarray
    y: list[float] | np.ndarray


@dataclass
class Chart:
    title: str
    uri: str
    # (name, colour)
    legend: list[tuple[str, str]]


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
    """Draws lines as an SVG.

    Args:
        title: The caption.
        lines: Those of one name share an entry in the legend.
        x_label: The name of the x axis.
        y_range: Without it, values that span orders of magnitude get a log scale.
        ticks: The label at each x that gets one.
        counts: Whether x is in whole numbers.
    """
    values = np.concatenate([line.y for line in lines])
    values = values[np.isfinite(values) & (values != 0)]
    logarithmic = y_range is None and len(values) and 0 < 50 * values.min() < values.max()
    # A user's matplotlibrc might ask for LaTeX or a dark theme.
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=(4, 2.7), layout="constrained")
        axes = figure.subplots()
        for line in lines:
            y = np.asarray(line.y)
            if logarithmic:
                y = np.where(y > 0, y, np.nan)
            marker = "o" if ticks or len(y) <= _MARKED_POINTS else ""
            axes.plot(line.x, y, color=line.colour, linewidth=1.2, marker=marker, markersize=2)
        axes.set_xlabel(x_label)
        if logarithmic:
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
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None})
        legend = {line.name: line.colour for line in lines}
        return Chart(title, _uri("svg+xml", buffer), list(legend.items()))


def picture_uri(picture: Image.Image, kind: str) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, kind, quality=85)
    return _uri(kind, buffer)


def _uri(kind: str, buffer: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
