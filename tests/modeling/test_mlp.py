import math

import pytest
import torch
from detectron2.modeling import build_model
from torch import nn

from gn_plugins.errors import InputError

from ..support import VIDEO_MODEL, config, validate

FORMULAS = {
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "tanh": lambda x: 1 - 2 / (1 + (2 * x).exp()),
    "softsign": lambda x: x / (1 + x.abs()),
}


@pytest.mark.parametrize("scheme", ["standard", "normalized"])
@pytest.mark.parametrize(
    "model", [["study/mlp.yaml"], ["study/resnet.yaml"], ["study/vgg.yaml"], VIDEO_MODEL]
)
def test_weights_have_the_papers_bounds_and_variances(model, scheme):
    torch.manual_seed(0)
    built = build_model(config(*model, "MODEL.CLASSIFIER.INIT", scheme))
    layers = [
        layer for layer in built.modules() if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d)
    ]
    assert len(layers) > 5
    for layer in layers:
        outputs, inputs, *kernel = layer.weight.shape
        fan_in, fan_out = inputs * math.prod(kernel), outputs * math.prod(kernel)
        bound = math.sqrt(1 / fan_in if scheme == "standard" else 6 / (fan_in + fan_out))
        assert layer.weight.abs().max() <= bound
        # Five standard errors of a uniform sample's variance.
        spread = 5 * math.sqrt(0.8 / layer.weight.numel())
        assert layer.weight.square().mean().item() == pytest.approx(bound**2 / 3, rel=spread)
        assert layer.bias is None or not layer.bias.any()


@pytest.mark.parametrize("loss", ["log", "quadratic"])
@pytest.mark.parametrize(("activation", "depth"), [("sigmoid", 1), ("tanh", 3), ("softsign", 5)])
def test_the_net_and_its_costs_equal_their_formulas(activation, depth, loss):
    torch.manual_seed(0)
    mlp = [
        f"MODEL.MLP.ACTIVATION={activation}",
        f"MODEL.MLP.DEPTH={depth}",
        "MODEL.MLP.INPUT_SIZE=7",
    ]
    head = [
        f"MODEL.CLASSIFIER.LOSS={loss}",
        "MODEL.CLASSIFIER.NUM_CLASSES=4",
        "MODEL.CLASSIFIER.INIT=normalized",
    ]
    model = build_model(config("study/mlp.yaml", *mlp, *head))
    vectors, labels = torch.rand(5, 7) * 255, [0, 3, 1, 1, 2]
    samples = [
        {"image": vector, "label": label} for vector, label in zip(vectors, labels, strict=True)
    ]

    *hidden, last = [
        layer.weight.double() for layer in model.modules() if isinstance(layer, nn.Linear)
    ]
    x = (vectors.double() - model.pixel_mean) / model.pixel_std
    for weight in hidden:
        x = FORMULAS[activation](x @ weight.T)
    p, wanted = (x @ last.T).exp(), torch.eye(4)[labels]
    p = p / p.sum(dim=1, keepdim=True)
    expected = -(wanted * p.log()).sum() / 5 if loss == "log" else (p - wanted).square().sum() / 10
    assert len(hidden) == depth
    assert model(samples)["loss_cls"].item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(model.eval()(samples), p.float())


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("quick/mask_rcnn_gn.yaml", "MODEL.CLASSIFIER.INIT", "standard"),
        ("quick/mask_rcnn_gn.yaml", "MODEL.CLASSIFIER.LOSS", "quadratic"),
        ("quick/semantic_fpn_gn.yaml", "DATASETS.HOLD_OUT", "0.2"),
        ("quick/i3d_gn.yaml", "INPUT.SMALL_IMAGES", "True"),
        ("study/resnet.yaml", "MODEL.MLP.DEPTH", "3"),
        ("study/resnet.yaml", "INPUT.COLOR_JITTER", "0.4"),
        ("glorot/tanh.yaml", "MODEL.RESNETS.NORM", "GN"),
        ("glorot/tanh.yaml", "MODEL.MLP.ACTIVATION", "relu"),
        ("glorot/tanh.yaml", "MODEL.PIXEL_STD", "[1, 2, 3]"),
    ],
)
def test_ignored_settings_are_refused_by_name(name, key, value):
    with pytest.raises(InputError, match=key):
        validate(config(name, key, value))
