"""Reads the labelled data and the weights of a command, once each."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from detectron2.config import CfgNode

from ..config import Proposal, Rule
from ..data.conflicts import find_conflicts
from ..data.dataset import Dataset, joined
from ..data.digests import assign_keys, content_digests, identities
from ..data.findings import Findings
from ..data.sources import read_dataset
from ..data.synthetic.stream import SHAPESET, stream_start
from ..data.training_files import TrainingFiles, contents_of, version_of
from ..data.verify import report_skipped
from ..errors import InputError, capped
from ..tasks import Task, task_of
from .request import Request
from .resolve import Settings

logger = logging.getLogger(__name__)

# Up to this many files are decoded to complete a refusal's list of bad ones.
_QUICK_TO_DECODE = 200
# Up to this share of the files, two training sets that disagree have only the usual noise.
_RARE_CONFLICTS = 0.01
_HOLD_OUT = "DATASETS.HOLD_OUT"


@dataclass
class RunData:
    """The data of a training run.

    Attributes:
        task: The task that has accepted it.
        training: Each training set, without its held-out part.
        validation: Each validation set.
        held_out: The key and the name of each file that DATASETS.HOLD_OUT keeps from training.
        held_out_contents: The digests of those files.
        listed: The keys of all training files, also of those that turn out to be bad.
        skip_bad: Whether bad files are counted, and not refused.
    """

    task: Task
    training: list[Dataset]
    validation: list[Dataset]
    held_out: dict[int, str]
    held_out_contents: set[int]
    listed: set[int]
    skip_bad: bool
    _is_checked: bool = False

    def check_files(self) -> None:
        """Decodes the files, unless that has been done. It is slow, so other checks come first."""
        if not self._is_checked:
            for dataset in (*self.training, *self.validation):
                check_files(self.task, dataset, self.skip_bad)
        self._is_checked = True

    def files(self, train: Dataset) -> TrainingFiles:
        """Returns what a checkpoint keeps of a run that trains on ``train``."""
        trained = {record["key"]: version_of(record) for record in train.records}
        left_out = sorted(self.listed.difference(trained))
        return TrainingFiles(
            trained, left_out, self.held_out, contents_of(train), None, self.held_out_contents
        )

    def without_validation_files(self) -> Dataset:
        """Returns the training sets as one, without the files that are also validated on."""
        train = joined(self.training)
        for dataset in self.validation:
            scored = contents_of(dataset)
            places = {i for i, digests in enumerate(identities(train)) if digests & scored}
            if not places:
                continue
            rest, copies = train.parted(places)
            if not self.task.data.with_labels(rest.records):
                logger.warning(
                    f"{dataset.source} has all the training files, so its score is a training "
                    "score."
                )
                continue
            names = [record["name"] for record in copies.records]
            logger.warning(
                f"Leaving out {len(names)} training files that are also in the validation data: "
                f"{capped(names)}"
            )
            train = rest
        return train


def read_training_sets(settings: Settings, classes: Sequence[str] = ()) -> list[Dataset]:
    """Reads each set in DATASETS.TRAIN. No file is decoded.

    Args:
        settings: Only the command line's MODEL.CLASS_NAMES outranks ``classes``.
        classes: The classes to match the labels to. By default they are those of all the sets.
    """
    cfg = settings.adopt(Proposal(Rule.ADAPTED, {"MODEL.CLASS_NAMES": classes})).cfg
    if not cfg.DATASETS.TRAIN:
        raise InputError("There is no training data: give --train DATA.")
    given = [str(name) for name in cfg.MODEL.CLASS_NAMES]
    datasets = [_read(cfg, name, given or None) for name in cfg.DATASETS.TRAIN]
    names = given or _joined_classes(datasets)
    return [
        dataset if dataset.classes == names else _read(cfg, name, names)
        for name, dataset in zip(cfg.DATASETS.TRAIN, datasets, strict=True)
    ]


def _joined_classes(datasets: Sequence[Dataset]) -> list[str]:
    """Returns the first set's classes, and then those that only later sets have."""
    classes = list(datasets[0].classes)
    for dataset in datasets[1:]:
        if dataset.numbered and not datasets[0].numbered:  # Its labels index the first set's names.
            continue
        spellings = {name.casefold(): name for name in classes}
        for name in dataset.classes:
            usual = spellings.get(name.casefold())
            if usual is None:
                classes.append(name)
            elif usual not in dataset.classes:
                raise InputError(
                    f"{dataset.source} has the class {name!r}, and another training set has "
                    f"{usual!r}. Spell them alike, or rename one."
                )
    return classes


