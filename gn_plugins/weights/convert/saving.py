"""A converted model as one file. Its state dict alone would not say how many groups each layer has."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...errors import InputError, capped
from ...files import replacing
from .norms import ChannelAffine, copy_with_norms, like, make_group_norm

_RECORD, _VERSION = "gn_plugins.converted", 1


def save_converted(model: nn.Module, path: str | Path) -> None:
    """Writes a model from ``convert_to_group_norm`` as safetensors, with each layer's groups and eps."""
    from safetensors.torch import save  # Converting itself needs only torch.

    layers = {
        name: {"groups": layer.num_groups, "eps": layer.eps}
        for name, layer in model.named_modules()
        if isinstance(layer, nn.GroupNorm)
    }
    if not layers:
        raise InputError(
            "the model has no GroupNorm layer: give the result of convert_to_group_norm"
        )
    # Copies, since safetensors refuses tensors that share their memory.
    tensors = {
        name: x.detach().to("cpu", copy=True).contiguous() for name, x in model.state_dict().items()
    }
    with replacing(Path(path).expanduser()) as file:
        file.write(save(tensors, {_RECORD: json.dumps({"version": _VERSION, "layers": layers})}))


def load_converted(model: nn.Module, path: str | Path) -> nn.Module:
    """Loads the GN model that ``save_converted`` wrote. ``model`` is a new BN model, which is not changed.

    The result has the device, dtype and training mode of ``model``.
    """
    layers, tensors = _read(Path(path).expanduser())

    def make_norm(name: str, layer: Any) -> nn.Module:
        if name not in layers:  # Version 0.3.0 left frozen BN without an eps as it was.
            return layer
        scale, device = tensors.get(f"{name}.before.scale"), layer.running_mean.device
        norm = make_group_norm(layer, layers[name]["groups"], has_before=scale is not None)
        norm.eps = layers[name]["eps"]
        if scale is not None:
            norm.before = ChannelAffine(
                *(torch.empty(scale.shape, device=device) for _ in range(2))
            )
        return norm

    try:
        converted = copy_with_norms(model, make_norm)
        for name, conv in converted.named_modules():
            if f"{name}.bias" in tensors and getattr(conv, "bias", ()) is None:
                weight = conv.get_parameter("weight")
                conv.bias = nn.Parameter(weight.new_empty(len(weight)), weight.requires_grad)
        converted.load_state_dict(tensors)
    except (KeyError, ValueError, RuntimeError) as error:
        cause = capped(str(error).splitlines(), 2, " ")
        raise InputError(
            f"{path} was not converted from a model like this one: {cause:.400}"
        ) from None
    return like(model, converted)


def _read(path: Path) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            record = json.loads((file.metadata() or {})[_RECORD])
            if record["version"] > _VERSION:
                raise InputError(f"{path} was written by a later gn-plugins. Upgrade gn-plugins.")
            return record["layers"], {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError, json.JSONDecodeError):
        raise InputError(f"{path} is not a complete file from save_converted.") from None
