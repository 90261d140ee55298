"""Draws the figures of one or more runs of benchmark.py, each as a share of stock GN's."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_PANELS = {
    "peak": "Peak memory of a step",
    "step": "Time of a step",
    "inference": "Time of inference",
}
_COLOURS = {
    "stock BN*": "#999999",
    "stock GN": "#d55e00",
    "ours": "#0072b2",
    "ours, RECOMPUTE all": "#56b4e9",
}


def draw_panel(axes: Any, rows: list[dict[str, Any]], key: str) -> None:
    largest = max(row["size"] for row in rows)
    values = {
        (row["model"], row["variant"]): row[key]
        for row in rows
        if row["size"] == largest and key in row
    }
    models = list(dict.fromkeys(model for model, _ in values))
    variants = [variant for variant in _COLOURS if (models[0], variant) in values]
    width = 0.85 / len(variants)
    for index, variant in enumerate(variants):
        shares = [values[model, variant] / values[model, "stock GN"] for model in models]
        places = [place + (index - (len(variants) - 1) / 2) * width for place in range(len(models))]
        bars = axes.bar(places, shares, width, color=_COLOURS[variant], label=variant)
        axes.bar_label(bars, fmt="%.2f", fontsize=7)
    axes.set_xticks(range(len(models)), models)
    axes.set_title(_PANELS[key], fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="the JSON files of benchmark.py")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()

    figure = Figure(figsize=(11, 2.7 * len(options.runs) + 0.3), layout="constrained")
    for path, (strip,) in zip(
        options.runs, figure.subfigures(len(options.runs), squeeze=False), strict=True
    ):
        run = json.loads(path.read_text())
        keys = [key for key in _PANELS if key in run["rows"][0]]
        strip.suptitle(run["title"], fontsize=11, fontweight="bold")
        (panels,) = strip.subplots(1, len(keys), sharey=True, squeeze=False)
        for axes, key in zip(panels, keys, strict=True):
            draw_panel(axes, run["rows"], key)
        panels[0].set_ylabel("Share of stock GN")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    figure.savefig(options.out, dpi=90)


if __name__ == "__main__":
    main()
