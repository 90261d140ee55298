"""Group Normalization with an optional residual and ReLU.

``group_norm`` hands each call to a fused backend if one takes it, and otherwise to torch's own ops.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from . import channels_last
from .backends import BACKENDS, CHANNELS_LAST, backend_for, layout_of
from .extents import outside, zero_outside
from .masked import stats_dtype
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
    """Computes ``relu(GN(x) + residual)``, with statistics in at least fp32.

    Args:
        x: A tensor of shape (N, C, *).
        num_groups: A divisor of C.
        weight: Gamma, of shape (C,).
        bias: Beta, of shape (C,).
        eps: Added to the variance.
        residual: Added after the normalization.
        relu: Whether a ReLU comes last.
        inplace: Lets ``x`` be overwritten where that is faster and no gradient needs it.
        extents: Integers of shape (N, spatial dims). The statistics then cover only each sample's
            own top left corner of the map, and the output outside it is zero.

    Returns:
        A tensor of ``x``'s shape.
    """
    if extents is not None:
        # Their values are not checked, which would wait for a GPU.
        expected = [x.shape[0], x.dim() - 2]
        if x.dim() < 3 or extents.is_floating_point() or list(extents.shape) != expected:
            raise ValueError(
                f"Input of shape {list(x.shape)} needs integer extents with a row for each sample "
                f"and a column for each spatial dimension, not {extents.dtype} of shape "
                f"{list(extents.shape)}."
            )
        extents = extents.to(x.device, torch.int64).contiguous()
    if not torch.jit.is_scripting():  # TorchScript skips only a branch of this very form.
        return _dispatch(x, weight, bias, residual, num_groups, float(eps), relu, extents, inplace)
    return plain_group_norm(x, weight, bias, residual, num_groups, eps, relu, extents)


def _dispatch(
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
    compiling = torch.compiler.is_dynamo_compiling()
    # Export's stand-ins for tensors, tracing and torch.func need ops that torch knows.
    if (
        type(x) not in (Tensor, torch.nn.Parameter)
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
    ):
        return plain_group_norm(x, gamma, beta, residual, groups, eps, relu, extents)
    scope = None if compiling else current.scope
    backend = backend_for(x, gamma, beta, groups, extents)
    if backend is None:
        if scope is not None and x.is_cuda and torch.is_autocast_enabled("cuda"):
            x = scope.cast(x, stats_dtype(x))  # As autocast is about to.
        y = plain_group_norm(x, gamma, beta, residual, groups, eps, relu, extents)
    elif residual is not None and not _alike(x, residual):
        y = _dispatch(x, gamma, beta, None, groups, eps, False, extents) + residual
        y = zero_outside(y, extents)
        if relu:
            y.relu_()
        return y
    else:
        if gamma is None or beta is None:
            gamma = x.new_ones(x.shape[1])
            beta = x.new_zeros(x.shape[1])
        layout = layout_of(x)
        x = x.contiguous(memory_format=layout)
        if residual is not None:
            residual = residual.contiguous(memory_format=layout)
        if compiling:
            return group_norm_op(x, gamma, beta, residual, groups, eps, relu, extents, backend)[0]
        # Fresh memory costs a CPU more than GN does.
        if inplace and backend == "channels_last" and not torch.is_grad_enabled():
            stats = channels_last.statistics(x, groups, eps)
            return channels_last.normalize(x, gamma, beta, residual, stats, relu, inplace=True)
        y = fused_group_norm(x, gamma, beta, residual, groups, eps, relu, extents, backend)

    # Along a chain of residuals every other sum is kept, or needing one would recompute them all.
    if scope is not None and y.grad_fn is not None and (residual is None or scope.keeps(residual)):
        if backend is None:
            plain = partial(plain_group_norm, groups=groups, eps=eps, relu=relu, extents=extents)
            recompute = under_this_autocast(plain, x.device.type)
        else:
            stats = y.grad_fn.stats  # type: ignore[attr-defined]
            recompute = partial(_ops(backend)["normalize"], stats=stats, relu=relu, extents=extents)
        scope.forget(y, recompute, x, gamma, beta, residual)
    return y


def _alike(first: Tensor, second: Tensor) -> bool:
    return (
        first.shape == second.shape
        and first.dtype == second.dtype
        and first.device == second.device
    )


# GN as torch's own ops.


def plain_group_norm(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    residual: Tensor | None,
    groups: int,
    eps: float,
    relu: bool,
    extents: Tensor | None = None,
) -> Tensor:
    """``group_norm`` in differentiable ops that torch can script, trace and export."""
    if extents is not None:
        padding = outside(extents, x)
        y = _normalize_unpadded(x, gamma, beta, padding, groups, eps)
        if residual is not None:
            y = y + residual
        y = y.masked_fill(padding, 0)
    else:
        if x.is_cpu:
            # torch's CPU kernel for channels_last loses the variance when the mean is large.
            x = x.contiguous()
        # F.group_norm would refuse a group of one value, which is well defined: it gives beta.
        y = torch.group_norm(x, groups, gamma, beta, eps)
        if residual is not None and _alike(y, residual):
            y = y.add_(residual)
        elif residual is not None:
            y = y + residual
    if relu:
        y = y.relu_()
    return y


def _normalize_unpadded(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, padding: Tensor, groups: int, eps: float
) -> Tensor:
    ignored = padding.flatten(2)[:, :, None]
    values = x.to(stats_dtype(x)).flatten(2).unflatten(1, [groups, -1])
    count = ((~ignored).sum([2, 3], keepdim=True) * values.shape[2]).clamp(min=1)
    mean = values.masked_fill(ignored, 0).sum([2, 3], keepdim=True) / count
    centred = (values - mean).masked_fill(ignored, 0)
    variance = centred.square().sum([2, 3], keepdim=True) / count
    y = (centred * (variance + eps).rsqrt()).flatten(1, 2)
    if gamma is not None:
        y = y * gamma[:, None]
    if beta is not None:
        y = y + beta[:, None]
    return y.reshape(x.shape).to(x.dtype)


# The backends as custom ops, under autograd and under torch.compile.


_library = torch.library.Library("gn_plugins", "FRAGMENT")


_SCHEMAS = {
    "forward": "(Tensor x, Tensor gamma, Tensor beta, Tensor? residual, int groups, float eps, "
    "bool relu, Tensor? extents) -> (Tensor, Tensor)",
    "normalize": "(Tensor x, Tensor gamma, Tensor beta, Tensor? residual, Tensor stats, "
    "bool relu, Tensor? extents) -> Tensor",
    "backward": "(Tensor dy, Tensor x, Tensor? y, Tensor gamma, Tensor beta, Tensor stats, "
    "bool relu, Tensor? extents) -> Tensor[]",
}


@cache
def _ops(backend: str) -> dict[str, Callable]:
    """Returns a backend's functions as ops, which take dense maps of one layout.

    They have none of custom_op's Python wrappers, which take longer than most kernels.
    """
    ops = {}
    for function in _SCHEMAS:
        name = f"{backend}_{function}"
        _library.impl(name, getattr(BACKENDS[backend], function), "CompositeExplicitAutograd")
        ops[function] = getattr(torch.ops.gn_plugins, name).default.op
    return ops


def _forward(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    residual: Tensor | None,
    groups: int,
    eps: float,
    relu: bool,
    extents: Tensor | None = None,
    backend: str = "masked",
) -> tuple[Tensor, Tensor]:
    return _ops(backend)["forward"](x, gamma, beta, residual, groups, eps, relu, extents)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, gamma, beta, residual, ctx.groups, ctx.eps, ctx.relu, ctx.extents, ctx.backend = inputs
    y, stats = output
    ctx.stats = stats.detach()
    ctx.has_residual = residual is not None
    ctx.save_for_backward(x, y if ctx.has_residual and ctx.relu else None, gamma, beta)


def _gradients(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    x, y, gamma, beta = ctx.saved_tensors
    if torch.is_grad_enabled():  # The gradient is itself to be differentiated.
        if y is not None:
            dy = dy * (y > 0)
        inputs = [t if t.requires_grad else t.detach().requires_grad_() for t in (x, gamma, beta)]
        dtype = stats_dtype(x)
        x, gamma, beta = (t.to(dtype) for t in inputs)
        relu = ctx.relu and y is None
        output = plain_group_norm(x, gamma, beta, None, ctx.groups, ctx.eps, relu, ctx.extents)
        gradients = list(torch.autograd.grad(output, inputs, dy.to(dtype), create_graph=True))
    else:
        layout = torch.contiguous_format if x.is_contiguous() else CHANNELS_LAST[x.dim()]
        dy = dy.contiguous(memory_format=layout)
        backward = _ops(ctx.backend)["backward"]
        gradients = backward(dy, x, y, gamma, beta, ctx.stats, ctx.relu, ctx.extents)
    if ctx.has_residual and len(gradients) == 3:
        gradients.append(zero_outside(dy, ctx.extents))
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


class FusedGroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _ops(inputs[-1])["forward"](*inputs[:-1])
        _save(ctx, inputs, output)
        return output[0]

    backward = staticmethod(_gradients)


# The eager route. Function.apply would only add a Python loop over the arguments, for torch.func.
fused_group_norm = super(torch.autograd.Function, FusedGroupNorm).apply
# The compiler's route.
group_norm_op = torch.library.custom_op("gn_plugins::group_norm", _forward, mutates_args=())
group_norm_op.register_autograd(_gradients, setup_context=_save)


@group_norm_op.register_fake
def _forward_shapes(
    x: Tensor, gamma: Tensor, beta: Tensor, residual: Tensor | None, groups: int, *_: Any
) -> tuple[Tensor, Tensor]:
    stats = x.new_empty((x.shape[0], groups, 2), dtype=stats_dtype(x))
    return torch.empty_like(x), stats


def _backward_shapes(
    dy: Tensor, x: Tensor, y: Tensor | None, gamma: Tensor, beta: Tensor, *_: Any
) -> list[Tensor]:
    dx = torch.empty_like(x)
    gradients = [dx, torch.empty_like(gamma), torch.empty_like(beta)]
    if y is not None:
        gradients.append(torch.empty_like(dx))
    return gradients


# Declared at once, since a graph from the compiler's cache may name them before any has run.
for _backend in ("channels_last", "masked", "kernels"):
    for _function, _schema in _SCHEMAS.items():
        _library.define(f"{_backend}_{_function}{_schema}", tags=torch.Tag.needs_fixed_stride_order)
    torch.library.register_fake(f"gn_plugins::{_backend}_forward", _forward_shapes, lib=_library)
    torch.library.register_fake(f"gn_plugins::{_backend}_backward", _backward_shapes, lib=_library)
