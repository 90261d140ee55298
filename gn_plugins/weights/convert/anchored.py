"""The default fit: each layer by itself, from the teacher's statistics alone, with a bias in its conv."""

from typing import Any

import torch
from torch import nn

from .anchors import anchor
from .balance import fit_affine
from .norms import ChannelAffine, FixedNorm, scale_rows
from .structure import Site
from .teacher import Moments, Target


def fit_anchored(student: nn.Module, fixed: FixedNorm, site: Site, target: Target) -> None:
    """A norm that no conv feeds alone keeps the scales and offsets itself."""
    norm: Any = student.get_submodule(site.norm)
    bn_scale, bn_shift = fixed.affine.scale.ravel(), fixed.affine.shift.ravel()
    scale, offset = anchor(target, norm.num_groups, 1 / bn_scale.abs().clamp(min=1e-12))
    mean, std = target.moments
    fit = fit_affine(
        Moments(mean * scale + offset, std * scale), target, norm.num_groups, norm.eps, ridge=1e-7
    )
    norm.weight.copy_(fit.gamma)
    norm.bias.copy_(fit.beta)
    scale, offset = scale * bn_scale, scale * bn_shift + offset
    if site.conv is None:
        shape = (-1,) + (1,) * site.dimensions
        norm.before = ChannelAffine(scale.view(shape), offset.view(shape))
        return
    conv: Any = student.get_submodule(site.conv)
    conv.weight.copy_(scale_rows(conv.weight, scale))
    bias = offset if conv.bias is None else torch.addcmul(offset, conv.bias, scale)
    conv.bias = nn.Parameter(bias, conv.weight.requires_grad)
