"""Any of timm's networks under our FPN."""

from importlib import import_module

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import FPN, Backbone
from torch import Tensor

from ...errors import InputError
from .fpn import build_gn_fpn
from .traits import register_backbone

_STAGES = {4: "res2", 8: "res3", 16: "res4", 32: "res5"}


class TimmBackbone(Backbone):
    """Maps images (N, 3, H, W) to timm's feature maps, named res2 to res5 by their strides.

    The images come normalized as the config says, and are converted to what the network expects.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        name = cfg.MODEL.TIMM.NAME
        model = cfg.MODEL
        try:
            pretrained = model.TIMM.PRETRAINED and not model.WEIGHTS
            self.network = import_module("timm").create_model(name, pretrained, features_only=True)
        except ImportError:
            raise InputError(
                "build_timm_fpn_backbone needs timm. Install it with: pip install timm"
            ) from None
        except RuntimeError as error:
            raise InputError(
                f"timm cannot give feature maps of MODEL.TIMM.NAME {name!r}: {error}"
            ) from None
        if model.TIMM.PRETRAINED and model.TIMM.FREEZE_BN:
            # Unlike detectron2's, this keeps the activation that timm's BN may include.
            import_module("timm.layers").freeze_batch_norm_2d(self.network)
        stages = self.network.feature_info
        # For each stage, its index among the network's outputs.
        self.indices = {}
        self.shapes = {}
        for index, stride in enumerate(stages.reduction()):
            if stage := _STAGES.get(stride):
                self.indices[stage] = index
                self.shapes[stage] = ShapeSpec(channels=stages.channels()[index], stride=stride)
        missing = [stage for stage in model.FPN.IN_FEATURES if stage not in self.shapes]
        if missing:
            raise InputError(
                f"{name} has no {', '.join(missing)}. "
                f"Set MODEL.FPN.IN_FEATURES {list(self.shapes)}."
            )

        self.bgr = cfg.INPUT.FORMAT == "BGR"
        order = [2, 1, 0] if self.bgr else [0, 1, 2]
        mean = torch.tensor(model.PIXEL_MEAN)[order]
        std = torch.tensor(model.PIXEL_STD)[order]
        timm_mean = 255 * torch.tensor(self.network.pretrained_cfg["mean"])
        timm_std = 255 * torch.tensor(self.network.pretrained_cfg["std"])
        shift = (mean - timm_mean) / timm_std
        self.register_buffer("scale", (std / timm_std).view(-1, 1, 1), persistent=False)
        self.register_buffer("shift", shift.view(-1, 1, 1), persistent=False)

    def output_shape(self) -> dict[str, ShapeSpec]:
        return self.shapes

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        if self.bgr:
            x = x.flip(1)
        maps = self.network(x * self.scale + self.shift)
        if getattr(self.network, "output_fmt", "NCHW") == "NHWC":
            maps = [level.movedim(-1, 1) for level in maps]
        return {name: maps[index] for name, index in self.indices.items()}


@register_backbone(
    norm_key=None,
    shape_keys=("MODEL.TIMM.NAME",),
    standardizes=False,
    pretrained_key="MODEL.TIMM.PRETRAINED",
)
def build_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """Builds the FPN of ``MODEL.FPN`` on timm's network ``MODEL.TIMM.NAME``."""
    return build_gn_fpn(cfg, TimmBackbone(cfg))