def open_run_data(
    request: Request,
    settings: Settings,
    training: list[Dataset],
    held_out: Mapping[int, str] | None = None,
    earlier: TrainingFiles | None = None,
) -> tuple[Settings, RunData]:
    """Holds out a part of the training sets if the config says so, and reads the validation sets.

    Args:
        request: Says whether the data was given with --train and --val.
        settings: The run's settings so far.
        training: What ``read_training_sets`` returned.
        held_out: The files that the run has held out before. None for a new run.
        earlier: The files of the run whose weights a new run starts from.

    Returns:
        The settings with the validation sets in DATASETS.TEST, and the data.
    """
    cfg = settings.cfg
    task = task_of(cfg)
    classes = _classes_of(settings, training[0])
    if classes != training[0].classes:
        training = read_training_sets(settings, classes)
    training = accepted(cfg, training)
    for dataset in training:
        content_digests(dataset)  # They are remembered for each set.

    if request.train is not None:  # The config's validation set belongs to its training set.
        own = [dataset.other_splits.get("val") for dataset in training]
        if not all(own):
            own = []
        settings = settings.adopt(Proposal(Rule.ADAPTED, {"DATASETS.TEST": own}))
    tested = {}
    for name in settings["DATASETS.TEST"]:
        dataset = _read(cfg, name, classes, for_validation=request.val is not None)
        tested[dataset.source if request.val else name] = task.data.accept(cfg, dataset)

    listed = {record["key"] for record in joined(training).records}
    if held_out is None:
        if tested and tested.keys().isdisjoint(cfg.DATASETS.TRAIN):
            note = "Other data is scored, so none is held out"
            settings = settings.adopt(Proposal(Rule.ADAPTED, {_HOLD_OUT: 0.0}, note=note))
        training = without_conflicts(task, training, cfg.DATALOADER.SKIP_BAD)
        held_out = choose_held_out(settings.cfg, joined(training), earlier)

    held_contents: set[int] = set()
    scores_parts = not tested
    for number, name in enumerate(cfg.DATASETS.TRAIN if settings[_HOLD_OUT] else ()):
        training[number], part = _parted(cfg, training[number], held_out)
        held_contents |= contents_of(part)
        if name in tested or (scores_parts and (part.records or part.skipped)):
            tested[name] = part
    if settings[_HOLD_OUT] and not held_out:
        raise _too_small(cfg)

    validation = list(tested.values())
    listed.difference_update(held_out)
    data = RunData(
        task, training, validation, dict(held_out), held_contents, listed, cfg.DATALOADER.SKIP_BAD
    )
    if data.skip_bad or any(dataset.skipped for dataset in (*training, *validation)):
        data.check_files()  # It changes what is trained on, or ends the run.
    return settings.changed({"DATASETS.TEST": tuple(tested)}), data


def without_conflicts(task: Task, datasets: Sequence[Dataset], skip_bad: bool) -> list[Dataset]:
    """Leaves out each file that is listed with two sets of labels, unless the user must choose."""
    whole = joined(datasets)
    suspects = replace(whole, records=[*chain(*find_conflicts(whole))], skipped=[])
    task.data.verify(suspects)  # Empty files are all alike, and are reported for what they are.
    conflicts = find_conflicts(suspects)
    if not conflicts:
        return list(datasets)
    names = [" = ".join(record["file_name"] for record in records) for records in conflicts]
    finding = (
        f"{len(conflicts)} files are in the training data more than once, with different labels: "
        f"{capped(names)}"
    )
    contents = {records[0]["digest"] for records in conflicts}
    share = len(suspects.records) / len(whole.records)
    in_sets = sum(len(contents.intersection(content_digests(own))) for own in datasets)
    if in_sets > len(contents) and share > _RARE_CONFLICTS and not skip_bad:
        raise InputError(f"{finding}. Keep the right one of each, or add --skip-bad to use none.")
    if share > 1 / 2 and in_sets == len(contents):
        logger.warning(f"{finding}. They are most of the data, so each counts for all its labels.")
        return list(datasets)
    logger.warning(f"{finding}. They are left out.")
    return [
        replace(own, records=[record for record in own.records if record["digest"] not in contents])
        for own in datasets
    ]


