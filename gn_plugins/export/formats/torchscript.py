"""model.pt, a TorchScript file that needs only torch and torchvision."""

import io
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import torch

from ...errors import InputError
from ..graphs import graph_of
from ..subject import Outputs, Runner, Subject


@contextmanager
def tracing() -> Iterator[None]:
    """A context for tracing. It hides the warnings of constants, which the check covers."""
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        try:
            yield
        except RuntimeError as error:
            raise InputError(f"torch cannot export a part of this model: {error!s:.300}") from error


def write_torchscript(subject: Subject, folder: Path) -> Runner:
    """Writes model.pt, with the subject's metadata as its extra file metadata.json."""
    graph = graph_of(subject)
    path = folder / "model.pt"
    with tracing():
        traced = torch.jit.trace(graph, torch.from_numpy(subject.example), check_trace=False)
        archive = io.BytesIO()
        torch.jit.save(traced, archive, {"metadata.json": json.dumps(subject.metadata())})
        with ZipFile(archive) as whole, ZipFile(path, "w") as kept:
            for entry in whole.infolist():
                # These hold the paths of this machine's source files, for tracebacks.
                if not entry.filename.endswith(".debug_pkl"):
                    kept.writestr(entry, whole.read(entry))
        loaded = torch.jit.load(path)

    def run(pixels: np.ndarray) -> Outputs:
        with torch.no_grad(), torch.jit.optimized_execution(False):
            outputs = loaded(torch.from_numpy(pixels))
        tensors = outputs if isinstance(outputs, tuple) else (outputs,)
        return {
            name: tensor.numpy() for name, tensor in zip(graph.output_names, tensors, strict=True)
        }

    return lambda inputs: [*map(run, inputs)]
