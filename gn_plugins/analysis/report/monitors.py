"""A run's monitor.json as findings and charts."""

import re
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from ...files import Json
from ..diagnosis import FINDINGS
from ..monitor_file import FILE_NAME, figures_of, probes_of
from .charts import Chart, line_chart
from .runs import expecting_our_format

_FOLLOWED_LAYERS = 6
_MOST_TICKS = 14
# Left out of the layers' names on an axis.
_PARENTS = r"^(backbone\.(bottom_up\.)?|roi_heads\.|proposal_generator\.)"
_BY_DEPTH = {
    "activation_std": "Activations: standard deviation",
    "gradient_std": "Back-propagated gradients: standard deviation",
    "weight_gradient_std": "Weight gradients: standard deviation",
    "dead": "Share of dead channels",
    "saturated": "Share of saturated outputs",
}
_BY_STEP = {
    "activation_mean": "Activations: mean",
    "activation_p98": "Activations: 98th percentile",
    "jacobian": "Jacobian: mean singular value",
}

Figures = dict[str, dict[str, float]]  # By layer, and then by the figure's name.


@dataclass
class Finding:
    kind: str
    meaning: str
    remedy: str
    first_step: int
    last_step: int
    # At the last step at which it was seen.
    layers: list[str]


@dataclass
class Monitors:
    steps: list[int]
    examples: int
    findings: list[Finding]
    charts: list[Chart]


def read_monitors(folder: Path) -> Monitors | None:
    """Returns what the page shows of a run's monitor.json, or None if it has no lines."""
    history: dict[int, Figures] = {}
    findings: dict[str, Finding] = {}
    with expecting_our_format(folder / FILE_NAME):
        for line in probes_of(folder):  # Only the last line's histograms are kept.
            step = line["iteration"]
            history[step] = {name: figures_of(layer) for name, layer in line["layers"].items()}
            for kind, names in line["findings"].items():
                first = findings[kind].first_step if kind in findings else step
                findings[kind] = Finding(kind, *FINDINGS[kind], first, step, list(names))
        if not history:
            return None
        names = list(dict.fromkeys(chain(*history.values())))
        followed = _followed(names)
        charts = _by_depth(history, names) + _by_step(history, followed)
        charts += _histograms(line, followed)
        return Monitors(list(history), line["examples"], list(findings.values()), charts)


def _figure(figures: Figures, name: str, key: str) -> float:
    return figures.get(name, {}).get(key, np.nan)


def _followed(names: list[str]) -> list[str]:
    """A few layers, evenly spread over the backbone."""
    chosen = [name for name in names if name.startswith("backbone.")] or names
    return [chosen[round(place)] for place in np.linspace(0, len(chosen) - 1, _FOLLOWED_LAYERS)]


def _by_depth(history: dict[int, Figures], names: list[str]) -> list[Chart]:
    short = [re.sub(_PARENTS, "", name) for name in names]
    ticks = dict(list(enumerate(short))[:: len(names) // _MOST_TICKS + 1])
    charts = []
    for key, title in _BY_DEPTH.items():
        lines = {}
        for step in (min(history), max(history)):
            values = [_figure(history[step], name, key) for name in names]
            lines[f"step {step:,}"] = range(len(names)), values
        if any(np.nansum(values) for _, values in lines.values()):
            y_range = (-0.03, 1.03) if key in ("dead", "saturated") else None
            x_label = "layers, in forward order"
            charts.append(line_chart(title, lines, x_label, y_range=y_range, ticks=ticks))
    return charts


def _by_step(history: dict[int, Figures], followed: list[str]) -> list[Chart]:
    charts = []
    for key, title in _BY_STEP.items():
        lines = {}
        for name in followed:
            values = [_figure(figures, name, key) for figures in history.values()]
            if np.isfinite(values).any():
                lines[name] = list(history), values
        if lines:
            charts.append(line_chart(title, lines, "step"))
    return charts


def _histograms(line: Json, followed: list[str]) -> list[Chart]:
    # Beside the peak that ReLUs make at zero, the rest shows only on a log scale.
    y_range = (0, 1.05) if any("jacobian" in layer for layer in line["layers"].values()) else None
    charts = []
    for quantity in ("activation", "gradient"):
        curves = {}
        for name in followed:
            summary = line["layers"].get(name, {}).get(quantity)
            if summary and summary["std"]:
                centres = np.convolve(summary["histogram"]["edges"], [0.5, 0.5], "valid")
                counts = summary["histogram"]["counts"]
                curves[name] = centres, np.divide(counts, max(counts))
        if curves:
            title = f"Histograms of {quantity}s at step {line['iteration']:,}"
            charts.append(line_chart(title, curves, quantity, y_range=y_range))
    return charts
