"""Running a model on many batches at once, one layer at a time."""

import threading
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InputError
from .samples import Chunk


class _Cancelled(BaseException):
    """Unwinds a forward pass that is no longer wanted."""


class _PausedForward(threading.Thread):
    """A forward pass that can wait midway. The thread only keeps its stack: one runs at a time."""

    def __init__(self, model: nn.Module, batch: Chunk) -> None:
        super().__init__(daemon=True)
        self._model, self._batch = model, batch
        self._may_run, self._has_stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._cancelled = False
        self._error: BaseException | None = None
        self.target: nn.Module | None = None
        self.layer_input: Tensor | None = None

    def run(self) -> None:
        try:
            self._wait()
            with torch.no_grad():
                self._batch.run(self._model)
        except BaseException as error:
            self._error = error
        finally:
            self._has_stopped.release()

    def _wait(self) -> None:
        if not self._cancelled:
            self._may_run.acquire()
        if self._cancelled:
            raise _Cancelled

    def pause(self, layer_input: Tensor) -> None:
        self.layer_input = layer_input
        self._has_stopped.release()
        self._wait()

    def advance_to(self, layer: nn.Module) -> Tensor:
        self.target, self.layer_input = layer, None
        self._may_run.release()
        self._has_stopped.acquire()
        if self._error is not None:
            raise self._error
        if self.layer_input is None:
            raise InputError("the model must run the same layers in the same order for every batch")
        return self.layer_input

    def cancel(self) -> None:
        self._cancelled = True
        self._may_run.release()
        self.join()
        self._error = self.layer_input = None


def _pause_if_target(layer: nn.Module, args: tuple[Any, ...]) -> None:
    forward = threading.current_thread()
    if isinstance(forward, _PausedForward) and forward.target is layer:
        forward.pause(args[0])


def layer_inputs(
    model: nn.Module, layers: Sequence[nn.Module], batches: Sequence[Chunk]
) -> Generator[list[Tensor], None, None]:
    """For each of ``layers``, in running order, its input on every batch, before the layer runs.

    The caller may change a layer's weights before asking for the next, and later inputs reflect
    that. It all costs one forward pass, and the model need not be traceable. Each list is emptied
    when the next is asked for, to free its memory.
    """
    with ExitStack() as cleanup:
        for layer in layers:
            cleanup.enter_context(layer.register_forward_pre_hook(_pause_if_target))
        forwards = [_PausedForward(model, batch) for batch in batches]
        for forward in forwards:
            forward.start()
            cleanup.callback(forward.cancel)
        for layer in layers:
            inputs = [forward.advance_to(layer) for forward in forwards]
            yield inputs
            inputs.clear()
