"""detectron2's and pytorchvideo's ResNet blocks, with each residual and ReLU done inside GN."""

from typing import Any

from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem, BottleneckBlock
from torch import Tensor, nn
from torch.nn import functional as F


class GNStem(BasicStem):
    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(self.conv1(x, relu=True), kernel_size=3, stride=2, padding=1)


class GNBasicBlock(BasicBlock):
    def forward(self, x: Tensor) -> Tensor:
        y = self.conv1(x, relu=True)
        return self.conv2(y, x if self.shortcut is None else self.shortcut(x), relu=True)


class GNBottleneckBlock(BottleneckBlock):
    def forward(self, x: Tensor) -> Tensor:
        y = self.conv2(self.conv1(x, relu=True), relu=True)
        return self.conv3(y, x if self.shortcut is None else self.shortcut(x), relu=True)


# These two take over a block's layers, because pytorchvideo's constructors reset a subclass's type.
class GNStem3d(nn.Module):
    def __init__(self, stem: Any) -> None:
        super().__init__()
        self.conv, self.norm, self.pool = stem.conv, stem.norm, stem.pool

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(self.norm(self.conv(x), None, True))


class GNResBlock3d(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.branch1_conv, self.branch1_norm, self.branch2 = (
            block.branch1_conv,
            block.branch1_norm,
            block.branch2,
        )

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x if self.branch1_conv is None else self.branch1_norm(self.branch1_conv(x))
        branch = self.branch2
        x = branch.norm_a(branch.conv_a(x), None, True)
        x = branch.norm_b(branch.conv_b(x), None, True)
        return branch.norm_c(branch.conv_c(x), shortcut, True)
