"""A copy of a model in torch's plainest ops."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from ..modeling.convs import NormedConv2d
from ..modeling.memory_policy import MemoryPolicy


class PlainGroupNorm(nn.Module):
    """In ONNX this becomes an instance norm over the groups, which ran faster than means or pooling did."""

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.groups, self.eps, self.weight, self.bias = (
            norm.num_groups,
            norm.eps,
            norm.weight,
            norm.bias,
        )

    def forward(self, x: Tensor, residual: Tensor | None = None, relu: bool = False) -> Tensor:
        y = torch.group_norm(x.contiguous(), self.groups, self.weight, self.bias, self.eps)
        y = y if residual is None else y + residual
        return y.relu() if relu else y


def with_folded_filters(model: nn.Module) -> nn.Module:
    """A copy on the CPU, whose convs hold their standardized filters."""
    model = deepcopy(model).cpu().eval().requires_grad_(False)
    for conv in model.modules():
        if isinstance(conv, NormedConv2d) and conv.filters is not None:
            conv.weight.copy_(conv.filters(conv.weight))
            conv.filters = None
    return model


def traceable(model: nn.Module) -> nn.Module:
    model = with_folded_filters(model)
    for parent in list(model.modules()):
        if hasattr(parent, "memory_policy"):
            vars(parent)["memory_policy"] = MemoryPolicy("none", channels_last=False)
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.GroupNorm):
                setattr(parent, name, PlainGroupNorm(child))
    return model.eval()
