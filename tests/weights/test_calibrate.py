"""BN to GN conversion on tiny networks."""

import copy
import io
import itertools
import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gn_plugins.errors import InputError, PoorConversion
from gn_plugins.layers.group_norm import wide_groups
from gn_plugins.weights.convert import convert_to_group_norm, load_converted, save_converted
from gn_plugins.weights.convert.layer_fit import fit_affine
from gn_plugins.weights.convert.norms import (
    FixedNorm,
    copy_with_norms,
    fitting_groups,
    make_group_norm,
)
from gn_plugins.weights.convert.teacher import Moments, Target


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
    return float(
        ((ours - theirs).square().mean() / (theirs - theirs.mean(0)).square().mean()).detach()
    )


class Mixed(nn.Module):
    """A biased conv, a depthwise conv, an in-place add, a BN after no conv and nested outputs."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 24, 3, padding="same"), nn.BatchNorm2d(24), nn.ReLU()
        )
        self.branch = nn.Sequential(nn.Conv2d(24, 24, 3, padding=1, groups=24), nn.BatchNorm2d(24))
        self.last = nn.BatchNorm2d(24)

    def forward(self, x):
        x = self.stem(x)
        y = self.branch(x)
        y += x
        return {"maps": [self.last(y.relu_())]}


@pytest.mark.slow
def test_detectron2_resnet_beats_copying_and_keeps_its_shape():
    resnet = pytest.importorskip("detectron2.modeling.backbone.resnet")
    blocks = [resnet.BottleneckBlock(width, 64, bottleneck_channels=32) for width in (32, 64)]
    model = trained(resnet.ResNet(resnet.BasicStem(3, 32), [blocks]), (32, 32))
    converted = convert_to_group_norm(
        model, images(48, (32, 32)).split(16), num_groups=8, min_agreement=0
    )

    x = images(16, (32, 32))
    copied = copy_with_norms(model, lambda _, layer: make_group_norm(layer, 8))
    wanted = model(x)["res2"]
    assert error(converted(x)["res2"], wanted) < error(copied(x)["res2"], wanted) / 2
    assert dict(converted.named_parameters()).keys() == dict(model.named_parameters()).keys()
    for name, layer in model.named_modules():
        twin = converted.get_submodule(name)
        if isinstance(layer, nn.BatchNorm2d):
            assert type(twin) is nn.GroupNorm and twin.num_groups == 8
            assert twin.weight.abs().max() < 20 * layer.weight.abs().max()


def test_mixed_layers_and_batches():
    model = trained(Mixed())
    batches = ((images(count, (size, size)), None) for count, size in [(21, 12), (1, 10), (20, 14)])
    converted = convert_to_group_norm(model, batches, num_groups=4)
    x = images(16)
    assert error(converted(x)["maps"][0], model(x)["maps"][0]) < 0.1


class OwnConv(nn.Conv2d):
    def __init__(self, convolve):
        super().__init__(3, 32, 3, bias=False)
        self.convolve = convolve

    def forward(self, x):
        return self.convolve(x, self.weight, self.bias)


@pytest.mark.parametrize(
    ("convolve", "is_refitted"),
    [
        (lambda x, weight, bias: F.conv2d(F.pad(x, [0, 1, 0, 1]), weight, bias), True),
        (lambda x, weight, bias: F.conv2d(x, weight / weight.std(), bias), False),
        (lambda x, weight, _: F.conv2d(x, weight), False),
    ],
    ids=["pads", "standardizes", "ignores its bias"],
)
def test_a_conv_is_refitted_only_if_it_uses_its_parameters_as_they_are(convolve, is_refitted):
    model = trained(nn.Sequential(OwnConv(convolve), nn.BatchNorm2d(32)))
    converted = convert_to_group_norm(model, [images(48)])
    x = images(16)
    assert error(converted(x), model(x)) < 0.01
    assert (converted[0].bias is not None) == is_refitted
    assert model[0].bias is None


def test_3d():
    size = (4, 8, 8)
    model = trained(nn.Sequential(nn.Conv3d(3, 16, 3, bias=False), nn.BatchNorm3d(16)), size)
    converted = convert_to_group_norm(model, [images(48, size)], num_groups=2)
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
    converted = convert_to_group_norm(model, [images(48)], num_groups=4)
    x = images(8)
    assert isinstance(converted[1], nn.GroupNorm)
    assert error(converted(x), model(x)) < 0.1
    assert bool(converted(x).min() >= 0) == (name == "BatchNormAct2d")


class ActivatedNorm(nn.BatchNorm2d):
    """Applies a function in forward, as inplace_abn's layers do."""

    def __init__(self, channels, function):
        super().__init__(channels)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


