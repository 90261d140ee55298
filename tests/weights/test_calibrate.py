"""BN to GN conversion on tiny networks."""

import copy
import itertools
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gn_plugins.errors import InputError
from gn_plugins.layers import GroupNorm
from gn_plugins.weights.convert import convert_to_group_norm
from gn_plugins.weights.convert.balance import fit_affine
from gn_plugins.weights.convert.norms import choose_groups, copy_with_norms, make_group_norm
from gn_plugins.weights.convert.refit import sample_patches
from gn_plugins.weights.convert.teacher import Moments, Target, pick_positions


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def images(count, size=(12, 12)):
    """Noise whose colour and contrast vary between samples, which is what sets GN apart from BN."""
    flat = [1] * len(size)
    contrast = 0.8 + 0.4 * torch.rand(count, 1, *flat)
    return torch.randn(count, 3, *size) * contrast + 0.2 * torch.randn(count, 3, *flat)


def trained(model, size=(12, 12)):
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.momentum = 1.0
            nn.init.normal_(layer.weight)
            nn.init.normal_(layer.bias, std=0.5)
    with torch.no_grad():
        model.train()(images(64, size))
    return model.eval()


def plain_net(norm=nn.BatchNorm2d):
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1, bias=False), norm(32), nn.ReLU()),
        *(nn.Conv2d(32, 32, 3, padding=1, bias=False), norm(32)),
    )


def error(ours, theirs):
    """The share of the original's variance that is lost."""
    return float(((ours - theirs).square().mean() / (theirs - theirs.mean(0)).square().mean()).detach())


class Mixed(nn.Module):
    """A conv with bias, a depthwise conv, an in-place add, a BN after no conv and nested outputs."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 24, 3, padding="same"), nn.BatchNorm2d(24), nn.ReLU())
        self.branch = nn.Sequential(nn.Conv2d(24, 24, 3, padding=1, groups=24), nn.BatchNorm2d(24))
        self.last = nn.BatchNorm2d(24)

    def forward(self, x):
        x = self.stem(x)
        y = self.branch(x)
        y += x
        return {"maps": [self.last(y.relu_())]}


def test_detectron2_resnet_beats_copying_and_keeps_its_shape():
    resnet = pytest.importorskip("detectron2.modeling.backbone.resnet")
    blocks = [resnet.BottleneckBlock(width, 64, bottleneck_channels=32) for width in (32, 64)]
    model = trained(resnet.ResNet(resnet.BasicStem(3, 32), [blocks]), (32, 32))
    converted = convert_to_group_norm(model, images(48, (32, 32)).split(16), num_groups=8)

    x = images(16, (32, 32))
    copied = copy_with_norms(model, lambda _, layer: make_group_norm(layer, 8))
    wanted = model(x)["res2"]
    assert error(converted(x)["res2"], wanted) < error(copied(x)["res2"], wanted) / 2
    assert dict(converted.named_parameters()).keys() == dict(model.named_parameters()).keys()
    for name, layer in model.named_modules():
        twin = converted.get_submodule(name)
        if isinstance(layer, nn.BatchNorm2d):
            assert type(twin) is GroupNorm and twin.num_groups == 8
            assert twin.weight.abs().max() < 20 * layer.weight.abs().max()
        elif isinstance(layer, nn.Conv2d):
            torch.testing.assert_close(twin.weight.norm(), layer.weight.norm(), rtol=0.01, atol=0)


def test_mixed_layers_and_batches():
    model = trained(Mixed())
    batches = ((images(count, (size, size)), None) for count, size in [(21, 12), (1, 10), (20, 14)])
    converted = convert_to_group_norm(model, batches, num_groups=4)
    x = images(16)
    assert error(converted(x)["maps"][0], model(x)["maps"][0]) < 0.1


def test_3d():
    size = (4, 8, 8)
    model = trained(nn.Sequential(nn.Conv3d(3, 16, 3, bias=False), nn.BatchNorm3d(16)), size)
    converted = convert_to_group_norm(model, [images(40, size)], num_groups=2)
    x = images(8, size)
    assert error(converted(x), model(x)) < 0.1


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("torch.nn", "SyncBatchNorm"),
        ("torchvision.ops", "FrozenBatchNorm2d"),
        ("detectron2.layers", "FrozenBatchNorm2d"),
        ("timm.layers", "BatchNormAct2d"),
    ],
)
def test_other_batch_norm_classes(module, name):
    model = plain_net(getattr(pytest.importorskip(module), name)).eval()
    converted = convert_to_group_norm(model, [images(40)], num_groups=4)
    x = images(8)
    assert isinstance(converted[1], GroupNorm)
    assert error(converted(x), model(x)) < 0.1
    assert bool(converted(x).min() >= 0) == (name == "BatchNormAct2d")


def test_leaves_no_trace_and_repeats_exactly():
    model = trained(plain_net()).train()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images(32)), batch_size=5)
    state, rng, threads = copy.deepcopy(model.state_dict()), torch.get_rng_state(), threading.active_count()
    first, second = (convert_to_group_norm(model, loader, num_groups=8) for _ in range(2))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close(first.state_dict(), second.state_dict())
    assert model.training and first.training
    assert torch.equal(torch.get_rng_state(), rng) and threading.active_count() == threads


def test_endless_batches_are_cut_short_and_few_samples_warn():
    with pytest.warns(UserWarning, match="only 6 samples"):
        convert_to_group_norm(trained(plain_net()), itertools.repeat(images(4)), num_groups=2, max_samples=6)


@pytest.mark.parametrize(
    ("build", "batches", "message"),
    [
        (lambda: nn.Conv2d(3, 4, 1), [torch.ones(2, 3, 4, 4)], "no BatchNorm"),
        (plain_net, [], "no calibration batches"),
        (plain_net, [torch.full((2, 3, 4, 4), torch.nan)], "NaN"),
        (plain_net, [torch.ones(2, 3, 4, 4, dtype=torch.uint8)], "floating-point"),
        (lambda: nn.Sequential(*[nn.BatchNorm2d(3)] * 2), [torch.ones(2, 3, 4, 4)], "more than once"),
    ],
)
def test_bad_input(build, batches, message):
    with pytest.raises(InputError, match=message):
        convert_to_group_norm(build(), batches)


def test_group_counts():
    assert [choose_groups(channels, 32) for channels in (64, 32, 48, 24, 7, 1)] == [32, 32, 24, 12, 1, 1]


def test_patches_reproduce_the_conv():
    conv = nn.Conv3d(2, 3, (1, 3, 2), stride=(1, 2, 1), padding=(0, 1, 2), dilation=(1, 1, 2), bias=False)
    x = torch.randn(2, 2, 3, 7, 6)
    full = conv(x).flatten(2)
    expected = full[:, :, pick_positions(full.shape[2], 9, 5)].transpose(1, 2).flatten(0, 1)
    torch.testing.assert_close(sample_patches(conv, x, 9, 5) @ conv.weight.flatten(1).T, expected)


def test_affine_fit_recovers_a_true_group_norm():
    x = torch.randn(20, 6, 30, dtype=torch.float64) + torch.randn(20, 6, 1)
    gamma, beta = torch.rand(6, dtype=torch.float64) + 0.5, torch.randn(6, dtype=torch.float64)
    target = Target(Moments.of(F.group_norm(x, 2, gamma, beta)), torch.ones(6), torch.ones(6))
    fit = fit_affine(Moments.of(x), target, 2, 1e-5)
    torch.testing.assert_close((fit.gamma, fit.beta), (gamma, beta), rtol=1e-3, atol=1e-3)
