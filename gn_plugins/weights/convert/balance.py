"""Arranging a layer's channels so that GN comes close to a fixed affine map.

What GN does to a channel follows from the means and deviations within each sample, so all of
this works on (N, C) tables and never touches a feature map.
"""

from dataclasses import dataclass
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
_STEPS, _LEARNING_RATE = 30, 0.1
_MAX_FLIP_ROUNDS = 16
# In larger groups the channels average out, and their order hardly matters.
_SWAP_ROUNDS, _MAX_GROUP_TO_SWAP = 400, 4


@dataclass
class Arrangement:
    """Channel ``i`` becomes ``scale[i] * x[order[i]] + offset[i]``."""

    order: Tensor
    scale: Tensor
    offset: Tensor


class AffineFit(NamedTuple):
    """The best gamma and beta, and the cost of the error that they leave in each channel."""

    gamma: Tensor
    beta: Tensor
    error: Tensor
    gain: Tensor


def fit_affine(
    x: Moments, target: Target, groups: int, eps: float, ridge: float = _GAMMA_RIDGE
) -> AffineFit:
    """Weighted least squares from GN's output to the target, over each sample's means and deviations.

    ``x.std`` is negative for a channel that runs opposite to its target.
    """
    grouped = (len(x.mean), groups, -1)
    mean, std = x.mean.reshape(grouped), x.std.reshape(grouped)
    mean = mean - mean.mean(2, keepdim=True)
    inverse_std = ((mean * mean + std * std).mean(2, keepdim=True) + eps).rsqrt()
    mean, std = (mean * inverse_std).flatten(1), (std * inverse_std).flatten(1)
    centre, wanted_centre = mean.mean(0), target.moments.mean.mean(0)
    mean = mean - centre
    std_power = (std * std).mean(0)
    agreement = target.mean_cost * (mean * target.moments.mean).mean(0)
    agreement = agreement + target.std_cost * (std * target.moments.std).mean(0)
    power = target.mean_cost * ((mean * mean).mean(0) + ridge / 2)
    power = power + target.std_cost * (std_power + ridge / 2)
    gamma = agreement / (power + 1e-30)
    gain = 1 / (std_power + (mean * mean).mean(0) + 1e-3)
    return AffineFit(gamma, wanted_centre - gamma * centre, -gamma * agreement, gain)


def arranged(x: Moments, arrangement: Arrangement) -> Moments:
    """The moments of the channels once arranged."""
    order, scale = arrangement.order, arrangement.scale
    return Moments(x.mean[:, order] * scale + arrangement.offset, x.std[:, order] * scale)


def reordered(target: Target, order: Tensor) -> Target:
    """The target of each channel once reordered."""
    mean, std = target.moments
    return Target(
        Moments(mean[:, order], std[:, order]), target.mean_cost[order], target.std_cost[order]
    )


def balance(
    x: Moments, target: Target, groups: int, *, can_offset: bool, can_reorder: bool
) -> Arrangement:
    """Signs, order, scales and offsets for channels of about unit deviation."""
    channels = x.mean.shape[1]
    order = torch.arange(channels, device=x.mean.device)
    offset = torch.zeros_like(x.mean[0])
    if can_offset:
        offset = _START_OFFSET * (order % 2 * 2 - 1) - x.mean.mean(0)
    search = _Search(x, target, groups, Arrangement(order, torch.ones_like(offset), offset))
    search.flip_signs()
    if can_reorder and groups > 1 and 1 < channels // groups <= _MAX_GROUP_TO_SWAP:
        search.swap_channels()
    search.descend(can_offset)
    return search.best


class _Search:
    """Groups do not affect each other, so every move is tried in all of them at once."""

    def __init__(self, x: Moments, target: Target, groups: int, start: Arrangement) -> None:
        self.x, self.target, self.groups, self.best = x, target, groups, start
        self.group_size = len(start.order) // groups
        self.worth = target.worth()
        self.unit = self.worth.mean() + 1e-30

    def _losses(self, x: Moments, target: Target, trial: Arrangement) -> Tensor:
        """The loss of each group. ``x`` and ``target`` are in the trial's order already."""
        moved = Moments(x.mean * trial.scale + trial.offset, x.std * trial.scale)
        fit = fit_affine(moved, target, self.groups, eps=1e-8)
        return (fit.error / self.unit + _GAIN_PENALTY * fit.gain).view(self.groups, -1).sum(1)

    def _in_order(self, order: Tensor) -> tuple[Moments, Target]:
        return Moments(self.x.mean[:, order], self.x.std[:, order]), reordered(self.target, order)

    def _moved(self, source: Tensor, signs: Tensor) -> Arrangement:
        best = self.best
        return Arrangement(
            best.order[source], best.scale[source] * signs, best.offset[source] * signs
        )

    def flip_signs(self) -> None:
        tables = self._in_order(self.best.order)
        losses = self._losses(*tables, self.best)
        in_place = torch.arange(len(self.worth), device=losses.device)
        for member in range(min(self.group_size, _MAX_FLIP_ROUNDS)):
            signs = losses.new_ones(self.groups, self.group_size)
            signs[:, member] = -1
            trial_losses = self._losses(*tables, self._moved(in_place, signs.ravel()))
            signs[trial_losses >= losses] = 1
            self.best, losses = self._moved(in_place, signs.ravel()), losses.minimum(trial_losses)

    def swap_channels(self) -> None:
        generator = torch.Generator().manual_seed(0)
        losses = self._losses(*self._in_order(self.best.order), self.best)
        device, shape = losses.device, (2, self.groups // 2)
        for _ in range(_SWAP_ROUNDS):
            pairs = (
                torch.randperm(self.groups, generator=generator)[: 2 * shape[1]]
                .view(shape)
                .to(device)
            )
            members = torch.randint(self.group_size, shape, generator=generator).to(device)
            slots = pairs * self.group_size + members
            source, signs = (
                torch.arange(len(self.worth), device=device),
                torch.ones_like(self.worth),
            )
            source[slots] = slots.flip(0)
            signs[slots] = torch.randint(2, shape, generator=generator).to(signs) * 2 - 1
            trial = self._moved(source, signs)
            trial_losses = self._losses(*self._in_order(trial.order), trial)
            better = (trial_losses - losses)[pairs].sum(0) < 0
            undone = slots[:, ~better]
            source[undone], signs[undone] = undone, 1
            losses[pairs[:, better]] = trial_losses[pairs[:, better]]
            self.best = self._moved(source, signs)

    def descend(self, can_offset: bool) -> None:
        start, tables = self.best, self._in_order(self.best.order)
        centre = tables[0].mean.mean(0) * start.scale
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
                (self._losses(*tables, current()).sum() + penalty).backward()
            optimizer.step()
        with torch.no_grad():
            self.best = current()