class NormWithDropout(ActivatedNorm):
    def __init__(self, channels):
        super().__init__(channels, F.relu_)
        self.dropout = nn.Dropout(0.5)

    def forward(self, x):
        return self.dropout(super().forward(x))


class NormWithAbsoluteGamma(nn.BatchNorm2d):
    def forward(self, x):
        gamma = self.weight.abs() + self.eps
        x = F.batch_norm(x, self.running_mean, self.running_var, gamma, self.bias, self.training)
        return F.leaky_relu_(x, 0.01)


class NormWithoutEps(nn.Module):
    """Frozen BN as in DETR, where eps is a constant in forward."""

    def __init__(self, channels, constant=1e-5, names=("weight", "bias")):
        super().__init__()
        self.constant = constant
        self.names = names
        for name in (*names, "running_mean"):
            self.register_buffer(name, torch.randn(channels))
        self.register_buffer("running_var", torch.rand(channels) + 0.1)

    def forward(self, x):
        gamma, beta = (self.get_buffer(name).view(1, -1, 1, 1) for name in self.names)
        deviation = (self.running_var + self.constant).sqrt().view(1, -1, 1, 1)
        return (x - self.running_mean.view(1, -1, 1, 1)) / deviation * gamma + beta


OWN_NORMS = {
    "relu": partial(ActivatedNorm, function=F.relu),
    "relu6": partial(ActivatedNorm, function=lambda x: x.clamp(0, 6)),
    "leaky_relu": partial(ActivatedNorm, function=partial(F.leaky_relu_, negative_slope=0.2)),
    "elu": partial(ActivatedNorm, function=partial(F.elu, alpha=1.5)),
    "swish": partial(ActivatedNorm, function=lambda x: x * x.sigmoid()),
    "sigmoid": partial(ActivatedNorm, function=torch.sigmoid),
    "dropout": NormWithDropout,
    "absolute_gamma": NormWithAbsoluteGamma,
    "no_eps": NormWithoutEps,
    "large_eps": partial(NormWithoutEps, constant=0.5),
    "other_names": partial(NormWithoutEps, names=("gamma", "beta")),
}


@pytest.mark.parametrize("name", OWN_NORMS)
def test_a_layer_is_read_by_calling_it(name):
    layer = trained(plain_net(OWN_NORMS[name]))[1]
    x = 10 * torch.randn(8, 32, 5, 5)
    torch.testing.assert_close(FixedNorm(layer)(x), layer(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["leaky_relu", "dropout", "no_eps", "other_names"])
def test_a_users_own_norm_is_converted_and_saved(name, tmp_path):
    model = trained(plain_net(OWN_NORMS[name]))
    converted = convert_to_group_norm(model, [images(80)])
    x = images(16)
    assert error(converted(x), model(x)) < 0.01
    assert not any("running" in key for key in converted.state_dict())
    has_dropout = any(isinstance(layer, nn.Dropout) for layer in converted.modules())
    assert has_dropout == (name == "dropout")

    save_converted(converted, tmp_path / "gn.safetensors")
    new = plain_net(OWN_NORMS[name]).eval()
    for tensor in new.state_dict().values():
        tensor.zero_()  # A gamma of zero would hide the activation.
    with torch.inference_mode():
        assert torch.equal(load_converted(new, tmp_path / "gn.safetensors")(x), converted(x))


@pytest.mark.parametrize(
    "function",
    [torch.sin, partial(F.max_pool2d, kernel_size=2), lambda x: x - x.mean((2, 3), keepdim=True)],
    ids=["sine", "pooling", "centring"],
)
def test_a_layer_that_does_something_else_is_refused_by_name(function):
    model = trained(plain_net(partial(ActivatedNorm, function=function)))
    with pytest.raises(InputError, match="ActivatedNorm layer does more than BN"):
        convert_to_group_norm(model, [images(48)], min_agreement=0)


def test_the_agreement_is_with_the_model_that_was_given():
    # No small probe can show what this layer does to larger maps.
    norm = partial(ActivatedNorm, function=lambda x: x.relu() if x.shape[-1] > 8 else x)
    with pytest.raises(PoorConversion):
        convert_to_group_norm(trained(plain_net(norm)), [images(80)])


def test_a_saved_model_that_kept_a_frozen_bn_still_loads(tmp_path):
    converted = convert_to_group_norm(trained(plain_net()), [images(48)]).append(NormWithoutEps(32))
    save_converted(converted, tmp_path / "gn.safetensors")
    loaded = load_converted(plain_net().append(NormWithoutEps(32)), tmp_path / "gn.safetensors")
    x = images(2)
    assert torch.equal(loaded(x), converted(x))


def test_leaves_no_trace_and_repeats_exactly():
    model = trained(plain_net()).train()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images(48)), batch_size=5)
    state, rng, threads = (
        copy.deepcopy(model.state_dict()),
        torch.get_rng_state(),
        threading.active_count(),
    )
    first, second = (convert_to_group_norm(model, loader, num_groups=8) for _ in range(2))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close(first.state_dict(), second.state_dict())
    assert model.training and first.training
    assert torch.equal(torch.get_rng_state(), rng) and threading.active_count() == threads


