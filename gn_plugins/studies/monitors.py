"""What the studies `features` and `init` read from their runs' monitors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Probes = Sequence[dict[str, Any]]  # Of one run.

_CONV5_3 = "backbone.conv5_3"
_PERCENTILES = ("1", "20", "80", "99")


@dataclass(frozen=True)
class Monitored:
    # Further columns of the table, from one run.
    measure: Callable[[Probes], dict[str, float]]
    # From each arm's runs.
    plot: Callable[[Mapping[str, Sequence[Probes]]], Figure]


def _value(probe: dict[str, Any], *keys: str) -> float:
    """NaN where a diverged layer has no such figure."""
    found = reduce(lambda node, key: node.get(key, {}), keys, probe["layers"])
    return found if isinstance(found, int | float) else np.nan


def _draw_course(axes: Axes, runs: Sequence[Probes], keys: Sequence[str], label: str) -> None:
    """The mean over the seeds, in a band from the least to the most."""
    steps = [probe["iteration"] for probe in runs[0]]
    values = np.array([[_value(probe, *keys) for probe in probes] for probes in runs])
    (line,) = axes.plot(steps, values.mean(axis=0), label=label, linewidth=1.3)
    axes.fill_between(
        steps, values.min(0), values.max(0), color=line.get_color(), alpha=0.2, linewidth=0
    )
    axes.grid(alpha=0.25)


def _measure_features(probes: Probes) -> dict[str, float]:
    return {
        f"p{p}": _value(probes[-1], _CONV5_3, "pre_activation", "percentiles", p)
        for p in _PERCENTILES
    }


def _plot_features(arms: Mapping[str, Sequence[Probes]]) -> Figure:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    panels = figure.subplots(1, len(arms), squeeze=False)[0]
    for axes, (name, runs) in zip(panels, arms.items(), strict=True):
        for p in reversed(_PERCENTILES):
            _draw_course(
                axes, runs, (_CONV5_3, "pre_activation", "percentiles", p), f"percentile {p}"
            )
        axes.set(title=name, xlabel="step")
    panels[0].set_ylabel("conv5_3 before norm and ReLU")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def _hidden_layers(probe: dict[str, Any]) -> list[str]:
    return [name for name in probe["layers"] if name.startswith("backbone.")]


def _measure_init(probes: Probes) -> dict[str, float]:
    hidden = _hidden_layers(probes[0])
    return {
        # Glorot & Bengio's figure is for the square matrices, from one hidden layer to the next.
        "first Jacobian": fmean(
            _value(probes[0], name, "jacobian") for name in hidden[1:] or hidden
        ),
        "top saturated": _value(probes[-1], hidden[-1], "saturated"),
    }


def _plot_init(arms: Mapping[str, Sequence[Probes]]) -> Figure:
    rows = {
        "activations:\nmean": ("activation", "mean"),
        "activations:\n98th percentile": ("activation", "percentiles", "98"),
        "back-propagated\ngradients: std": ("gradient", "std"),
        "weight\ngradients: std": ("weight_gradient", "std"),
    }
    figure = Figure(figsize=(12, 9), layout="constrained")
    grid = figure.subplots(len(rows), len(arms), sharex=True, sharey="row", squeeze=False)
    for column, (name, runs) in zip(grid.T, arms.items(), strict=True):
        for axes, keys in zip(column, rows.values(), strict=True):
            for number, layer in enumerate(_hidden_layers(runs[0][0]), 1):
                _draw_course(axes, runs, (layer, *keys), f"layer {number}")
        column[0].set_title(name)
        column[-1].set_xlabel("step")
    for axes, (label, keys) in zip(grid[:, 0], rows.items(), strict=True):
        axes.set(ylabel=label, yscale="linear" if keys[0] == "activation" else "log")
    figure.legend(
        *grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
    )
    return figure


FEATURES = Monitored(_measure_features, _plot_features)
INIT = Monitored(_measure_init, _plot_init)
