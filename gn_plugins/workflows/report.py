"""Writes a report, with pictures from each detector's validation data if it can be found."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..analysis.report.page import require_report_path, write_page
from ..analysis.report.predictions import DetectorErrors
from ..analysis.report.runs import Run, Validation, expecting_our_format, read_runs
from ..data.digests import assign_keys
from ..data.sources import locate, read_dataset
from ..engine.checkpoint import Checkpoint
from ..engine.run_folder import RunFolder
from ..errors import InputError
from ..files import read_json
from ..tasks import task_for


def write_report(folders: Sequence[Path], out: Path, val: str = "", root: str = "") -> None:
    """Writes one HTML page about some runs.

    Args:
        folders: The runs' folders.
        out: The page's file.
        val, root: Stand in for a run's own validation data where that gives no pictures.
    """
    if val:
        locate(val)
    if root and not Path(root).expanduser().is_dir():
        raise InputError(f"--root {root} is not a folder.")
    runs = read_runs([folder.expanduser() for folder in folders])
    out = out.expanduser()
    require_report_path(out)
    write_page(runs, out, partial(_errors, val=val, root=root))


def _errors(run: Run, validation: Validation, val: str, root: str) -> DetectorErrors:
    own = (validation.source, run.settings.get("DATASETS.ROOT", ""))
    problem = InputError("The folder does not say which data was scored: name it with --val.")
    for source, folder in dict.fromkeys([own, (val or validation.source, root)]):
        if source:
            try:
                return _explain(run, validation, source, folder)
            except (InputError, OSError) as error:
                problem = InputError(str(error))
    raise problem


def _explain(run: Run, validation: Validation, source: str, root: str) -> DetectorErrors:
    checkpoint = _scored_checkpoint(run, validation)
    settings = checkpoint.config if checkpoint and checkpoint.config else run.settings
    dataset = read_dataset(source, root, settings.get("MODEL.CLASS_NAMES") or None)
    training = list(settings.get("DATASETS.TRAIN", ()))
    if (
        checkpoint
        and checkpoint.files
        and checkpoint.files.held_out
        and validation.source in training
    ):
        assign_keys(dataset, training.index(validation.source))
        dataset.records = [r for r in dataset.records if r["key"] in checkpoint.files.held_out]
    failed = set(validation.failed)
    dataset.set_aside(
        {index: "" for index, record in enumerate(dataset.records) if record["name"] in failed}
    )
    with expecting_our_format(validation.predictions):
        entries = read_json(validation.predictions)
        score = validation.scores["bbox"]["AP"] or 0
        return task_for(dataset).evaluator.explain_errors(dataset, entries, score)


def _scored_checkpoint(run: Run, validation: Validation) -> Checkpoint | None:
    """Only a checkpoint knows which files its run has held out. The run may have been moved."""
    for path in (Path(validation.weights), RunFolder(run.folder).final):
        with suppress(InputError, OSError):
            return Checkpoint.load(path)
    return None
