"""VGG-16 with a norm after each conv, at any width."""

import math
from collections.abc import Sequence

from detectron2.config import CfgNode
from detectron2.layers import Conv2d, FrozenBatchNorm2d, ShapeSpec, get_norm
from detectron2.modeling import Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from ...errors import InputError
from ...layers.dropout import seeded_dropout
from ..convs import adopt_convs
from ..norm_table import NormFactory
from ..norms import norm_2d
from .traits import register_backbone

# Each stage's convs, and its channels as a multiple of the first stage's.
_STAGES = ((2, 1), (2, 2), (3, 4), (3, 8), (3, 8))
_STRIDE = 2 ** len(_STAGES)
_RECIPE_FC_STD = 0.001


class VGG(Backbone):
    """Maps images (N, 3, size, size) to ``{"fc7": (N, fc_dim)}``.

    ``dropout`` follows fc6. The dropout after fc7 is the classifier's.
    """

    takes_seeds = True

    def __init__(
        self,
        *,
        in_channels: int,
        size: int,
        width: int,
        fc_dim: int,
        norm: NormFactory | str,
        dropout: float,
    ) -> None:
        super().__init__()
        self.size = size
        self.dropout = dropout
        self.stages = []
        for number, (count, multiple) in enumerate(_STAGES, 1):
            names = [f"conv{number}_{index + 1}" for index in range(count)]
            self.stages.append(names)
            for name in names:
                self.add_module(name, _conv(in_channels, width * multiple, norm))
                in_channels = width * multiple
        self.fc6 = _fc(in_channels * (size // _STRIDE) ** 2, fc_dim, recipe_inputs=512 * 7 * 7)
        self.fc7 = _fc(fc_dim, fc_dim, recipe_inputs=4096)
        self._out_features = ["fc7"]
        self._out_feature_channels = {"fc7": fc_dim}
        self._out_feature_strides = {"fc7": size}

    def forward(self, x: Tensor, seeds: Sequence[int] | None = None) -> dict[str, Tensor]:
        """Runs the network. ``seeds`` has each sample's seed for the dropout in training."""
        if any(side // _STRIDE != self.size // _STRIDE for side in x.shape[-2:]):
            raise InputError(
                f"This VGG takes {self.size}x{self.size} crops, not {x.shape[-1]}x{x.shape[-2]}."
            )
        for names in self.stages:
            for name in names:
                x = self.get_submodule(name)(x)
            x = F.max_pool2d(x, 2)
        x = F.relu(self.fc6(x.flatten(1)))
        if self.training and self.dropout:
            # The sample's own seed would repeat the classifier's mask.
            if seeds:
                seeds = [seed + 1 for seed in seeds]
            x = seeded_dropout(x, self.dropout, seeds or None)
        return {"fc7": F.relu(self.fc7(x))}

    def freeze(self, stages: int) -> None:
        for names in self.stages[:stages]:
            for name in names:
                conv = FrozenBatchNorm2d.convert_frozen_batchnorm(self.get_submodule(name))
                conv.requires_grad_(False)


@register_backbone(
    norm_key="MODEL.VGG.NORM", gives_maps=False, shape_keys=("MODEL.VGG.WIDTH", "MODEL.VGG.FC_DIM")
)
def build_vgg_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> VGG:
    """Builds the VGG-16 of ``MODEL.VGG`` for crops of ``INPUT.CROP_SIZE``."""
    settings = cfg.MODEL.VGG
    backbone = VGG(
        in_channels=input_shape.channels,
        size=cfg.INPUT.CROP_SIZE,
        width=settings.WIDTH,
        fc_dim=settings.FC_DIM,
        norm=norm_2d(cfg, settings.NORM, "the VGG"),
        dropout=cfg.MODEL.CLASSIFIER.DROPOUT,
    )
    adopt_convs(backbone, cfg.MODEL.WEIGHT_STANDARDIZATION)
    backbone.freeze(cfg.MODEL.BACKBONE.FREEZE_AT)
    return backbone


def _conv(inputs: int, outputs: int, norm: NormFactory | str) -> Conv2d:
    conv = Conv2d(
        inputs,
        outputs,
        3,
        padding=1,
        bias=not norm,
        norm=get_norm(norm, outputs),
        activation=F.relu,
    )
    # By fan-in, as in the reference: by fan-out, the signal would fade in a VGG without a norm.
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return conv


def _fc(inputs: int, outputs: int, recipe_inputs: int) -> nn.Linear:
    fc = nn.Linear(inputs, outputs)
    # At the recipe's deviation a slim layer passes almost no signal, so it rises towards He's.
    std = min(_RECIPE_FC_STD * max(recipe_inputs / inputs, 1), math.sqrt(2 / inputs))
    nn.init.normal_(fc.weight, std=std)
    nn.init.zeros_(fc.bias)
    return fc