def test_endless_batches_are_cut_short_and_few_samples_warn():
    with pytest.warns(UserWarning, match="only 4 samples"):
        convert_to_group_norm(
            trained(plain_net()), itertools.repeat(images(4)), num_groups=2, max_samples=6
        )


@pytest.mark.parametrize(
    ("build", "batches", "message"),
    [
        (lambda: nn.Conv2d(3, 4, 1), [torch.ones(2, 3, 4, 4)], "no BatchNorm"),
        (plain_net, [], "no calibration batches"),
        (plain_net, [torch.full((2, 3, 4, 4), torch.nan)], "NaN"),
        (plain_net, [torch.ones(2, 3, 4, 4, dtype=torch.uint8)], "does not run on the first batch"),
        (
            plain_net,
            [{"left": torch.ones(2, 3, 4, 4), "right": torch.ones(2, 3, 4, 4)}],
            "forward=lambda",
        ),
        (plain_net, [torch.ones(1, 3, 4, 4)], "at least two"),
    ],
)
def test_bad_input(build, batches, message):
    with pytest.raises(InputError, match=message):
        convert_to_group_norm(build(), batches)


@pytest.mark.parametrize("num_groups", [None, 4])
def test_a_model_that_overflows_is_refused(num_groups):
    model = trained(plain_net())
    model[3].weight.data[0] = torch.inf
    with pytest.raises(InputError, match="NaN or infinite values: check the weights"):
        convert_to_group_norm(model, [images(16)], num_groups=num_groups, min_agreement=0)


def test_group_counts():
    assert [fitting_groups(channels, 32) for channels in (64, 32, 48, 24, 7, 1)] == [
        32,
        32,
        24,
        12,
        1,
        1,
    ]
    assert [wide_groups(channels) for channels in (16, 511, 512, 960, 16384)] == [1, 1, 2, 3, 32]


def test_affine_fit_recovers_a_true_group_norm():
    x = torch.randn(20, 6, 30, dtype=torch.float64) + torch.randn(20, 6, 1)
    gamma, beta = torch.rand(6, dtype=torch.float64) + 0.5, torch.randn(6, dtype=torch.float64)
    target = Target(Moments.of(F.group_norm(x, 2, gamma, beta)), torch.ones(6), torch.ones(6))
    norm = nn.GroupNorm(2, 6).double().requires_grad_(False)
    fit_affine(norm, Moments.of(x), target, ridge=1e-4)
    torch.testing.assert_close((norm.weight, norm.bias), (gamma, beta), rtol=1e-3, atol=1e-3)


