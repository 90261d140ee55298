"""pytorchvideo's I3D and Slow networks."""

from ..contents import Weights, input_settings, norm_kind
from ..provenance import SLOW, STEM_TIME_STRIDE
from ..rename import Tensors, canonical_tensors

_HUB_SETTINGS = {STEM_TIME_STRIDE: 1, "INPUT.VIDEO.NUM_FRAMES": 8, "INPUT.VIDEO.STRIDE": 8}
# Slow has no pool over time, so its later blocks have lower numbers than an I3D's.
_SLOW_BLOCKS = {rf"^blocks\.{number}\.": f"blocks.{number + 1}." for number in (5, 4, 3, 2)}


def read(source: str, stored: Tensors, *, from_hub: bool, ours: bool) -> Weights:
    """Interprets a network with pytorchvideo's names.

    Args:
        source: The name that the user gave.
        stored: By pytorchvideo's names.
        from_hub: Whether the file has the layout of pytorchvideo's published models.
        ours: Whether it is the state dict of one of the plugin's classifiers.
    """
    is_slow = "blocks.2.res_blocks.0.branch1_conv.weight" in stored
    tensors = canonical_tensors(stored, _SLOW_BLOCKS if is_slow else {})
    settings = input_settings("RGB", [114.75] * 3, [57.375] * 3)
    settings[SLOW] = tensors["stem.conv1.weight"].shape[2] == 1
    weights = Weights(source, tensors, norm_kind(tensors), settings)
    if from_hub:
        weights.settings |= _HUB_SETTINGS
    elif not ours:
        advice = (
            "1 for pytorchvideo's i3d_r50 and slow_r50, and 2 for the Non-local paper's network"
        )
        weights.unstated = {STEM_TIME_STRIDE: advice}
    return weights
