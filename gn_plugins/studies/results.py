"""A finished study as a table, and its files."""

import csv
import io
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..analysis.monitor_file import read_monitor
from ..files import replacing, write_json
from .catalog import Arm, Study

FILES = ("results.json", "results.csv", "plot.png", "monitors.png")


@dataclass(frozen=True)
class Outcome:
    """Of one run. One that diverged has no error."""

    error: float | None
    cpu_seconds: float
    message: str = ""


@dataclass(frozen=True)
class Row:
    arm: Arm
    # By seed.
    outcomes: list[Outcome]
    folders: list[Path]

    @property
    def errors(self) -> list[float]:
        return [outcome.error for outcome in self.outcomes if outcome.error is not None]

    @property
    def diverged(self) -> int:
        return len(self.outcomes) - len(self.errors)

    def probes(self) -> list[list[dict[str, Any]]]:
        """Of each run that did not diverge."""
        runs = zip(self.folders, self.outcomes, strict=True)
        return [
            found for folder, o in runs if o.error is not None and (found := read_monitor(folder))
        ]


@dataclass(frozen=True)
class Results:
    study: Study
    rows: list[Row]
    # What was trained on what, here and in the publication.
    ours: str
    published: str

    @property
    def cpu_minutes(self) -> float:
        runs = {
            folder: o
            for row in self.rows
            for folder, o in zip(row.folders, row.outcomes, strict=True)
        }
        return sum(outcome.cpu_seconds for outcome in runs.values()) / 60

    def table(self) -> list[dict[str, Any]]:
        """Errors are top-1, in percent. Means and spreads are over the runs that did not diverge."""
        lines = [self._line(row) for row in self.rows]
        columns = max(lines, key=len)
        return [{column: line.get(column) for column in columns} for line in lines]

    def write(self, folder: Path) -> list[Path]:
        json_file, csv_file, plot_file, monitors_file = paths = [folder / name for name in FILES]
        table = self.table()
        rows = [
            line
            | {"settings": row.arm.settings, "runs": [asdict(outcome) for outcome in row.outcomes]}
            for line, row in zip(table, self.rows, strict=True)
        ]
        write_json(
            json_file, {"ours": self.ours, "published": self.published, "rows": rows}, indent=2
        )

        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(
            [*table[0], *(f"seed {seed}" for seed in range(len(self.rows[0].outcomes)))]
        )
        for line, row in zip(table, self.rows, strict=True):
            cells = [*line.values(), *(outcome.error for outcome in row.outcomes)]
            writer.writerow([round(cell, 4) if isinstance(cell, float) else cell for cell in cells])
        with replacing(csv_file) as file:
            file.write(text.getvalue().encode())

        self._save(self._plot(), plot_file)
        if self.study.monitored and (
            runs := {r.arm.name: p for r in self.rows if (p := r.probes())}
        ):
            self._save(self.study.monitored.plot(runs), monitors_file)
            return paths
        return paths[:-1]

    def _line(self, row: Row) -> dict[str, Any]:
        errors = row.errors
        line: dict[str, Any] = {
            "arm": row.arm.name,
            "error": fmean(errors) if errors else None,
            "std": stdev(errors) if len(errors) > 1 else None,
            "least": min(errors, default=None),
            "most": max(errors, default=None),
            "diverged": row.diverged,
            "published": row.arm.published,
        }
        if self.study.monitored and (
            measures := list(map(self.study.monitored.measure, row.probes()))
        ):
            means = {name: fmean(measure[name] for measure in measures) for name in measures[0]}
            line |= {name: mean if math.isfinite(mean) else None for name, mean in means.items()}
        return line

    def _save(self, figure: Figure, path: Path) -> None:
        figure.suptitle(f"Small-scale: {self.ours}", parse_math=False, wrap=True)
        with replacing(path) as file:
            figure.savefig(file, format="png", dpi=90)

    def _plot(self) -> Figure:
        figure = Figure(figsize=(10, 4), layout="constrained")
        ours, theirs = figure.subplots(1, 2, sharex=True)
        places = list(dict.fromkeys(row.arm.place for row in self.rows))
        names = list(dict.fromkeys(row.arm.series for row in self.rows))
        for number, series in enumerate(names):
            rows = {
                places.index(row.arm.place): row for row in self.rows if row.arm.series == series
            }
            style = {
                "color": f"C{number}",
                "marker": "o",
                "linestyle": "-" if series else "",
                "label": series,
            }
            _draw_runs(ours, rows, style, shift=0.06 * (number - (len(names) - 1) / 2))
            published = {
                x: row.arm.published for x, row in rows.items() if row.arm.published is not None
            }
            theirs.plot(list(published), list(published.values()), **style)
        ours.set_title("Ours: the mean, and a cross for each seed", fontsize=10)
        theirs.set_title(f"Published: {self.published}", fontsize=10)
        for axes in (ours, theirs):
            axes.set_xticks(range(len(places)), places)
            axes.set(
                xlabel=self.study.axis, ylabel="top-1 error (%)", xlim=(-0.4, len(places) - 0.6)
            )
            axes.grid(alpha=0.25)
            if len(names) > 1:
                axes.legend(frameon=False)
        return figure


def _draw_runs(axes: Axes, rows: dict[int, Row], style: dict[str, Any], shift: float) -> None:
    means = [fmean(row.errors) if row.errors else math.nan for row in rows.values()]
    axes.plot([x + shift for x in rows], means, **style)
    for x, row in rows.items():
        axes.plot(
            [x + shift] * len(row.errors),
            row.errors,
            "x-",
            color=style["color"],
            alpha=0.6,
            linewidth=0.8,
        )
        if row.diverged:
            place: dict[str, Any] = {
                "transform": axes.get_xaxis_transform(),
                "rotation": 90,
                "ha": "center",
                "va": "top",
            }
            axes.text(
                x + 3 * shift,
                0.98,
                f"{row.diverged} diverged",
                color=style["color"],
                fontsize=8,
                **place,
            )
