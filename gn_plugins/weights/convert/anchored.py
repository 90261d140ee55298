"""The default fit: each layer by itself, from the teacher's statistics, with a bias in its conv.

It finds scales and offsets for a layer's channels under which GN acts almost as a fixed affine map.
Large fixed offsets make up nearly all of a group's variance. To first order, GN then takes only two
things from the channels' means in a sample: their projections on the constant vector and on the
offsets. The scales and offsets are chosen so that those two hold little that the model needs.

Shapes are given for G groups of K channels.
"""

import math

import torch
from torch import Tensor, nn

from .balance import fit_affine
from .norms import ChannelAffine, per_channel, scale_rows
from .structure import Site, get_conv, get_norm
from .teacher import Target

# A group's deviation, in units of a typical channel's.
_SPREAD = 16.0
# The variance of rounding a value of 1 to bf16.
_ROUNDING = 2.0**-18
# Keeps the scales near the teacher's, so that training moves each filter about as it would have.
_SCALE_PENALTY = 1e-4
# Few samples show directions without variance that more samples would not.
_SHRINKAGE = 0.5
_STEPS = 100
_LEARNING_RATE = 0.15


def fit_anchored(student: nn.Module, site: Site, target: Target) -> None:
    """Sets the weights of the student's norm at ``site``, and of the conv before it.

    A norm without a conv of its own keeps the scales and offsets itself.
    """
    norm = get_norm(student, site.norm)
    bn = site.affine
    scale, offset = _find_anchors(target, norm.num_groups, 1 / bn.scale.abs().clamp(min=1e-12))
    moments = target.moments.scaled(scale, offset)
    fit = fit_affine(moments, target, norm.num_groups, norm.eps, ridge=1e-7)
    norm.weight.copy_(fit.gamma)
    norm.bias.copy_(fit.beta)

    # So far they apply to BN's output. From here on they apply to its input.
    offset = scale * bn.shift + offset
    scale = scale * bn.scale
    if site.conv is None:
        ndim = len(site.shape)
        norm.before = ChannelAffine(per_channel(scale, ndim), per_channel(offset, ndim))
        return
    conv = get_conv(student, site.conv)
    conv.weight.copy_(scale_rows(conv.weight, scale))
    if conv.bias is not None:
        offset = torch.addcmul(offset, conv.bias, scale)
    conv.bias = nn.Parameter(offset, conv.weight.requires_grad)


def _find_anchors(target: Target, groups: int, usual_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Returns ``scale`` and ``offset`` (C,). GN is to get ``scale * y + offset`` for BN's output y.

    ``usual_scale`` (C,) is positive, and would leave the size of each of the conv's filters.
    """
    means = target.moments.mean
    std = target.moments.pooled_std()
    # A channel that was dead on these samples must not be blown up until it dwarfs its group.
    std = std.clamp(min=1e-3 * float(std.mean()) + 1e-12)
    centre = means.mean(0)
    varying = ((means - centre) / std).view(len(means), groups, -1).transpose(0, 1)
    covariance = varying.mT @ varying / len(means)
    covariance.diagonal(dim1=1, dim2=2).mul_(1 + _SHRINKAGE / len(means) ** 0.5)
    signs = _balancing_signs(covariance)
    covariance = covariance * signs[:, None] * signs[..., None]

    unit = target.importance().mean() + 1e-30
    mean_cost = (target.mean_cost * std**2).view(groups, -1) / unit
    noise_cost = (target.std_cost * std**2).view(groups, -1) / unit
    usual = (usual_scale * std).clamp(min=1e-20).log().view(groups, -1)
    usual = (usual - usual.median(dim=1, keepdim=True).values).clamp(-1.5, 1.5)
    scale, offset = _optimize(covariance, mean_cost, noise_cost, usual)
    scale = (scale * signs).ravel() / std
    return scale, offset.ravel() - scale * centre


def _balancing_signs(covariance: Tensor) -> Tensor:
    """Returns signs (G, K) under which the sum of a group's means varies little."""
    signs = torch.zeros_like(covariance[:, 0])
    for member in list(range(signs.shape[1])) * 3:
        signs[:, member] = 0
        signs[:, member] = torch.where((covariance[:, member] * signs).sum(1) > 0, -1.0, 1.0)
    return signs


def _optimize(
    covariance: Tensor, mean_cost: Tensor, noise_cost: Tensor, usual: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the scales and offsets (G, K) for channels of unit deviation.

    Args:
        covariance: Of the channels' means over the samples, with shape (G, K, K).
        mean_cost: Of a squared error in a channel's mean, with shape (G, K).
        noise_cost: Of rounding noise in a channel, with shape (G, K).
        usual: The logarithms of the scales to stay near, with shape (G, K).
    """
    size = usual.shape[1]
    cheapest = (mean_cost * covariance.diagonal(dim1=1, dim2=2)).argmin(1, keepdim=True)
    log_scale = torch.zeros_like(usual, requires_grad=True)
    # In units that make Adam's steps small beside the one offset that each group starts with.
    direction = torch.zeros_like(usual).scatter_(1, cheapest, 2 * size**0.5).requires_grad_()
    optimizer = torch.optim.Adam([log_scale, direction], betas=(0.9, 0.95))

    def normalized() -> tuple[Tensor, Tensor]:
        scale = log_scale.exp()
        centred = direction - direction.mean(1, keepdim=True)
        scale = scale * scale.square().mean(1, keepdim=True).rsqrt()
        return scale, centred * (centred.square().sum(1, keepdim=True) + 1e-12).rsqrt()

    for step in range(_STEPS):
        cosine = math.cos(math.pi * step / _STEPS)
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 + cosine) / 2
        with torch.enable_grad():
            scale, unit_offset = normalized()
            basis = torch.stack([torch.full_like(scale, size**-0.5), unit_offset], dim=2)
            scaled = basis * scale[..., None]
            weights = mean_cost / scale**2
            lost = scaled.mT @ covariance @ scaled * (basis.mT @ (basis * weights[..., None]))
            rounding = _ROUNDING * size * (noise_cost * (_SPREAD * unit_offset / scale) ** 2).sum()
            penalty = _SCALE_PENALTY * (scale.log() - usual).square().sum()
            optimizer.zero_grad()
            (lost.sum() + rounding + penalty).backward()
        optimizer.step()
    scale, unit_offset = normalized()
    return scale, _SPREAD * size**0.5 * unit_offset
