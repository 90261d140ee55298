"""Mixed precision on maps that are shorter than a kernel.

On a CPU with bf16 instructions, oneDNN's own weight gradients are wrong there.
"""

import pytest
import torch
from detectron2.modeling import build_backbone
from torch import nn
from torch.nn import functional as F

from gn_plugins.layers.convs import RepeatableConv3d
from gn_plugins.modeling.convs import NormedConv2d
from gn_plugins.ops import recomputing

from ..weights.builders import CLASSIFIER, I3D, R18, config

RETINANET = "quick/retinanet_gn.yaml"


def error_of_the_weights_gradient(conv, shape):
    """As a share of the gradient in float64. The norm and the activation are left out."""
    conv.norm = conv.activation = None
    torch.manual_seed(0)
    x = torch.randn(4, conv.in_channels, *shape)
    convolve = F.conv3d if len(shape) == 3 else F.conv2d
    weight = conv.weight.double()
    exact = convolve(x.double(), weight, None, conv.stride, conv.padding, conv.dilation)
    upstream = torch.randn_like(exact)
    (expected,) = torch.autograd.grad(exact, weight, upstream)
    errors = []
    for _ in range(3):  # The fault reads memory that was not written, which may at first be zero.
        with torch.autocast("cpu", torch.bfloat16):
            y = conv(x)
        assert y.dtype == torch.bfloat16
        (found,) = torch.autograd.grad(y, conv.weight, upstream.bfloat16())
        errors.append((found - expected).norm() / expected.norm())
    return torch.stack(errors).max()


@pytest.mark.parametrize(
    ("kernel", "stride", "shape"),
    [
        ((3, 3), 2, (6, 1)),
        ((7, 7), 2, (6, 1)),
        ((3, 1, 1), 1, (2, 4, 4)),
        ((5, 7, 7), (1, 2, 2), (4, 16, 16)),
        ((5, 7, 7), 2, (4, 16, 16)),
        ((3, 3, 3), (1, 2, 1), (6, 1, 6)),
        ((3, 3, 3), (1, 1, 2), (6, 6, 1)),
    ],
)
def test_the_gradient_is_true_whichever_side_is_short(kernel, stride, shape):
    kind = RepeatableConv3d if len(kernel) == 3 else NormedConv2d
    conv = kind(32, 32, kernel, stride, [side // 2 for side in kernel])
    assert error_of_the_weights_gradient(conv, shape) < 0.01


@pytest.mark.parametrize(
    ("name", "norm", "shape"),
    [
        *((CLASSIFIER, norm, (6, 1)) for norm in ("GN", "BN", "")),
        (RETINANET, "GN", (6, 1)),
        *((I3D, norm, (2, 4, 1)) for norm in ("GN", "BN")),
    ],
)
def test_every_conv_of_a_backbone_has_true_gradients(name, norm, shape):
    settings = {"MODEL.RESNETS.NORM": norm, "MODEL.BACKBONE.FREEZE_AT": 0}
    backbone = build_backbone(config(name, settings | (R18 if name == CLASSIFIER else {})))
    for layer, conv in list(backbone.named_modules()):
        if isinstance(conv, nn.Conv2d | nn.Conv3d) and max(conv.kernel_size) > 1:
            assert error_of_the_weights_gradient(conv, shape) < 0.01, layer


def test_a_wider_map_stays_in_bf16():
    conv = NormedConv2d(32, 32, 3, 2, 1)
    x = torch.randn(2, 32, 3, 3)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(conv(x), F.conv2d(x, conv.weight, conv.bias, 2, 1))


def test_recomputation_does_not_change_a_narrow_maps_gradients():
    backbone = build_backbone(config(CLASSIFIER, R18))
    images = torch.randn(2, 3, 48, 2)

    def gradients():
        with torch.autocast("cpu", torch.bfloat16):
            loss = backbone(images)["res5"].float().sin().sum()
        return torch.autograd.grad(loss, list(backbone.parameters()))

    expected = gradients()
    with recomputing(all_convs=True):
        found = gradients()
    assert expected[0].any()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
