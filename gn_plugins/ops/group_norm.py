"""Group Normalization with an optional residual and ReLU."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from . import channels_last
from .backends import backend_for
from .extents import zero_outside
from .fused import fused_group_norm, group_norm_op, normalize_op
from .plain import plain_group_norm
from .recompute import current, under_this_autocast


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    relu: bool = False,
    inplace: bool = False,
    extents: Tensor | None = None,
) -> Tensor:
    """``relu(GN(x) + residual)`` for ``x`` of shape (N, C, *). Statistics are in at least fp32.

    With ``inplace``, ``x`` may be overwritten where that is faster and no gradient needs it.
    With ``extents``, of shape (N, spatial dims), the statistics cover only each sample's own top left
    corner of the map, and the output outside it is zero.
    """
    if extents is not None:
        # Their values are not checked, which would wait for a GPU.
        if (
            x.dim() < 3
            or extents.is_floating_point()
            or list(extents.shape) != [x.shape[0], x.dim() - 2]
        ):
            raise ValueError(
                f"Input of shape {list(x.shape)} needs integer extents with a row for each sample and "
                f"a column for each spatial dimension, not {extents.dtype} of shape {list(extents.shape)}."
            )
        extents = extents.to(x.device, torch.int64).contiguous()
    if not torch.jit.is_scripting():  # TorchScript skips only a branch of this very form.
        return _fastest(x, weight, bias, residual, num_groups, float(eps), relu, extents, inplace)
    return plain_group_norm(x, weight, bias, residual, num_groups, eps, relu, extents)


def _fastest(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    residual: Tensor | None,
    groups: int,
    eps: float,
    relu: bool,
    extents: Tensor | None,
    inplace: bool = False,
) -> Tensor:
    compiling, is_ordinary = (
        torch.compiler.is_dynamo_compiling(),
        type(x) in (Tensor, torch.nn.Parameter),
    )
    # Export's stand-ins for tensors, tracing and torch.func need ops that torch knows.
    if (
        not is_ordinary
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
    ):
        return plain_group_norm(x, gamma, beta, residual, groups, eps, relu, extents)
    scope = None if compiling else current.scope
    backend = backend_for(x, extents)
    fused = backend is not None and _well_formed(x, gamma, beta, groups)
    if not fused:
        if scope is not None and x.is_cuda and torch.is_autocast_enabled("cuda"):
            x = scope.cast(
                x, torch.promote_types(x.dtype, torch.float32)
            )  # As autocast is about to.
        y = plain_group_norm(x, gamma, beta, residual, groups, eps, relu, extents)
    elif residual is not None and not _alike(x, residual):
        y = zero_outside(
            _fastest(x, gamma, beta, None, groups, eps, False, extents) + residual, extents
        )
        return y.relu_() if relu else y
    else:
        if gamma is None or beta is None:
            gamma, beta = x.new_ones(x.shape[1]), x.new_zeros(x.shape[1])
        if compiling:
            return group_norm_op(x, gamma, beta, residual, groups, eps, relu, extents, backend)[0]
        # Fresh memory costs a CPU more than GN does.
        if inplace and backend == "channels_last" and not torch.is_grad_enabled():
            stats = channels_last.statistics(x, groups, eps)
            return channels_last.normalize(x, gamma, beta, residual, stats, relu, inplace=True)
        y = fused_group_norm(x, gamma, beta, residual, groups, eps, relu, extents, backend)

    # Along a chain of residuals every other sum is kept, or the first to be needed would bring back all.
    if scope is not None and y.grad_fn is not None and (residual is None or scope.keeps(residual)):
        again: Callable[..., Tensor]
        if fused:
            again = partial(normalize_op, y.grad_fn.stats, relu, extents, backend)  # type: ignore[attr-defined]
        else:
            again = partial(plain_group_norm, groups=groups, eps=eps, relu=relu, extents=extents)
            again = under_this_autocast(again, x.device.type)
        scope.forget(y, again, x, gamma, beta, residual)
    return y


def _well_formed(x: Tensor, gamma: Tensor | None, beta: Tensor | None, groups: int) -> bool:
    """The kernels check nothing, so anything unusual goes to torch, which takes it or says what is wrong."""
    if groups < 1 or x.shape[1] % groups:
        return False
    if gamma is None or beta is None:
        return gamma is beta
    for values in (gamma, beta):
        if values.shape != (x.shape[1],) or values.device != x.device or not values.is_contiguous():
            return False
    return gamma.dtype == beta.dtype and gamma.dtype in (x.dtype, torch.float32)


def _alike(first: Tensor, second: Tensor) -> bool:
    return (
        first.shape == second.shape
        and first.dtype == second.dtype
        and first.device == second.device
    )
