"""Turns a BN ResNet's weights into a GN ResNet's, and measures how well they agree."""

import logging
import random
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from ..config import SHIPPED_CONFIGS, Settings
from ..data.media import IMAGE_SUFFIXES, files_with
from ..engine.distributed import World
from ..errors import InputError, UnreadableFile, capped
from ..files import replacing, require_folder
from ..modeling import Classifier
from ..modeling.norm_settings import GN_DEFAULTS
from ..progress import progress
from ..tasks import task_of
from ..tasks.classification.mappers import ImageMapper
from ..weights.contents import RESNET, backbone_kind
from ..weights.convert import convert_to_group_norm
from ..weights.load import load_weights
from ..weights.provenance import describe
from ..weights.read import Weights, read_weights
from ..weights.rename import canonical_tensors, is_resnet
from ..weights.settings import needed_settings, resnet_settings
from .models import build_on_cpu
from .request import Request, configure

logger = logging.getLogger(__name__)

LEAST_PHOTOS, MOST_PHOTOS = 10, 300
_HELD_OUT_SHARE = 0.1
_BATCH = 8


@dataclass
class Agreement:
    """Between the BN and the GN network, on photos that the conversion did not see."""

    photos: int
    feature_similarity: float
    # Percent of photos with the same top class; None for weights without a classifier.
    same_class: float | None


