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
    """Its stages are named res2 to res5 by their strides. It turns the config's input into its own."""

    scale: Tensor
    shift: Tensor

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        name, model = cfg.MODEL.TIMM.NAME, cfg.MODEL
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
        stages = self.network.feature_info
        self.places = {
            _STAGES[s]: place for place, s in enumerate(stages.reduction()) if s in _STAGES
        }
        self._out_features = list(self.places)
        self._out_feature_channels = {
            name: stages.channels()[place] for name, place in self.places.items()
        }
        self._out_feature_strides = {
            name: stages.reduction()[place] for name, place in self.places.items()
        }
        if missing := [stage for stage in model.FPN.IN_FEATURES if stage not in self.places]:
            raise InputError(
                f"{name} has no {', '.join(missing)}. Set MODEL.FPN.IN_FEATURES {[*self.places]}."
            )

        self.order = [2, 1, 0] if cfg.INPUT.FORMAT == "BGR" else [0, 1, 2]
        mean, std = (
            torch.tensor(values)[self.order] for values in (model.PIXEL_MEAN, model.PIXEL_STD)
        )
        own_mean, own_std = (
            255 * torch.tensor(self.network.pretrained_cfg[key]) for key in ("mean", "std")
        )
        self.register_buffer("scale", (std / own_std)[:, None, None], persistent=False)
        self.register_buffer(
            "shift", ((mean - own_mean) / own_std)[:, None, None], persistent=False
        )

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        maps = self.network((x.flip(1) if self.order[0] else x) * self.scale + self.shift)
        channels_last = getattr(self.network, "output_fmt", "NCHW") == "NHWC"
        return {
            name: maps[place].movedim(-1, 1) if channels_last else maps[place]
            for name, place in self.places.items()
        }


@register_backbone(norm_key=None, shape_keys=("MODEL.TIMM.NAME",), standardizes=False)
def build_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return build_gn_fpn(cfg, TimmBackbone(cfg))
