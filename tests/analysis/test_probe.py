"""The probe's figures against float64 computations by hand, and its findings on planted faults."""

import json

import numpy as np
import pytest
import torch
from detectron2.modeling import build_model
from torch import nn
from torch.nn import functional as F

from gn_plugins.analysis.distribution import PERCENTILES, Distribution
from gn_plugins.analysis.probe import probe

from ..support import DETECTOR, SLIM, VIDEO_MODEL, config, detection_sample
from .perceptron import Perceptron, labelled


def assert_describes(summary, values):
    values = values.detach().double().numpy().ravel()
    near = {"abs": 2e-4 * values.std()}
    assert summary["mean"] == pytest.approx(values.mean(), **near)
    assert summary["std"] == pytest.approx(values.std(), **near)
    if sum(summary["histogram"]["counts"]) == len(values):  # Otherwise they are of a sample.
        expected = np.percentile(values, PERCENTILES)
        assert list(summary["percentiles"].values()) == pytest.approx(expected, **near)


def test_every_figure_of_a_perceptron_equals_its_float64_formula():
    model, samples = Perceptron(nn.Tanh, bound=4), labelled(30, 24)
    found = probe(model, [samples[:7], samples[7:]])
    model.double()
    x, steps = torch.stack([sample["image"] for sample in samples]).double(), []
    for linear, _ in model.layers:
        before = linear(x)
        before.retain_grad()
        steps.append((linear, x, before, x := before.tanh()))
    loss = F.cross_entropy(model.linear(x), torch.tensor([sample["label"] for sample in samples]))
    loss.backward()

    assert list(found["layers"]) == ["layers.0.0", "layers.1.0", "layers.2.0", "linear"]
    assert (found["examples"], found["loss"]) == (30, pytest.approx(loss.item(), 1e-5))
    for layer, (linear, inputs, before, after) in zip(
        found["layers"].values(), steps, strict=False
    ):
        assert sum(layer["activation"]["histogram"]["counts"]) == 30 * 24
        assert_describes(layer["activation"], after)
        assert_describes(layer["pre_activation"], before)
        assert_describes(layer["gradient"], before.grad * 30)
        assert_describes(layer["weight_gradient"], linear.weight.grad)
        assert (
            0.1
            < layer["saturated"]
            == pytest.approx((after.abs() > 0.8).double().mean().item(), 1e-5)
        )
        jacobians = [torch.func.jacrev(nn.Sequential(linear, nn.Tanh()))(row) for row in inputs[:2]]
        expected = torch.linalg.svdvals(torch.stack(jacobians)).mean().item()
        assert layer["jacobian"] == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize(("bound", "published"), [(3**0.5, 0.8), (1, 0.5)])
def test_jacobians_of_wide_tanh_layers_are_glorot_and_bengios(bound, published):
    found = probe(Perceptron(nn.Tanh, 1000, 1, bound), [labelled(4, 1000, scale=0.3)])
    assert found["layers"]["layers.0.0"]["jacobian"] == pytest.approx(published, abs=0.03)


def test_a_long_stream_is_sampled_evenly_whatever_its_pieces():
    generator = torch.Generator().manual_seed(0)
    pieces = [
        torch.randn(900_000, generator=generator) + 100,
        *torch.randn(100, 1000, generator=generator),
    ]
    for order in (pieces, pieces[::-1]):
        distribution = Distribution()
        for piece in order:
            distribution.add(piece)
        summary, values = distribution.summary(), torch.cat(pieces)
        assert_describes(summary, values)
        assert sum(summary["histogram"]["counts"]) < 40_000
        for percent, value in summary["percentiles"].items():
            assert 100 * (values < value).double().mean() == pytest.approx(int(percent), abs=1)


@pytest.mark.parametrize("value", [0.0, 1e-30, 7.0, -3e38])
def test_a_constant_has_a_histogram(value):
    distribution = Distribution()
    distribution.add(torch.full((5,), value))
    summary = distribution.summary()
    assert summary["mean"] == pytest.approx(value, 1e-5) and summary["std"] == 0
    assert (np.diff(summary["histogram"]["edges"]) > 0).all()


def resnet(*options):
    torch.manual_seed(0)
    sizes = ("MODEL.RESNETS.STEM_OUT_CHANNELS", "8", "MODEL.RESNETS.RES2_OUT_CHANNELS", "16")
    slim = (*sizes, "MODEL.RESNETS.WIDTH_PER_GROUP", "8", "MODEL.GN.NUM_GROUPS", "2")
    return build_model(config("imagenet/resnet_50_gn.yaml", *slim, *options))


PHOTOS = labelled(4, 3, 64, 64, scale=60)


@pytest.mark.parametrize("norm", ["GN", "BN", ""])
def test_a_residual_block_equals_its_float64_formula(norm):
    default_groups = [] if norm == "GN" else ["MODEL.GN.NUM_GROUPS", "32"]
    model = resnet(
        "MODEL.RESNETS.NORM", norm, "MODEL.RESNETS.ZERO_LAST_GAMMA", "False", *default_groups
    )
    found = probe(model, [PHOTOS])["layers"]

    def layer(conv, x):
        y = F.conv2d(x, conv.weight.double(), None, conv.stride, conv.padding)
        if norm == "BN":
            return y, F.batch_norm(y, None, None, training=True)
        return y, F.group_norm(y, 2) if norm else y

    block = model.backbone.res2[0]
    x = model.normalize(torch.stack([sample["image"] for sample in PHOTOS])).double()
    x = F.max_pool2d(layer(model.backbone.stem.conv1, x)[1].relu(), 3, 2, 1)
    first, normed = layer(block.conv1, x)
    last, branch = layer(block.conv3, layer(block.conv2, normed.relu())[1].relu())
    shortcut = layer(block.shortcut, x)[1]
    assert_describes(found["backbone.res2.0.conv1"]["pre_activation"], first)
    assert_describes(found["backbone.res2.0.conv1"]["activation"], normed.relu())
    assert_describes(found["backbone.res2.0.shortcut"]["activation"], shortcut)
    assert_describes(found["backbone.res2.0.conv3"]["pre_activation"], last)
    assert_describes(found["backbone.res2.0.conv3"]["activation"], (branch + shortcut).relu())

    model(PHOTOS)["loss_cls"].backward()
    assert_describes(found["backbone.res2.0.conv1"]["weight_gradient"], block.conv1.weight.grad)


