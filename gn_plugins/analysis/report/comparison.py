"""The parts of a report that set runs side by side: scores, curves and settings."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from ...config import default_config, flatten
from .charts import Chart, line_chart
from .runs import KINDS, Run, Validation

_HEADINGS = {"top1": "top-1", "top5": "top-5"}
_OTHER_CURVES = {"lr": "Learning rate", "time": "Seconds a step"}
_SCORE_CURVES = {"training/top1": "Top-1 in training"} | {
    f"{name}/{kind.headline}": f"{kind.headline_title} in validation"
    for name, kind in KINDS.items()
}
_Y_RANGES = dict.fromkeys(["lr", *_SCORE_CURVES], (0, None))
_OWN_PATHS = {"OUTPUT_DIR", "MODEL.TRAINED_WEIGHTS", "MODEL.INITIAL_WEIGHTS"}
_ABSENT = "(not in this version)"


@dataclass
class Table:
    """The first cell of a row is its name."""

    title: str
    columns: list[str]
    rows: Sequence[Sequence[object]]


def score_tables(validations: Sequence[Validation]) -> list[Table]:
    """Returns a table for each kind of score, with the known kinds first."""
    tables = []
    for kind in dict.fromkeys(chain(KINDS, *(validation.scores for validation in validations))):
        scored = [validation for validation in validations if kind in validation.scores]
        keys = dict.fromkeys(key for validation in scored for key in validation.scores[kind])
        rows = [[own.title, *map(own.scores[kind].get, keys)] for own in scored]
        if rows:
            title = KINDS[kind].title if kind in KINDS else kind
            tables.append(Table(title, ["run", *(_HEADINGS.get(key, key) for key in keys)], rows))
    return tables


def class_tables(validations: Sequence[Validation]) -> list[Table]:
    """Returns a table for each kind of score, with the first run's weakest class first."""
    tables = []
    for kind, shown in KINDS.items():
        scored = [validation for validation in validations if validation.per_class.get(kind)]
        classes = dict.fromkeys(name for own in scored for name in own.per_class[kind])
        rows = [[name, *(own.per_class[kind].get(name) for own in scored)] for name in classes]
        rows.sort(key=lambda row: (row[1] is None, row[1] or 0))
        if rows:
            title = f"{shown.headline_title} of {len(rows):,} classes"
            tables.append(Table(title, ["class", *(own.title for own in scored)], rows))
    return tables


def curve_charts(runs: Sequence[Run], colour_of: dict[str, str]) -> dict[str, list[Chart]]:
    """By task, because a detector's loss says nothing beside a classifier's."""
    by_task = defaultdict(list)
    for run in runs:
        if run.curves:
            by_task[run.task].append(run)
    return {task: _curves(group, colour_of) for task, group in by_task.items()}


def differing_settings(runs: Sequence[Run]) -> Table | None:
    """None unless two runs have settings."""
    configured = [run for run in runs if run.settings]
    if len(configured) < 2:
        return None
    usual = flatten(default_config())
    # A key that is newer than a run is no difference while the others keep its default.
    rows = [
        [key, *(_shown(run.settings.get(key, _ABSENT)) for run in configured)]
        for key in sorted({key for run in configured for key in run.settings} - _OWN_PATHS)
        if len({_shown(run.settings.get(key, usual.get(key))) for run in configured}) > 1
    ]
    return Table("Settings that differ", ["setting", *(run.name for run in configured)], rows)


def _curves(runs: list[Run], colour_of: dict[str, str]) -> list[Chart]:
    batches = [run.settings.get("SOLVER.IMS_PER_BATCH") for run in runs]
    by_samples = all(isinstance(batch, int) for batch in batches) and len(set(batches)) > 1
    titles = {"total_loss": "Loss", **_SCORE_CURVES}
    losses = sorted({key for run in runs for key in run.curves if key.startswith("loss")})
    if len(losses) > 1:
        titles |= {key: key for key in losses}
    charts = []
    for key, title in (titles | _OTHER_CURVES).items():
        lines = {}
        for run, batch in zip(runs, batches, strict=True):
            if key in run.curves:
                steps, values = run.curves[key]
                if by_samples:
                    steps = steps * batch
                lines[run.name] = steps, values
        if lines:
            x_label = "samples seen" if by_samples else "step"
            y_range = _Y_RANGES.get(key)
            charts.append(line_chart(title, lines, x_label, y_range=y_range, colour_of=colour_of))
    return charts


def _shown(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_shown, value))}]"
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(value) or '""'
