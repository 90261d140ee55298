"""pytorchvideo's I3D."""

from torch import Tensor

from ..contents import Weights, input_settings, norm_kind


def read(source: str, tensors: dict[str, Tensor], *, from_hub: bool) -> Weights:
    weights = Weights(source, tensors, norm_kind(tensors), input_settings("RGB", [114.75] * 3, [57.375] * 3))
    if from_hub:
        weights.fine_tuning_only = "pytorchvideo's hub models were trained with no time stride in the stem"
    return weights
