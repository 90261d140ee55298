"""Finding how norms and convs are wired, from the autograd graph of one forward pass."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InputError
from .norms import FixedNorm
from .samples import float_tensors

Conv = nn.Conv1d | nn.Conv2d | nn.Conv3d

# Operations that treat all channels alike and keep a constant channel constant.
_CHANNELWISE = (
    "AddBackward",
    "CloneBackward",
    "GeluBackward",
    "HardswishBackward",
    "HardtanhBackward",
    "LeakyReluBackward",
    "MaxPool",
    "ReluBackward",
    "SiluBackward",
)


@dataclass(frozen=True)
class Site:
    """A norm, with the conv that feeds it and nothing else, if there is one."""

    norm: str
    conv: str | None
    positions: int


@dataclass(frozen=True)
class Stream:
    """Norms that write to the same channels, and the convs that alone read those channels.

    Nothing else sees a stream, so its channels can be reordered or put to another use.
    """

    norms: list[str]
    readers: list[str]


@dataclass(frozen=True)
class _Call:
    conv: str | None
    positions: int
    channels: int
    input_node: Any
    output_node: Any


def find_structure(teacher: nn.Module, batch: Tensor) -> tuple[list[Site], list[Stream]]:
    """The sites in running order, and the streams. ``teacher`` has ``FixedNorm`` layers."""
    calls, outputs = _trace(teacher, batch)
    users = _users(outputs)
    convs = {
        name: call.conv
        for name, call in calls.items()
        if call.conv and _feeds_one_layer(call.input_node, teacher.get_submodule(call.conv), users)
    }
    sites = [Site(name, convs.get(name), call.positions) for name, call in calls.items()]
    readers = {
        calls[name].input_node: conv
        for name, conv in convs.items()
        if _can_read_a_constant(teacher.get_submodule(conv))
    }
    writers = {call.output_node: name for name, call in calls.items()}
    streams: list[Stream] = []
    for node, name in writers.items():
        if any(name in stream.norms for stream in streams):
            continue
        stream = _closed_stream(node, users, writers, readers)
        if stream and len({calls[norm].channels for norm in stream.norms}) == 1:
            streams.append(stream)
    return sites, streams


def _trace(teacher: nn.Module, batch: Tensor) -> tuple[dict[str, _Call], list[Tensor]]:
    calls: dict[str, _Call] = {}
    last_conv: list[tuple[str, Tensor]] = []

    def before_conv(name: str, conv: Conv, args: tuple[Tensor, ...]) -> None:
        if args:
            last_conv[:] = [(name, conv._conv_forward(args[0].detach(), conv.weight, conv.bias).detach())]

    def after_norm(name: str, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        if name in calls:
            raise InputError(f"{name} runs more than once in a forward pass: give each use its own layer")
        x = args[0]
        # Comparing values rules out subclasses that pad or standardise on their own.
        conv = next((conv for conv, y in last_conv if y.shape == x.shape and torch.allclose(y, x)), None)
        calls[name] = _Call(conv, x[0, 0].numel(), x.shape[1], x.grad_fn, output.grad_fn)

    with ExitStack() as hooks, torch.enable_grad():
        for name, layer in teacher.named_modules():
            if isinstance(layer, Conv):
                hooks.enter_context(layer.register_forward_pre_hook(partial(before_conv, name)))
            elif isinstance(layer, FixedNorm):
                hooks.enter_context(layer.affine.register_forward_hook(partial(after_norm, name)))
        outputs = float_tensors(teacher(batch.detach().requires_grad_().clone()))
    if not calls:
        raise InputError("none of the model's BatchNorm layers runs on these batches")
    if not any(output.requires_grad for output in outputs):
        raise InputError("the model must return differentiable tensors, alone or in lists, tuples or dicts")
    return calls, outputs


def _users(outputs: list[Tensor]) -> dict[Any, list[Any]]:
    """For each autograd node, the nodes that use its result. ``None`` stands for the caller."""
    users: dict[Any, list[Any]] = defaultdict(list)
    edges: list[tuple[Any, Any]] = [(output.grad_fn, None) for output in outputs]
    while edges:
        node, user = edges.pop()
        if node is None:
            continue
        if node not in users:
            edges += [(source, node) for source, _ in node.next_functions]
        users[node].append(user)
    return users


def _feeds_one_layer(node: Any, conv: nn.Module, users: dict[Any, list[Any]]) -> bool:
    """Whether ``node`` is the only use of the conv's weight, and has only one user itself."""
    if node is None or not node.name().startswith("ConvolutionBackward"):
        return False
    weight = node.next_functions[1][0]
    return getattr(weight, "variable", None) is conv.weight and len(users[weight]) == len(users[node]) == 1


def _can_read_a_constant(conv: nn.Module) -> bool:
    """Whether each filter sees every channel, through a centre tap that never falls on padding."""
    assert isinstance(conv, Conv)
    return conv.groups == 1 and (
        isinstance(conv.padding, str)
        or all(
            padding <= dilation * ((size - 1) // 2)
            for padding, dilation, size in zip(conv.padding, conv.dilation, conv.kernel_size, strict=True)
        )
    )


def _closed_stream(
    start: Any, users: dict[Any, list[Any]], writers: dict[Any, str], readers: dict[Any, str]
) -> Stream | None:
    members, found_readers, pending = set(), set(), [start]
    while pending:
        node = pending.pop()
        if node in members:
            continue
        members.add(node)
        if node not in writers:
            if node is None or not node.name().startswith(_CHANNELWISE):
                return None
            pending += [source for source, _ in node.next_functions]
        for user in users[node]:
            if user in readers:
                found_readers.add(readers[user])
            elif user in writers:
                return None
            else:
                pending.append(user)
    if not found_readers:
        return None
    return Stream([name for node, name in writers.items() if node in members], sorted(found_readers))
