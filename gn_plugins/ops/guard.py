"""The Triton kernels, trusted only once they have matched torch on this machine.

The first use of each variant is compared with masked.py on the same tensors. After a mismatch or
an error, that call and all later ones go to torch. The functions are those of masked.py.
"""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import launch, masked

logger = logging.getLogger(__name__)

# The error's norm as a share of the result's. Half precision gets one rounding on each side.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 2**-6, torch.float16: 2**-8}
# A gradient can cancel to nothing, so it may also be off by this share of its terms.
_CANCELLATION = 1e-4
# The mean may be off by this share of itself, which is all that is left of a constant map.
_MEAN_ROUNDING = 1e-6
# torch takes this many values at a time, or one sample, to add little to the peak memory.
_PIECE = 2**23

# The kernels' result, torch's, and the error that is allowed whatever their size.
_Pairs = Iterator[tuple[Tensor, Tensor, Tensor | float]]

given_up = False
passed: set[Hashable] = set()


def forward(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    residual: Tensor | None,
    groups: int,
    eps: float,
    relu: bool,
    extents: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    def pairs(result: tuple[Tensor, Tensor]) -> _Pairs:
        for y, stats, own, added, limits in _pieces(*result, x, residual, extents):
            expected = masked.forward(own, gamma, beta, added, groups, eps, relu, limits)
            offset = expected[1].prod(dim=2).abs().max() * gamma.abs().max()
            yield y, expected[0], _MEAN_ROUNDING * offset * y.numel() ** 0.5
            yield stats, expected[1], 0.0

    kind = (x, gamma, groups, eps, residual is not None, relu, extents)
    return _guarded("forward", kind, pairs, x, gamma, beta, residual, groups, eps, relu, extents)


def normalize(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    residual: Tensor | None,
    stats: Tensor,
    relu: bool,
    extents: Tensor | None = None,
) -> Tensor:
    def pairs(result: Tensor) -> _Pairs:
        for y, own, added, moments, limits in _pieces(result, x, residual, stats, extents):
            yield y, masked.normalize(own, gamma, beta, added, moments, relu, limits), 0.0

    kind = (x, gamma, stats.shape[1], 0.0, residual is not None, relu, extents)
    return _guarded("normalize", kind, pairs, x, gamma, beta, residual, stats, relu, extents)


def backward(
    dy: Tensor,
    x: Tensor,
    y: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    stats: Tensor,
    relu: bool,
    extents: Tensor | None = None,
) -> list[Tensor]:
    def pairs(result: list[Tensor]) -> _Pairs:
        sums = []
        slack = []
        for dx, gated, upstream, own, gate, moments, limits in _pieces(
            result[0], None if y is None else result[3], dy, x, y, stats, extents
        ):
            if relu and gate is None:
                # The kernels' own output, since rounding can move a value across the kink.
                gate = normalize(own, gamma, beta, None, moments, True, limits)
            expected = masked.backward(
                upstream, own, gate, gamma.float(), beta.float(), moments, relu, limits
            )
            slack.append(_CANCELLATION * _norm(upstream))
            yield dx, expected[0], slack[-1] * moments[..., 1].median() * gamma.abs().mean()
            if gated is not None:
                yield gated, expected[3], 0.0
            sums.append(torch.cat(expected[1:3]))
        yield torch.cat(result[1:3]), torch.stack(sums).sum(0), torch.stack(slack).sum()

    kind = (x, gamma, stats.shape[1], 0.0, y is not None, relu, extents)
    return _guarded("backward", kind, pairs, dy, x, y, gamma, beta, stats, relu, extents)


def _guarded(
    name: str, kind: tuple[Any, ...], pairs: Callable[[Any], _Pairs], *arguments: Any
) -> Any:
    """Calls ``launch``'s function of this name, or ``masked``'s if the kernels are not trusted.

    Args:
        name: "forward", "normalize" or "backward".
        kind: The arguments of ``launch.variant``.
        pairs: From the kernels' result to the comparisons that check it.
        *arguments: The function's own.
    """
    if not given_up:
        try:
            variant = (name, launch.variant(*kind))
            if variant in passed:
                return getattr(launch, name)(*arguments)
            # A comparison cannot be read while a CUDA graph is being captured.
            if not (arguments[0].is_cuda and torch.cuda.is_current_stream_capturing()):
                result = getattr(launch, name)(*arguments)
                if _matches(pairs(result)):
                    passed.add(variant)
                return result
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # Triton needs a C compiler and a cache folder, and has no one error type.
            _give_up(f"The {name} kernel failed on {kind[0].dtype} {list(kind[0].shape)}: {error}")
    return getattr(masked, name)(*arguments)


def _matches(pairs: _Pairs) -> bool:
    """Raises on a mismatch. False if inconclusive: the output is about zero, or overflowed."""
    conclusive = []
    for ours, expected, slack in pairs:
        size = _norm(expected)
        error = _norm(ours - expected)
        if not size.isfinite():
            return False
        # A rounding of the smallest numbers is no share of them.
        rounding = torch.finfo(ours.dtype).tiny * torch.finfo(ours.dtype).eps * ours.numel() ** 0.5
        if not error <= _TOLERANCES[ours.dtype] * size + slack + rounding:
            raise ArithmeticError(
                f"it differs from torch by {error:.3g} in a result of size {size:.3g}"
            )
        conclusive.append(bool(size > 10 * slack))
    return conclusive[0]


def _give_up(reason: str) -> None:
    global given_up
    if not given_up:
        given_up = True
        logger.warning(f"GN uses torch's slower kernels from here on. {reason}")


def _norm(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dtype=torch.float32)


def _pieces(*tensors: Any) -> Iterator[Sequence[Any]]:
    samples = max(_PIECE // tensors[0][0].numel(), 1)
    for start in range(0, len(tensors[0]), samples):
        yield [None if tensor is None else tensor[start : start + samples] for tensor in tensors]
