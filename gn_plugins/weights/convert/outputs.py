"""Which of a model's outputs two versions of it are compared by, and how well they agree.

A *part* is the name of a submodule whose output is compared, or ``WHOLE``.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...errors import InputError
from .norms import find_affines
from .samples import Chunk, map_tensors, tensors_in

# The part that stands for whatever the caller's forward returns.
WHOLE = ""

Layers = Mapping[str, nn.Module]


def watch_inputs(layers: Layers, hook: Callable) -> ExitStack:
    """Within ``with``, calls ``hook(name, layer, args, kwargs)`` before each layer runs."""
    hooks = ExitStack()
    for name, layer in layers.items():
        hooks.push(layer.register_forward_pre_hook(partial(hook, name), with_kwargs=True))
    return hooks


def watch_outputs(layers: Layers, hook: Callable) -> ExitStack:
    """Within ``with``, calls ``hook(name, args, output)`` after each layer runs."""
    hooks = ExitStack()
    for name, layer in layers.items():
        hooks.push(layer.register_forward_hook(lambda _, x, y, name=name: hook(name, x, y)))
    return hooks


def _submodules(model: nn.Module, parts: list[str]) -> Layers:
    return {name: model.get_submodule(name) for name in parts if name != WHOLE}


def run_parts(model: nn.Module, chunk: Chunk, parts: list[str], hook: Callable) -> None:
    """Runs the model, and calls ``hook(name, args, output)`` for each of ``parts``."""
    with watch_outputs(_submodules(model, parts), hook):
        output = chunk.run(model)
    if WHOLE in parts:
        hook(WHOLE, (), output)


class _SortDetector(TorchFunctionMode):
    """Notes the running parts that rank their features, as RT-DETR does to choose its queries.

    The slightest change may reorder the outputs of such a part, so they cannot be compared.
    """

    def __init__(self) -> None:
        super().__init__()
        self.running: set[str] = set()
        self.sorting: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        sorts = getattr(func, "__name__", "") in ("topk", "sort", "argsort")
        if sorts and any(x.requires_grad for x in tensors_in((args, kwargs))):
            self.sorting |= {WHOLE, *self.running}
        return func(*args, **(kwargs or {}))


def find_parts(teacher: nn.Module, chunks: list[Chunk]) -> list[str]:
    """Returns the largest parts with BN whose outputs are smooth functions of their input.

    That is ``WHOLE``, unless the model selects its outputs as a detector does.
    """
    candidates = [name for name, part in teacher.named_modules() if find_affines(part)]
    is_smooth: dict[str, bool] = {}
    detector = _SortDetector()

    def check_output(name: str, _: tuple, output: object) -> None:
        detector.running.discard(name)
        tensors = tensors_in(output)
        is_smooth[name] = (
            is_smooth.get(name, True)
            and any(x.requires_grad for x in tensors)
            and all(x.is_floating_point() for x in tensors)
            and name not in detector.sorting
        )

    with (
        torch.enable_grad(),
        detector,
        watch_inputs(_submodules(teacher, candidates), lambda name, *_: detector.running.add(name)),
    ):
        for chunk in chunks:
            run_parts(teacher, chunk, candidates, check_output)
    if is_smooth[WHOLE]:
        return [WHOLE]
    parts: list[str] = []
    for name in candidates:
        if is_smooth.get(name) and not any(name.startswith(f"{outer}.") for outer in parts):
            parts.append(name)
    if not parts:
        raise InputError(
            "none of the model's BatchNorm layers runs on these batches with gradients enabled"
        )
    return parts


def outputs_of(model: nn.Module, chunk: Chunk, parts: list[str]) -> list[Tensor]:
    """Runs the model, and returns the outputs of ``parts`` that have a gradient."""
    outputs: list[Tensor] = []
    run_parts(model, chunk, parts, lambda _, __, output: outputs.extend(tensors_in(output)))
    return [x for x in outputs if x.requires_grad and x.numel()]


@torch.no_grad()
def measure_agreement(
    student: nn.Module, teacher: nn.Module, chunks: list[Chunk], parts: list[str]
) -> float:
    """Returns the share of the teacher's output variance that the student's worst part reproduces.

    Each part of the student gets the teacher's inputs. A channel's mean does not count as variance.
    """
    inputs = {}
    errors: dict[str, float] = defaultdict(float)
    # By part, output and channel count: each channel's count, sum and sum of squares, as (3, C).
    sums: dict[tuple, Any] = defaultdict(float)

    def keep_inputs(name: str, _: nn.Module, *arguments: object) -> None:
        inputs[name] = map_tensors(torch.clone, arguments)  # The part may change them.

    def compare(name: str, _: tuple, expected: object) -> None:
        if name == WHOLE:
            found = chunk.run(student)
        else:
            args, kwargs = inputs.pop(name)
            found = student.get_submodule(name)(*args, **kwargs)
        pairs = zip(tensors_in(found), tensors_in(expected), strict=True)
        for index, (x, y) in enumerate(pairs):
            if x.shape != y.shape:
                raise InputError(
                    "the model selects its outputs. Give a forward= that returns them before that"
                )
            errors[name] += float((x - y).double().square().sum())
            if y.ndim < 2:
                y = y.reshape(-1, 1)
            y = y.transpose(0, 1).flatten(1).double()
            counts = y.new_full([len(y)], y.shape[1])
            sums[name, index, len(y)] += torch.stack([counts, y.sum(1), y.square().sum(1)])

    with watch_inputs(_submodules(teacher, parts), keep_inputs):
        for chunk in chunks:
            run_parts(teacher, chunk, parts, compare)
    variances: dict[str, float] = defaultdict(float)
    for (name, _, _), table in sums.items():
        if table[0, 0] == 1:  # Of one sample, only the spread between its channels is known.
            table = table.sum(1)
        count, total, squares = table
        variances[name] += float((squares - total.square() / count.clamp(min=1)).sum())
    shares = torch.tensor([1 - errors[name] / max(variances[name], 1e-30) for name in errors])
    return float(shares.nan_to_num(0).min().clamp(min=0))
