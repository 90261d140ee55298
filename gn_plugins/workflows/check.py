"""Describes a dataset, and says what is wrong with it."""

import logging
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from ..data.dataset import KIND_NAMES, Dataset
from ..data.findings import describe
from ..data.formats.coco.writer import write_coco
from ..data.inventory import COCO_COPY, CONTACT_SHEET
from ..data.sources import read_dataset
from ..data.verify import report_skipped
from ..errors import InputError
from ..files import require_folder
from ..tasks import Table, Task, task_for
from ..tasks.fonts import keyed
from ..tasks.pictures import contact_sheet
from .inputs import check_files, open_run_data, trainable
from .models import adopt_data
from .preparation import require_fit
from .recipe import choose_recipe
from .request import Request, configure
from .show import show_table

logger = logging.getLogger(__name__)

_PICTURES = 16


def check(data: str, root: str, out: Path | None, as_coco: Path | None = None) -> None:
    """Logs what a dataset holds, and raises ``InputError`` if train would refuse it.

    Args:
        data: A DATA argument.
        root: The folder of the images or videos, or "".
        out: A file or a folder for a contact sheet.
        as_coco: A new file for the annotations in COCO's format.
    """
    if as_coco is not None and as_coco.exists():
        raise InputError(f"{as_coco} already exists. Choose another --as-coco.")
    dataset = read_dataset(data, root)
    dataset.require_all_used()
    task = task_for(dataset)
    if as_coco is not None and not all("annotations" in record for record in dataset.records):
        raise InputError(
            f"--as-coco is for boxes and masks, but {data} holds {KIND_NAMES[dataset.kind]}."
        )
    task.data.verify(dataset)
    report_skipped(dataset)
    noun = "vectors" if dataset.in_memory else task.data.files_name
    logger.info(
        f"{len(dataset.records)} {noun} of {len(dataset.classes)} classes, "
        f"and {len(dataset.skipped)} bad files\n"
    )
    for table in (*task.visualizer.summary(dataset), _sizes(dataset)):
        show_table(table)
    if dataset.findings.notes:
        logger.info("\n".join(["Notes:", *describe(dataset.findings.notes)]))
    if out is not None and dataset.records:
        if dataset.in_memory:
            raise InputError(f"{data} has no image files for a contact sheet. Leave out --out.")
        logger.info(f"Wrote {_write_contact_sheet(task, dataset, out)}")
        numbered = [name for name in keyed(dataset.classes) if name not in dataset.classes]
        if numbered:
            logger.info(
                "No font here can draw these classes, so the picture numbers them: "
                + ", ".join(numbered)
            )
    dataset.findings.require_sound()
    task.data.require_labels(dataset)
    _require_trainable(dataset, root)
    if as_coco is not None:
        write_coco(dataset, as_coco, COCO_COPY)
        logger.info(f"Wrote {as_coco}")
    for split, name in dataset.other_splits.items():
        logger.info(f"This was its train split. For its {split} split, give: {name}")
    logger.info("The data is ready to use.")


def _require_trainable(dataset: Dataset, root: str) -> None:
    """Prepares the data as train does without a config, and decodes the validation split too."""
    on_cpu = {"MODEL.DEVICE": "cpu"}
    request = Request(None, train=dataset.source, root=root or None, weights="", overrides=on_cpu)
    command_line = request.command_line()
    recipe, _, _ = choose_recipe(command_line, [dataset], processes=1)
    settings = configure([*recipe, command_line])
    settings, data = open_run_data(request, settings, [dataset])
    train = trainable(settings.cfg, data.without_validation_files())
    require_fit(adopt_data(settings, train.classes, train, train, data.validation), data, None)
    for split in data.validation:
        if split.source != dataset.source:
            data.task.data.verify(split)
            check_files(data.task, split, skip_bad=False)
            noun = data.task.data.files_name
            logger.info(f"{split.source} has {len(split.records)} {noun}, and 0 bad files.")


def _sizes(dataset: Dataset) -> Table:
    records: list[Any] = dataset.records
    sizes = {}
    for key in ("width", "height", "frames"):
        sizes[key] = [record[key] for record in records if key in record]
    sizes["values"] = [record["values"].size for record in records if "values" in record]
    sizes["object size"] = [
        round((item["bbox"][2] * item["bbox"][3]) ** 0.5) for item in dataset.objects()
    ]
    rows = [[name, min(own), round(median(own)), max(own)] for name, own in sizes.items() if own]
    return Table(["", "min", "median", "max"], rows)


def _write_contact_sheet(task: Task, dataset: Dataset, path: Path) -> Path:
    """Draws files from all over the dataset into a file or a folder, and returns the file."""
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        path /= CONTACT_SHEET
    if path.exists() and any(path.samefile(record["file_name"]) for record in dataset.records):
        raise InputError(f"{path} is one of the dataset's own images. Choose another --out.")
    chosen = np.unique(np.linspace(0, len(dataset.records) - 1, _PICTURES).round().astype(int))
    drawn = [task.visualizer.draw_record(dataset, dataset.records[index]) for index in chosen]
    pictures, captions = zip(*drawn, strict=True)
    require_folder(path.parent)
    contact_sheet(pictures, captions).save(path)
    return path
