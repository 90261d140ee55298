"""The learnt half of weight normalization."""

import math

from torch import Tensor, nn


class WeightNormGain(nn.LayerNorm):
    """A gain and a bias for each channel of (N, C, *), after a conv whose filters have unit length.

    The two together are weight normalization (Salimans & Kingma, 2016). No activations are normalized:
    the base class only lends its parameters, and makes detectron2 decay them as a norm's.
    """

    # Tells the conv that owns this layer to scale its filters.
    unit_filters = True

    def reset_parameters(self) -> None:
        # The filters' length in He's initialisation. At 1, every ReLU would halve the signal's power.
        nn.init.constant_(self.weight, math.sqrt(2))
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        per_channel = (-1,) + (1,) * (input.dim() - 2)
        return (
            self.bias.view(per_channel)
            .addcmul(input, self.weight.view(per_channel))
            .to(input.dtype)
        )

    def extra_repr(self) -> str:
        return str(len(self.weight))
