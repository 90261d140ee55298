"""Group Normalization with an optional residual and ReLU."""

from functools import partial

import torch
from torch import Tensor

from . import channels_last
from .backends import is_fused
from .fused import FusedGroupNorm, forward_again, group_norm_op
from .plain import plain_group_norm
from .recompute import active_scope


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    relu: bool = False,
    inplace: bool = False,
) -> Tensor:
    """``relu(GN(x) + residual)`` for ``x`` of shape (N, C, *). Statistics are in at least fp32.

    With ``inplace``, ``x`` may be overwritten where that is faster and no gradient needs it.
    """
    if not torch.jit.is_scripting():  # noqa: SIM102 - TorchScript skips only a branch of this very form.
        if not _is_transformed():
            return _fastest(x, weight, bias, residual, num_groups, float(eps), relu, inplace)
    return plain_group_norm(x, weight, bias, residual, num_groups, eps, relu)


def _is_transformed() -> bool:
    """Tracing, export and torch.func need ops that torch knows."""
    exporting = torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling()
    return exporting or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


def _fastest(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    residual: Tensor | None,
    groups: int,
    eps: float,
    relu: bool,
    inplace: bool = False,
) -> Tensor:
    fused, scope = is_fused(x) and _well_formed(x, gamma, beta, groups), active_scope()
    if not fused:
        if scope is not None and x.is_cuda and torch.is_autocast_enabled("cuda"):
            x = scope.cast(x, torch.promote_types(x.dtype, torch.float32))  # As autocast is about to.
        y = plain_group_norm(x, gamma, beta, residual, groups, eps, relu)
    elif residual is not None and not _alike(x, residual):
        y = _fastest(x, gamma, beta, None, groups, eps, False) + residual
        return y.relu_() if relu else y
    else:
        if gamma is None or beta is None:
            gamma, beta = x.new_ones(x.shape[1]), x.new_zeros(x.shape[1])
        if torch.compiler.is_compiling():
            return group_norm_op(x, gamma, beta, residual, groups, eps, relu)[0]
        # Fresh memory costs a CPU more than GN does.
        if inplace and x.is_cpu and not torch.is_grad_enabled():
            stats = channels_last.statistics(x, groups, eps)
            return channels_last.normalize(x, gamma, beta, residual, stats, relu, inplace=True)
        y = FusedGroupNorm.apply(x, gamma, beta, residual, groups, eps, relu)

    # Along a chain of residuals every other sum is kept, or the first to be needed would bring back all.
    if scope is not None and y.grad_fn is not None and (residual is None or scope.keeps(residual)):
        if fused:
            again = partial(forward_again, y.grad_fn.stats, relu)  # type: ignore[attr-defined]
        else:
            again = partial(plain_group_norm, groups=groups, eps=eps, relu=relu)
        scope.forget(y, again, x, gamma, beta, residual)
    return y


def _well_formed(x: Tensor, gamma: Tensor | None, beta: Tensor | None, groups: int) -> bool:
    """The kernels check nothing, so anything unusual goes to torch, which takes it or says what is wrong."""
    if groups < 1 or x.shape[1] % groups:
        return False
    if gamma is None or beta is None:
        return gamma is beta
    fits = (
        gamma.shape == (x.shape[1],) and gamma.device == x.device and gamma.dtype in (x.dtype, torch.float32)
    )
    return fits and _alike(gamma, beta) and gamma.is_contiguous() and beta.is_contiguous()


def _alike(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.dtype == second.dtype and first.device == second.device
