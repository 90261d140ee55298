"""How a model with GN saves memory and time: MODEL.GN.RECOMPUTE and MODEL.GN.CHANNELS_LAST."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from detectron2.config import CfgNode
from detectron2.layers import DeformConv, ModulatedDeformConv
from torch import Tensor, nn

from ..errors import require_one_of
from ..layers import GroupNorm
from ..ops import recomputing
from ..ops.backends import CHANNELS_LAST, cpu_has_bf16, has_kernels

RECOMPUTE_LEVELS = ("none", "cheap", "all")
# Below this, GN in channels_last loses more in Python than the convs gain.
_MIN_CPU_VALUES = 2**19


@dataclass(frozen=True)
class MemoryPolicy:
    """Which activations the backward pass recomputes, and whether to use channels_last."""

    recompute: str = "cheap"
    channels_last: bool = True

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "MemoryPolicy":
        settings = cfg.MODEL.GN
        require_one_of("MODEL.GN.RECOMPUTE", settings.RECOMPUTE, RECOMPUTE_LEVELS)
        return cls(settings.RECOMPUTE, settings.CHANNELS_LAST)

    def suited_to(self, model: nn.Module) -> "MemoryPolicy":
        """Returns this policy without the options that would not help ``model``."""
        # torch's GN is inaccurate or slow on channels_last, and deformable convs do not take it.
        kinds = (nn.GroupNorm, DeformConv, ModulatedDeformConv)
        ours = [isinstance(part, GroupNorm) for part in model.modules() if isinstance(part, kinds)]
        if not any(ours):
            return MemoryPolicy("none", False)
        return MemoryPolicy(self.recompute, self.channels_last and all(ours))

    def recomputing(self) -> AbstractContextManager[None]:
        """Returns the context in which to run the forward pass."""
        if self.recompute == "none" or not torch.is_grad_enabled() or torch.compiler.is_compiling():
            return nullcontext()
        return recomputing(all_convs=self.recompute == "all")

    def arrange(self, x: Tensor) -> Tensor:
        """Returns ``x`` (N, C, *) in the faster layout, which the convs and GN after it keep."""
        if self.channels_last and x.dim() in CHANNELS_LAST and _last_is_faster(x):
            return x.contiguous(memory_format=CHANNELS_LAST[x.dim()])
        return x


def _last_is_faster(x: Tensor) -> bool:
    if x.is_cuda:
        return has_kernels(x.get_device())
    if not x.is_cpu or x.numel() < _MIN_CPU_VALUES:
        return False
    if torch.is_autocast_enabled("cpu") and cpu_has_bf16():
        return True
    # With AVX2, oneDNN's weight gradients take up to five times as long in channels_last.
    return x.dim() == 4 and not torch.is_grad_enabled()
