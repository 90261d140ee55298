"""detectron2's convs in a form that hands their residual and ReLU to GN."""

from collections.abc import Callable
from typing import Any

from detectron2.layers import Conv2d
from torch import Tensor, nn
from torch.nn import functional as F

from ..layers import GroupNorm
from ..layers.convs import add_bias, children_within, is_cheap, rebuilt, replace_child, run_conv
from ..layers.weight_norm import standardized, unit_length
from ..ops.extents import zero_outside


class NormedConv2d(Conv2d):
    """detectron2's conv, norm and activation, with the same keys.

    Args:
        filters: Reparametrises the weight before each use, as weight standardization does.
    """

    def __init__(
        self, *args: Any, filters: Callable[[Tensor], Tensor] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.filters = filters
        self.cheap = is_cheap(self)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        relu: bool = False,
        extents: Tensor | None = None,
    ) -> Tensor:
        """Applies the conv, the norm, the residual, the ReLU and the activation, in that order.

        Args:
            x: A tensor of shape (N, C, H, W).
            residual: Has the output's shape.
            relu: Whether a ReLU follows the residual.
            extents: (N, 2), each sample's own height and width in the output, which is zero
                outside them.
        """
        weight = self.weight
        if self.filters is not None:
            weight = self.filters(weight)
        norm = self.norm
        activation = self.activation
        if isinstance(norm, GroupNorm):
            if activation is F.relu or activation is F.relu_ or isinstance(activation, nn.ReLU):
                activation = None
                relu = True
            y = run_conv(self, x, weight, may_repeat=True)
            # A hook must see the true input.
            has_hooks = norm._forward_hooks or norm._forward_pre_hooks
            y = norm(y, residual, relu, extents=extents, inplace=not has_hooks)
        else:
            y = run_conv(self, x, weight, may_repeat=False)
            if norm is not None:
                y = norm(y)
            if residual is not None:
                y = y + residual
            if relu:
                y = y.relu()
            y = zero_outside(y, extents)
        if activation is not None:
            y = activation(y)
        return y


def adopt_convs(part: nn.Module, standardize: bool) -> None:
    """Makes a NormedConv2d of each of a freshly built module's convs that needs it.

    Those are the convs that have GN, whose filters are to be reparametrised, or that have a
    stride, without which a narrow map does no harm in 2D. Convs with SyncBN are among them, since
    detectron2's refuses an empty batch that torch's SyncBN takes.

    Args:
        part: Changed in place. Its state dict keeps its keys.
        standardize: Whether convs that have a norm get weight standardization.
    """
    for parent, name, conv in children_within(part):
        if type(conv) is not Conv2d:
            continue
        norm = conv.norm
        filters = standardized if standardize and norm is not None else None
        if getattr(norm, "unit_filters", False):
            filters = unit_length
        if getattr(norm, "needs_conv_bias", False):
            add_bias(conv)
        if filters or isinstance(norm, GroupNorm | nn.SyncBatchNorm) or conv.stride != (1, 1):
            ours = rebuilt(
                conv, NormedConv2d, norm=norm, activation=conv.activation, filters=filters
            )
            replace_child(parent, name, ours)
