"""The two initialisations of Glorot & Bengio (2010)."""

from torch import nn

INITIALIZATIONS = ("standard", "normalized")


def initialize(model: nn.Module, scheme: str) -> None:
    """Redraws the weights of every conv and linear layer, and zeroes their biases.

    Args:
        model: Changed in place. Its norms keep their values.
        scheme: "standard" is uniform within 1 / sqrt(fan_in), and "normalized" within
            sqrt(6 / (fan_in + fan_out)).
    """
    if scheme not in INITIALIZATIONS:
        raise ValueError(f"The initialisation is {scheme!r}; use {' or '.join(INITIALIZATIONS)}.")
    for layer in model.modules():
        if not isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
            continue
        if scheme == "normalized":
            nn.init.xavier_uniform_(layer.weight)
        else:
            bound = layer.weight[0].numel() ** -0.5
            nn.init.uniform_(layer.weight, -bound, bound)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
