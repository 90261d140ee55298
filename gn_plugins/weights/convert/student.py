"""The fit for a given number of groups: one conv and norm at a time, in running order.

Small groups lose much, so each layer is fitted on what the student's earlier layers really give it.
A conv is first refitted by ridge regression, which undoes some of their errors.
"""

import math
import threading
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...errors import InputError
from .balance import balance, fit_affine
from .norms import scale_rows
from .samples import Chunk
from .structure import Conv, Site, Sites, Stream, get_conv, get_norm
from .teacher import Moments, Targets, pick_positions

# A stream gives up a channel only if that channel has less than this share of its importance.
_SPARE_SHARE = 0.01
# In deviations of the stream's channels: large, so that small weights on it make large offsets.
_CONSTANT_LEVEL = 10.0
# With fewer rows for each weight than this, a refit learns the samples by heart.
_ROWS_PER_WEIGHT = 30
_MIN_ROWS = 16_000
_MAX_ROWS = 40_000
_RIDGE = 0.1


class Student:
    """The GN network being fitted. Use it without gradients.

    Offsets between a group's channels steady its statistics, but a conv before BN rarely has a
    bias. So each stream's least useful channel is made constant, and its readers use it as one.
    """

    def __init__(self, model: nn.Module, streams: list[Stream], targets: Targets) -> None:
        self._model = model
        self._targets = targets
        # The convs that read each norm whose channels may be reordered.
        self._readers = {}
        # By the norm's name, its constant channel and the value there.
        self._constant_outputs: dict[str, tuple[int, float]] = {}
        # By the conv's name, its constant input channel.
        self._constant_inputs: dict[str, int] = {}
        for stream in streams:
            if len(stream.norms) == 1:
                self._readers[stream.norms[0]] = stream.readers
            if any(get_conv(model, reader).bias is None for reader in stream.readers):
                self._reserve_constant(stream)

    def fit(self, sites: Sites, chunks: list[Chunk], after_site: Callable) -> None:
        """Fits all sites, at the cost of one forward pass. The model need not be traceable.

        Each chunk's forward pass waits before a site until that site is fitted.
        """
        layers = [self._model.get_submodule(site.conv or site.norm) for site in sites.values()]
        forwards = [_PausedForward(self._model, chunk) for chunk in chunks]
        with ExitStack() as cleanup:
            for layer in layers:
                cleanup.push(layer.register_forward_pre_hook(_pause_if_target))
            for forward in forwards:
                forward.start()
                cleanup.callback(forward.cancel)
            for site, layer in zip(sites.values(), layers, strict=True):
                self._fit_site(site, [forward.advance_to(layer) for forward in forwards])
                after_site()

    def _reserve_constant(self, stream: Stream) -> None:
        targets = [self._targets[norm] for norm in stream.norms]
        importances = [target.importance() for target in targets]
        shares = torch.stack([values / (values.sum() + 1e-30) for values in importances]).mean(0)
        channel = int(shares.argmin())
        if shares[channel] > _SPARE_SHARE:
            return
        stds = [float(target.moments.pooled_std().square().mean().sqrt()) for target in targets]
        level = _CONSTANT_LEVEL * max(stds)
        for norm, target in zip(stream.norms, targets, strict=True):
            self._constant_outputs[norm] = (channel, level)
            level = 0  # The stream's norms are summed, so only the first writes the constant.
            target.mean_cost[channel] = target.std_cost[channel] = 0
        self._constant_inputs.update(dict.fromkeys(stream.readers, channel))

    def _fit_site(self, site: Site, inputs: list[Tensor]) -> None:
        """``inputs`` are each chunk's input to the site's conv, or to its norm if it has none."""
        norm = get_norm(self._model, site.norm)
        target = self._targets[site.norm]
        if site.conv is None:
            mean, std = Moments.cat(map(Moments.of, inputs))
            moments = Moments(mean, std * site.affine.scale.sign())
            order = torch.arange(norm.num_channels, device=mean.device)
        else:
            moments, order = self._fit_conv(site.conv, site, norm.num_groups, inputs)
        gamma, beta, _, _ = fit_affine(moments, target.reordered(order), norm.num_groups, norm.eps)
        if site.norm in self._constant_outputs:
            channel, level = self._constant_outputs[site.norm]
            gamma[order == channel] = 0
            beta[order == channel] = level
        norm.weight.copy_(gamma)
        norm.bias.copy_(beta)

        for reader in self._readers.get(site.norm, []):
            weight = get_conv(self._model, reader).weight
            weight.copy_(weight[:, order])
            if reader in self._constant_inputs:
                self._constant_inputs[reader] = int(order.argsort()[self._constant_inputs[reader]])

    def _fit_conv(
        self, name: str, site: Site, groups: int, inputs: list[Tensor]
    ) -> tuple[Moments, Tensor]:
        """Rewrites the conv. Returns the moments of its new outputs, and their order (C,)."""
        conv = get_conv(self._model, name)
        target = self._targets[site.norm]
        filters = scale_rows(conv.weight, site.affine.scale)
        constant = self._constant_inputs.get(name)
        level = 0.0
        if constant is not None:
            filters[:, constant] = 0
            level = float(inputs[0][0, constant].mean())
        if target.outputs:
            filters = _refit_filters(conv, filters, inputs, target.outputs)
            target.outputs.clear()  # Frees their memory.
        filters, moments = _to_unit_deviation(conv, filters, inputs)

        has_constant = level > 1e-3
        arrangement = balance(
            moments,
            target,
            groups,
            can_offset=conv.bias is not None or has_constant,
            can_reorder=site.norm in self._readers and conv.groups == 1,
        )
        order, scale, offset = arrangement
        filters = scale_rows(filters[order], scale)
        if conv.bias is None and has_constant:
            centre_tap = [(size - 1) // 2 for size in conv.kernel_size]
            filters.movedim(0, -1)[(constant, *centre_tap)] += offset / level

        # GN ignores the size of a group's filters, but SGD does not: give every group the same.
        sizes = filters.reshape(groups, -1).norm(dim=1).repeat_interleave(len(filters) // groups)
        resize = torch.where(sizes > 0, conv.weight.norm() / groups**0.5 / sizes, 1)
        conv.weight.copy_(scale_rows(filters, resize))
        if conv.bias is not None:
            conv.bias.copy_(offset * resize)
        return arrangement.apply(moments).scaled(resize), order


def _to_unit_deviation(conv: Conv, filters: Tensor, inputs: list[Tensor]) -> tuple[Tensor, Moments]:
    """Returns the filters scaled to outputs of unit deviation, and the moments of those outputs."""
    sizes = filters.flatten(1).double().norm(dim=1)
    filters = scale_rows(filters, torch.where(sizes > 1e-20, 1 / sizes, 0).float())
    moments = Moments.cat(Moments.of(conv._conv_forward(x, filters, None)) for x in inputs)
    std = moments.pooled_std()
    # A filter that reads only dead inputs must not be blown up until it dwarfs its group.
    scale = 1 / std.clamp(min=0.03 * float(std.mean()) + 1e-12)
    return scale_rows(filters, scale), moments.scaled(scale)


def count_refit_positions(
    model: nn.Module, sites: Sites, chunks: list[Chunk], parts: list[str]
) -> dict[str, int]:
    """Returns how many places of each sample a conv's refit needs, by the name of its norm.

    Convs that cannot be refitted are left out.

    Raises:
        InputError: If the model cannot be fitted one layer at a time.
    """
    samples = sum(chunk.samples for chunk in chunks)
    counts = {}
    for name, site in sites.items():
        if site.num_calls > 1:
            raise InputError(f"{name} runs more than once in a forward pass. Leave out num_groups.")
        if site.conv:
            conv = get_conv(model, site.conv)
            rows = _ROWS_PER_WEIGHT * conv.weight[0].numel()
            if conv.groups == 1 and rows <= min(samples * site.positions, _MAX_ROWS):
                counts[name] = math.ceil(max(rows, _MIN_ROWS) / samples)
    if len(parts) > 1:
        raise InputError(
            f"{parts[-1]} may run on regions that the model selects. Leave out num_groups."
        )
    return counts


def _refit_filters(conv: Conv, prior: Tensor, inputs: list[Tensor], wanted: list[Tensor]) -> Tensor:
    """Returns filters near ``prior`` that map ``inputs`` to ``wanted``, up to a bias."""
    filters = prior.flatten(1)
    width = filters.shape[1]
    gram = filters.new_zeros(width, width)
    cross = torch.zeros_like(filters.T)
    for index, (x, y) in enumerate(zip(inputs, wanted, strict=True)):
        rows = sample_patches(conv, x, y.shape[2], index)
        rows = rows - rows.mean(0)
        gram.addmm_(rows.T, rows)
        cross.addmm_(rows.T, y.transpose(1, 2).flatten(0, 1).float())
    errors = cross - gram @ filters.T
    diagonal = gram.diagonal()
    diagonal += _RIDGE * (diagonal + diagonal.mean()) / 2 + 1e-12
    return prior + torch.cholesky_solve(errors, torch.linalg.cholesky(gram)).T.reshape_as(prior)


def sample_patches(conv: Conv, x: Tensor, count: int, chunk_index: int) -> Tensor:
    """Returns what the filters see of ``x`` (N, C, ...) at the places of ``pick_positions``.

    The result has shape (N * count, C * kernel elements).
    """
    if any(conv._reversed_padding_repeated_twice):
        mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
        x = F.pad(x, conv._reversed_padding_repeated_twice, mode)
    # Indices into the flattened map: of each patch's first corner, and of each tap from there.
    corners = taps = torch.zeros(1, dtype=torch.long)
    axes = zip(x.shape[2:], conv.kernel_size, conv.stride, conv.dilation, strict=True)
    for size, kernel, stride, dilation in axes:
        starts = torch.arange(0, size - dilation * (kernel - 1), stride)
        corners = (corners[:, None] * size + starts).ravel()
        taps = (taps[:, None] * size + torch.arange(kernel) * dilation).ravel()
    corners = corners[pick_positions(len(corners), count, chunk_index)]
    patches = x.flatten(2)[:, :, taps[:, None] + corners]
    return patches.flatten(1, 2).transpose(1, 2).flatten(0, 1)


class _Cancelled(BaseException):
    """Unwinds a forward pass that is no longer wanted."""


class _PausedForward(threading.Thread):
    """A forward pass that can wait midway. The thread only keeps its stack: one runs at a time."""

    def __init__(self, model: nn.Module, chunk: Chunk) -> None:
        super().__init__(daemon=True)
        self._model = model
        self._chunk = chunk
        self._may_run = threading.Semaphore(0)
        self._has_stopped = threading.Semaphore(0)
        self._cancelled = False
        self._error: BaseException | None = None
        self.target: nn.Module | None = None
        self.layer_input: Tensor | None = None

    def run(self) -> None:
        try:
            self._wait()
            with torch.no_grad():
                self._chunk.run(self._model)
        except BaseException as error:
            self._error = error
        finally:
            self._has_stopped.release()

    def _wait(self) -> None:
        if not self._cancelled:
            self._may_run.acquire()
        if self._cancelled:
            raise _Cancelled

    def pause(self, layer_input: Tensor) -> None:
        self.layer_input = layer_input
        self._has_stopped.release()
        self._wait()

    def advance_to(self, layer: nn.Module) -> Tensor:
        """Runs until just before ``layer``, and returns its input."""
        self.target = layer
        self.layer_input = None
        self._may_run.release()
        self._has_stopped.acquire()
        if self._error is not None:
            raise self._error
        if self.layer_input is None:
            raise InputError("the model must run the same layers in the same order for every batch")
        return self.layer_input

    def cancel(self) -> None:
        self._cancelled = True
        self._may_run.release()
        self.join()
        self._error = self.layer_input = None


def _pause_if_target(layer: nn.Module, args: tuple) -> None:
    forward = threading.current_thread()
    if isinstance(forward, _PausedForward) and forward.target is layer:
        forward.pause(args[0])
