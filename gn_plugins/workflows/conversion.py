"""Fits GN to a BN model on the user's files, for ``convert`` and for the start of a run."""

import logging
import random
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torchvision.transforms import v2

from .. import __version__
from ..config import (
    SHIPPED_CONFIGS,
    ConfigSource,
    Origin,
    Values,
    changed,
    default_config,
    flatten,
    get_value,
    read_config,
)
from ..data.dataset import Dataset
from ..data.digests import digest, file_digest
from ..data.loaders import TrainingSamples, seeded_everywhere
from ..data.records import Sample
from ..data.sampling import SampleStream
from ..data.training_files import contents_of
from ..engine.checkpoint import Checkpoint, read_weights
from ..engine.devices import keep_freed_memory
from ..engine.distributed import Comm
from ..engine.run_folder import RunFolder
from ..errors import DamagedFile, InputError, PoorConversion, UnreadableFile, capped
from ..files import cache_folder, replacing
from ..modeling.builders import parts_of
from ..modeling.norm_settings import GN_DEFAULTS
from ..modeling.norm_table import BATCH_NORMS, WIDE_GN
from ..progress import progress
from ..tasks import task_of
from ..weights.contents import ADOPTED_KEYS, Weights
from ..weights.convert import convert_to_group_norm
from ..weights.convert.convert import MIN_AGREEMENT
from ..weights.convert.samples import Forward, tensors_in
from ..weights.describe import describe
from ..weights.load import load_weights
from ..weights.rename import canonical_tensors, is_resnet
from ..weights.settings import (
    is_2d_resnet,
    needs_conversion,
    norms_for_whole_model,
    resnet_settings,
)
from .models import build_on_cpu, following_norms
from .predictor import Predictor, TrainedModel
from .request import Request
from .resolve import Settings, resolve

logger = logging.getLogger(__name__)

# A ResNet alone is converted as the backbone of this classifier.
CLASSIFIER = str(SHIPPED_CONFIGS / "imagenet/resnet_50_gn.yaml")
_SAMPLES = 160
_BATCH = 8
_LARGEST_SIDE = 224
# The conversion reads the model's structure from its gradients, which these would hide.
_PLAIN_MODEL = {
    "MODEL.GN.BATCHING": "apart",
    "MODEL.GN.RECOMPUTE": "none",
    "MODEL.GN.CHANNELS_LAST": False,
    "MODEL.GN.COMPILE": False,
}
_FEWEST_FILES = 10
_MOST_FILES = 300
_MOST_CLIPS = 5  # Of each video, since all samples are held in memory.
# A CPU takes minutes over this many values: 300 photos of 448x448, or 56 of 800x1333.
_MOST_VALUES_ON_A_CPU = 300 * 3 * 448 * 448


def wide_norms_for(cfg: CfgNode) -> Values:
    """Returns the norms that the config's model has after its BN has been converted."""
    return {part.norm_key: WIDE_GN for part in parts_of(cfg) if part.norm in BATCH_NORMS}


def conversion_for(
    cfg: CfgNode, weights: Weights
) -> Callable[[CfgNode, Weights, Dataset], Weights] | None:
    """Returns the function that gives these weights the config's GN, if they need one."""
    if _is_convertible_model(cfg, weights):
        return converted_model
    return converted_backbone if needs_conversion(cfg, weights) else None


def _is_convertible_model(cfg: CfgNode, weights: Weights) -> bool:
    """Whether ``weights`` are a whole BN model, beyond a ResNet, and ``cfg`` is its GN form."""
    if weights.config is None:
        return cfg.MODEL.RESNETS.NORM == WIDE_GN and bool(norms_for_whole_model(cfg, weights))
    if is_2d_resnet(weights) and has_classifier(weights):
        return False
    trained = saved_settings(weights).cfg
    norms = wide_norms_for(trained)
    is_wanted = all(get_value(cfg, key) == WIDE_GN for key in norms)
    return bool(norms) and is_wanted and task_of(trained).data.kind == task_of(cfg).data.kind


def saved_settings(weights: Weights) -> Settings:
    """Returns the unchecked settings that a whole model brings with it."""
    return resolve([ConfigSource(Origin.RUN, weights.source, weights.config or {})])


def converted_model(cfg: CfgNode, weights: Weights, train: Dataset) -> Weights:
    """Returns the whole model of ``weights`` with GN, fitted on ``train`` and cached."""
    if weights.config is None:  # Another trainer has saved it, from this config with BN.
        norms = dict.fromkeys(norms_for_whole_model(cfg, weights), "FrozenBN")
        known = flatten(default_config())
        own = {key: value for key, value in flatten(cfg).items() if key in known}
        weights = replace(weights, config=own | norms | {"MODEL.CLASS_NAMES": []})
    keys = ("MODEL.DEVICE", "INPUT.MIN_SIZE_TEST", "INPUT.MAX_SIZE_TEST", "INPUT.CROP_SIZE")
    values = {key: get_value(cfg, key) for key in keys} | {"DATALOADER.SKIP_BAD": True}

    def convert(path: Path) -> float:
        source = TrainedModel.of_checkpoint(Request(None), weights, RunFolder(path.parent))
        source.settings = source.settings.changed(values | {"INPUT.TILE": 0})
        _, checkpoint = convert_model(source, train, 0, path)
        with replacing(path) as file:
            torch.save(checkpoint.to_dict(), file)
        return checkpoint.record["agreement"]

    inputs = f"{values} {list(weights.tensors)} {sorted(contents_of(train))}"
    converted = _cached(weights, inputs.encode(), convert)
    return replace(converted, class_names=weights.class_names)  # They may have none.


