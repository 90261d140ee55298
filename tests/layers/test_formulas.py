"""Each norm, as a config builds it, against its formula in float64: values and all gradients."""

import copy

import pytest
import torch
from detectron2.layers import Conv2d
from fvcore.nn.precise_bn import update_bn_stats
from torch import nn
from torch.nn import functional as F

from gn_plugins.layers import BatchRenorm, SubBatchNorm
from gn_plugins.layers.batch_norm import measuring_population
from gn_plugins.modeling.convs import adopt_convs
from gn_plugins.modeling.norms import norm_2d, norm_3d

from ..support import config

pytestmark = pytest.mark.usefixtures("on_device")

EPS, CHANNELS = 1e-5, 64
SHAPES = [(6, CHANNELS, 3, 5), (6, CHANNELS, 2, 3, 2)]


def configured(norm, *options):
    return config("imagenet/resnet_50_gn.yaml", "MODEL.RESNETS.NORM", norm, *options)


def build(norm, rank, *options):
    torch.manual_seed(0)
    layer = (norm_2d if rank == 4 else norm_3d)(configured(norm, *options), norm)(CHANNELS).double()
    nn.init.normal_(layer.weight)
    nn.init.normal_(layer.bias)
    return layer


def sample(shape):
    return (torch.randn(shape, dtype=torch.float64) * 2 + 1).requires_grad_()


def per_channel(values, x):
    return values.view(-1, *[1] * (x.dim() - 2))


def affine(layer, normalized):
    return normalized * per_channel(layer.weight, normalized) + per_channel(layer.bias, normalized)


def moments(x, axes):
    mean = x.mean(axes, keepdim=True)
    return mean, ((x - mean) ** 2).mean(axes, keepdim=True)


def standard(x, axes):
    mean, variance = moments(x, axes)
    return (x - mean) / (variance + EPS).sqrt()


def batch_axes(x):
    return [0, *range(2, x.dim())]


def require_equal(actual, expected, inputs, expected_inputs=None):
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(
        (actual, *torch.autograd.grad(actual, inputs, upstream)),
        (expected, *torch.autograd.grad(expected, expected_inputs or inputs, upstream)),
        rtol=1e-10,
        atol=1e-10,
    )


def require_tracked(layer, before, parts):
    means = torch.stack([part.mean(batch_axes(part)) for part in parts])
    variances = torch.stack([part.var(batch_axes(part)) for part in parts])
    torch.testing.assert_close(
        (layer.running_mean, layer.running_var),
        (
            0.9 * before.running_mean + 0.1 * means.mean(0),
            0.9 * before.running_var + 0.1 * variances.mean(0),
        ),
        rtol=1e-10,
        atol=1e-10,
    )


def require_running_statistics_in_testing(layer, x):
    mean, variance = per_channel(layer.running_mean, x), per_channel(layer.running_var, x)
    require_equal(
        layer.eval()(x),
        affine(layer, (x - mean) / (variance + EPS).sqrt()),
        [x, *layer.parameters()],
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("norm", "options", "groups"),
    [
        ("GN", [], 32),
        ("GN", ["MODEL.GN.CHANNELS_PER_GROUP", "16"], 4),
        ("LN", [], 1),
        ("IN", [], CHANNELS),
    ],
)
def test_group_layer_and_instance_norm(shape, norm, options, groups):
    layer, x = build(norm, len(shape), *options), sample(shape)
    expected = affine(layer, standard(x.view(len(x), groups, -1), [2]).view(shape))
    require_equal(layer(x), expected, [x, *layer.parameters()])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("size", [0, 1, 2, 4, 8])
def test_batch_norm(shape, size):
    layer, x = build("BN", len(shape), "MODEL.BN.BATCH", str(size)), sample(shape)
    before, parts = copy.deepcopy(layer), x.split(size or len(x))
    expected = affine(layer, torch.cat([standard(part, batch_axes(x)) for part in parts]))
    require_equal(layer(x), expected, [x, *layer.parameters()])
    require_tracked(layer, before, parts)
    require_running_statistics_in_testing(layer, x)
    assert layer.state_dict().keys() == nn.BatchNorm2d(CHANNELS).state_dict().keys()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("size", "r_max", "d_max"), [(0, 1.5, 0.5), (2, 1.5, 0.5), (4, 2.0, 0.8)])