STOCK = [
    *(
        "MODEL.META_ARCHITECTURE",
        "GeneralizedRCNN",
        "MODEL.BACKBONE.NAME",
        "build_resnet_fpn_backbone",
    ),
    *("MODEL.ROI_BOX_HEAD.NAME", "FastRCNNConvFCHead"),
    *("MODEL.ROI_MASK_HEAD.NAME", "MaskRCNNConvUpsampleHead"),
]
SLIM_VGG = ["INPUT.CROP_SIZE", "64", "MODEL.VGG.WIDTH", "32", "MODEL.VGG.FC_DIM", "64"]
MODELS = {
    "fpn": DETECTOR,
    "stock": ["coco/mask_rcnn_R_50_FPN_gn_2x.yaml", *SLIM, *STOCK],
    "c4": ["coco/mask_rcnn_R_50_C4_gn_2x.yaml", *SLIM],
    "vgg": ["imagenet/vgg_16_gn.yaml", *SLIM_VGG],
    "vgg without a norm": ["imagenet/vgg_16_none.yaml", *SLIM_VGG],
    "resnet with WN": ["imagenet/resnet_50_wn.yaml", *SLIM[:6]],
    "resnet with BR": ["imagenet/resnet_50_br_batch4.yaml", *SLIM[:6]],
    "resnet with WS": ["imagenet/resnet_50_gn_ws.yaml", *SLIM[:6]],
    "i3d": VIDEO_MODEL,
    "i3d with BN": [*VIDEO_MODEL, "MODEL.RESNETS.NORM", "BN", "MODEL.GN.NUM_GROUPS", "32"],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_layer_of_a_healthy_model_is_seen_and_none_is_blamed(name):
    torch.manual_seed(0)
    model = build_model(config(*MODELS[name]))
    inputs = {"i3d": labelled(2, 3, 8, 64, 64, scale=60), "vgg": PHOTOS, "resnet": PHOTOS}
    samples = inputs.get(name.split()[0], [detection_sample(64, 64)])
    before, generator = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    found = probe(model, [samples])

    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator) and all(
        p.grad is None for p in model.parameters()
    )
    layers = found["layers"]
    assert {f"{name}.weight" for name in layers} == {k for k, v in before.items() if v.dim() > 1}
    assert found["findings"] == {}
    rectified = ("conv1", "conv2", "conv3", "conv_a", "conv_b", "conv_c", "deconv", ".conv")
    rectified += ("fc1", "fc6", "fc7", "_1", "_2", "_3")
    for name, layer in layers.items():
        assert ("weight_gradient" in layer) == (layer.get("exempt") != "frozen") or "fpn" in name
        assert layer["pre_activation"]["histogram"]["edges"][0] < 0
        if name.endswith(rectified) or "shortcut" in name or "branch1" in name:
            assert (layer["activation"]["histogram"]["edges"][0] == 0) == name.endswith(
                rectified
            ), name


def test_a_zero_last_gamma_is_no_fault():
    found = probe(resnet(), [PHOTOS])
    layer = found["layers"]["backbone.res3.1.conv2"]
    assert (layer["weight_gradient"]["std"], layer["exempt"], found["findings"]) == (
        0,
        "zero gamma",
        {},
    )


def test_a_dead_layer_is_named_with_those_it_starves():
    model = resnet("MODEL.RESNETS.ZERO_LAST_GAMMA", "False")
    nn.init.constant_(model.backbone.res3[1].conv2.norm.bias, -50)
    assert probe(model, [PHOTOS])["findings"] == {
        "dead": ["backbone.res3.1.conv2"],
        "no gradient": [f"backbone.res3.1.conv{number}" for number in (1, 2, 3)],
    }


def test_a_saturated_layer_and_a_vanishing_gradient_are_named():
    model, batches = Perceptron(nn.Sigmoid), [labelled(30, 24)]
    assert probe(model, batches)["findings"] == {}
    nn.init.constant_(model.layers[2][0].bias, -4)
    assert probe(model, batches)["findings"] == {"saturated": ["layers.2.0"]}
    starved = probe(Perceptron(nn.Sigmoid, depth=9), batches)["findings"]["no gradient"]
    assert "layers.0.0" in starved and "layers.8.0" not in starved


def test_the_first_layer_that_is_not_finite_is_named():
    model = build_model(config(*DETECTOR))
    model.backbone.bottom_up.res4[0].conv2.weight.data[0] = torch.inf
    found = probe(model, [[detection_sample(64, 64)]])
    assert found["findings"]["not finite"][0] == "backbone.bottom_up.res4.0.conv2"
    assert json.loads(json.dumps(found, allow_nan=False))["loss"] is None
