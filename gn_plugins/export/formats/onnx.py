"""model.onnx, for ONNX Runtime."""

import json
from importlib.util import find_spec
from pathlib import Path

import torch

from ...errors import InputError
from ..graphs import graph_of
from ..subject import Runner, Subject
from .torchscript import tracing

_OPSET = 17
_FREE_AXES = {
    "image": ("height", "width"),
    "video": ("frames", "height", "width"),
    "boxes": ("detections",),
    "scores": ("detections",),
    "classes": ("detections",),
    "masks": ("detections", "height", "width"),
    "probabilities": (),
}


def write_onnx(subject: Subject, folder: Path) -> Runner:
    """Writes model.onnx, with the subject's metadata as its properties."""
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError(
            "ONNX needs two more packages. Install them with: pip install onnx onnxruntime"
        )
    import onnx

    graph = graph_of(subject)
    path = folder / "model.onnx"
    names = list(graph.output_names)
    # torch.export cannot yet follow NMS and sizes that depend on the data into ONNX.
    with tracing():
        torch.onnx.export(
            graph,
            (torch.from_numpy(subject.example),),
            path,
            input_names=[graph.input_name],
            output_names=names,
            dynamic_axes={
                name: dict(enumerate(_FREE_AXES[name])) for name in (graph.input_name, *names)
            },
            opset_version=_OPSET,
            dynamo=False,
        )
    model = onnx.load(path)
    onnx.helper.set_model_props(
        model, {key: json.dumps(value) for key, value in subject.metadata().items()}
    )
    for node in model.graph.node:
        node.doc_string = ""  # They hold the paths of this machine's source files.
    onnx.save(model, path)
    return open_onnx(path)


def open_onnx(path: Path) -> Runner:
    from onnxruntime import InferenceSession

    session = InferenceSession(path, providers=["CPUExecutionProvider"])
    given = session.get_inputs()[0].name
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: [
        dict(zip(names, session.run(names, {given: x}), strict=True)) for x in inputs
    ]
