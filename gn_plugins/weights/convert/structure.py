"""Finding how norms and convs are wired, from the autograd graph of one forward pass."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InputError
from .norms import FixedNorm
from .outputs import outputs_of
from .samples import Chunk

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
    dimensions: int
    calls: int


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
    shape: torch.Size
    input_node: Any
    output_node: Any


def find_structure(
    teacher: nn.Module, chunks: Sequence[Chunk], parts: Sequence[str]
) -> tuple[list[Site], list[Stream]]:
    """The sites in running order, and the streams. ``teacher`` has ``FixedNorm`` layers."""
    # A head may get no regions in one image.
    all_calls, outputs = max(
        (_trace(teacher, chunk, parts) for chunk in chunks), key=lambda own: len(own[0])
    )
    users = _users(outputs)
    calls = {name: own[0] for name, own in all_calls.items()}
    convs = {
        name: own[0].conv
        for name, own in all_calls.items()
        if own[0].conv and _feeds_only(own, teacher, users)
    }
    sites = [
        Site(
            name, convs.get(name), call.shape[2:].numel(), len(call.shape) - 2, len(all_calls[name])
        )
        for name, call in calls.items()
    ]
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
        if stream and len({calls[norm].shape[1] for norm in stream.norms}) == 1:
            streams.append(stream)
    return sites, streams


def _trace(
    teacher: nn.Module, chunk: Chunk, parts: Sequence[str]
) -> tuple[dict[str, list[_Call]], list[Tensor]]:
    calls: dict[str, list[_Call]] = defaultdict(list)
    last_conv: list[tuple[str, Tensor]] = []

    def before_conv(name: str, conv: Conv, args: tuple[Tensor, ...]) -> None:
        if args:
            last_conv[:] = [
                (name, conv._conv_forward(args[0].detach(), conv.weight, conv.bias).detach())
            ]

    def after_norm(name: str, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        x = args[0]
        # Comparing values rules out subclasses that pad or standardise on their own.
        conv = next(
            (conv for conv, y in last_conv if y.shape == x.shape and torch.allclose(y, x)), None
        )
        if x.numel():
            calls[name].append(_Call(conv, x.shape, x.grad_fn, output.grad_fn))

    with ExitStack() as hooks, torch.enable_grad():
        for name, layer in teacher.named_modules():
            if isinstance(layer, Conv):
                hooks.enter_context(layer.register_forward_pre_hook(partial(before_conv, name)))
            elif isinstance(layer, FixedNorm):
                hooks.enter_context(layer.affine.register_forward_hook(partial(after_norm, name)))
        outputs = outputs_of(teacher, chunk, parts)
    if not calls:
        raise InputError("none of the model's BatchNorm layers runs on these batches")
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


def _feeds_only(calls: list[_Call], teacher: nn.Module, users: dict[Any, list[Any]]) -> bool:
    """Whether one conv feeds every call of a norm, and its weight and its results have no other use."""
    weight = teacher.get_submodule(calls[0].conv or "").weight
    for call in calls:
        node = call.input_node
        if (
            call.conv != calls[0].conv
            or node is None
            or not node.name().startswith("ConvolutionBackward")
        ):
            return False
        source = node.next_functions[1][0]
        if (
            getattr(source, "variable", None) is not weight
            or len(users[source]) > len(calls)
            or len(users[node]) > 1
        ):
            return False
    return True


def _can_read_a_constant(conv: nn.Module) -> bool:
    """Whether each filter sees every channel, through a centre tap that never falls on padding."""
    assert isinstance(conv, Conv)
    return conv.groups == 1 and (
        isinstance(conv.padding, str)
        or all(
            padding <= dilation * ((size - 1) // 2)
            for padding, dilation, size in zip(
                conv.padding, conv.dilation, conv.kernel_size, strict=True
            )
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
    return Stream(
        [name for node, name in writers.items() if node in members], sorted(found_readers)
    )
