"""Fits each layer by itself, from the teacher's statistics.

Both fits give a group's channels signs under which its mean varies little between samples. The
*equalized* fit gives them equal deviations, so that GN really normalizes.

The *anchored* fit also adds large fixed offsets, which make up nearly all of a group's variance, so
that GN acts almost as a fixed affine map. To first order, GN then takes only two things from the
channels' means in a sample: their projections on the constant vector and on the offsets. The scales
and offsets are chosen so that those two hold little that the model needs.

Shapes are given for G groups of K channels.
"""

import torch
from torch import Tensor, nn

from ...layers.convs import add_bias
from .norms import ChannelAffine, per_channel, scale_output
from .structure import Site, get_conv, get_norm
from .teacher import Moments, Target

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


def fit_equalized(student: nn.Module, site: Site, target: Target) -> None:
    """Sets the weights of the student's norm at ``site``, and scales the filters before it."""
    norm = get_norm(student, site.norm)
    bn = site.affine
    scale = 1 / torch.where(bn.scale.abs() > 1e-12, bn.scale, 1)  # This undoes BN.
    if site.conv is not None:
        conv = get_conv(student, site.conv)
        std, signs, _ = _standardize(target, norm.num_groups, least_std=0.03)
        scale = signs.ravel() / std
        # GN ignores the size of a group's filters, but an optimizer does not: give all the same.
        filters = (conv.weight.flatten(1) * (scale * bn.scale)[:, None]).reshape(len(signs), -1)
        resize = conv.weight.norm() / norm.num_groups**0.5 / filters.norm(dim=1).clamp(min=1e-6)
        scale *= resize.repeat_interleave(signs.shape[1])
        scale_output(conv, scale * bn.scale)
    fit_affine(norm, target.moments.scaled(scale, -scale * bn.shift), target, ridge=1e-4)


def fit_anchored(student: nn.Module, site: Site, target: Target) -> None:
    """Sets the weights of the student's norm at ``site``, and of the conv before it.

    A norm without a conv of its own keeps the scales and offsets itself.
    """
    norm = get_norm(student, site.norm)
    bn = site.affine
    scale, offset = _find_anchors(target, norm.num_groups, 1 / bn.scale.abs().clamp(min=1e-12))
    fit_affine(norm, target.moments.scaled(scale, offset), target, ridge=1e-7)

    # So far they apply to BN's output. From here on they apply to its input.
    offset = scale * bn.shift + offset
    scale = scale * bn.scale
    if site.conv is None:
        ndim = len(site.shape)
        norm.before = ChannelAffine(per_channel(scale, ndim), per_channel(offset, ndim))
        return
    conv = get_conv(student, site.conv)
    add_bias(conv)
    scale_output(conv, scale)
    conv.get_parameter("bias").add_(offset)


def fit_affine(norm: nn.GroupNorm, x: Moments, target: Target, ridge: float) -> None:
    """Fits GN's gamma and beta to ``target`` by weighted least squares over the samples' moments.

    ``x`` describes GN's input. Its std is negative for a channel that runs opposite to its target.
    """
    mean = x.mean.unflatten(1, (norm.num_groups, -1))
    std = x.std.reshape_as(mean)
    mean = mean - mean.mean(2, keepdim=True)
    inverse_std = ((mean * mean + std * std).mean(2, keepdim=True) + norm.eps).rsqrt()
    mean = (mean * inverse_std).flatten(1)
    std = (std * inverse_std).flatten(1)

    wanted_mean, wanted_std = target.moments
    centre = mean.mean(0)
    mean = mean - centre
    covariance = target.mean_cost * (mean * wanted_mean).mean(0)
    covariance = covariance + target.std_cost * (std * wanted_std).mean(0)
    power = target.mean_cost * ((mean * mean).mean(0) + ridge / 2)
    power = power + target.std_cost * ((std * std).mean(0) + ridge / 2)
    norm.weight.copy_(covariance / (power + 1e-30))
    norm.bias.copy_(wanted_mean.mean(0) - norm.weight * centre)


def _standardize(target: Target, groups: int, least_std: float) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the channels' deviations (C,) and signs (G, K), and what varies after those.

    That is the covariance (G, K, K) of the channels' means over the samples. A deviation is at
    least ``least_std`` times the usual one, or a dead channel would be blown up to dwarf its group.
    """
    means = target.moments.mean
    std = target.moments.pooled_std()
    std = std.clamp(min=least_std * float(std.mean()) + 1e-12)
    varying = ((means - means.mean(0)) / std).view(len(means), groups, -1).transpose(0, 1)
    covariance = varying.mT @ varying / len(means)
    covariance.diagonal(dim1=1, dim2=2).mul_(1 + _SHRINKAGE / len(means) ** 0.5)
    signs = _balancing_signs(covariance)
    return std, signs, covariance * signs[:, None] * signs[..., None]


def _find_anchors(target: Target, groups: int, usual_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Returns ``scale`` and ``offset`` (C,). GN is to get ``scale * y + offset`` for BN's output y.

    ``usual_scale`` (C,) is positive, and would leave the size of each of the conv's filters.
    """
    std, signs, covariance = _standardize(target, groups, least_std=1e-3)
    unit = target.importance().mean() + 1e-30
    mean_cost = (target.mean_cost * std**2).view(groups, -1) / unit
    noise_cost = (target.std_cost * std**2).view(groups, -1) / unit
    usual = (usual_scale * std).clamp(min=1e-20).log().view(groups, -1)
    usual = (usual - usual.median(dim=1, keepdim=True).values).clamp(-1.5, 1.5)
    scale, offset = _optimize(covariance, mean_cost, noise_cost, usual)
    scale = (scale * signs).ravel() / std
    return scale, offset.ravel() - scale * target.moments.mean.mean(0)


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
    optimizer = torch.optim.Adam([log_scale, direction], _LEARNING_RATE, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)

    def normalized() -> tuple[Tensor, Tensor]:
        scale = log_scale.exp()
        centred = direction - direction.mean(1, keepdim=True)
        scale = scale * scale.square().mean(1, keepdim=True).rsqrt()
        return scale, centred * (centred.square().sum(1, keepdim=True) + 1e-12).rsqrt()

    for _ in range(_STEPS):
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
        schedule.step()
    scale, unit_offset = normalized()
    return scale, _SPREAD * size**0.5 * unit_offset
