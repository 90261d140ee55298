"""pytorchvideo's I3D."""

from torch import Tensor

from ..contents import Weights, input_settings, norm_kind
from ..provenance import STEM_TIME_STRIDE


def read(source: str, tensors: dict[str, Tensor], *, from_hub: bool, ours: bool) -> Weights:
    weights = Weights(
        source, tensors, norm_kind(tensors), input_settings("RGB", [114.75] * 3, [57.375] * 3)
    )
    if from_hub:
        weights.settings |= {
            STEM_TIME_STRIDE: 1,
            "INPUT.VIDEO.NUM_FRAMES": 8,
            "INPUT.VIDEO.STRIDE": 8,
        }
    elif not ours:
        weights.unstated = {
            STEM_TIME_STRIDE: "1 for pytorchvideo's i3d_r50, and 2 for the Non-local paper's network"
        }
    return weights
