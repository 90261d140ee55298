"""The fused implementations as custom ops, under autograd and under torch.compile."""

from collections.abc import Callable
from typing import Any, List  # noqa: UP035

import torch
from torch import Tensor

from .backends import BACKENDS, layout_of
from .extents import zero_outside
from .plain import plain_group_norm

_library = torch.library.Library("gn_plugins", "FRAGMENT")


def _bare_op(name: str, function: Callable[..., Any]) -> Any:
    """An op for every device, without the Python wrappers of custom_op, which outlast most of the kernels."""
    _library.define(name + torch.library.infer_schema(function, mutates_args=()))
    _library.impl(name, function, "CompositeExplicitAutograd")
    return getattr(torch.ops.gn_plugins, name).default.op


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
    layout = layout_of(x)
    if residual is not None:
        residual = residual.contiguous(memory_format=layout)
    x = x.contiguous(memory_format=layout)
    return BACKENDS[backend].forward(x, gamma, beta, residual, groups, eps, relu, extents)


def _normalize(
    stats: Tensor,
    relu: bool,
    extents: Tensor | None,
    backend: str,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    residual: Tensor | None,
) -> Tensor:
    layout = layout_of(x)
    if residual is not None:
        residual = residual.contiguous(memory_format=layout)
    x = x.contiguous(memory_format=layout)
    return BACKENDS[backend].normalize(x, gamma, beta, residual, stats, relu, extents)


def _backward(
    dy: Tensor,
    x: Tensor,
    y: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    stats: Tensor,
    relu: bool,
    extents: Tensor | None,
    backend: str,
) -> List[Tensor]:  # noqa: UP006 - torch 2.6 infers a schema only from this form.
    layout = layout_of(x)
    dy, x = dy.contiguous(memory_format=layout), x.contiguous(memory_format=layout)
    if y is not None:
        y = y.contiguous(memory_format=layout)
    return BACKENDS[backend].backward(dy, x, y, gamma, beta, stats, relu, extents)


_forward_op = _bare_op("group_norm_forward", _forward)
normalize_op = _bare_op("group_norm_normalize", _normalize)
_backward_op = _bare_op("group_norm_backward", _backward)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, gamma, beta, residual, ctx.groups, ctx.eps, ctx.relu, ctx.extents, ctx.backend = inputs
    y, ctx.stats = output[0], output[1].detach()
    ctx.adds = residual is not None
    ctx.save_for_backward(x, y if ctx.adds and ctx.relu else None, gamma, beta)


def _gradients(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    x, y, gamma, beta = ctx.saved_tensors
    if torch.is_grad_enabled():  # The gradient is itself to be differentiated.
        dy = dy if y is None else dy * (y > 0)
        inputs = [t if t.requires_grad else t.detach().requires_grad_() for t in (x, gamma, beta)]
        dtype = torch.promote_types(x.dtype, torch.float32)
        wide = [t.to(dtype) for t in inputs]
        relu = ctx.relu and y is None
        output = plain_group_norm(
            wide[0], wide[1], wide[2], None, ctx.groups, ctx.eps, relu, ctx.extents
        )
        gradients = list(torch.autograd.grad(output, inputs, dy.to(dtype), create_graph=True))
    else:
        gradients = _backward_op(
            dy, x, y, gamma, beta, ctx.stats, ctx.relu, ctx.extents, ctx.backend
        )
    if len(gradients) == 3:
        gradients.append(zero_outside(dy, ctx.extents) if ctx.adds else None)  # type: ignore[arg-type]
    return *gradients, *[None] * (len(ctx.needs_input_grad) - 4)


class FusedGroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _forward_op(*inputs)
        _save(ctx, inputs, output)
        return output[0]

    backward = staticmethod(_gradients)


# The eager route. Function.apply would only add a Python loop over the arguments, for torch.func's sake.
fused_group_norm = super(torch.autograd.Function, FusedGroupNorm).apply
# The compiler's route.
group_norm_op = torch.library.custom_op("gn_plugins::group_norm", _forward, mutates_args=())
group_norm_op.register_autograd(_gradients, setup_context=_save)


@group_norm_op.register_fake
def _forward_shapes(
    x: Tensor, gamma: Tensor, beta: Tensor, residual: Tensor | None, groups: int, *_: Any
) -> tuple[Tensor, Tensor]:
    stats = x.new_empty((x.shape[0], groups, 2), dtype=torch.promote_types(x.dtype, torch.float32))
    return torch.empty_like(x, memory_format=layout_of(x)), stats


torch.library.register_fake("gn_plugins::group_norm_forward", _forward_shapes, lib=_library)


@torch.library.register_fake("gn_plugins::group_norm_backward", lib=_library)
def _backward_shapes(
    dy: Tensor, x: Tensor, y: Tensor | None, gamma: Tensor, beta: Tensor, *_: Any
) -> list[Tensor]:
    dx = torch.empty_like(x, memory_format=layout_of(x))
    gradients = [dx, torch.empty_like(gamma), torch.empty_like(beta)]
    return gradients if y is None else [*gradients, torch.empty_like(dx)]