def validation_names(cfg: CfgNode) -> tuple[str, ...]:
    """Returns DATASETS.TEST, in which a training set stands for its held-out part."""
    if cfg.DATASETS.HOLD_OUT and not cfg.DATASETS.TEST:
        return cfg.DATASETS.TRAIN
    return cfg.DATASETS.TEST


def read_validation_set(
    request: Request,
    settings: Settings,
    name: str,
    classes: Sequence[str] | None,
    held_out: Mapping[int, str] | None = None,
) -> Dataset:
    """Reads one validation set, which may have no annotations at all. No file is decoded.

    Args:
        request: An export that was given with --val stands for its val or its test split.
        settings: With DATASETS.HOLD_OUT, one of DATASETS.TRAIN stands for its held-out part.
        name: The dataset's path or name.
        classes: The model's classes, if they are known.
        held_out: The files that the run has held out.
    """
    cfg = settings.cfg
    dataset = _read(cfg, name, classes, for_validation=request.val is not None)
    if dataset.unlabelled and not dataset.records and dataset.kind == task_of(cfg).data.kind:
        return replace(dataset, records=dataset.unlabelled, is_scored=False)
    dataset = task_of(cfg).data.accept(cfg, dataset)
    if request.val is not None:
        name = dataset.source
    if not cfg.DATASETS.HOLD_OUT or name not in cfg.DATASETS.TRAIN:
        return dataset
    if not held_out:
        training = accepted(cfg, read_training_sets(settings, classes or ()))
        held_out = choose_held_out(cfg, joined(training), None)
    assign_keys(dataset, cfg.DATASETS.TRAIN.index(name))
    _, part = _parted(cfg, dataset, held_out)
    if not part.records and not part.skipped:
        raise _too_small(cfg)
    return part


def trainable(cfg: CfgNode, dataset: Dataset) -> Dataset:
    """Returns the dataset with only the records that the config's task trains on."""
    data = task_of(cfg).data
    data.require_labels(dataset)
    records = data.trainable(cfg, dataset.records)
    if not records:
        raise InputError(f"No file of {dataset.source} has enough labels to train on.")
    known = {label for record in records for label in data.labels_of(record)}
    absent = [name for label, name in enumerate(dataset.classes) if label not in known]
    if absent and not dataset.in_memory:
        logger.warning(
            f"These classes have no training examples, so they cannot be learned: {capped(absent)}."
        )
    return replace(dataset, records=records)


def check_files(task: Task, dataset: Dataset, skip_bad: bool, labelled: bool = True) -> None:
    """Refuses a dataset's bad files, or with ``skip_bad`` counts them. Logs its notes.

    The files only have to exist, unless they are ``labelled`` and the task decodes them first.
    """
    is_refused = dataset.skipped and not skip_bad
    completes_refusal = is_refused and len(dataset.records) <= _QUICK_TO_DECODE
    if (task.data.decodes_first and labelled) or completes_refusal:
        task.data.verify(dataset)
    if not skip_bad or not dataset.records:
        report_skipped(dataset)
        dataset.findings.require_sound()
    for cause, places in dataset.findings.notes.items():
        logger.info(f"{dataset.source}: {cause} ({len(places)})")
    if dataset.skipped:
        names = capped([f"{name} ({reason})" for name, reason in dataset.skipped])
        logger.info(f"{dataset.source}: skipping {len(dataset.skipped)} bad files: {names}")


