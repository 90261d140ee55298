"""Opens the data of a run, checks it against the config, and finds its classes."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from detectron2.config import CfgNode

from ..config import Settings
from ..data.dataset import Dataset
from ..data.digests import assign_keys
from ..data.hold_out import hold_out_groups
from ..data.sources import read_dataset
from ..data.synthetic.stream import SHAPESET, stream_start
from ..data.verify import report_skipped
from ..errors import InputError, capped
from ..tasks import Task, task_of

logger = logging.getLogger(__name__)

# Up to this many files are decoded to complete a refusal's list of bad ones.
_QUICK_TO_DECODE = 200


@dataclass
class RunData:
    training: list[Dataset]
    validation: list[Dataset]
    # The key and the name of each file that DATASETS.HOLD_OUT keeps from training.
    held_out: dict[int, str]


def open_dataset(cfg: CfgNode, source: str, classes: Sequence[str] | None) -> Dataset:
    """Read and check ``source`` for this config, all but what needs its files decoded."""
    dataset = read_dataset(source, cfg.DATASETS.ROOT, classes)
    if not cfg.DATALOADER.SKIP_BAD:
        dataset.require_all_used()
    for name in dataset.unused:
        dataset.findings.note("annotation files in another format or in no split: left out", name)
    return task_of(cfg).accept(cfg, dataset)


def open_validation(
    cfg: CfgNode,
    source: str,
    classes: Sequence[str] | None,
    held_out: Mapping[int, str] | None = None,
) -> Dataset:
    """With DATASETS.HOLD_OUT, a training set stands for the part of it that training leaves out."""
    dataset = open_dataset(cfg, source, classes)
    if not cfg.DATASETS.HOLD_OUT or source not in cfg.DATASETS.TRAIN:
        return dataset
    assign_keys([*dataset.records, *dataset.unlabelled], cfg.DATASETS.TRAIN.index(source))
    held = _split(cfg, dataset, held_out)[1]
    held.findings.notes.clear()  # The training set's are the same.
    if held_out and len(cfg.DATASETS.TRAIN) == 1:
        # Release 0.3.0 also held out images that have no labels.
        found = {record["key"] for record in (*held.records, *dataset.unlabelled)}
        held.skipped = [
            (name, "gone, or in another class now")
            for key, name in held_out.items()
            if key not in found
        ]
    if not held.records and not held.skipped:
        raise InputError(
            f"{source} is too small to hold out {cfg.DATASETS.HOLD_OUT:g} of a class. Give --val."
        )
    return held


def _split(
    cfg: CfgNode, dataset: Dataset, held_out: Mapping[int, str] | None
) -> tuple[Dataset, Dataset]:
    """As a run has split it before, or else afresh."""
    if held_out:
        return dataset.parted(
            {place for place, r in enumerate(dataset.records) if r["key"] in held_out}
        )
    if dataset.kind == "coco" or (cfg.DATASETS.HOLD_OUT_GROUPS and not dataset.in_memory):
        return dataset.parted(hold_out_groups(dataset, cfg.DATASETS.HOLD_OUT))
    return dataset.split(cfg.DATASETS.HOLD_OUT)


def check_files(task: Task, dataset: Dataset, skip_bad: bool, labelled: bool = True) -> None:
    """Refuse or count bad files. Unless the task decodes them first, they only must exist."""
    completes_refusal = (
        dataset.skipped and not skip_bad and len(dataset.records) <= _QUICK_TO_DECODE
    )
    if (task.decodes_first and labelled) or completes_refusal:
        task.verify(dataset)
    if not skip_bad or not dataset.records:
        report_skipped(dataset)
        dataset.findings.require_sound()
    for cause, places in dataset.findings.notes.items():
        logger.info(f"{dataset.source}: {cause} ({len(places)})")
    if dataset.skipped:
        names = capped([f"{name} ({reason})" for name, reason in dataset.skipped])
        logger.info(f"{dataset.source}: skipping {len(dataset.skipped)} bad files: {names}")


def open_run_data(
    settings: Settings, seed: int = 0, held_out: Mapping[int, str] | None = None
) -> RunData:
    """The training sets and the validation sets, quickly checked."""
    cfg = settings.cfg
    if not cfg.DATASETS.TRAIN:
        raise InputError("There is no training data: give --train DATA.")
    first = open_dataset(cfg, cfg.DATASETS.TRAIN[0], None)
    classes = _classes(settings, first)
    if classes != first.classes:
        first = open_dataset(cfg, cfg.DATASETS.TRAIN[0], classes)
    training = [first, *(open_dataset(cfg, source, classes) for source in cfg.DATASETS.TRAIN[1:])]
    if SHAPESET in cfg.DATASETS.TRAIN:
        training = [_training_stream(cfg, first, seed)]
    for number, dataset in enumerate(training):
        assign_keys([*dataset.records, *dataset.unlabelled], number)
    held = dict(held_out or {})
    if cfg.DATASETS.HOLD_OUT:
        parts = [_split(cfg, dataset, held_out) for dataset in training]
        training = [rest for rest, _ in parts]
        held |= {record["key"]: record["name"] for _, part in parts for record in part.records}
    validation = [open_validation(cfg, source, classes, held) for source in cfg.DATASETS.TEST]
    return RunData(training, validation, held)


def _training_stream(cfg: CfgNode, test_set: Dataset, seed: int) -> Dataset:
    if (
        len(cfg.DATASETS.TRAIN) > 1
        or cfg.DATASETS.HOLD_OUT
        or cfg.DATALOADER.SAMPLER_TRAIN != "TrainingSampler"
    ):
        raise InputError(
            f"{SHAPESET} is an endless stream, so it takes no other training set, no DATASETS.HOLD_OUT "
            f"and no DATALOADER.SAMPLER_TRAIN. Its test set is --val {SHAPESET}."
        )
    return replace(test_set, records=stream_start(seed))


def join(datasets: Sequence[Dataset]) -> Dataset:
    records = [record for dataset in datasets for record in dataset.records]
    unlabelled = [record for dataset in datasets for record in dataset.unlabelled]
    return replace(datasets[0], records=records, unlabelled=unlabelled)


def trainable(cfg: CfgNode, dataset: Dataset) -> Dataset:
    task = task_of(cfg)
    task.require_labels(dataset)
    if not (records := task.trainable(cfg, dataset.records)):
        raise InputError(f"No file of {dataset.source} has enough labels to train on.")
    known = {label for record in records for label in task.labels_of(record)}
    if not dataset.in_memory and (
        absent := [name for label, name in enumerate(dataset.classes) if label not in known]
    ):
        logger.warning(
            f"These classes have no training examples, so they cannot be learned: {capped(absent)}."
        )
    return replace(dataset, records=records)


def numerals(count: int) -> list[str]:
    return [str(label) for label in range(count)]


def _classes(settings: Settings, dataset: Dataset) -> list[str]:
    cfg = settings.cfg
    (key, configured), found = task_of(cfg).count_in(cfg), len(dataset.classes)
    if settings.typed("MODEL.CLASS_NAMES") or (dataset.numbered and cfg.MODEL.CLASS_NAMES):
        return [str(name) for name in cfg.MODEL.CLASS_NAMES]
    if dataset.numbered:
        # Labels 1 to N, for a config of N classes, are an off-by-one and not a class more.
        off_by_one = found == configured + 1 and all(record["label"] for record in dataset.records)
        if settings.given(key) or off_by_one:
            return numerals(configured)
    elif settings.given(key) and configured != found:
        if settings.typed(key):
            raise InputError(
                f"{key} is {configured}, but {dataset.source} has {found} classes. Leave it out."
            )
        logger.info(f"{key} is {found}, from the data, and not {configured}.")
    return dataset.classes
