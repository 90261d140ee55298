"""Which of a model's outputs two versions of it are compared by, and how well they agree."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...errors import InputError
from .norms import FixedNorm
from .samples import Chunk, map_tensors, tensors_in

# The name that stands for whatever the caller's forward returns.
WHOLE = ""


class _Rankings(TorchFunctionMode):
    """Notes the running parts that rank their features, as RT-DETR does to choose its queries.

    The slightest change may reorder the outputs of such a part, so they cannot be compared.
    """

    def __init__(self) -> None:
        super().__init__()
        self.running: set[str] = set()
        self.parts: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        ranks = getattr(func, "__name__", "") in ("topk", "sort", "argsort")
        if ranks and any(x.requires_grad for x in tensors_in((args, kwargs))):
            self.parts |= {WHOLE, *self.running}
        return func(*args, **(kwargs or {}))


def find_parts(teacher: nn.Module, chunks: Sequence[Chunk]) -> list[str]:
    """The whole model or, where it selects its outputs as a detector does, its largest parts that do not."""
    candidates = [name for name, part in teacher.named_modules() if name and _has_norms(part)]
    smooth: dict[str, bool] = {}
    rankings = _Rankings()

    def start(name: str, *_: Any) -> None:
        rankings.running.add(name)

    def see(name: str, _: Any, output: Any) -> None:
        rankings.running.discard(name)
        tensors = tensors_in(output)
        differentiable = any(x.requires_grad for x in tensors) and all(
            x.is_floating_point() for x in tensors
        )
        smooth[name] = smooth.get(name, True) and differentiable and name not in rankings.parts

    with torch.enable_grad(), rankings, ExitStack() as hooks:
        for name in candidates:
            part = teacher.get_submodule(name)
            hooks.enter_context(part.register_forward_pre_hook(partial(start, name)))
        for chunk in chunks:
            run_watching(teacher, chunk, [WHOLE, *candidates], see)
    if smooth[WHOLE]:
        return [WHOLE]
    parts: list[str] = []
    for name in candidates:
        if smooth.get(name) and not any(name.startswith(f"{outer}.") for outer in parts):
            parts.append(name)
    if not parts:
        raise InputError(
            "none of the model's BatchNorm layers runs on these batches with gradients enabled"
        )
    return parts


def run_watching(
    model: nn.Module, chunk: Chunk, parts: Sequence[str], see: Callable[[str, Any, Any], None]
) -> None:
    """Calls ``see`` with each part's name, arguments and output."""
    with _watching(model, [name for name in parts if name != WHOLE], see):
        output = chunk.run(model)
    if WHOLE in parts:
        see(WHOLE, None, output)


def outputs_of(model: nn.Module, chunk: Chunk, parts: Sequence[str]) -> list[Tensor]:
    """Those that have a gradient."""
    outputs: list[Tensor] = []
    run_watching(model, chunk, parts, lambda _, __, output: outputs.extend(tensors_in(output)))
    return [x for x in outputs if x.requires_grad and x.numel()]


@torch.no_grad()
def agreement(
    student: nn.Module, teacher: nn.Module, chunks: Sequence[Chunk], parts: Sequence[str]
) -> float:
    """The share of the variance of the teacher's outputs that the student reproduces, in its worst part.

    Each part of the student gets the teacher's inputs. Each channel's mean does not count as variance.
    """
    errors: dict[str, float] = defaultdict(float)
    # By part, output and channel count: each channel's count, sum and sum of squares.
    sums: dict[tuple[str, int, int], Any] = defaultdict(float)

    def compare(chunk: Chunk, name: str, arguments: Any, wanted: Any) -> None:
        found = (
            chunk.run(student)
            if name == WHOLE
            else student.get_submodule(name)(*arguments[0], **arguments[1])
        )
        for index, (ours, theirs) in enumerate(
            zip(tensors_in(found), tensors_in(wanted), strict=True)
        ):
            if ours.shape != theirs.shape:
                raise InputError(
                    "the model selects its outputs. Give a forward= that returns them before that"
                )
            errors[name] += float((ours - theirs).double().square().sum())
            x = (
                (theirs if theirs.ndim > 1 else theirs.reshape(-1, 1))
                .transpose(0, 1)
                .flatten(1)
                .double()
            )
            sums[name, index, len(x)] += torch.stack(
                [x.new_full([len(x)], x.shape[1]), x.sum(1), x.square().sum(1)]
            )

    for chunk in chunks:
        run_watching(teacher, chunk, parts, partial(compare, chunk))
    variances: dict[str, float] = defaultdict(float)
    for (name, _, _), (count, total, squares) in sums.items():
        if count[0] == 1:  # Of one sample, only the spread between its channels is known.
            count, total, squares = count.sum(), total.sum(), squares.sum()
        variances[name] += float((squares - total.square() / count.clamp(min=1)).sum())
    shares = torch.tensor([1 - errors[name] / max(variances[name], 1e-30) for name in errors])
    return float(shares.nan_to_num(0).min().clamp(min=0))


def _has_norms(part: nn.Module) -> bool:
    return any(isinstance(layer, FixedNorm) for layer in part.modules())


@contextmanager
def _watching(
    model: nn.Module, names: Sequence[str], see: Callable[[str, Any, Any], None]
) -> Iterator[None]:
    arguments = {}

    def before(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        arguments[name] = (
            None if torch.is_grad_enabled() else map_tensors(torch.clone, (args, kwargs))
        )

    with ExitStack() as hooks:
        for name in names:
            part = model.get_submodule(name)
            hooks.enter_context(
                part.register_forward_pre_hook(partial(before, name), with_kwargs=True)
            )
            hooks.enter_context(
                part.register_forward_hook(
                    lambda _, __, y, name=name: see(name, arguments.pop(name), y)
                )
            )
        yield
