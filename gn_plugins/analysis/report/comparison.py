"""The parts of a report that set runs side by side: scores, curves and settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from detectron2.config import get_cfg

from ...config import add_gn_config, flatten
from .charts import Chart, Line, line_chart
from .runs import KINDS, SCORE_CURVES, Run

_HEADINGS = {"top1": "top-1", "top5": "top-5"}
_OTHER_CURVES = {"lr": "Learning rate", "time": "Seconds a step"}
_LINEAR = dict.fromkeys(["lr", *SCORE_CURVES], (0, None))
_OWN_PATHS = {"OUTPUT_DIR", "MODEL.TRAINED_WEIGHTS", "MODEL.INITIAL_WEIGHTS"}
_ABSENT = "(not in this version)"


@dataclass
class Table:
    """The first cell of a row is its name."""

    title: str
    columns: list[str]
    rows: list[list[Any]]


def score_tables(runs: Sequence[Run]) -> list[Table]:
    tables = []
    others = {
        kind: kind
        for run in runs
        for v in run.validations
        for kind in v.scores
        if kind not in KINDS
    }
    for kind, title in (KINDS | others).items():
        scored = [v for run in runs for v in run.validations if kind in v.scores]
        keys = list(dict.fromkeys(key for v in scored for key in v.scores[kind]))
        rows = []
        for v in scored:
            rows.append([v.title, *(v.scores[kind].get(key) for key in keys)])
            if kind in v.medians:
                name = f"{v.title}, median of the last {v.median_epochs} epochs"
                rows.append([name, *(v.medians[kind].get(key, "") for key in keys)])
        if rows:
            tables.append(Table(title, ["run", *(_HEADINGS.get(key, key) for key in keys)], rows))
    return tables


def class_tables(runs: Sequence[Run]) -> list[Table]:
    """Validation sets with the same classes share a table, with the weakest class first."""
    tables = []
    for kind in KINDS:
        groups: dict[frozenset[str], list[Any]] = {}
        for validation in (v for run in runs for v in run.validations if v.per_class.get(kind)):
            groups.setdefault(frozenset(validation.per_class[kind]), []).append(validation)
        title = next(name for key, name in SCORE_CURVES.items() if key.startswith(kind))
        for group in groups.values():
            rows = [
                [name, *(v.per_class[kind][name] for v in group)]
                for name in group[0].per_class[kind]
            ]
            rows.sort(key=lambda row: (row[1] is None, row[1] or 0))
            tables.append(
                Table(
                    f"{title} of {len(rows):,} classes", ["class", *(v.title for v in group)], rows
                )
            )
    return tables


def curve_charts(runs: Sequence[Run], colour_of: dict[str, str]) -> dict[str, list[Chart]]:
    """By task, because a detector's loss says nothing beside a classifier's."""
    by_task: dict[str, list[Run]] = {}
    for run in runs:
        if run.curves:
            by_task.setdefault(run.task, []).append(run)
    return {task: _curves(group, colour_of) for task, group in by_task.items()}


def differing_settings(runs: Sequence[Run]) -> Table | None:
    """None unless two runs have settings."""
    configured = [run for run in runs if run.settings]
    if len(configured) < 2:
        return None
    defaults = get_cfg()
    add_gn_config(defaults)
    usual = flatten(defaults)
    rows = []
    for key in sorted({key for run in configured for key in run.settings} - _OWN_PATHS):
        # A key that is newer than a run is no difference while the others leave it at its default.
        if len({_shown(run.settings.get(key, usual.get(key))) for run in configured}) > 1:
            rows.append([key, *(_shown(run.settings.get(key, _ABSENT)) for run in configured)])
    return Table("Settings that differ", ["setting", *(run.name for run in configured)], rows)


def _curves(runs: list[Run], colour_of: dict[str, str]) -> list[Chart]:
    batches: list[Any] = [run.settings.get("SOLVER.IMS_PER_BATCH") for run in runs]
    by_samples = all(isinstance(batch, int) for batch in batches) and len(set(batches)) > 1
    losses = sorted({key for run in runs for key in run.curves if key.startswith("loss")})
    titles = {"total_loss": "Loss"} | {
        key: f"{name} in validation" for key, name in SCORE_CURVES.items()
    }
    titles |= {key: key for key in losses if len(losses) > 1} | _OTHER_CURVES
    charts = []
    for key, title in titles.items():
        lines = []
        for run, batch in zip(runs, batches, strict=True):
            if key in run.curves:
                steps, values = run.curves[key]
                lines.append(
                    Line(
                        run.name, colour_of[run.name], steps * (batch if by_samples else 1), values
                    )
                )
        if lines:
            x_label = "samples seen" if by_samples else "step"
            charts.append(line_chart(title, lines, x_label, y_range=_LINEAR.get(key)))
    return charts


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_shown, value))}]"
    return f"{value:.12g}" if isinstance(value, float) else str(value) or '""'
