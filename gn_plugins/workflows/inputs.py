"""The files that a trained model is to be run on. They need no labels."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog

from ..data.dataset import Dataset
from ..data.findings import Findings
from ..data.media import VIDEO_SUFFIXES, files_with
from ..data.records import Record
from ..data.sources import read_dataset
from ..data.synthetic.stream import SHAPESET
from ..errors import InputError, capped
from ..tasks import Task
from .prediction_folder import is_output

logger = logging.getLogger(__name__)

_LIST_SUFFIXES = (
    ".json",
    ".csv",
    ".tsv",
    ".txt",
    ".gz",
    ".yaml",
    ".yml",
    "#train",
    "#val",
    "#test",
)


def gather_inputs(
    inputs: Sequence[str], task: Task, root: str, out: Path, videos: bool = False
) -> Dataset:
    """Files and folders of files, or one dataset, whose image ids then carry over to the results."""
    wanted, suffixes = task.files_name, task.suffixes | (VIDEO_SUFFIXES if videos else frozenset())
    if any(
        name == SHAPESET or name in DatasetCatalog or name.lower().endswith(_LIST_SUFFIXES)
        for name in inputs
    ):
        if len(inputs) > 1:
            raise InputError("Give one dataset, or any number of files and folders, but not both.")
        dataset = read_dataset(inputs[0], root)
        dataset.findings.require_sound()
        dataset.findings.notes.clear()  # They are about annotations, which are not used here.
        dataset.records += dataset.unlabelled
        dataset = task.accept_unlabelled(dataset)
        records = dataset.records
    else:
        paths = [
            path
            for name in inputs
            for path in _expand(Path(name).expanduser(), suffixes, wanted, out)
        ]
        records = [
            Record(file_name=str(path.absolute()), name=str(path)) for path in dict.fromkeys(paths)
        ]
        dataset = Dataset(f"The {wanted}", "files", records, [], Findings(f"The {wanted}"))
    for record in records:
        record.pop("label", None)
    return dataset


def _expand(path: Path, suffixes: Any, wanted: str, out: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    if not path.is_dir():
        return [path]
    found, others = files_with(suffixes, path)
    if out.resolve().is_relative_to(path.resolve()):  # What an earlier call wrote is no input.
        found, others = (
            [file for file in files if not is_output(file, out)] for files in (found, others)
        )
    if not found:
        raise InputError(
            f"There are no {wanted} in {path}{f', only {capped(others)}' if others else ''}."
        )
    if others:
        logger.warning(
            f"Leaving out {len(others)} files that are not {wanted} by their extension: {capped(others)}"
        )
    return found
