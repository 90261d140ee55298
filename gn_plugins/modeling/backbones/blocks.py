"""detectron2's and pytorchvideo's ResNet blocks, with each residual and ReLU done inside GN.

The 2D blocks also take the extents of their input, which must be zero outside them. So is their output.
"""

from typing import Any

from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem, BottleneckBlock
from torch import Tensor, nn
from torch.nn import functional as F

from ...ops.extents import at_stride, zero_outside


class GNStem(BasicStem):
    def forward(self, x: Tensor, extents: Tensor | None = None) -> Tensor:
        y = self.conv1(x, relu=True, extents=at_stride(extents, 2))
        # After the ReLU, the zeros outside cannot win the pooling, but the pool reaches over the edge.
        return zero_outside(
            F.max_pool2d(y, kernel_size=3, stride=2, padding=1), at_stride(extents, 4)
        )


class GNBasicBlock(BasicBlock):
    def forward(self, x: Tensor, extents: Tensor | None = None) -> Tensor:
        extents, shortcut = at_stride(extents, self.stride), self.shortcut
        y = self.conv1(x, relu=True, extents=extents)
        return self.conv2(
            y, x if shortcut is None else shortcut(x, extents=extents), True, extents=extents
        )


class GNBottleneckBlock(BottleneckBlock):
    def forward(self, x: Tensor, extents: Tensor | None = None) -> Tensor:
        after, first, shortcut = at_stride(extents, self.stride), self.conv1, self.shortcut
        y = first(x, relu=True, extents=extents if first.stride[0] == 1 else after)
        y = self.conv2(y, relu=True, extents=after)
        return self.conv3(
            y, x if shortcut is None else shortcut(x, extents=after), True, extents=after
        )


class GNStage(nn.Sequential):
    def forward(self, input: Tensor, extents: Tensor | None = None) -> Tensor:
        if extents is None:
            return super().forward(input)
        block: Any
        for block in self:
            input, extents = block(input, extents=extents), at_stride(extents, block.stride)
        return input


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
