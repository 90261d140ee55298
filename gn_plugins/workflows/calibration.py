"""Runs the conversion to GN on a config's model and the user's files."""

import logging
import random
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from torch import nn

from ..data.records import Sample
from ..errors import InputError, PoorConversion, UnreadableFile
from ..progress import progress
from ..tasks import task_of
from ..weights.convert import convert_to_group_norm
from ..weights.convert.samples import Forward, tensors_in
from .inputs import gather_inputs

logger = logging.getLogger(__name__)

LEAST_FILES, MOST_FILES = 10, 300
# A CPU takes minutes over this many values: 300 photos of 448x448, or 56 of 800x1333.
_MOST_VALUES_ON_A_CPU = 300 * 3 * 448 * 448


def read_samples(cfg: CfgNode, data: str, root: str, out: Path) -> list[Sample]:
    """A seeded choice of the files, so that no one subfolder stands for all, as they are tested."""
    task, samples, values = task_of(cfg), [], 0
    dataset = gather_inputs([data], task, root, out)
    mapper, failures = (
        task.mapper(cfg, False),
        [f"{name}: {reason}" for name, reason in dataset.skipped],
    )
    for record in random.Random(0).sample(dataset.records, len(dataset.records)):
        try:
            samples.append(mapper(record))
        except UnreadableFile as error:
            failures.append(str(error))
            continue
        values += sum(tensor.numel() for tensor in tensors_in(samples[-1]))
        long_enough = (
            cfg.MODEL.DEVICE == "cpu"
            and values > _MOST_VALUES_ON_A_CPU
            and len(samples) >= 3 * LEAST_FILES
        )
        if len(samples) == MOST_FILES or long_enough:
            break
    for failure in failures:
        if not cfg.DATALOADER.SKIP_BAD:
            raise InputError(f"{failure}. Remove it, or add --skip-bad.")
        logger.warning(f"Passing over {failure}")
    if len(samples) < LEAST_FILES:
        raise InputError(
            f"{data} has {len(samples)} {task.files_name}. "
            f"At least {LEAST_FILES} are needed; {MOST_FILES} is best."
        )
    return samples


def fit_group_norm(
    teacher: nn.Module,
    batches: Iterable[Any],
    forward: Forward | None,
    min_agreement: float,
    groups: int | None = None,
) -> Any:
    with progress(None, "Converting") as bar, warnings.catch_warnings(record=True) as doubts:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", category=UserWarning, module="gn_plugins")
        try:
            student = convert_to_group_norm(
                teacher,
                batches,
                num_groups=groups,
                forward=forward,
                min_agreement=min_agreement,
                progress=advance,
            )
        except PoorConversion as poor:
            folder = " For the conversion's own group counts, give a folder as --out." * (
                groups is not None
            )
            raise InputError(poor.explained("--min-agreement ", folder)) from None
    for doubt in doubts:
        logger.warning(f"Warning: {doubt.message}.")
    logger.info(f"Agreement with the BN model on held-out files: {student.gn_agreement:.2f} of 1")
    return student