class _Features(nn.Module):
    """A classifier's last feature map, from normalised images."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.backbone = classifier.backbone

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(images)["res5"]


def convert(source: str, photos: Path, out: Path, options: Sequence[str], skip_bad: bool) -> Agreement:
    if out.exists():
        raise InputError(f"{out} already exists. Choose another --out, such as resnet_gn.pth.")
    if out.suffix != ".pth":
        raise InputError(f"--out must end in .pth, by which detectron2 knows the format: not {out.name}.")
    settings = configure(Request(str(SHIPPED_CONFIGS / "imagenet/resnet_50_gn.yaml"), options))
    images = _read_photos(settings.cfg, photos, skip_bad)
    weights = read_weights(source)
    settings = _settings_for(settings, weights)
    cfg = settings.cfg
    classifier = _teacher(settings, weights).to(World().device(cfg.MODEL.DEVICE))
    require_folder(out.parent)

    def batches(pixels: Sequence[Tensor]) -> Iterator[Tensor]:
        for start in range(0, len(pixels), _BATCH):
            rgb = torch.stack(list(pixels[start : start + _BATCH]))
            yield classifier.normalize(rgb.flip(1) if cfg.INPUT.FORMAT == "BGR" else rgb)

    held_out = max(round(_HELD_OUT_SHARE * len(images)), 2)
    logger.info(f"Fitting GN on {len(images) - held_out} photos; {held_out} more are kept out to judge it.")
    teacher = _Features(classifier).eval()
    student = _fitted(teacher, batches(images[held_out:]), cfg.MODEL.GN.NUM_GROUPS)
    has_classifier = "linear.weight" in weights.tensors
    agreement = _agreement(
        teacher, student, classifier.linear if has_classifier else None, batches(images[:held_out])
    )

    classifier.backbone = student.backbone
    tensors = canonical_tensors(classifier.cpu().state_dict())
    content = {
        "model": {name: t.contiguous() for name, t in tensors.items() if has_classifier or is_resnet(name)},
        "matching_heuristics": True,  # Lets detectron2 find these bare names inside an FPN or a C4 model.
        "gn_plugins": describe(cfg, classifier, task_of(cfg).recorded_keys(cfg)),
    }
    with replacing(out) as file:
        torch.save(content, file)
    return agreement


def _read_photos(cfg: CfgNode, folder: Path, skip_bad: bool) -> list[Tensor]:
    """RGB centre crops of a seeded choice of the photos, so that no one subfolder stands for all."""
    if not folder.is_dir():
        raise InputError(f"--calibrate needs a folder of photos, and {folder} is not one.")
    paths, others = files_with(IMAGE_SUFFIXES, folder)
    if others:
        logger.info(
            f"Leaving out {len(others)} files that are not images by their extension: {capped(others)}"
        )
    random.Random(0).shuffle(paths)
    mapper, images = ImageMapper(cfg, training=False), []
    for path in paths:
        try:
            images.append(mapper.test_views(str(path))[0])
        except UnreadableFile as error:
            if not skip_bad:
                raise InputError(f"{error}. Remove it, or go on with --skip-bad.") from None
            logger.warning(f"Passing over {error}")
        if len(images) == MOST_PHOTOS:
            break
    if len(images) < LEAST_PHOTOS:
        raise InputError(
            f"{folder} has {len(images)} photos. At least {LEAST_PHOTOS} are needed; {MOST_PHOTOS} is best."
        )
    return images


def _settings_for(settings: Settings, weights: Weights) -> Settings:
    """Of the GN classifier that these weights will become."""
    cfg = settings.cfg
    if weights.norm not in ("BN", "BR"):
        raise InputError(f"{weights.source} has no BN to convert: its norm is {weights.norm or 'none'}.")
    if backbone_kind(weights.tensors) != RESNET or weights.tensors["stem.conv1.weight"].dim() != 4:
        kind = "a video network" if backbone_kind(weights.tensors) == RESNET else "not a ResNet"
        raise InputError(f"{weights.source} is {kind}. Use gn_plugins.convert_to_group_norm on it.")
    if weights.standardized or cfg.MODEL.WEIGHT_STANDARDIZATION:
        raise InputError("convert refits the filters, so it cannot follow MODEL.WEIGHT_STANDARDIZATION.")
    if cfg.MODEL.GN.CHANNELS_PER_GROUP or cfg.MODEL.RESNETS.NORM != "GN":
        raise InputError("convert makes GN with a number of groups: set only MODEL.GN.NUM_GROUPS.")
    weights.needs_explicit_settings = True  # The config here is ours, and says nothing about these weights.
    changes = resnet_settings(weights) | needed_settings(settings, weights, None)
    if "linear.weight" in weights.tensors:
        changes |= {
            "MODEL.CLASSIFIER.NUM_CLASSES": weights.num_classes,
            "MODEL.CLASS_NAMES": weights.class_names,
        }
    else:
        logger.info(f"Only the ResNet of {weights.source} is converted.")
    settings = settings.changed(changes)
    build_on_cpu(settings)  # Refuses a group count that does not divide: no config could load the result.
    return settings


def _teacher(settings: Settings, weights: Weights) -> Classifier:
    usual = {f"MODEL.GN.{name}": value for name, value in GN_DEFAULTS.items()}
    frozen = settings.changed(usual | {"MODEL.RESNETS.NORM": "FrozenBN"})
    classifier = cast(Classifier, build_on_cpu(frozen))
    load_weights(classifier, weights, frozen.cfg, evaluating=False)
    return classifier


def _fitted(teacher: nn.Module, batches: Iterator[Tensor], groups: int) -> nn.Module:
    with progress(None, "Converting") as bar, warnings.catch_warnings(record=True) as doubts:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        warnings.simplefilter("always", UserWarning)
        student = convert_to_group_norm(teacher, batches, num_groups=groups, progress=advance)
    for doubt in doubts:
        logger.warning(f"Warning: {doubt.message}.")
    return student


@torch.no_grad()
def _agreement(
    teacher: nn.Module, student: nn.Module, linear: nn.Module | None, batches: Iterator[Tensor]
) -> Agreement:
    pooled = [(teacher(images).mean((2, 3)), student(images).mean((2, 3))) for images in batches]
    theirs, ours = (torch.cat(side) for side in zip(*pooled, strict=True))
    # Less the mean over the photos, which even a broken network would get right.
    similarity = torch.cosine_similarity(theirs - theirs.mean(0), ours - ours.mean(0)).mean().item()
    if linear is None:
        return Agreement(len(ours), similarity, None)
    same = linear(theirs).argmax(1) == linear(ours).argmax(1)
    return Agreement(len(ours), similarity, 100 * same.float().mean().item())
