"""The I3D as a detectron2 backbone."""

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone
from torch import Tensor, nn

from ...errors import InputError
from ...layers.i3d import create_i3d
from ..norm_table import WIDE_GN
from ..norms import has_batch_statistics, norm_3d
from .traits import register_backbone

# pytorchvideo's block list is: stem, res2, a pool over time, res3, res4, res5.
_BLOCKS_UP_TO_STAGE = (0, 1, 2, 4, 5, 6)


class I3D(Backbone):
    """Maps clips (N, 3, T, H, W) to ``{"res5": (N, C, T/8, H/32, W/32)}``.

    Time is divided by 2 if the stem has no stride in it, and the Slow network keeps every frame.
    """

    def __init__(self, blocks: nn.ModuleList, out_channels: int) -> None:
        super().__init__()
        self.blocks = blocks
        self._out_features = ["res5"]
        self._out_feature_channels = {"res5": out_channels}
        self._out_feature_strides = {"res5": 32}

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        for block in self.blocks:
            x = block(x)
        return {"res5": x}


@register_backbone(input="video", standardizes=False, shape_keys=("MODEL.I3D.SLOW",))
def build_i3d_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> I3D:
    """Builds the I3D of ``MODEL.RESNETS`` and ``MODEL.I3D``."""
    settings = cfg.MODEL.RESNETS
    network = create_i3d(
        settings.DEPTH,
        norm_3d(cfg, settings.NORM),
        width=settings.STEM_OUT_CHANNELS,
        time_stride=cfg.MODEL.I3D.STEM_TIME_STRIDE,
        slow=cfg.MODEL.I3D.SLOW,
        stride_in_1x1=settings.STRIDE_IN_1X1,
        bias=settings.NORM == WIDE_GN,
        input_channel=input_shape.channels,
        head=None,
    )
    backbone = I3D(network.blocks, settings.STEM_OUT_CHANNELS * 32)
    frozen = backbone.blocks[: _BLOCKS_UP_TO_STAGE[min(cfg.MODEL.BACKBONE.FREEZE_AT, 5)]]
    if has_batch_statistics(frozen):
        raise InputError(
            "I3D cannot freeze stages with BN: use MODEL.BACKBONE.FREEZE_AT 0, or NORM FrozenBN."
        )
    frozen.requires_grad_(False)
    return backbone