def test_batch_renorm(shape, size, r_max, d_max):
    limits = ["MODEL.BN.RENORM_R_MAX", str(r_max), "MODEL.BN.RENORM_D_MAX", str(d_max)]
    layer, x = build("BR", len(shape), "MODEL.BN.BATCH", str(size), *limits), sample(shape)
    layer.running_mean.normal_(1, 2)
    layer.running_var.log_normal_(1.4, 1.5)
    before, parts = copy.deepcopy(layer), x.split(size or len(x))
    mu, sigma = (
        per_channel(before.running_mean, x),
        per_channel((before.running_var + EPS).sqrt(), x),
    )
    normalized = []
    for part in parts:
        mean, variance = moments(part.detach(), batch_axes(x))
        r = ((variance + EPS).sqrt() / sigma).clamp(1 / r_max, r_max)
        d = ((mean - mu) / sigma).clamp(-d_max, d_max)
        # Both are clipped at either end in some channels, and free in others.
        assert (r.min(), r.max(), d.min(), d.max()) == (1 / r_max, r_max, -d_max, d_max)
        assert min(len(r.unique()), len(d.unique())) > 10
        normalized.append(standard(part, batch_axes(x)) * r + d)
    require_equal(layer(x), affine(layer, torch.cat(normalized)), [x, *layer.parameters()])
    require_tracked(layer, before, parts)
    require_running_statistics_in_testing(layer, x)


def test_without_limits_batch_renorm_trains_on_what_it_is_tested_on():
    layer, x = BatchRenorm(CHANNELS, batch=2, r_max=1e9, d_max=1e9).double(), sample((6, CHANNELS))
    expected = layer.eval()(x)
    torch.testing.assert_close(layer.train()(x), expected)


@pytest.mark.parametrize("kind", [SubBatchNorm, BatchRenorm])
def test_channels_last_bfloat16_and_no_samples(kind):
    x = torch.randn(4, 8, 5, 5)
    expected = kind(8, batch=2)(x)
    actual = kind(8, batch=2)(x.bfloat16().contiguous(memory_format=torch.channels_last))
    torch.testing.assert_close(actual, expected.bfloat16(), rtol=0, atol=0.04)
    assert kind(8, batch=2)(x[:0]).shape == (0, 8, 5, 5)


@pytest.mark.parametrize("kind", [SubBatchNorm, BatchRenorm])
def test_precise_bn_finds_the_populations_statistics(kind):
    model = nn.Sequential(kind(3, batch=2), kind(3, batch=2)).double()
    batches = [sample((4, 3, 2, 2)).detach() + index for index in range(5)]
    # What the second layer gets from the first as training left it.
    passed_on = [copy.deepcopy(model[0])(batch) for batch in batches]
    with measuring_population(model):
        update_bn_stats(model, batches, len(batches))
    for layer, inputs in zip(model, (batches, passed_on), strict=True):
        mean, variance = moments(torch.cat(inputs), [0, 2, 3])
        torch.testing.assert_close(
            (layer.running_mean, layer.running_var), (mean.flatten(), variance.flatten())
        )


def adopted_conv(norm, *options):
    part = nn.Sequential(Conv2d(5, CHANNELS, 3, bias=False, norm=build(norm, 4))).double()
    adopt_convs(part, configured(norm, *options).MODEL.WEIGHT_STANDARDIZATION)
    return part[0], sample((2, 5, 6, 7))


def test_weight_norm_equals_torchs():
    conv, x = adopted_conv("WN")
    theirs = nn.utils.parametrizations.weight_norm(nn.Conv2d(5, CHANNELS, 3).double())
    gain, direction = (
        theirs.parametrizations.weight.original0,
        theirs.parametrizations.weight.original1,
    )
    gain.data, direction.data, theirs.bias.data = (
        conv.norm.weight.data,
        conv.weight.data,
        conv.norm.bias.data,
    )
    require_equal(
        conv(x),
        theirs(x),
        [x, conv.weight, conv.norm.weight, conv.norm.bias],
        [x, direction, gain, theirs.bias],
    )


@pytest.mark.parametrize("norm", ["GN", "BN"])
def test_weight_standardization_equals_mmdetections(norm):
    conv, x = adopted_conv(norm, "MODEL.WEIGHT_STANDARDIZATION", "True")
    centred = conv.weight - conv.weight.mean((1, 2, 3), keepdim=True)
    unbiased_deviation = (centred.square().sum((1, 2, 3), keepdim=True) / (5 * 3 * 3 - 1)).sqrt()
    y = F.conv2d(x, centred / (unbiased_deviation + 1e-5))
    normalized = (
        standard(y.view(2, 32, -1), [2]).view_as(y) if norm == "GN" else standard(y, [0, 2, 3])
    )
    require_equal(conv(x), affine(conv.norm, normalized), [x, *conv.parameters()])