class Awkward(nn.Module):
    """A second argument, a layer that runs twice, and norms after a concat and a linear layer."""

    def __init__(self):
        super().__init__()
        self.stem, self.twice = (
            plain_net(),
            nn.Sequential(nn.Conv2d(32, 32, 1, bias=False), nn.BatchNorm2d(32)),
        )
        self.joined, self.vector = (
            nn.BatchNorm2d(64),
            nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)),
        )

    def forward(self, x, t):
        x = self.stem(x) + t[:, None, None, None]
        x = self.joined(torch.cat([self.twice(x), self.twice(x.relu())], dim=1))
        return x, self.vector(x.mean((2, 3)))


@pytest.fixture
def awkward():
    model = Awkward()
    with torch.no_grad():
        for _ in range(30):
            model(images(16), torch.rand(16))
    return model.eval()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pack", "forward"),
    [
        (lambda x, t: (x, t, "label"), None),
        (lambda x, t: {"x": x, "t": t, "name": ["a"] * len(x)}, None),
        (
            lambda x, t: {"pixels": x, "step": t},
            lambda model, batch: model(batch["pixels"], batch["step"]),
        ),
    ],
)
def test_any_way_of_calling_a_model(pack, forward, awkward):
    converted = convert_to_group_norm(
        awkward, (pack(images(8), torch.rand(8)) for _ in range(15)), forward=forward
    )
    x, t = images(16, (36, 36)), torch.rand(16)
    assert not any(
        isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in converted.modules()
    )
    assert error(converted(x, t)[0], awkward(x, t)[0]) < 0.01 and converted.gn_agreement > 0.99
    assert not list(converted.buffers())  # Opacus refuses them.


def test_an_image_beside_its_label_in_a_dict():
    batches = [{"label": torch.ones(48), "photo": images(48)}]
    assert convert_to_group_norm(trained(plain_net()), batches).gn_agreement > 0.99


@pytest.mark.slow
def test_the_agreement_is_measured_on_other_samples_and_has_a_floor():
    model, x = trained(plain_net()), images(80)
    x[72:] += 3 * torch.randn(8, 3, 1, 1)  # The tenth that is kept out.
    with pytest.raises(PoorConversion, match=r"leave the group count.*min_agreement=0") as refusal:
        convert_to_group_norm(model, [x], num_groups=32)
    converted = convert_to_group_norm(model, [x], num_groups=32, min_agreement=0)
    assert converted.gn_agreement == refusal.value.agreement
    converted = convert_to_group_norm(model, [x], num_groups=2, min_agreement=0)
    ours, theirs = converted(x[72:]).detach(), model(x[72:]).detach()
    lost = (ours - theirs).square().sum() / (
        theirs - theirs.mean((0, 2, 3), keepdim=True)
    ).square().sum()
    assert converted.gn_agreement == pytest.approx(1 - lost.item(), abs=1e-4) and 0.01 < lost < 1


