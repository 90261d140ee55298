"""Arranges a layer's channels so that GN comes close to a fixed affine map.

What GN does to a channel follows from the means and deviations within each sample, so all of
this works on (N, C) tables and never touches a feature map.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .teacher import Moments, Target

# Channels start this many deviations apart. The spread between them, which is the same in every
# sample, then makes up most of a group's variance.
_START_OFFSET = 4.0
# Gamma grows by the ratio of a group's deviation to its channel's. These keep that ratio modest.
_GAIN_PENALTY = 1e-4
_GAMMA_RIDGE = 1e-4
_STEPS = 30
_LEARNING_RATE = 0.1
_MAX_FLIP_ROUNDS = 16
_SWAP_ROUNDS = 400
# In larger groups the channels average out, and their order hardly matters.
_MAX_GROUP_TO_SWAP = 4


class Arrangement(NamedTuple):
    """Channel ``i`` becomes ``scale[i] * x[order[i]] + offset[i]``. All have shape (C,)."""

    order: Tensor
    scale: Tensor
    offset: Tensor

    def apply(self, x: Moments) -> Moments:
        return x.reordered(self.order).scaled(self.scale, self.offset)

    def flipped(self, signs: Tensor) -> "Arrangement":
        return Arrangement(self.order, self.scale * signs, self.offset * signs)

    def reordered(self, source: Tensor) -> "Arrangement":
        return Arrangement(*(values[source] for values in self))


class AffineFit(NamedTuple):
    """The best gamma and beta, and the cost of the error that they leave. All have shape (C,)."""

    gamma: Tensor
    beta: Tensor
    error: Tensor
    gain: Tensor


def fit_affine(
    x: Moments, target: Target, groups: int, eps: float, ridge: float = _GAMMA_RIDGE
) -> AffineFit:
    """Fits GN's gamma and beta to ``target`` by weighted least squares over the samples' moments.

    ``x`` describes GN's input. Its std is negative for a channel that runs opposite to its target.
    """
    mean = x.mean.unflatten(1, (groups, -1))
    std = x.std.reshape_as(mean)
    mean = mean - mean.mean(2, keepdim=True)
    inverse_std = ((mean * mean + std * std).mean(2, keepdim=True) + eps).rsqrt()
    mean = (mean * inverse_std).flatten(1)
    std = (std * inverse_std).flatten(1)

    wanted_mean, wanted_std = target.moments
    centre = mean.mean(0)
    mean = mean - centre
    std_power = (std * std).mean(0)
    covariance = target.mean_cost * (mean * wanted_mean).mean(0)
    covariance = covariance + target.std_cost * (std * wanted_std).mean(0)
    power = target.mean_cost * ((mean * mean).mean(0) + ridge / 2)
    power = power + target.std_cost * (std_power + ridge / 2)
    gamma = covariance / (power + 1e-30)
    gain = 1 / (std_power + (mean * mean).mean(0) + 1e-3)
    return AffineFit(gamma, wanted_mean.mean(0) - gamma * centre, -gamma * covariance, gain)


def balance(
    x: Moments, target: Target, groups: int, *, can_offset: bool, can_reorder: bool
) -> Arrangement:
    """Searches for the arrangement of a conv's output channels that loses least under GN.

    Args:
        x: The moments of the channels, which have about unit deviation.
        can_offset: Whether the conv can add a constant to each channel.
        can_reorder: Whether the layers that read the channels can follow another order.
    """
    search = _Search(x, target, groups)
    order = torch.arange(x.mean.shape[1], device=x.mean.device)
    offset = torch.zeros_like(x.mean[0])
    if can_offset:
        offset = _START_OFFSET * (order % 2 * 2 - 1) - x.mean.mean(0)
    best = search.flip_signs(Arrangement(order, torch.ones_like(offset), offset))
    if can_reorder and groups > 1 and 1 < search.group_size <= _MAX_GROUP_TO_SWAP:
        best = search.swap_channels(best)
    return search.optimize(best, can_offset)


class _Search:
    """Moves that improve an arrangement. Groups are independent, so all try a move at once."""

    def __init__(self, x: Moments, target: Target, groups: int) -> None:
        self.x = x
        self.target = target
        self.groups = groups
        self.group_size = x.mean.shape[1] // groups
        self.unit = target.importance().mean() + 1e-30

    def losses(self, trial: Arrangement) -> Tensor:
        """Returns the loss of each group."""
        target = self.target.reordered(trial.order)
        fit = fit_affine(trial.apply(self.x), target, self.groups, eps=1e-8)
        return (fit.error / self.unit + _GAIN_PENALTY * fit.gain).view(self.groups, -1).sum(1)

    def flip_signs(self, best: Arrangement) -> Arrangement:
        losses = self.losses(best)
        for member in range(min(self.group_size, _MAX_FLIP_ROUNDS)):
            signs = losses.new_ones(self.groups, self.group_size)
            signs[:, member] = -1
            trial_losses = self.losses(best.flipped(signs.ravel()))
            signs[trial_losses >= losses] = 1
            best = best.flipped(signs.ravel())
            losses = losses.minimum(trial_losses)
        return best

    def swap_channels(self, best: Arrangement) -> Arrangement:
        """Pairs the groups at random, and lets each pair trade one channel, with random signs."""
        generator = torch.Generator().manual_seed(0)
        losses = self.losses(best)
        device = losses.device
        shape = (2, self.groups // 2)
        for _ in range(_SWAP_ROUNDS):
            shuffled = torch.randperm(self.groups, generator=generator).to(device)
            pairs = shuffled[: 2 * shape[1]].view(shape)
            members = torch.randint(self.group_size, shape, generator=generator).to(device)
            slots = pairs * self.group_size + members
            source = torch.arange(len(best.order), device=device)
            source[slots] = slots.flip(0)
            signs = torch.ones_like(best.scale)
            signs[slots] = torch.randint(2, shape, generator=generator).to(signs) * 2 - 1
            trial_losses = self.losses(best.reordered(source).flipped(signs))

            better = (trial_losses - losses)[pairs].sum(0) < 0
            undone = slots[:, ~better]
            source[undone] = undone
            signs[undone] = 1
            improved = pairs[:, better]
            losses[improved] = trial_losses[improved]
            best = best.reordered(source).flipped(signs)
        return best

    def optimize(self, start: Arrangement, can_offset: bool) -> Arrangement:
        """Tunes the scales, and the offsets if they may change, by gradient descent."""
        centre = self.x.mean[:, start.order].mean(0) * start.scale
        log_scale = torch.zeros_like(centre, requires_grad=True)
        level = (start.offset + centre).requires_grad_()
        optimizer = torch.optim.Adam([log_scale], lr=_LEARNING_RATE, betas=(0.8, 0.95))
        optimizer.add_param_group({"params": [level], "lr": 2 * _LEARNING_RATE})

        def current() -> Arrangement:
            factor = log_scale.exp()
            offset = level - centre * factor if can_offset else start.offset
            return Arrangement(start.order, start.scale * factor, offset)

        for _ in range(_STEPS):
            with torch.enable_grad():
                optimizer.zero_grad()
                penalty = _GAIN_PENALTY * log_scale.square().sum()
                (self.losses(current()).sum() + penalty).backward()
            optimizer.step()
        return current()
