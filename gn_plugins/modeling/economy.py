"""How a whole model saves memory and time."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from detectron2.config import CfgNode
from torch import Tensor, nn


@dataclass(frozen=True)
class Economy:
    @classmethod
    def from_config(cls, cfg: CfgNode) -> "Economy":
        return cls()

    def suited_to(self, model: nn.Module) -> "Economy":
        return self

    def recomputing(self) -> AbstractContextManager[None]:
        return nullcontext()

    def arrange(self, x: Tensor) -> Tensor:
        return x