def convert_model(
    source: TrainedModel, dataset: Dataset, min_agreement: float, path: Path
) -> tuple[CfgNode, Checkpoint]:
    """Converts every BN layer of a model, in its heads too.

    Args:
        source: The BN model.
        dataset: The files to fit the GN model on. Their labels are not used.
        min_agreement: Below this agreement with the BN model, ``InputError`` is raised.
        path: Where the result will be saved.

    Returns:
        The GN model's config and its checkpoint.
    """
    classes = source.classes_for(None)
    teacher = Predictor(source.settings.changed(_PLAIN_MODEL), source.weights, classes)
    settings = teacher.settings.changed({key: source.settings[key] for key in _PLAIN_MODEL})
    norms = wide_norms_for(settings.cfg)
    if not norms or settings.lazy is not None:
        raise InputError(
            f"The config of {source.weights.source} names no BN to convert. For a Python config, "
            "or a part that has its own BN, use gn_plugins.convert_to_group_norm."
        )
    is_deformable = any(settings["MODEL.RESNETS.DEFORM_ON_PER_STAGE"])
    if settings["MODEL.WEIGHT_STANDARDIZATION"] or is_deformable:
        raise InputError(
            "convert rescales the filters, so it takes neither deformable nor standardized convs."
        )
    settings = settings.changed(norms | {"MODEL.WEIGHTS": str(path.absolute())})
    settings = settings.changed(following_norms(settings.cfg))
    cfg = settings.cfg
    task = task_of(cfg)
    model = build_on_cpu(settings)

    batches, forward = task.inference.calibration(read_samples(cfg, dataset))
    student = fit_group_norm(teacher.on_device().model, batches, forward, min_agreement)
    if unplaced := student.state_dict().keys() ^ model.state_dict().keys():
        raise InputError(
            "No config builds the converted model, which differs in "
            f"{capped(sorted(unplaced), 2)}. Use gn_plugins.convert_to_group_norm on it."
        )
    model.load_state_dict(student.state_dict())
    record = describe(cfg, model, task.config.recorded_keys(cfg))
    record["agreement"] = student.gn_agreement
    return cfg, Checkpoint(model.state_dict(), record, flatten(cfg), source.weights.files)


def read_samples(cfg: CfgNode, dataset: Dataset) -> list[Sample]:
    """Returns test samples of a seeded choice of the files, so that no subfolder stands for all."""
    task = task_of(cfg)
    few_views = {"TEST.NUM_CLIPS": min(cfg.TEST.NUM_CLIPS, _MOST_CLIPS), "TEST.NUM_CROPS": 1}
    mapper = task.data.mapper(changed(cfg, few_views), False)
    failures = [f"{name}: {reason}" for name, reason in dataset.skipped]
    samples = []
    values = 0
    for record in random.Random(0).sample(dataset.records, len(dataset.records)):
        try:
            samples.append(mapper(record))
        except UnreadableFile as error:
            failures.append(str(error))
            continue
        values += sum(tensor.numel() for tensor in tensors_in(samples[-1]))
        is_slow = cfg.MODEL.DEVICE == "cpu" and values > _MOST_VALUES_ON_A_CPU
        if len(samples) == _MOST_FILES or (is_slow and len(samples) >= 3 * _FEWEST_FILES):
            break
    for failure in failures:
        if not cfg.DATALOADER.SKIP_BAD:
            raise InputError(f"{failure}. Remove it, or add --skip-bad.")
        logger.warning(f"Passing over {failure}")
    if len(samples) < _FEWEST_FILES:
        raise InputError(
            f"{dataset.source} has {len(samples)} {task.data.files_name}. "
            f"At least {_FEWEST_FILES} are needed; {_MOST_FILES} is best."
        )
    return samples


def converted_backbone(cfg: CfgNode, weights: Weights, train: Dataset) -> Weights:
    """Returns the ResNet of ``weights`` with wide groups, fitted on ``train`` and cached."""
    views = _training_views(cfg, train)
    values = classifier_values(weights) | {key: get_value(cfg, key) for key in ADOPTED_KEYS}
    values["MODEL.RESNETS.NORM"] = WIDE_GN
    if not has_classifier(weights) and not all(map(is_resnet, weights.tensors)):
        logger.info(
            f"Only the ResNet of {weights.source} is used. "
            "To keep its heads, run gn-plugins convert first."
        )

    def convert(path: Path) -> float:
        settings = resolve(read_config(CLASSIFIER))
        settings = settings.changed(values | {"MODEL.DEVICE": cfg.MODEL.DEVICE})
        return convert_resnet(settings, weights, views.split(_BATCH), None, 0, path)

    inputs = str(values).encode() + views.numpy().tobytes()
    return _cached(weights, inputs, convert)


