"""Fitting the GN network, one conv and norm at a time."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from .balance import arranged, balance, fit_affine, reordered
from .norms import scale_rows
from .refit import refit_filters
from .structure import Conv, Site, Stream
from .teacher import Moments, Target

# A stream gives up a channel only if that channel carries less than this share of its worth.
_SPARE_SHARE = 0.01
# In deviations of the stream's channels: large, so that small weights on it make large offsets.
_CONSTANT_LEVEL = 10.0


class Student:
    """The GN network being fitted. Call ``fit`` for each site in running order, without gradients.

    Offsets between a group's channels steady its statistics, but a conv before BN rarely has a
    bias. So each stream's least useful channel is made constant, and its readers use it as one.
    """

    def __init__(
        self, model: nn.Module, streams: Sequence[Stream], targets: Mapping[str, Target]
    ) -> None:
        self._model, self._targets = model, dict(targets)
        self._lone_writers = {
            stream.norms[0]: stream for stream in streams if len(stream.norms) == 1
        }
        self._constant_outputs: dict[str, tuple[int, float]] = {}
        self._constant_inputs: dict[str, int] = {}
        for stream in streams:
            if any(self._conv(reader).bias is None for reader in stream.readers):
                self._reserve_constant(stream)

    def fit(
        self, site: Site, inputs: Sequence[Tensor], bn_scale: Tensor, wanted: Sequence[Tensor]
    ) -> None:
        """``inputs`` go into the site's conv, or its norm if it has none. ``wanted`` allows a refit."""
        norm = cast(nn.GroupNorm, self._model.get_submodule(site.norm))
        target = self._targets[site.norm]
        if site.conv is None:
            mean, std = Moments.join([Moments.of(x) for x in inputs])
            moments, order = (
                Moments(mean, std * bn_scale.sign()),
                torch.arange(len(bn_scale)).to(mean.device),
            )
        else:
            moments, order = self._fit_conv(
                site.conv, site.norm, norm.num_groups, inputs, bn_scale, wanted
            )
        fit = fit_affine(moments, reordered(target, order), norm.num_groups, norm.eps)
        if site.norm in self._constant_outputs:
            channel, level = self._constant_outputs[site.norm]
            fit.gamma[order == channel], fit.beta[order == channel] = 0, level
        norm.weight.copy_(fit.gamma)
        norm.bias.copy_(fit.beta)
        if site.norm in self._lone_writers:
            self._reorder_inputs(self._lone_writers[site.norm].readers, order)

    def _conv(self, name: str) -> Conv:
        return cast(Conv, self._model.get_submodule(name))

    def _reserve_constant(self, stream: Stream) -> None:
        targets = [self._targets[norm] for norm in stream.norms]
        shares = torch.stack(
            [target.worth() / (target.worth().sum() + 1e-30) for target in targets]
        ).mean(0)
        channel = int(shares.argmin())
        if shares[channel] > _SPARE_SHARE:
            return
        level = _CONSTANT_LEVEL * max(
            float(t.moments.pooled_std().square().mean().sqrt()) for t in targets
        )
        for index, (norm, target) in enumerate(zip(stream.norms, targets, strict=True)):
            self._constant_outputs[norm] = (channel, level if index == 0 else 0.0)
            target.mean_cost[channel] = target.std_cost[channel] = 0
        self._constant_inputs.update(dict.fromkeys(stream.readers, channel))

    def _reorder_inputs(self, readers: Sequence[str], order: Tensor) -> None:
        for reader in readers:
            weight = self._conv(reader).weight
            weight.copy_(weight[:, order])
            if reader in self._constant_inputs:
                self._constant_inputs[reader] = int(order.argsort()[self._constant_inputs[reader]])

    def _fit_conv(
        self,
        name: str,
        norm: str,
        groups: int,
        inputs: Sequence[Tensor],
        bn_scale: Tensor,
        wanted: Sequence[Tensor],
    ) -> tuple[Moments, Tensor]:
        """Rewrite the conv, and return the moments and the order of its new outputs."""
        conv = self._conv(name)
        constant = self._constant_inputs.get(name)
        filters = scale_rows(conv.weight, bn_scale)
        if constant is not None:
            filters[:, constant] = 0
        if wanted:
            filters = refit_filters(conv, filters, inputs, wanted)
        filters, moments = _standardise(conv, filters, inputs)

        level = 0.0 if constant is None else float(inputs[0][0, constant].mean())
        arrangement = balance(
            moments,
            self._targets[norm],
            groups,
            can_offset=conv.bias is not None or level > 1e-3,
            can_reorder=norm in self._lone_writers and conv.groups == 1,
        )
        filters = scale_rows(filters[arrangement.order], arrangement.scale)
        if conv.bias is None and constant is not None and level > 1e-3:
            centre_tap = [(size - 1) // 2 for size in conv.kernel_size]
            filters.movedim(0, -1)[(constant, *centre_tap)] += arrangement.offset / level

        # GN ignores the size of a group's filters, but SGD does not: give every group the same.
        sizes = filters.reshape(groups, -1).norm(dim=1).repeat_interleave(len(filters) // groups)
        resize = torch.where(sizes > 0, conv.weight.norm() / groups**0.5 / sizes, 1)
        conv.weight.copy_(scale_rows(filters, resize))
        if conv.bias is not None:
            conv.bias.copy_(arrangement.offset * resize)
        mean, std = arranged(moments, arrangement)
        return Moments(mean * resize, std * resize), arrangement.order


def _standardise(conv: Conv, filters: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, Moments]:
    """The filters scaled to outputs of unit deviation, and the moments of those outputs."""
    sizes = filters.flatten(1).double().norm(dim=1)
    filters = scale_rows(filters, torch.where(sizes > 1e-20, 1 / sizes, 0).float())
    moments = Moments.join([Moments.of(conv._conv_forward(x, filters, None)) for x in inputs])
    deviations = moments.pooled_std()
    # A filter that reads only dead inputs must not be blown up until it dwarfs its group.
    scale = 1 / deviations.clamp(min=0.03 * float(deviations.mean()) + 1e-12)
    return scale_rows(filters, scale), Moments(moments.mean * scale, moments.std * scale)
