"""Lowers the precision of an ONNX file's convolutions, and measures what that costs."""

import logging
import time
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import numpy as np
import onnx
from detectron2.config import CfgNode
from onnx import TensorProto
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array
from onnxruntime.quantization import QuantType, quantize_static

from ..data.dataset import Dataset
from ..errors import InputError
from ..tasks import task_of
from .check import prediction_of
from .formats.onnx import open_onnx
from .subject import Runner

logger = logging.getLogger(__name__)

_MOST_POINTS_LOST = 1.0


def lower_precision(path: Path, precision: str, inputs: list[np.ndarray]) -> None:
    """Rewrites the file. Boxes, scores and GN's statistics stay in fp32, as they need its digits.

    Args:
        path: An ONNX file in fp32.
        precision: "fp16" or "int8".
        inputs: Real inputs, from which int8 takes the range of each map.
    """
    model = onnx.load(path)
    if precision == "fp16":
        _convolve_in_fp16(model.graph)
        onnx.save(model, path)
        return
    _attach_parameters(model.graph)
    feeds = ({model.graph.input[0].name: pixels} for pixels in inputs)
    quantize_static(
        model,
        path,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        op_types_to_quantize=["Conv", "Relu", "MaxPool"],  # So that maps between convs stay small.
        per_channel=True,
        reduce_range=True,  # With 8 bits, the sums overflow on CPUs that lack VNNI.
        activation_type=QuantType.QUInt8,
    )


def _attach_parameters(graph: onnx.GraphProto) -> None:
    """Lets the quantizer see the parameters of a conv that the graph runs more than once.

    It would take filters behind an Identity for a map, and round them again. A bias is stored at
    the scale of its conv's input, so each conv needs its own, or it would run in fp32.
    """
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    originals = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Identity"}
    taken = set()
    for node in graph.node:
        if node.op_type != "Conv":
            continue
        node.input[:] = [originals.get(name, name) for name in node.input]
        if len(node.input) < 3 or node.input[2] not in tensors:
            continue
        bias = node.input[2]
        if bias in taken:
            node.input[2] = f"{node.name}/bias"
            graph.initializer.append(from_array(to_array(tensors[bias]), node.input[2]))
        taken.add(bias)


def _convolve_in_fp16(graph: onnx.GraphProto) -> None:
    """ONNX Runtime's own converter breaks the loop that pastes the masks."""
    filters = {node.input[1] for node in graph.node if node.op_type == "Conv"}
    for tensor in graph.initializer:
        if tensor.name in filters:
            tensor.CopyFrom(from_array(to_array(tensor).astype(np.float16), tensor.name))
    nodes = []
    for node in graph.node:
        if node.op_type != "Conv":
            nodes.append(node)
            continue
        for place, name in enumerate(node.input):
            node.input[place] = f"{node.name}/input_{place}"
            nodes.append(make_node("Cast", [name], [node.input[place]], to=TensorProto.FLOAT16))
        back = make_node("Cast", [f"{node.name}/half"], node.output, to=TensorProto.FLOAT)
        node.output[:] = back.input
        nodes += [node, back]
    graph.ClearField("node")
    graph.node.extend(nodes)


def compare_scores(cfg: CfgNode, run: Runner, path: Path, dataset: Dataset) -> None:
    """Logs the score and the time of ``run`` and of a file, and refuses a file that is worse."""
    expected = _measure(cfg, "The run", run, dataset)
    actual = _measure(cfg, "The file", open_onnx(path), dataset)
    if not any(expected.values()):
        raise InputError("The run scores 0 on these files, so they cannot check the export.")
    for title, score in actual.items():
        if score < expected[title] - _MOST_POINTS_LOST:
            raise InputError(
                f"The file loses more than {_MOST_POINTS_LOST:g} point of {title}, so it is not "
                "kept. Choose a higher --precision."
            )


def _measure(cfg: CfgNode, name: str, run: Runner, dataset: Dataset) -> dict[str, float]:
    task = task_of(cfg)
    predictions = []
    seconds = []
    for record in dataset.records:
        pixels = task.data.read_pixels(cfg, record["file_name"])
        began = time.perf_counter()
        (outputs,) = run([pixels])
        seconds.append(time.perf_counter() - began)
        predictions.append(prediction_of(outputs))
    results: dict = dict(task.evaluator.score(cfg, dataset, predictions))
    scores = {
        title: results[kind][key] or 0
        for title, (kind, key) in task.headlines.items()
        if kind in results
    }
    listed = ", ".join(f"{title} {score:.1f}" for title, score in scores.items())
    logger.info(f"{name}: {listed} on {len(seconds)} files, {1000 * median(seconds):.0f} ms each.")
    return scores
