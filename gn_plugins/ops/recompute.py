"""Lets autograd forget tensors that are cheap to compute again.

GN needs a conv's output for its gradient, and the next conv needs GN's output: two tensors where
frozen BN keeps one. Inside ``recomputing()``, everything that autograd saves goes through a _Saved,
one for each tensor. An op that can repeat itself calls ``forget``, and the _Saved then holds how to
get the tensor instead of the tensor, whichever ops have saved it or will. No module runs twice, so
hooks, random numbers and BN's statistics are as they would be without it.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


class _Saved:
    __slots__ = ("compute", "inputs", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        # Detached, or an op that saves its own output would keep itself alive.
        self.tensor: Tensor | None = tensor if tensor.grad_fn is None else tensor.detach()
        self.version = tensor._version
        self.compute: Any = None
        self.inputs: list[_Saved | None] = []

    def get(self) -> Tensor:
        if self.tensor is None:
            inputs = [saved and saved.get() for saved in self.inputs]
            with torch.no_grad():
                # Kept until the last op that needs it has run and lets go of this object.
                self.tensor = tensor = self.compute(*inputs)
            self.version, self.compute, self.inputs = tensor._version, None, []
            return tensor
        if self.tensor._version != self.version:  # Autograd leaves this check to whoever hooks in.
            raise RuntimeError(
                f"A tensor of shape {list(self.tensor.shape)} that is needed for gradient computation "
                "has been modified by an inplace operation."
            )
        return self.tensor


class _Scope:
    def __init__(self, all_convs: bool) -> None:
        self.all_convs = all_convs
        self._saved = WeakIdKeyDictionary()

    def saved(self, tensor: Tensor) -> _Saved:
        if tensor.grad_fn is None:
            return _Saved(tensor)
        saved = self._saved.get(tensor)
        if saved is None or saved.version != tensor._version:
            saved = self._saved[tensor] = _Saved(tensor)
        return saved

    def forget(self, tensor: Tensor, compute: Callable[..., Tensor], *inputs: Tensor | None) -> None:
        """``compute(*inputs)`` gives ``tensor`` again, in the same layout."""
        if tensor.grad_fn is None:
            return
        saved = self.saved(tensor)
        saved.inputs = [None if value is None else self.saved(value) for value in inputs]
        saved.tensor, saved.compute = None, _under_this_autocast(compute, tensor.device.type)

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Autocast's own copy would be kept beside a tensor that is saved anyway. This one is not."""
        copy = tensor.to(dtype)
        if copy is not tensor and (tensor in self._saved or copy.itemsize > tensor.itemsize):
            self.forget(copy, lambda original: original.to(dtype), tensor)
        return copy

    def keeps(self, tensor: Tensor) -> bool:
        return self.saved(tensor).tensor is not None


def _under_this_autocast(compute: Callable[..., Tensor], device: str) -> Callable[..., Tensor]:
    enabled, dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)

    def run(*inputs: Tensor | None) -> Tensor:
        if not (enabled or torch.is_autocast_enabled(device)):
            return compute(*inputs)
        with torch.autocast(device, dtype, enabled, cache_enabled=False):
            return compute(*inputs)

    return run


class _Current(threading.local):
    scope: _Scope | None = None


_current = _Current()


def active_scope() -> _Scope | None:
    return None if torch.compiler.is_compiling() else _current.scope


@contextmanager
def recomputing(all_convs: bool = False) -> Iterator[None]:
    """Run a forward pass in this, and its backward pass computes GN's outputs again instead of keeping them.

    The gradients are the same. The models of gn_plugins also repeat their widening 1x1 convs, or
    with ``all_convs`` every conv that GN follows.
    """
    outer, scope = _current.scope, _Scope(all_convs)
    _current.scope = scope
    try:
        with torch.autograd.graph.saved_tensors_hooks(scope.saved, _Saved.get):
            yield
    finally:
        _current.scope = outer
        scope._saved.clear()  # The hooks live as long as the graph, and a kept output must not pin it.
