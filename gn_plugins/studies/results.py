"""A finished study as a table, and its files."""

import csv
import io
from collections import defaultdict
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev

from matplotlib.figure import Figure

from ..analysis.monitor_file import read_monitor
from ..data.records import Json
from ..errors import capped
from ..files import replacing, write_json
from .catalog import Arm, Study
from .monitors import Probes

FILES = ("results.json", "results.csv", "plot.png", "monitors.png")


@dataclass(frozen=True)
class Outcome:
    """One run's top-1 error in percent, or None if it diverged, and what it cost."""

    error: float | None
    cpu_seconds: float
    message: str = ""


@dataclass(frozen=True)
class Row:
    """An arm, with the outcome and the run folder of each seed."""

    arm: Arm
    outcomes: list[Outcome]
    folders: list[Path]

    @property
    def errors(self) -> list[float]:
        return [outcome.error for outcome in self.outcomes if outcome.error is not None]

    @property
    def mean(self) -> float | None:
        return fmean(self.errors) if self.errors else None

    @property
    def diverged(self) -> int:
        return len(self.outcomes) - len(self.errors)

    @cached_property
    def probes(self) -> list[Probes]:
        """The monitors of each run that has any and did not diverge."""
        runs = zip(self.folders, self.outcomes, strict=True)
        monitors = [read_monitor(folder) for folder, outcome in runs if outcome.error is not None]
        return list(filter(None, monitors))


@dataclass(frozen=True)
class Results:
    """A study's rows. ``ours`` and ``published`` say what was trained on what, here and there."""

    study: Study
    rows: list[Row]
    ours: str
    published: str

    def table(self) -> list[Json]:
        """Returns a line for each arm, over its runs that did not diverge."""
        return [
            {
                "arm": row.arm.name,
                "error": row.mean,
                "std": stdev(row.errors) if len(row.errors) > 1 else None,
                "diverged": row.diverged,
                "published": row.arm.published,
            }
            for row in self.rows
        ]

    def write(self, folder: Path) -> list[Path]:
        """Writes the table and the plots into ``folder``, and returns the files' paths."""
        json_file, csv_file, plot_file, monitors_file = [folder / name for name in FILES]
        table = self.table()
        text = io.StringIO()
        writer = csv.writer(text)
        seeds = range(len(self.rows[0].outcomes))
        writer.writerow([*table[0], *(f"seed {seed}" for seed in seeds)])
        for line, row in zip(table, self.rows, strict=True):
            writer.writerow([*line.values(), *(outcome.error for outcome in row.outcomes)])
            # Only the JSON file has these.
            line.update(settings=row.arm.settings, runs=list(map(asdict, row.outcomes)))
        contents = {"ours": self.ours, "published": self.published, "rows": table}
        write_json(json_file, contents, indent=2)
        with replacing(csv_file) as file:
            file.write(text.getvalue().encode())

        figures = {plot_file: self._plot()}
        arms = {row.arm.name: row.probes for row in self.rows if row.probes}
        if self.study.monitored and arms:
            figures[monitors_file] = self.study.monitored(arms)
        for path, figure in figures.items():
            figure.suptitle(f"Small-scale: {self.ours}", parse_math=False, wrap=True)
            with replacing(path) as file:
                figure.savefig(file, format="png", dpi=90)
        return [json_file, csv_file, *figures]

    def _plot(self) -> Figure:
        figure = Figure(figsize=(10, 4), layout="constrained")
        ours, theirs = figure.subplots(1, 2, sharex=True)
        series = defaultdict(list)
        for row in self.rows:
            series[row.arm.series].append(row)

        for name, rows in series.items():
            style = "o-" if name else "o"
            places = [row.arm.place for row in rows]
            (line,) = ours.plot(places, [row.mean for row in rows], style, label=name)
            theirs.plot(places, [row.arm.published for row in rows], style, label=name)
            for row in rows:
                seeds = [row.arm.place] * len(row.errors)
                ours.plot(seeds, row.errors, "x", color=line.get_color(), alpha=0.6)

        title = "Ours: the mean, and a cross for each seed"
        diverged = [f"{row.arm.name} ({row.diverged})" for row in self.rows if row.diverged]
        if diverged:
            title += f"\nRuns that diverged: {capped(diverged)}"
        ours.set_title(title, fontsize=10)
        theirs.set_title(f"Published: {self.published}", fontsize=10)
        for axes in (ours, theirs):
            axes.set(xlabel=self.study.axis, ylabel="top-1 error (%)")
            axes.set_xlim(-0.4, len(axes.get_xticks()) - 0.6)  # Also for arms without a figure.
            axes.grid(alpha=0.25)
            if len(series) > 1:
                axes.legend(frameon=False)
        return figure
