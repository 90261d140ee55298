"""Reparametrisations of a conv's filters."""

import torch
from torch import Tensor

_EPS = 1e-5


def standardized(weight: Tensor) -> Tensor:
    """Weight standardisation (Qiao et al., 2019), with the unbiased deviation and eps of mmdetection."""
    std, mean = torch.std_mean(weight, dim=tuple(range(1, weight.dim())), keepdim=True)
    return (weight - mean) / (std + _EPS)


def unit_length(weight: Tensor) -> Tensor:
    """The direction of each filter, for weight normalisation (Salimans & Kingma, 2016)."""
    return torch.nn.functional.normalize(weight.flatten(1)).view(weight.shape)
