"""How a model with GN saves memory and time: MODEL.GN.RECOMPUTE and MODEL.GN.CHANNELS_LAST."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from detectron2.config import CfgNode
from detectron2.layers import DeformConv, ModulatedDeformConv
from torch import Tensor, nn

from ..errors import InputError
from ..layers import GroupNorm
from ..ops import recomputing
from ..ops.backends import cpu_has_bf16, has_kernels

RECOMPUTE_LEVELS = ("none", "cheap", "all")
# Below this, GN in channels_last loses more in Python than the convs gain.
_FEWEST_VALUES_ON_A_CPU = 2**19


@dataclass(frozen=True)
class MemoryPolicy:
    recompute: str = "cheap"
    channels_last: bool = True

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "MemoryPolicy":
        settings = cfg.MODEL.GN
        if settings.RECOMPUTE not in RECOMPUTE_LEVELS:
            raise InputError(
                f"MODEL.GN.RECOMPUTE is {settings.RECOMPUTE!r}; use one of {', '.join(RECOMPUTE_LEVELS)}."
            )
        return cls(settings.RECOMPUTE, settings.CHANNELS_LAST)

    def suited_to(self, model: nn.Module) -> "MemoryPolicy":
        """Without what would not help ``model`` or would harm it."""
        ours = [
            isinstance(module, GroupNorm) for module in model.modules() if _minds_layout(module)
        ]
        if not any(ours):
            return MemoryPolicy("none", False)
        return MemoryPolicy(self.recompute, self.channels_last and all(ours))

    def recomputing(self) -> AbstractContextManager[None]:
        if self.recompute == "none" or not torch.is_grad_enabled() or torch.compiler.is_compiling():
            return nullcontext()
        return recomputing(all_convs=self.recompute == "all")

    def arrange(self, x: Tensor) -> Tensor:
        """``x`` in the layout that is faster here. The convs and GN after it keep that layout."""
        if not (self.channels_last and x.dim() in (4, 5) and _last_is_faster(x)):
            return x
        return x.contiguous(
            memory_format=torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        )


def _minds_layout(module: nn.Module) -> bool:
    # torch's own GN is inaccurate or slow on channels_last, and deformable convs do not take it.
    return isinstance(module, nn.GroupNorm | DeformConv | ModulatedDeformConv)


def _last_is_faster(x: Tensor) -> bool:
    if x.is_cuda:
        return has_kernels(x.get_device())
    if not x.is_cpu or x.numel() < _FEWEST_VALUES_ON_A_CPU:
        return False
    if torch.is_autocast_enabled("cpu") and cpu_has_bf16():
        return True
    # With AVX2, oneDNN's weight gradients take up to five times as long in channels_last.
    return x.dim() == 4 and not torch.is_grad_enabled()
