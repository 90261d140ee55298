"""Charts as data URIs. The page sets their legends as text, so names may be in any script."""

import base64
import io
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import matplotlib.style
import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from PIL import Image

_STYLE = {
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-3, 6),
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "svg.hashsalt": "report",  # The same runs give the same page.
}
_MARKED_POINTS = 12


# By name: the x values, and the y values.
Lines = Mapping[str, tuple[ArrayLike, ArrayLike]]


@dataclass
class Chart:
    title: str
    uri: str
    # Each line's colour, by its name.
    legend: dict[str, str]


def colours_for(names: Collection[str]) -> dict[str, str]:
    palette = colormaps["tab10"] if len(names) <= 10 else colormaps["turbo"].resampled(len(names))
    return {name: to_hex(palette(index)) for index, name in enumerate(names)}


def line_chart(
    title: str,
    lines: Lines,
    x_label: str,
    *,
    y_range: tuple[float, float | None] | None = None,
    ticks: dict[int, str] | None = None,
    colour_of: dict[str, str] | None = None,
) -> Chart:
    """Draws lines as an SVG.

    Args:
        title: The caption.
        lines: What to draw.
        x_label: The name of the x axis.
        y_range: Without it, values that span orders of magnitude get a log scale.
        ticks: The label at each x that gets one.
        colour_of: For lines that keep their colour from chart to chart.
    """
    colour_of = colour_of or colours_for(lines)
    values = np.concatenate([y for _, y in lines.values()])
    values = values[np.isfinite(values) & (values != 0)]
    # A user's matplotlibrc might ask for LaTeX or a dark theme.
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=(4, 2.7), layout="constrained")
        axes = figure.subplots()
        for name, (x, y) in lines.items():
            marker = "o" if ticks or np.size(y) <= _MARKED_POINTS else ""
            axes.plot(x, y, color=colour_of[name], linewidth=1.2, marker=marker, markersize=2)
        axes.set_xlabel(x_label)
        axes.locator_params("x", nbins=5)
        if y_range:
            axes.set_ylim(*y_range)
        elif len(values) and 0 < 50 * values.min() < values.max():
            axes.set_yscale("log", nonpositive="mask")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
        if ticks:
            axes.set_xticks(
                list(ticks), ticks.values(), rotation=45, ha="right", rotation_mode="anchor"
            )
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return Chart(title, _uri("svg+xml", buffer), {name: colour_of[name] for name in lines})


def picture_uri(picture: Image.Image, kind: str) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, kind, quality=85)
    return _uri(kind, buffer)


def _uri(kind: str, buffer: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
