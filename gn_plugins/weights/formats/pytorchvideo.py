"""pytorchvideo's I3D."""

from ..contents import Weights, input_settings, norm_kind
from ..provenance import STEM_TIME_STRIDE
from ..rename import Tensors

_HUB_SETTINGS = {STEM_TIME_STRIDE: 1, "INPUT.VIDEO.NUM_FRAMES": 8, "INPUT.VIDEO.STRIDE": 8}


def read(source: str, tensors: Tensors, *, from_hub: bool, ours: bool) -> Weights:
    """Interprets an I3D with pytorchvideo's names.

    Args:
        source: The name that the user gave.
        tensors: By canonical name.
        from_hub: Whether the file has the layout of pytorchvideo's published models.
        ours: Whether it is the state dict of one of the plugin's classifiers.
    """
    settings = input_settings("RGB", [114.75] * 3, [57.375] * 3)
    weights = Weights(source, tensors, norm_kind(tensors), settings)
    if from_hub:
        weights.settings |= _HUB_SETTINGS
    elif not ours:
        advice = "1 for pytorchvideo's i3d_r50, and 2 for the Non-local paper's network"
        weights.unstated = {STEM_TIME_STRIDE: advice}
    return weights
