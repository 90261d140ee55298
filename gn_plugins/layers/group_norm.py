"""The GroupNorm layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..ops import group_norm

# It chooses a kernel by looking at its input, so torch.fx must record it as one call.
torch.fx.wrap("group_norm")


class GroupNorm(nn.GroupNorm):
    """Group Normalization (Wu & He, 2018) over input (N, C, *), with ``nn.GroupNorm``'s keys.

    Give ``num_groups`` or ``channels_per_group``. One group is Layer Norm as the paper defines it,
    and one channel a group is Instance Norm.
    """

    def __init__(
        self,
        num_groups: int | None = None,
        num_channels: int | None = None,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        channels_per_group: int | None = None,
    ) -> None:
        if num_channels is None:
            raise TypeError("GroupNorm needs num_channels")
        if num_groups is None and channels_per_group is not None:
            if channels_per_group < 1 or num_channels % channels_per_group:
                raise InputError(
                    f"{num_channels} channels do not divide into groups of {channels_per_group}"
                )
            num_groups = num_channels // channels_per_group
        elif num_groups is None or channels_per_group is not None:
            raise InputError("give either a number of groups or the channels per group")
        elif num_groups < 1 or num_channels % num_groups:
            raise InputError(f"{num_channels} channels do not divide into {num_groups} groups")
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)

    def forward(
        self,
        input: Tensor,
        residual: Tensor | None = None,
        relu: bool = False,
        extents: Tensor | None = None,
        inplace: bool = False,
    ) -> Tensor:
        """Normalizes ``input``, and then adds a residual and applies a ReLU if asked to.

        Args:
            input: A tensor of shape (N, C, *).
            residual: Added after the normalization.
            relu: Whether a ReLU comes last.
            extents: Integers of shape (N, spatial dims), each sample's own size within a padded
                batch. The statistics then leave out the padding, and the output there is zero.
            inplace: Lets ``input`` be overwritten where that is faster and no gradient needs it.

        Returns:
            A tensor of ``input``'s shape.
        """
        return group_norm(
            input,
            self.num_groups,
            self.weight,
            self.bias,
            self.eps,
            residual,
            relu,
            inplace,
            extents,
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Notes the groups where torch notes a layer's version, so that the keys stay the same."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        metadata = getattr(destination, "_metadata", {}).get(prefix[:-1], {})
        metadata["gn"] = {"groups": self.num_groups, "eps": self.eps}

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        groups = metadata.get("gn", {}).get("groups", self.num_groups)
        if groups != self.num_groups and f"{prefix}weight" in state:
            raise InputError(
                f"{prefix[:-1] or 'GroupNorm'} was trained in {groups} groups, but has "
                f"{self.num_groups} here. Build the model with the same groups."
            )
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def wide_groups(channels: int) -> int:
    """Returns the most groups, up to 32, of at least 256 channels each; 1 for a narrower layer."""
    return dividing_groups(channels, min(channels // 256, 32))


def video_norm(num_groups: int = 32) -> Callable[..., GroupNorm]:
    """Returns GN as the ``norm`` argument of pytorchvideo's builders takes it.

    Args:
        num_groups: The groups of each layer. A layer whose width they do not divide gets the next
            lower number that does.
    """
    if num_groups < 1:
        raise InputError(f"num_groups must be at least 1, not {num_groups}")
    return partial(_dividing_norm, num_groups)


def _dividing_norm(most: int, num_features: int, eps: float = 1e-5, **_: float) -> GroupNorm:
    return GroupNorm(dividing_groups(num_features, most), num_features, eps)


def dividing_groups(channels: int, most: int) -> int:
    """Returns the largest divisor of ``channels`` up to ``most``, and at least 1."""
    return max((groups for groups in range(1, most + 1) if channels % groups == 0), default=1)
