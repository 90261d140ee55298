"""mmdetection's checkpoints. Only the ResNet is taken, as the other parts are not detectron2's."""

import ast

from ..contents import Weights, input_settings, norm_kind, not_a_plain_resnet
from ..rename import Tensors, is_resnet, resnet_norms

_VARIANT_OPTIONS = ("conv_cfg", "dcn", "plugins", "avg_down", "deep_stem")


def read(source: str, tensors: Tensors, meta: object) -> Weights:
    """Interprets a ResNet or a detector from mmdetection.

    Args:
        source: The name that the user gave.
        tensors: By canonical name.
        meta: The checkpoint's entry of this name, which may hold the text of its config.
    """
    # Its copies of Caffe's ResNets have a bias here, which its own models leave unloaded too.
    tensors = {name: tensor for name, tensor in tensors.items() if name != "stem.conv1.bias"}
    kept = {name: x for name, x in tensors.items() if is_resnet(name) or name.startswith("linear.")}
    weights = Weights(
        source, kept, norm_kind(kept), needs_explicit_settings=True, standardized=None
    )
    weights.may_be_standardized = weights.norm == "GN"
    if len(kept) < len(tensors):
        weights.fine_tuning_only = "only the ResNet of an mmdetection model is imported"
    meta = _section(meta)
    config = _parse(meta.get("cfg") or meta.get("config"))
    model = _section(config.get("model"))
    backbone = _section(model.get("backbone"))
    if not backbone:
        return weights

    changes = [name for name in _VARIANT_OPTIONS if backbone.get(name)]
    weights.standardized = backbone.get("conv_cfg") == {"type": "ConvWS"}
    if weights.standardized:
        changes.remove("conv_cfg")
    architecture = str(backbone.get("type")).rpartition(".")[2]
    if changes or architecture not in ("ResNet", "ResNeXt"):
        raise not_a_plain_resnet(source, architecture, changes)
    if weights.norm == "GN":
        norm = _section(backbone.get("norm_cfg"))
        layer = {"groups": norm.get("num_groups", 32), "eps": norm.get("eps", 1e-5)}
        weights.group_norms = dict.fromkeys(resnet_norms(kept), layer)
    pixels = _section(
        model.get("data_preprocessor")
        or config.get("data_preprocessor")
        or config.get("img_norm_cfg")
    )
    if _is_triple(pixels.get("mean")) and _is_triple(pixels.get("std")):
        channels = "RGB" if pixels.get("bgr_to_rgb") or pixels.get("to_rgb") else "BGR"
        caffe_style = backbone.get("style") == "caffe"
        weights.settings = input_settings(
            channels, pixels["mean"], pixels["std"], stride_in_1x1=caffe_style
        )
    return weights


def _section(value: object) -> dict:
    return value if isinstance(value, dict) else {}


def _is_triple(value: object) -> bool:
    if not isinstance(value, list | tuple):
        return False
    return len(value) == 3 and all(isinstance(item, int | float) for item in value)


def _parse(text: object) -> dict:
    """Returns the plain assignments of a config in Python, which is never run."""
    if not isinstance(text, str):
        return {}
    try:
        statements = ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError):
        return {}
    values: dict = {}
    for statement in statements:
        if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
            values[statement.targets[0].id] = _value(statement.value, values)
    return values


def _value(node: ast.expr, earlier: dict) -> object:
    """Evaluates a literal, a name in ``earlier`` or a call of ``dict``. Anything else is None."""
    if isinstance(node, ast.Name):
        return earlier.get(node.id)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "dict":
        return {keyword.arg: _value(keyword.value, earlier) for keyword in node.keywords}
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return None