def _cached(weights: Weights, inputs: bytes, convert: Callable[[Path], float]) -> Weights:
    """Calls ``convert``, which writes a file and returns its agreement, unless that was done."""
    key = digest(f"{__version__} {file_digest(weights.path)}".encode(), inputs)
    path = cache_folder() / "converted" / f"{key:016x}.pth"
    converted = None
    if path.is_file():
        with suppress(DamagedFile):
            converted = read_weights(str(path))
    if converted is None:
        logger.info(
            f"Converting {weights.source} on the training data from BN to GN in wide groups, which "
            "behaves much like frozen BN. The result is cached."
        )
        with seeded_everywhere(0):
            agreement = convert(path)
        if agreement < MIN_AGREEMENT:
            logger.warning(
                "The conversion is inaccurate. To keep BN, add: MODEL.RESNETS.NORM FrozenBN"
            )
        converted = read_weights(str(path))
    return replace(converted, source=f"{weights.source}, converted to GN")


def has_classifier(weights: Weights) -> bool:
    return "linear.weight" in weights.tensors


def classifier_values(weights: Weights) -> Values:
    """Returns the shape and the classes of the classifier that a ResNet belongs to."""
    values = resnet_settings(weights)
    if has_classifier(weights):
        values["MODEL.CLASSIFIER.NUM_CLASSES"] = weights.num_classes
        values["MODEL.CLASS_NAMES"] = weights.class_names
    return values


def convert_resnet(
    settings: Settings,
    weights: Weights,
    batches: Iterable[Tensor],
    groups: int | None,
    min_agreement: float,
    path: Path,
) -> float:
    """Converts a ResNet, and saves it in a file that detectron2 also loads.

    Args:
        settings: Those of the GN classifier.
        weights: The BN ResNet, with or without its classifier.
        batches: uint8 images of shape (N, 3, H, W).
        groups: The number of groups, or None to choose it for each layer.
        min_agreement: Below this agreement with the BN model, ``InputError`` is raised.
        path: The file to write.

    Returns:
        The agreement with the BN model.
    """
    usual = {f"MODEL.GN.{name}": value for name, value in GN_DEFAULTS.items()}
    frozen = settings.changed(usual | {"MODEL.RESNETS.NORM": "FrozenBN"})
    teacher = build_on_cpu(frozen)
    load_weights(teacher, weights, frozen.cfg, evaluating=False)
    teacher.to(Comm().device(settings["MODEL.DEVICE"]))
    forward = _logits if has_classifier(weights) else _pooled_features
    student = fit_group_norm(teacher, map(Tensor.float, batches), forward, min_agreement, groups)

    cfg = settings.cfg
    tensors = canonical_tensors(student.cpu().state_dict())
    kept = [name for name in tensors if has_classifier(weights) or is_resnet(name)]
    contents = {
        "model": {name: tensors[name].contiguous() for name in kept},
        # Lets detectron2 find these bare names inside an FPN or a C4 model.
        "matching_heuristics": True,
        "gn_plugins": describe(cfg, student, task_of(cfg).config.recorded_keys(cfg)),
    }
    with replacing(path) as file:
        torch.save(contents, file)
    return student.gn_agreement


def fit_group_norm(
    teacher: nn.Module,
    batches: Iterable[Any],
    forward: Forward | None,
    min_agreement: float,
    groups: int | None = None,
) -> Any:
    """Calls ``convert_to_group_norm`` with a progress bar, and logs its warnings and agreement."""
    keep_freed_memory()
    with progress(None, "Converting") as bar, warnings.catch_warnings(record=True) as caught:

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
        except PoorConversion as error:
            raise InputError(error.explained("--min-agreement ")) from None
    for warning in caught:
        logger.warning(f"Warning: {warning.message}.")
    logger.info(f"Agreement with the BN model on held-out files: {student.gn_agreement:.2f} of 1")
    return student


def _training_views(cfg: CfgNode, train: Dataset) -> Tensor:
    """Returns augmented training samples as uint8 (N, 3, S, S). A clip gives its middle frame."""
    samples = TrainingSamples(train.records, task_of(cfg).data.mapper(cfg, True))
    stream = SampleStream([1] * len(train.records), 0)
    views = []
    side = 0
    for place in range(_SAMPLES):
        image = samples[stream[place]].get("image")
        if image is None:
            raise InputError(f"No readable training file was found in {train.source}.")
        if image.dim() == 4:
            image = image[:, image.shape[1] // 2]
        side = side or min(*image.shape[1:], _LARGEST_SIDE)
        views.append(v2.functional.center_crop(v2.functional.resize(image, [side]), [side]))
    return torch.stack(views)


def _logits(classifier: Any, views: Tensor) -> Tensor:
    return classifier.linear(_pooled_features(classifier, views))


def _pooled_features(classifier: Any, views: Tensor) -> Tensor:
    return classifier.backbone(classifier.normalize(views))["res5"].mean(dim=(2, 3))
