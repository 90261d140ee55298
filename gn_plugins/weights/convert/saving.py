"""A converted model as one file. A state dict would not say how many groups each layer has."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...errors import InputError, capped
from ...files import Json, replacing
from ...layers.convs import add_bias
from .norms import ChannelAffine, copy_with_norms, make_group_norm, match_dtype_and_mode
from .structure import Conv

_RECORD = "gn_plugins.converted"
_VERSION = 1


def save_converted(model: nn.Module, path: str | Path) -> None:
    """Writes a converted model as safetensors, with each layer's groups and eps.

    Args:
        model: The result of ``convert_to_group_norm`` or ``load_converted``.
        path: The file to write. An existing one is replaced.
    """
    layers = {
        name: {"groups": layer.num_groups, "eps": layer.eps}
        for name, layer in model.named_modules()
        if isinstance(layer, nn.GroupNorm)
    }
    if not layers:
        raise InputError(
            "the model has no GroupNorm layer: give the result of convert_to_group_norm"
        )
    record = {"version": _VERSION, "layers": layers}
    save_with_record(model, Path(path).expanduser(), _RECORD, record)


def save_with_record(model: nn.Module, path: Path, key: str, record: Json) -> None:
    """Writes a model's tensors as safetensors, with ``record`` under ``key`` in the header."""
    from safetensors.torch import save  # Converting itself needs only torch.

    # Copies, since safetensors refuses tensors that share their memory.
    tensors = {
        name: x.detach().to("cpu", copy=True).contiguous() for name, x in model.state_dict().items()
    }
    with replacing(path) as file:
        file.write(save(tensors, {key: json.dumps(record)}))


def load_converted(model: nn.Module, path: str | Path) -> nn.Module:
    """Loads the GN model that ``save_converted`` wrote.

    Args:
        model: A BN model of the architecture that was converted, with any weights. It is not
            changed.
        path: The file to read.

    Returns:
        The GN model, with the device, dtype and training mode of ``model``.
    """
    from safetensors import SafetensorError, safe_open
    from safetensors.torch import load_file

    file = Path(path).expanduser()
    try:
        with safe_open(file, "pt") as header:
            record = json.loads((header.metadata() or {})[_RECORD])
        if record["version"] > _VERSION:
            raise InputError(f"{file} was written by a later gn-plugins. Upgrade gn-plugins.")
        layers = record["layers"]
        tensors = load_file(file)
    except (SafetensorError, KeyError, json.JSONDecodeError):
        raise InputError(f"{file} is not a complete file from save_converted.") from None

    def make_norm(name: str, layer: Any) -> nn.Module:
        if name not in layers:  # Version 0.3.0 left frozen BN without an eps as it was.
            return layer
        scale = tensors.get(f"{name}.before.scale")
        norm = make_group_norm(layer, layers[name]["groups"], has_before=scale is not None)
        norm.eps = layers[name]["eps"]
        if scale is not None:
            empty = torch.empty(scale.shape, device=norm.weight.device)
            norm.before = ChannelAffine(empty, empty.clone())
        return norm

    try:
        converted = copy_with_norms(model, make_norm)
        for name, conv in converted.named_modules():
            if isinstance(conv, Conv) and f"{name}.bias" in tensors:
                add_bias(conv)
        converted.load_state_dict(tensors)
    except (KeyError, ValueError, RuntimeError) as error:
        cause = capped(str(error).splitlines(), 2, " ")
        raise InputError(
            f"{path} was not converted from a model like this one: {cause:.400}"
        ) from None
    return match_dtype_and_mode(converted, model)
