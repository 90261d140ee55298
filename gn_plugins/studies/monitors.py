"""The plots that the studies `features` and `init` draw from their runs' monitors."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..data.records import Json

# The lines of one run's monitor file.
Probes = Sequence[Json]
# For each arm's name, the probes of each of its runs.
ProbesByArm = Mapping[str, Sequence[Probes]]

_CONV5_3_PERCENTILES = ("backbone.conv5_3", "pre_activation", "percentiles")
_PERCENTILES = ("99", "80", "20", "1")
# Each row of the `init` plot: its label, its scale, and its keys within a layer's probe.
_INIT_ROWS = [
    ("activations:\nmean", "linear", ("activation", "mean")),
    ("activations:\n98th percentile", "linear", ("activation", "percentiles", "98")),
    ("back-propagated\ngradients: std", "log", ("gradient", "std")),
    ("weight\ngradients: std", "log", ("weight_gradient", "std")),
]


def _value(probe: Json, *keys: str) -> float:
    """Returns NaN where a diverged layer has no such figure."""
    node = probe["layers"]
    for key in keys:
        node = node.get(key, {})
    if isinstance(node, int | float):
        return node
    return np.nan


def _draw_curve(axes: Axes, runs: Sequence[Probes], label: str, *keys: str) -> None:
    """Draws the mean over the seeds, in a band from the least to the most."""
    steps = [probe["iteration"] for probe in runs[0]]
    values = [[_value(probe, *keys) for probe in probes] for probes in runs]
    (line,) = axes.plot(steps, np.mean(values, 0), label=label, linewidth=1.3)
    axes.fill_between(
        steps, np.min(values, 0), np.max(values, 0), color=line.get_color(), alpha=0.2, linewidth=0
    )
    axes.grid(alpha=0.25)


def plot_features(arms: ProbesByArm) -> Figure:
    """Draws Figure 6 of Wu & He."""
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    panels = figure.subplots(1, len(arms), squeeze=False)[0]
    for axes, name in zip(panels, arms, strict=True):
        for p in _PERCENTILES:
            _draw_curve(axes, arms[name], f"percentile {p}", *_CONV5_3_PERCENTILES, p)
        axes.set(title=name, xlabel="step")
    panels[0].set_ylabel("conv5_3 before norm and ReLU")
    figure.legend(handles=panels[0].lines, loc="outside right center", frameon=False)
    return figure


def plot_init(arms: ProbesByArm) -> Figure:
    """Draws each hidden layer's activations and gradients, with a column for each arm."""
    figure = Figure(figsize=(12, 9), layout="constrained")
    grid = figure.subplots(len(_INIT_ROWS), len(arms), sharex=True, sharey="row", squeeze=False)
    for row, (label, scale, keys) in zip(grid, _INIT_ROWS, strict=True):
        for axes, runs in zip(row, arms.values(), strict=True):
            hidden = [name for name in runs[0][0]["layers"] if name.startswith("backbone.")]
            for number, layer in enumerate(hidden, 1):
                _draw_curve(axes, runs, f"layer {number}", layer, *keys)
        row[0].set(ylabel=label, yscale=scale)
    for column, name in enumerate(arms):
        grid[0, column].set_title(name)
        grid[-1, column].set_xlabel("step")
    figure.legend(handles=grid[0, 0].lines, loc="outside lower center", ncols=5, frameon=False)
    return figure
