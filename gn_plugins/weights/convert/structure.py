"""Finds how norms and convs are wired, from the autograd graph of one forward pass."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InputError
from .norms import TeacherAffine, find_affines
from .outputs import outputs_of, watch_inputs, watch_outputs
from .samples import Chunk

Conv = nn.Conv1d | nn.Conv2d | nn.Conv3d
# A tensor's grad_fn, or None. torch has no type that covers the attributes of all of them.
_Node = Any
# For each node, the nodes that use its result. None stands for the model's caller.
_Users = dict[_Node, list[_Node]]


@dataclass(frozen=True)
class Site:
    """A norm that runs, and its place in the model."""

    norm: str
    # What the teacher's BN computes there.
    affine: TeacherAffine
    # The conv that feeds this norm and nothing else, if there is one.
    conv: str | None
    # Of the norm's input in its first call: (N, C, ...).
    shape: torch.Size

    @property
    def positions(self) -> int:
        return self.shape[2:].numel()


# By the norm's name, in running order.
Sites = dict[str, Site]


@dataclass(frozen=True)
class _Call:
    """One call of a norm. ``conv`` is the conv whose output equals its input, if there is one."""

    conv: str | None
    shape: torch.Size
    input_node: _Node


def find_sites(teacher: nn.Module, chunks: list[Chunk], parts: list[str]) -> Sites:
    """Returns the sites of ``teacher``, whose norms are ``FixedNorm`` layers."""
    # A head may get no regions in one image, so take the trace in which most norms ran.
    traces = (_trace(teacher, chunk, parts) for chunk in chunks)
    calls_by_norm, users = max(traces, key=lambda trace: len(trace[0]))
    affines = find_affines(teacher)
    return {
        name: Site(name, affines[name], _find_own_conv(teacher, calls, users), calls[0].shape)
        for name, calls in calls_by_norm.items()
    }


def get_conv(model: nn.Module, name: str) -> Conv:
    """``model.get_submodule`` for a name that is known to be a conv's."""
    return model.get_submodule(name)  # type: ignore[return-value]


def get_norm(student: nn.Module, name: str) -> nn.GroupNorm:
    """``student.get_submodule`` for a name that is known to be a norm's."""
    return student.get_submodule(name)  # type: ignore[return-value]


def _trace(
    teacher: nn.Module, chunk: Chunk, parts: list[str]
) -> tuple[dict[str, list[_Call]], _Users]:
    """Runs the model once. Returns the calls of each norm, and the autograd graph."""
    calls = defaultdict(list)
    last_conv = None
    last_output = None

    def before_conv(name: str, conv: Conv, args: tuple, _: dict) -> None:
        nonlocal last_conv, last_output
        if args:
            last_conv = name
            last_output = conv._conv_forward(args[0].detach(), conv.weight, conv.bias).detach()

    def after_norm(name: str, args: tuple, _: Tensor) -> None:
        x = args[0]
        conv = None
        # Comparing values rules out subclasses that pad or standardize on their own.
        if last_output is not None and last_output.shape == x.shape and last_output.allclose(x):
            conv = last_conv
        if x.numel():
            calls[name].append(_Call(conv, x.shape, x.grad_fn))

    convs = {name: layer for name, layer in teacher.named_modules() if isinstance(layer, Conv)}
    with (
        torch.enable_grad(),
        watch_inputs(convs, before_conv),
        watch_outputs(find_affines(teacher), after_norm),
    ):
        outputs = outputs_of(teacher, chunk, parts)
    if not calls:
        raise InputError("none of the model's BatchNorm layers runs on these batches")
    return calls, _find_users(outputs)


def _find_users(outputs: list[Tensor]) -> _Users:
    users: _Users = defaultdict(list)
    edges: list[tuple] = [(output.grad_fn, None) for output in outputs]
    while edges:
        node, user = edges.pop()
        if node is None:
            continue
        if node not in users:
            edges += [(source, node) for source, _ in node.next_functions]
        users[node].append(user)
    return users


def _find_own_conv(teacher: nn.Module, calls: list[_Call], users: _Users) -> str | None:
    """Returns the conv that feeds all of a norm's calls, if nothing else uses it or its weight."""
    conv = calls[0].conv
    for call in calls:
        node = call.input_node
        if (
            not conv
            or call.conv != conv
            or not (node and node.name().startswith("ConvolutionBackward"))
        ):
            return None
        weight_node = node.next_functions[1][0]
        if getattr(weight_node, "variable", None) is not get_conv(teacher, conv).weight:
            return None
        if len(users[weight_node]) > len(calls) or len(users[node]) > 1:
            return None
    return conv
