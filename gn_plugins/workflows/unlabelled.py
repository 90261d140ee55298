"""Finds the files that a trained model is run on, for predict, export and convert."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from detectron2.data import DatasetCatalog

from ..data.dataset import Dataset
from ..data.findings import Findings
from ..data.inventory import Inventory
from ..data.media import suffix_of
from ..data.records import Record
from ..data.sources import read_dataset
from ..data.synthetic.stream import SHAPESET
from ..errors import InputError, capped
from ..tasks import Task
from .prediction_folder import is_output

logger = logging.getLogger(__name__)

_DATASET_ENDINGS = (".json", ".csv", ".tsv", ".txt", ".gz", ".yaml", ".yml")
_SPLIT_ENDINGS = ("#train", "#val", "#test")


def read_unlabelled(
    inputs: Sequence[str],
    task: Task,
    root: str,
    more_suffixes: Collection[str] = (),
    out: Path | None = None,
) -> Dataset:
    """Returns the files that a trained model is to be run on.

    Args:
        inputs: Files and folders, or one dataset, whose image ids then carry over to the results.
        task: The model's task.
        root: The folder of a dataset's files, or "".
        more_suffixes: What to take from a folder beside the task's own kind of file.
        out: The folder that predict writes. Its outputs are left out of a folder above it.
    """
    wanted = task.data.files_name
    if any(map(_names_a_dataset, inputs)):
        if len(inputs) > 1:
            raise InputError("Give one dataset, or any number of files and folders, but not both.")
        dataset = read_dataset(inputs[0], root, needs_labels=False)
        dataset.findings.require_sound()
        dataset.findings.notes.clear()  # They are about annotations, which are not used here.
        dataset.records += dataset.unlabelled
        dataset = task.data.accept_unlabelled(dataset)
        for record in dataset.records:
            record.pop("label", None)
        return dataset
    suffixes = {*task.data.suffixes, *more_suffixes}
    paths = []
    for name in inputs:
        paths += _files_in(Path(name).expanduser(), suffixes, wanted, out)
    records = [Record(file_name=str(p.absolute()), name=str(p)) for p in dict.fromkeys(paths)]
    return Dataset(f"The {wanted}", "files", records, [], Findings(f"The {wanted}"))


def _names_a_dataset(name: str) -> bool:
    has_ending = name.lower().endswith(_DATASET_ENDINGS + _SPLIT_ENDINGS)
    return has_ending or name == SHAPESET or name in DatasetCatalog


def _files_in(path: Path, suffixes: Collection[str], wanted: str, out: Path | None) -> list[Path]:
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    if not path.is_dir():
        return [path]
    inventory = Inventory(path)
    found = inventory.with_suffix(suffixes)
    others = [Path(name) for name in inventory.files if suffix_of(name) not in suffixes]
    if out is not None and out.resolve().is_relative_to(path.resolve()):
        found = [file for file in found if not is_output(file, out)]
        others = [file for file in others if not is_output(file, out)]
    if not found:
        only = f", only {capped(others)}" if others else ""
        raise InputError(f"There are no {wanted} in {path}{only}.")
    if others:
        logger.warning(
            f"Leaving out {len(others)} files that are not {wanted} by their extension: "
            f"{capped(others)}"
        )
    return found
