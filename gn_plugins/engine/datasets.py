"""Opens the data of a run, checks it against the config, and takes the classes from it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from detectron2.config import CfgNode

from ..config import get_value, set_value
from ..config.load import COMMAND_LINE
from ..data.dataset import KIND_NAMES, Dataset
from ..data.digests import assign_keys
from ..data.shapeset_stream import SHAPESET, stream_start
from ..data.sources import read_dataset
from ..data.verify import report_skipped, verify_files
from ..errors import InputError, capped
from .array_data import adopt_input, fitted_to, require_same_input
from .tasks import task_of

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
    task = task_of(cfg)
    dataset = fitted_to(task, read_dataset(source, cfg.DATASETS.ROOT, classes))
    if dataset.kind != task.kind:
        raise InputError(
            f"The config is for {task.model_name} and needs {KIND_NAMES[task.kind]}, "
            f"but {source} holds {KIND_NAMES[dataset.kind]}."
        )
    dataset.findings.require_sound()
    if dataset.kind == "coco":
        require_objects(dataset)
        if cfg.MODEL.MASK_ON and not dataset.has_masks():
            raise InputError(f"{source} has no masks. For boxes alone, add: MODEL.MASK_ON False")
    return dataset


def open_validation(
    cfg: CfgNode, source: str, classes: Sequence[str] | None, held_out: Mapping[int, str] | None = None
) -> Dataset:
    """With DATASETS.HOLD_OUT, a training set stands for the part of it that training leaves out."""
    dataset = open_dataset(cfg, source, classes)
    require_same_input(cfg, dataset)
    if not cfg.DATASETS.HOLD_OUT or source not in cfg.DATASETS.TRAIN:
        return dataset
    assign_keys(dataset.records, cfg.DATASETS.TRAIN.index(source))
    held = _split(cfg, dataset, held_out)[1]
    if held_out and len(cfg.DATASETS.TRAIN) == 1:
        found = {record["key"] for record in held.records}
        held.skipped = [
            (name, "gone, or in another class now") for key, name in held_out.items() if key not in found
        ]
    if not held.records and not held.skipped:
        raise InputError(
            f"{source} is too small to hold out {cfg.DATASETS.HOLD_OUT:g} of a class. Give --val."
        )
    return held


def _split(cfg: CfgNode, dataset: Dataset, held_out: Mapping[int, str] | None) -> tuple[Dataset, Dataset]:
    """As a run has split it before, or else afresh."""
    if not held_out:
        return dataset.split(cfg.DATASETS.HOLD_OUT)
    return (
        replace(dataset, records=[record for record in dataset.records if record["key"] not in held_out]),
        replace(
            dataset, records=[record for record in dataset.records if record["key"] in held_out], skipped=[]
        ),
    )


def require_objects(dataset: Dataset) -> None:
    if all(item["iscrowd"] for item in dataset.objects()):
        raise InputError(f"{dataset.source} has no objects: its annotations are empty or only crowds.")


def check_files(dataset: Dataset, skip_bad: bool) -> None:
    """Refuse or count bad files. Labelled files are too many to decode first, so they only must exist."""
    if dataset.kind == "coco" or (
        dataset.skipped and not skip_bad and len(dataset.records) <= _QUICK_TO_DECODE
    ):
        verify_files(dataset)
    if not skip_bad or not dataset.records:
        report_skipped(dataset)
        dataset.findings.require_sound()
    for cause, places in dataset.findings.notes.items():
        logger.info(f"{dataset.source}: {cause} ({len(places)})")
    if dataset.skipped:
        names = capped([f"{name} ({reason})" for name, reason in dataset.skipped])
        logger.info(f"{dataset.source}: skipping {len(dataset.skipped)} bad files: {names}")


def open_run_data(
    cfg: CfgNode, explicit: Mapping[str, str], held_out: Mapping[int, str] | None = None
) -> RunData:
    """The training sets and the validation sets, quickly checked. Fills in the config's classes."""
    if not cfg.DATASETS.TRAIN:
        raise InputError("There is no training data: give --train DATA.")
    first = open_dataset(cfg, cfg.DATASETS.TRAIN[0], None)
    classes = _classes(cfg, first, explicit)
    if classes != first.classes:
        first = open_dataset(cfg, cfg.DATASETS.TRAIN[0], classes)
    adopt_classes(cfg, classes, first.category_ids)
    training = [first, *(open_dataset(cfg, source, classes) for source in cfg.DATASETS.TRAIN[1:])]
    if SHAPESET in cfg.DATASETS.TRAIN:
        training = [_training_stream(cfg, first)]
    for number, dataset in enumerate(training):
        assign_keys(dataset.records, number)
    held = dict(held_out or {})
    if cfg.DATASETS.HOLD_OUT:
        parts = [_split(cfg, dataset, held_out) for dataset in training]
        training = [rest for rest, _ in parts]
        held |= {record["key"]: record["name"] for _, part in parts for record in part.records}
    adopt_input(cfg, training[0], explicit)
    for dataset in training:
        require_same_input(cfg, dataset)
    validation = [open_validation(cfg, source, classes, held_out) for source in cfg.DATASETS.TEST]
    return RunData(training, validation, held)


