from detectron2.config import CfgNode
from torch import nn


def adopt_convs(part: nn.Module, cfg: CfgNode) -> None:
    pass
