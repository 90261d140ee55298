"""A run's monitor.json as findings, charts and a table."""

import re
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np

from ...files import Json
from ..diagnosis import FINDINGS
from ..monitor_file import FILE_NAME, figures_of, probes_of
from .charts import Chart, Line, colours, line_chart
from .comparison import Table
from .runs import expecting_our_format

_FOLLOWED_LAYERS = 6
_MOST_TICKS = 14
_FIRST_COLOUR = "#a0a0a0"
_LAST_COLOUR = "#1f77b4"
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
    last_step: int = 0
    # At the last step at which it was seen.
    layers: list[str] = field(default_factory=list)


@dataclass
class Monitors:
    steps: list[int]
    examples: int
    findings: list[Finding]
    charts: list[Chart]
    layers: Table


def read_monitors(folder: Path) -> Monitors | None:
    """Returns what the page shows of a run's monitor.json, or None if it has no lines."""
    history: dict[int, Figures] = {}
    findings: dict[str, Finding] = {}
    with expecting_our_format(folder / FILE_NAME):
        for line in probes_of(folder):  # Only the last line's histograms are kept.
            step = line["iteration"]
            history[step] = {name: figures_of(layer) for name, layer in line["layers"].items()}
            for kind, names in line["findings"].items():
                finding = findings.setdefault(kind, Finding(kind, *FINDINGS[kind], step))
                finding.last_step = step
                finding.layers = list(names)
        if not history:
            return None
        names = list(dict.fromkeys(chain(*history.values())))
        followed = _followed(names)
        charts = _by_depth(history, names) + _by_step(history, followed)
        charts += _histograms(line, followed)
        table = _table(line, history[step])
        return Monitors(list(history), line["examples"], list(findings.values()), charts, table)


def _figure(figures: Figures, name: str, key: str) -> float:
    return figures.get(name, {}).get(key, np.nan)


def _followed(names: list[str]) -> dict[str, str]:
    """A colour for each of a few layers, evenly spread over the backbone."""
    chosen = [name for name in names if name.startswith("backbone.")] or names
    places = np.unique(np.linspace(0, len(chosen) - 1, _FOLLOWED_LAYERS).round().astype(int))
    return {
        chosen[place]: colour for place, colour in zip(places, colours(len(places)), strict=True)
    }


def _by_depth(history: dict[int, Figures], names: list[str]) -> list[Chart]:
    ends = {min(history): _FIRST_COLOUR, max(history): _LAST_COLOUR}
    charts = []
    for key, title in _BY_DEPTH.items():
        lines = []
        for step, colour in ends.items():
            values = [_figure(history[step], name, key) for name in names]
            lines.append(Line(f"step {step:,}", colour, range(len(names)), values))
        if any(np.nansum(line.y) for line in lines):
            y_range = (-0.03, 1.03) if key in ("dead", "saturated") else None
            x_label = "layers, in forward order"
            charts.append(line_chart(title, lines, x_label, y_range=y_range, ticks=_ticks(names)))
    return charts


def _by_step(history: dict[int, Figures], followed: dict[str, str]) -> list[Chart]:
    charts = []
    for key, title in _BY_STEP.items():
        lines = []
        for name, colour in followed.items():
            values = [_figure(figures, name, key) for figures in history.values()]
            lines.append(Line(name, colour, list(history), values))
        if any(np.isfinite(line.y).any() for line in lines):
            charts.append(line_chart(title, lines, "step"))
    return charts


def _histograms(line: Json, followed: dict[str, str]) -> list[Chart]:
    # Beside the peak that ReLUs make at zero, the rest shows only on a log scale.
    y_range = (0, 1.05) if any("jacobian" in layer for layer in line["layers"].values()) else None
    charts = []
    for quantity in ("activation", "gradient"):
        curves = []
        for name, colour in followed.items():
            summary = line["layers"].get(name, {}).get(quantity)
            if summary and summary["std"]:
                edges = np.array(summary["histogram"]["edges"], float)
                counts = np.array(summary["histogram"]["counts"], float)
                centres = (edges[1:] + edges[:-1]) / 2
                curves.append(Line(name, colour, centres, counts / counts.max()))
        if curves:
            title = f"Histograms of {quantity}s at step {line['iteration']:,}"
            charts.append(line_chart(title, curves, quantity, y_range=y_range, counts=False))
    return charts


def _table(line: Json, figures: Figures) -> Table:
    keys = [key for key in _BY_STEP | _BY_DEPTH if any(key in layer for layer in figures.values())]
    rows = []
    for name, layer in line["layers"].items():
        notes = [kind for kind, names in line["findings"].items() if name in names]
        values = [f"{figures[name][key]:.3g}" if key in figures[name] else None for key in keys]
        rows.append([name, *values, ", ".join(notes) or layer.get("exempt", "")])
    columns = ["layer", *(key.replace("_", " ") for key in keys), "note"]
    return Table(f"Every layer at step {line['iteration']:,}", columns, rows)


def _ticks(names: list[str]) -> dict[int, str]:
    """Each layer's name if they are few, and otherwise where each stage or head begins."""
    short = [
        re.sub(r"^(backbone\.(bottom_up\.)?|roi_heads\.|proposal_generator\.)", "", n)
        for n in names
    ]
    if len(names) <= _MOST_TICKS:
        return dict(enumerate(short))
    stages = [re.sub(r"^(fpn|conv\d|blocks\.\d+|[^.]+).*", r"\1", name) for name in short]
    ticks = {0: stages[0]}
    for place, stage in enumerate(stages):
        if stage != stages[max(ticks)]:
            if place - max(ticks) < len(names) / 20:  # The labels would overlap.
                del ticks[max(ticks)]
            ticks[place] = stage
    return ticks