def _training_stream(cfg: CfgNode, test_set: Dataset) -> Dataset:
    if (
        len(cfg.DATASETS.TRAIN) > 1
        or cfg.DATASETS.HOLD_OUT
        or cfg.DATALOADER.SAMPLER_TRAIN != "TrainingSampler"
    ):
        raise InputError(
            f"{SHAPESET} is an endless stream, so it takes no other training set, no DATASETS.HOLD_OUT "
            f"and no DATALOADER.SAMPLER_TRAIN. Its test set is --val {SHAPESET}."
        )
    return replace(test_set, records=stream_start(cfg.SEED))


def join(datasets: Sequence[Dataset]) -> Dataset:
    return replace(datasets[0], records=[record for dataset in datasets for record in dataset.records])


def for_training(cfg: CfgNode, dataset: Dataset) -> Dataset:
    """The records to train on. Fills in the config's form of mask."""
    if dataset.kind != "coco":
        return dataset
    require_objects(dataset)
    if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        filled = [r for r in dataset.records if not all(item["iscrowd"] for item in r["annotations"])]
        dataset = replace(dataset, records=filled)
    masks = (item.get("segmentation") for item in dataset.objects() if not item["iscrowd"])
    if cfg.INPUT.CROP.ENABLED or any(isinstance(mask, dict) for mask in masks):
        cfg.INPUT.MASK_FORMAT = "bitmask"
    return dataset


def adopt_classes(cfg: CfgNode, classes: Sequence[str], category_ids: Sequence[object]) -> None:
    cfg.MODEL.CLASS_NAMES, cfg.MODEL.CATEGORY_IDS = list(classes), list(category_ids)
    set_value(cfg, task_of(cfg).classes_key, len(classes))


def numerals(count: int) -> list[str]:
    return [str(label) for label in range(count)]


def _classes(cfg: CfgNode, dataset: Dataset, explicit: Mapping[str, str]) -> list[str]:
    key = task_of(cfg).classes_key
    configured, found = get_value(cfg, key), len(dataset.classes)
    if explicit.get("MODEL.CLASS_NAMES") == COMMAND_LINE or (dataset.numbered and cfg.MODEL.CLASS_NAMES):
        return [str(name) for name in cfg.MODEL.CLASS_NAMES]
    if dataset.numbered:
        # Labels 1 to N, for a config of N classes, are an off-by-one and not a class more.
        off_by_one = found == configured + 1 and all(record["label"] for record in dataset.records)
        if key in explicit or off_by_one:
            return numerals(configured)
    elif key in explicit and configured != found:
        if explicit[key] == COMMAND_LINE:
            raise InputError(
                f"{key} is {configured}, but {dataset.source} has {found} classes. Leave it out."
            )
        logger.info(f"{key} is {found}, from the data, and not {configured}.")
    return dataset.classes
