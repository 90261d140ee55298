"""The fused implementations under autograd, and as custom ops for torch.compile."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .backends import backend_of, layout_of
from .plain import plain_group_norm


def _forward(
    x: Tensor, gamma: Tensor, beta: Tensor, residual: Tensor | None, groups: int, eps: float, relu: bool
) -> tuple[Tensor, Tensor]:
    layout = layout_of(x)
    if residual is not None:
        residual = residual.contiguous(memory_format=layout)
    x = x.contiguous(memory_format=layout)
    return backend_of(x).forward(x, gamma, beta, residual, groups, eps, relu)


def _backward(
    dy: Tensor, x: Tensor, y: Tensor | None, gamma: Tensor, beta: Tensor, stats: Tensor, relu: bool
) -> list[Tensor]:
    layout = layout_of(x)
    dy, x = dy.contiguous(memory_format=layout), x.contiguous(memory_format=layout)
    if y is not None:
        y = y.contiguous(memory_format=layout)
    return backend_of(x).backward(dy, x, y, gamma, beta, stats, relu)


def forward_again(
    stats: Tensor, relu: bool, x: Tensor, gamma: Tensor, beta: Tensor, residual: Tensor | None
) -> Tensor:
    layout = layout_of(x)
    if residual is not None:
        residual = residual.contiguous(memory_format=layout)
    return backend_of(x).normalize(x.contiguous(memory_format=layout), gamma, beta, residual, stats, relu)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, gamma, beta, residual, ctx.groups, ctx.eps, ctx.relu = inputs
    y, ctx.stats = output[0], output[1].detach()
    ctx.adds = residual is not None
    ctx.save_for_backward(x, y if ctx.adds and ctx.relu else None, gamma, beta)


def _gradients(ctx: Any, dy: Tensor, backward: Callable[..., list[Tensor]]) -> tuple[Tensor | None, ...]:
    x, y, gamma, beta = ctx.saved_tensors
    if torch.is_grad_enabled():  # The gradient is itself to be differentiated.
        dy = dy if y is None else dy * (y > 0)
        inputs = [t if t.requires_grad else t.detach().requires_grad_() for t in (x, gamma, beta)]
        dtype = torch.promote_types(x.dtype, torch.float32)
        wide = [t.to(dtype) for t in inputs]
        output = plain_group_norm(
            wide[0], wide[1], wide[2], None, ctx.groups, ctx.eps, ctx.relu and y is None
        )
        gradients = list(torch.autograd.grad(output, inputs, dy.to(dtype), create_graph=True))
    else:
        gradients = backward(dy, x, y, gamma, beta, ctx.stats, ctx.relu)
    if len(gradients) == 3:
        return *gradients, dy if ctx.adds else None, None, None, None
    return *gradients, None, None, None


class FusedGroupNorm(torch.autograd.Function):
    """The eager route: a custom op's dispatch would cost more than most of the kernels."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output[0]

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, dy[0], _backward)


group_norm_op = torch.library.custom_op("gn_plugins::group_norm", _forward, mutates_args=())
_backward_op = torch.library.custom_op("gn_plugins::group_norm_backward", _backward, mutates_args=())
group_norm_op.register_autograd(lambda ctx, dy, _: _gradients(ctx, dy, _backward_op), setup_context=_save)


@group_norm_op.register_fake
def _forward_shapes(
    x: Tensor, gamma: Tensor, beta: Tensor, residual: Tensor | None, groups: int, eps: float, relu: bool
) -> tuple[Tensor, Tensor]:
    stats = x.new_empty((x.shape[0], groups, 2), dtype=torch.promote_types(x.dtype, torch.float32))
    return torch.empty_like(x, memory_format=layout_of(x)), stats


@_backward_op.register_fake
def _backward_shapes(
    dy: Tensor, x: Tensor, y: Tensor | None, gamma: Tensor, beta: Tensor, stats: Tensor, relu: bool
) -> list[Tensor]:
    dx = torch.empty_like(x, memory_format=layout_of(x))
    gradients = [dx, torch.empty_like(gamma), torch.empty_like(beta)]
    return gradients if y is None else [*gradients, torch.empty_like(dx)]
