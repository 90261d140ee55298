"""Lets autograd forget tensors that are cheap to compute again.

GN needs a conv's output for its gradient, and the next conv needs GN's output: two tensors where
frozen BN keeps one. Inside ``recomputing()``, everything that autograd saves goes through a _Saved,
one for each tensor. An op that can repeat itself calls ``forget``, and the _Saved then holds how to
get the tensor instead of the tensor, whichever ops have saved it or will. No module runs twice, so
hooks, random numbers and BN's statistics are as they would be without it.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor


class _Saved:
    # Defaults in place of __init__, since a step makes hundreds of these.
    tensor: Tensor | None
    version: int
    compute: Callable[..., Tensor]
    inputs: Sequence["_Saved | None"] = ()
    original: weakref.ref

    def get(self) -> Tensor:
        tensor = self.tensor
        if tensor is None:
            # Most inputs are at hand, and a call would cost more than the check.
            inputs = []
            for saved in self.inputs:
                value = saved.tensor if saved else None
                if saved and (value is None or value._version != saved.version):
                    value = saved.get()
                inputs.append(value)
            compute = self.compute
            if torch.is_grad_enabled():
                compute = torch.no_grad()(compute)
            # Kept until the last op that needs it has run and lets go of this object.
            self.tensor = tensor = compute(*inputs)
            self.version = tensor._version
            del self.compute, self.inputs
        elif tensor._version != self.version:  # Autograd leaves this check to whoever hooks in.
            raise RuntimeError(
                f"A tensor of shape {list(tensor.shape)} that is needed for gradient computation "
                "has been modified by an inplace operation."
            )
        return tensor


class _Scope:
    def __init__(self, all_convs: bool) -> None:
        self.all_convs = all_convs
        self._saved: dict[int, _Saved] = {}  # By the id of a tensor that is alive.

    def saved(self, tensor: Tensor) -> _Saved:
        key = id(tensor)
        saved = self._saved.get(key)
        if saved is None or saved.version != tensor._version:
            saved = _Saved()
            # Detached, or an op that saves its own output would keep itself alive.
            saved.tensor = tensor if tensor.grad_fn is None else tensor.detach()
            saved.version = tensor._version
            saved.original = weakref.ref(tensor, partial(self._saved.pop, key))
            self._saved[key] = saved
        return saved

    def forget(
        self, tensor: Tensor, compute: Callable[..., Tensor], *inputs: Tensor | None
    ) -> None:
        """Drops autograd's copy of ``tensor``. ``compute(*inputs)`` must repeat it, layout too."""
        if tensor.grad_fn is None:
            return
        records: list[Any] = []
        for value in (tensor, *inputs):  # The op has just saved most of them.
            known = self._saved.get(id(value))
            if value is not None and (known is None or known.version != value._version):
                known = self.saved(value)
            records.append(known)
        saved, *saved.inputs = records
        saved.tensor = None
        saved.compute = compute

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Casts as autocast would, but keeps no copy beside a tensor that is saved anyway."""
        copy = tensor.to(dtype)
        known = tensor.grad_fn is not None and id(tensor) in self._saved
        if copy is not tensor and (known or copy.itemsize > tensor.itemsize):
            self.forget(copy, partial(Tensor.to, dtype=dtype), tensor)
        return copy

    def keeps(self, tensor: Tensor) -> bool:
        return self.saved(tensor).tensor is not None


def under_this_autocast(compute: Callable[..., Tensor], device: str) -> Callable[..., Tensor]:
    """Returns ``compute`` bound to the present autocast state, which the backward pass lacks."""
    enabled = torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device)

    def run(*inputs: Tensor | None) -> Tensor:
        if not (enabled or torch.is_autocast_enabled(device)):
            return compute(*inputs)
        with torch.autocast(device, dtype, enabled, cache_enabled=False):
            return compute(*inputs)

    return run


class _Current(threading.local):
    scope: _Scope | None = None


current = _Current()


@contextmanager
def recomputing(all_convs: bool = False) -> Iterator[None]:
    """A context for a forward pass that saves memory: the backward pass recomputes GN's outputs.

    The gradients are the same. The models of gn_plugins also repeat their widening 1x1 convs.

    Args:
        all_convs: Whether they repeat every conv that GN follows.
    """
    outer = current.scope
    scope = _Scope(all_convs)
    current.scope = scope
    try:
        with torch.autograd.graph.saved_tensors_hooks(scope.saved, _Saved.get):
            yield
    finally:
        current.scope = outer
        # The hooks live as long as the graph, and a kept output must not pin it.
        scope._saved.clear()
