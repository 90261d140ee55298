"""Weight normalization and weight standardization, which reparametrise a conv's filters."""

import math

import torch
from torch import Tensor, nn

_EPS = 1e-5


class WeightNormGain(nn.LayerNorm):
    """A gain and a bias for each channel of (N, C, *), after a conv with filters of unit length.

    The two together are weight normalization (Salimans & Kingma, 2016). No activations are
    normalized: the base class only lends its parameters, and makes detectron2 decay them as a
    norm's.
    """

    # Tells the conv that owns this layer to scale its filters.
    unit_filters = True

    def reset_parameters(self) -> None:
        # The filters' length in He's initialisation. At 1, each ReLU halves the signal's power.
        nn.init.constant_(self.weight, math.sqrt(2))
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        per_channel = (-1,) + (1,) * (input.dim() - 2)
        output = self.bias.view(per_channel).addcmul(input, self.weight.view(per_channel))
        return output.to(input.dtype)

    def extra_repr(self) -> str:
        return str(len(self.weight))


def standardized(weight: Tensor) -> Tensor:
    """Returns ``weight`` (out, in, *) with each filter at mean 0 and deviation 1.

    This is weight standardization (Qiao et al., 2019), with mmdetection's unbiased deviation and
    eps.
    """
    std, mean = torch.std_mean(weight, dim=tuple(range(1, weight.dim())), keepdim=True)
    return (weight - mean) / (std + _EPS)


def unit_length(weight: Tensor) -> Tensor:
    """Returns ``weight`` (out, in, *) with each filter scaled to length 1."""
    return nn.functional.normalize(weight.flatten(1)).view(weight.shape)
