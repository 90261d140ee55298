"""Finds how norms and convs are wired, from the autograd graph of one forward pass."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InputError
from ...layers.convs import add_bias
from .norms import TeacherAffine, find_affines
from .outputs import outputs_of, watch_outputs
from .samples import Chunk

Conv = nn.Conv1d | nn.Conv2d | nn.Conv3d
# A tensor's grad_fn, or None. torch has no type that covers the attributes of all of them.
_Node = Any
# For each node, the nodes that use its result. None stands for the model's caller.
_Users = dict[_Node, list[_Node]]
# Each conv's name, by its weight and its bias.
_Convs = dict[tuple, str]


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


def find_sites(teacher: nn.Module, chunks: list[Chunk], parts: list[str]) -> Sites:
    """Returns the sites of ``teacher``, whose norms are ``FixedNorm`` layers.

    Its convs are given biases of zeros, which show whether each would use one.
    """
    convs = {}
    for name, layer in teacher.named_modules():
        if isinstance(layer, Conv):
            add_bias(layer)
            convs[layer.weight, layer.bias] = name
    # A head may get no regions in one image, so take the trace in which most norms ran.
    return max((_trace(teacher, chunk, parts, convs) for chunk in chunks), key=len)


def get_conv(model: nn.Module, name: str) -> Conv:
    """``model.get_submodule`` for a name that is known to be a conv's."""
    return model.get_submodule(name)  # type: ignore[return-value]


def get_norm(student: nn.Module, name: str) -> nn.GroupNorm:
    """``student.get_submodule`` for a name that is known to be a norm's."""
    return student.get_submodule(name)  # type: ignore[return-value]


def _trace(teacher: nn.Module, chunk: Chunk, parts: list[str], convs: _Convs) -> Sites:
    """Runs the model once, and returns the sites of the norms that ran."""
    inputs = defaultdict(list)
    shapes: dict[str, torch.Size] = {}

    def after_norm(name: str, args: tuple, output: Tensor) -> None:
        if output.numel():
            inputs[name].append(args[0].grad_fn)
            shapes.setdefault(name, output.shape)

    affines = find_affines(teacher)
    with torch.enable_grad(), watch_outputs(affines, after_norm):
        users = _find_users(outputs_of(teacher, chunk, parts))
    if not inputs:
        raise InputError("none of the model's BatchNorm layers runs on these batches")
    return {
        name: Site(name, affines[name], _find_own_conv(nodes, users, convs), shapes[name])
        for name, nodes in inputs.items()
    }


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


def _find_own_conv(inputs: list[_Node], users: _Users, convs: _Convs) -> str | None:
    """Returns the conv that gives all of a norm's inputs, if nothing else uses it or its weight.

    A subclass that standardizes its weight, or leaves out its bias, is not among ``convs``.
    """
    found = set()
    for node in inputs:
        if not (node and node.name().startswith("ConvolutionBackward")):
            return None
        _, (weight, _), (bias, _) = node.next_functions
        if len(users[weight]) > len(inputs) or len(users[node]) > 1:
            return None
        found.add(convs.get((getattr(weight, "variable", None), getattr(bias, "variable", None))))
    return found.pop() if len(found) == 1 else None