@pytest.mark.parametrize("num_groups", [None, 4])
def test_a_step_of_sgd_changes_the_output_as_much_as_with_frozen_bn(num_groups):
    model, x = trained(plain_net()), images(8)
    converted, direction = (
        convert_to_group_norm(model, [images(80)], num_groups=num_groups),
        torch.randn(8, 32, 12, 12),
    )
    theirs, ours = (
        torch.autograd.grad((net(x) * direction).sum(), [net[0].weight, net[3].weight])
        for net in (model, converted)
    )
    assert [
        (a.norm() / b.norm()).item() for a, b in zip(ours, theirs, strict=True)
    ] == pytest.approx([1, 1], rel=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("heads_have_bn", [False, True])
def test_torchvisions_faster_rcnn(heads_have_bn):
    detection = pytest.importorskip("torchvision.models.detection")
    backbone = trained(nn.Sequential(nn.AvgPool2d(4), *plain_net()))
    backbone.out_channels = 32
    head = (
        detection.faster_rcnn.FastRCNNConvFCHead((32, 7, 7), [32], [1024], nn.BatchNorm2d)
        if heads_have_bn
        else None
    )
    anchors = detection.rpn.AnchorGenerator(((16,),), ((1.0,),))
    pool = pytest.importorskip("torchvision.ops").MultiScaleRoIAlign(["0"], 7, 1)
    model = detection.FasterRCNN(
        backbone,
        3,
        48,
        64,
        rpn_anchor_generator=anchors,
        rpn_post_nms_top_n_test=10,
        box_roi_pool=pool,
        box_head=head,
    ).eval()
    batches = [
        ([*images(1, (48, 64)), *images(1, (48, 48))], [{"boxes": torch.ones(1, 4)}] * 2)
        for _ in range(20)
    ]
    converted, x = convert_to_group_norm(model, batches), [*images(1, (48, 48))]
    assert (
        sum(isinstance(layer, nn.GroupNorm) for layer in converted.modules()) == 2 + heads_have_bn
    )
    assert converted.gn_agreement > 0.98 and len(model(x)[0]["scores"]) > 2
    torch.testing.assert_close(
        converted(x)[0]["scores"][0], model(x)[0]["scores"][0], atol=0.01, rtol=0
    )


class QuerySelector(nn.Module):
    """Returns the features at its best places in order, as RT-DETR's encoder does."""

    def __init__(self):
        super().__init__()
        self.backbone = trained(plain_net())

    def forward(self, x):
        features = self.backbone(x).flatten(2)
        best = features.sum(1, keepdim=True).mul(1000).sin().topk(20).indices
        return features.gather(2, best.expand(-1, 32, -1))


def test_a_model_that_ranks_its_features_is_compared_before_that():
    model = QuerySelector().eval()
    x = images(80)
    converted = convert_to_group_norm(model, [x])
    ours = converted.backbone(x[72:]).detach()
    theirs = model.backbone(x[72:]).detach()
    lost = (ours - theirs).square().mean() / theirs.var((0, 2, 3), correction=0).mean()
    assert 1 - converted.gn_agreement == pytest.approx(lost.item(), rel=0.01)
    assert 0 < lost < 0.01 < error(converted(x), model(x))


@pytest.mark.slow
def test_a_saved_model_comes_back_whole_and_only_into_its_own_network(awkward, tmp_path):
    converted = convert_to_group_norm(awkward, [(images(48), torch.rand(48))])
    save_converted(converted, tmp_path / "gn.safetensors")
    x, t = images(2), torch.rand(2)
    torch.testing.assert_close(
        load_converted(Awkward().eval(), tmp_path / "gn.safetensors")(x, t),
        converted(x, t),
        rtol=0,
        atol=0,
    )
    with pytest.raises(InputError, match="not converted from a model like this one"):
        load_converted(plain_net(), tmp_path / "gn.safetensors")
    (tmp_path / "cut").write_bytes((tmp_path / "gn.safetensors").read_bytes()[:-9])
    with pytest.raises(InputError, match="not a complete file"):
        load_converted(Awkward(), tmp_path / "cut")


def test_a_saved_model_keeps_a_fixed_group_count(tmp_path):
    converted = convert_to_group_norm(trained(plain_net()), [images(48)], num_groups=4)
    save_converted(converted, tmp_path / "gn.safetensors")
    loaded, x = load_converted(plain_net(), tmp_path / "gn.safetensors"), images(2)
    assert loaded.training and loaded[1].num_groups == 4 and torch.equal(loaded(x), converted(x))


def as_onnx(model, inputs):
    runtime, file = pytest.importorskip("onnxruntime"), io.BytesIO()
    pytest.importorskip("onnx")
    torch.onnx.export(model, inputs, file, input_names=["x", "t"], dynamo=False)
    session = runtime.InferenceSession(file.getvalue())
    return lambda x, t: tuple(
        map(torch.from_numpy, session.run(None, {"x": x.numpy(), "t": t.numpy()}))
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "transform",
    [
        lambda model, _: torch.fx.symbolic_trace(model),
        lambda model, _: torch.jit.script(model),
        lambda model, inputs: torch.export.export(model, inputs).module(),
        as_onnx,
    ],
    ids=["fx", "script", "export", "onnx"],
)
def test_the_copy_can_be_traced_and_exported(transform, awkward):
    awkward.stem[1] = pytest.importorskip("timm.layers").BatchNormAct2d(32).eval()
    converted, inputs = (
        convert_to_group_norm(awkward, [(images(48), torch.rand(48))]),
        (images(2), torch.rand(2)),
    )
    torch.testing.assert_close(
        transform(converted, inputs)(*inputs), converted(*inputs), atol=1e-3, rtol=1e-3
    )
