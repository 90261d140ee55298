"""The GroupNorm layer."""

from typing import Any

from torch import Tensor, nn

from ..errors import InputError
from ..ops import group_norm


class GroupNorm(nn.GroupNorm):
    """Group Normalization (Wu & He, 2018) over input of shape (N, C, *), with ``nn.GroupNorm``'s keys.

    Give ``num_groups`` or ``channels_per_group``. One group is Layer Norm as the paper defines it,
    and one channel a group is Instance Norm.
    """

    def __init__(
        self,
        num_groups: int | None = None,
        num_channels: int | None = None,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        channels_per_group: int | None = None,
    ) -> None:
        if num_channels is None:
            raise TypeError("GroupNorm needs num_channels")
        groups = count_groups(num_channels, num_groups, channels_per_group)
        super().__init__(groups, num_channels, eps, affine, device, dtype)

    def forward(
        self,
        input: Tensor,
        residual: Tensor | None = None,
        relu: bool = False,
        extents: Tensor | None = None,
        inplace: bool = False,
    ) -> Tensor:
        """Normalizes ``input``, adds ``residual`` if it is given, and applies a ReLU if ``relu`` is set.

        ``extents``, an int tensor of shape (N, spatial dims), gives each sample's own size within a padded
        batch. The statistics then leave out the padding, and the output there is zero.
        With ``inplace``, ``input`` may be overwritten where that is faster and no gradient needs it.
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


def wide_groups(channels: int) -> int:
    """The most groups, up to 32, of at least 256 channels each. A narrower layer is one group."""
    return max(
        groups
        for groups in range(1, min(max(channels // 256, 1), 32) + 1)
        if channels % groups == 0
    )


def count_groups(channels: int, num_groups: int | None, channels_per_group: int | None) -> int:
    """The number of groups that one of the two settings asks for."""
    if num_groups is not None and channels_per_group is None:
        if num_groups < 1 or channels % num_groups:
            raise InputError(f"{channels} channels do not divide into {num_groups} groups")
        return num_groups
    if channels_per_group is not None and num_groups is None:
        if channels_per_group < 1 or channels % channels_per_group:
            raise InputError(
                f"{channels} channels do not divide into groups of {channels_per_group}"
            )
        return channels // channels_per_group
    raise InputError("give either a number of groups or the channels per group")
