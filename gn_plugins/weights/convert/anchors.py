"""Scales and offsets for a layer's channels, under which GN acts almost as a fixed affine map.

Large fixed offsets make up nearly all of a group's variance. To first order, GN then takes only two
things from the channels' means in a sample: their projections on the constant vector and on the
offsets. The scales and offsets are chosen so that those two hold little that the model needs.
"""

import math

import torch
from torch import Tensor

from .teacher import Target

# A group's deviation, in units of a typical channel's.
_SPREAD = 16.0
# The variance of rounding a value of 1 to bf16.
_ROUNDING = 2.0**-18
# Keeps the scales near the teacher's, so that training moves each filter about as it would have.
_SCALE_PENALTY = 1e-4
# Few samples show directions without variance that more samples would not.
_SHRINKAGE = 0.5
_STEPS, _LEARNING_RATE = 100, 0.15


def anchor(target: Target, groups: int, usual_scale: Tensor) -> tuple[Tensor, Tensor]:
    """For the teacher's outputs y, GN is to be given ``scale * y + offset``.

    ``usual_scale`` would leave the size of each of the conv's filters as it is.
    """
    means, deviation = target.moments.mean, target.moments.pooled_std()
    # A channel that was dead on these samples must not be blown up until it dwarfs its group.
    deviation = deviation.clamp(min=1e-3 * float(deviation.mean()) + 1e-12)
    centre = means.mean(0)
    varying = ((means - centre) / deviation).view(len(means), groups, -1).transpose(0, 1)
    covariance = varying.mT @ varying / len(means)
    covariance.diagonal(dim1=1, dim2=2).mul_(1 + _SHRINKAGE / len(means) ** 0.5)
    mean_cost, noise_cost = (
        (cost * deviation**2).view(groups, -1) for cost in (target.mean_cost, target.std_cost)
    )
    unit = target.worth().mean() + 1e-30

    usual = (usual_scale.abs() * deviation).clamp(min=1e-20).log().view(groups, -1)
    usual = (usual - usual.median(dim=1, keepdim=True).values).clamp(-1.5, 1.5)
    signs = _balancing_signs(covariance)
    scale, offset = _descend(
        covariance * signs[:, None] * signs[..., None], mean_cost / unit, noise_cost / unit, usual
    )
    scale = (scale * signs).ravel() / deviation
    return scale, offset.ravel() - scale * centre


def _balancing_signs(covariance: Tensor) -> Tensor:
    """Under which the sum of a group's means varies little."""
    signs = torch.zeros_like(covariance[:, 0])
    for member in list(range(signs.shape[1])) * 3:
        signs[:, member] = 0
        signs[:, member] = torch.where((covariance[:, member] * signs).sum(1) > 0, -1.0, 1.0)
    return signs


def _descend(
    covariance: Tensor, mean_cost: Tensor, noise_cost: Tensor, usual: Tensor
) -> tuple[Tensor, Tensor]:
    size = usual.shape[1]
    cheapest = (mean_cost * covariance.diagonal(dim1=1, dim2=2)).argmin(1, keepdim=True)
    log_scale = torch.zeros_like(usual, requires_grad=True)
    # In units that make Adam's steps small beside the one offset that each group starts with.
    direction = torch.zeros_like(usual).scatter_(1, cheapest, 2 * size**0.5).requires_grad_()
    optimizer = torch.optim.Adam([log_scale, direction], betas=(0.9, 0.95))

    def current() -> tuple[Tensor, Tensor]:
        scale, centred = log_scale.exp(), direction - direction.mean(1, keepdim=True)
        scale = scale * scale.square().mean(1, keepdim=True).rsqrt()
        return scale, centred * (centred.square().sum(1, keepdim=True) + 1e-12).rsqrt()

    for step in range(_STEPS):
        optimizer.param_groups[0]["lr"] = (
            _LEARNING_RATE * (1 + math.cos(math.pi * step / _STEPS)) / 2
        )
        with torch.enable_grad():
            scale, unit_offset = current()
            basis = torch.stack([torch.full_like(scale, size**-0.5), unit_offset], dim=2)
            scaled, weights = basis * scale[..., None], mean_cost / scale**2
            lost = (
                scaled.mT @ covariance @ scaled * (basis.mT @ (basis * weights[..., None]))
            ).sum()
            rounding = _ROUNDING * size * (noise_cost * (_SPREAD * unit_offset / scale) ** 2).sum()
            optimizer.zero_grad()
            (lost + rounding + _SCALE_PENALTY * (scale.log() - usual).square().sum()).backward()
        optimizer.step()
    with torch.no_grad():
        scale, unit_offset = current()
    return scale, _SPREAD * size**0.5 * unit_offset