def numerals(count: int) -> list[str]:
    return [str(label) for label in range(count)]


def _read(
    cfg: CfgNode, name: str, classes: Sequence[str] | None, for_validation: bool = False
) -> Dataset:
    dataset = read_dataset(name, cfg.DATASETS.ROOT, classes, for_validation)
    if not cfg.DATALOADER.SKIP_BAD:
        dataset.require_all_used()
    for file in dataset.unused:
        dataset.findings.note("annotation files in another format or in no split: left out", file)
    return dataset


def accepted(cfg: CfgNode, training: Sequence[Dataset]) -> list[Dataset]:
    """Returns the training sets as the task takes them, with a key in each record."""
    training = [task_of(cfg).data.accept(cfg, dataset) for dataset in training]
    if SHAPESET in cfg.DATASETS.TRAIN:
        training = [_training_stream(cfg, training[0])]
    for number, dataset in enumerate(training):
        assign_keys(dataset, number)
    return training


def _classes_of(settings: Settings, dataset: Dataset) -> list[str]:
    """Labels that are only indexes may lack the last classes, so the config has a say then."""
    if not dataset.numbered:
        return dataset.classes
    if settings["MODEL.CLASS_NAMES"]:
        return [str(name) for name in settings["MODEL.CLASS_NAMES"]]
    key, configured = task_of(settings.cfg).config.num_classes(settings.cfg)
    found = len(dataset.classes)
    # Labels from 1 to N, for a config of N classes, are off by one and not a class more.
    if found == configured + 1 and all(record["label"] for record in dataset.records):
        return numerals(configured)
    if not key:
        return dataset.classes
    return numerals(settings.adopt(Proposal(Rule.SUGGESTED, {key: found}))[key])


def _training_stream(cfg: CfgNode, test_set: Dataset) -> Dataset:
    has_sampler = cfg.DATALOADER.SAMPLER_TRAIN != "TrainingSampler"
    if len(cfg.DATASETS.TRAIN) > 1 or cfg.DATASETS.HOLD_OUT or has_sampler:
        raise InputError(
            f"{SHAPESET} is an endless stream, so it takes no other training set, no "
            f"DATASETS.HOLD_OUT and no DATALOADER.SAMPLER_TRAIN. Its test set is --val {SHAPESET}."
        )
    return replace(test_set, records=stream_start(max(cfg.SEED, 0)))


def choose_held_out(
    cfg: CfgNode, dataset: Dataset, earlier: TrainingFiles | None
) -> dict[int, str]:
    """Returns the key and the name of each file that DATASETS.HOLD_OUT keeps from training.

    A file that the weights of the run ``earlier`` have seen is among them only if no other can be.
    """
    if not cfg.DATASETS.HOLD_OUT:
        return {}
    (earlier or TrainingFiles()).mark([dataset])
    _, part = task_of(cfg).data.hold_out(cfg, dataset)
    if not part.records and earlier is not None:
        return choose_held_out(cfg, dataset, None)
    return {record["key"]: record["name"] for record in part.records}


def _parted(cfg: CfgNode, dataset: Dataset, held_out: Mapping[int, str]) -> tuple[Dataset, Dataset]:
    """Splits one of the training sets into its rest and its held-out part."""
    places = {i for i, record in enumerate(dataset.records) if record["key"] in held_out}
    rest, part = dataset.parted(places)
    part.findings = Findings(dataset.source)  # The training set's notes are logged once.
    if len(cfg.DATASETS.TRAIN) == 1:
        # Release 0.3.0 also held out images that have no labels.
        found = {record["key"] for record in (*part.records, *dataset.unlabelled)}
        for key, name in held_out.items():
            if key not in found:
                part.skipped.append((name, "gone, or in another class now"))
    return rest, part


def _too_small(cfg: CfgNode) -> InputError:
    return InputError(
        f"{capped(cfg.DATASETS.TRAIN)} is too small to hold out {cfg.DATASETS.HOLD_OUT:g} of a "
        "class. Give --val."
    )
