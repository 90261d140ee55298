"""What a weights file holds, in the same terms for every format."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ..data.training_files import TrainingFiles
from ..errors import InputError

FORMAT = "INPUT.FORMAT"
MEAN = "MODEL.PIXEL_MEAN"
STD = "MODEL.PIXEL_STD"
STRIDE_IN_1X1 = "MODEL.RESNETS.STRIDE_IN_1X1"
ADOPTED_KEYS = (FORMAT, MEAN, STD, STRIDE_IN_1X1)

RESNET, VGG, MLP = "ResNet", "VGG", "MLP"
_FIRST_LAYERS = {RESNET: "stem.conv1", VGG: "backbone.conv1_1", MLP: "backbone.layers.0.0"}

DETECTRON_MEAN = (102.9801, 115.9465, 122.7717)
IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)


def input_settings(
    channels: str, mean: Sequence[float], std: Sequence[float], *, stride_in_1x1: bool = False
) -> dict[str, Any]:
    """Values for ADOPTED_KEYS, with ``mean`` and ``std`` on a scale of 0 to 255."""
    return {
        FORMAT: channels,
        MEAN: [float(value) for value in mean],
        STD: [float(value) for value in std],
        STRIDE_IN_1X1: stride_in_1x1,
    }


def not_a_plain_resnet(source: str, architecture: str, changes: Sequence[str]) -> InputError:
    variant = f"{architecture} with its own {', '.join(changes)}" if changes else architecture
    return InputError(
        f"{source} is a {variant}, which computes something other than a plain ResNet. "
        "Use a ResNet, Wide ResNet or ResNeXt such as hf://timm/resnet50_gn.a1h_in1k."
    )


@dataclass
class Weights:
    """The tensors of a weights file, and all that is known of the model that they belong to."""

    source: str
    # By the canonical names of rename.py.
    tensors: dict[str, Tensor] = field(repr=False)
    # The backbone's norm: "BN" (frozen or not), "BR", "GN", "LN", "IN", "WN", or "" for none.
    norm: str
    # The config values that the weights need, by dotted key, as far as the file tells.
    settings: dict[str, Any] = field(default_factory=dict)
    # The format has no convention to fall back on, so the user must state what the file does not.
    needs_explicit_settings: bool = False
    # Keys that the user must set before the weights are run as they are, each with advice.
    unstated: dict[str, str] = field(default_factory=dict)
    class_names: list[str] = field(default_factory=list)
    category_ids: list[Any] = field(default_factory=list)
    # By canonical layer name. Layers that are not listed have the usual 32 groups and eps 1e-5.
    group_norms: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    # The canonical names of the layers that are WN's gains.
    weight_norms: list[str] = field(default_factory=list, repr=False)
    # Whether it was trained with weight standardization; None where the user's config must tell.
    standardized: bool | None = False
    # Whether files of its format are published with it, so that the user must say.
    may_be_standardized: bool = False
    # BN's statistics are part of gamma and beta, as in Detectron's files.
    folded_statistics: bool = False
    # Why none of our models reproduces the file's own results, if none does.
    fine_tuning_only: str = ""
    # The score above which a published detector had its best F1.
    threshold: float | None = None
    # The terms on which published weights may be used; "" if they are not known.
    licence: str = ""
    path: Path = Path()
    # Of our own checkpoints: the tensors by their own names, and the training files.
    exact: dict[str, Tensor] = field(default_factory=dict, repr=False)
    files: TrainingFiles | None = field(default=None, repr=False)
    # Of a whole model: the values, by dotted key and over our defaults, that build and run it.
    config: dict[str, Any] | None = field(default=None, repr=False)

    @property
    def num_classes(self) -> int | None:
        """The predictor's number of classes, without the background; None if there is none."""
        return count_classes(self.tensors)

    @property
    def has_bottlenecks(self) -> bool:
        return "res2.0.conv3.weight" in self.tensors

    def without_stuff(self) -> "Weights":
        """Returns the Mask R-CNN within a whole Panoptic FPN, and any other model as it is."""
        kept = {name: x for name, x in self.tensors.items() if not name.startswith("sem_seg_head.")}
        if self.config is None or self.num_classes is None or len(kept) == len(self.tensors):
            return self
        things = self.class_names[: self.num_classes]
        config = {"MODEL.META_ARCHITECTURE": "GeneralizedRCNN", "MODEL.CLASS_NAMES": things}
        return replace(
            self,
            tensors=kept,
            class_names=things,
            category_ids=self.category_ids[: self.num_classes],
            config=self.config | config,
        )


def count_classes(tensors: dict[str, Tensor]) -> int | None:
    """Returns the number of classes of an R-CNN's or a classifier's canonical tensors."""
    for name, tensor in tensors.items():
        if re.fullmatch(r"roi_heads\.box_predictor\.(0\.)?cls_score\.weight", name):
            return len(tensor) - 1
    return len(tensors["linear.weight"]) if "linear.weight" in tensors else None


def backbone_kind(tensors: dict[str, Tensor]) -> str | None:
    """RESNET (2D or 3D), VGG or MLP."""
    for kind, layer in _FIRST_LAYERS.items():
        if f"{layer}.weight" in tensors:
            return kind
    return None


def is_resnext(tensors: dict[str, Tensor]) -> bool:
    conv = tensors.get("res2.0.conv2.weight")
    return conv is not None and conv.shape[0] != conv.shape[1]


def norm_kind(tensors: dict[str, Tensor]) -> str:
    """What its tensors show of the backbone's norm. LN, IN and WN look like GN, and BR like BN."""
    layer = f"{_FIRST_LAYERS[backbone_kind(tensors) or RESNET]}.norm"
    if f"{layer}.running_var" in tensors or f"{layer}.running_mean" in tensors:
        return "BN"
    return "GN" if f"{layer}.weight" in tensors or f"{layer}.bias" in tensors else ""
