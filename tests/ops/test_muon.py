"""Muon's step against a singular value decomposition in float64, and against torch's AdamW."""

from copy import deepcopy

import pytest
import torch
from detectron2.modeling import build_model
from torch import nn

from gn_plugins import build_optimizer
from gn_plugins.ops.muon import hidden_weights

from ..support import SLIM, config

MUON = ["SOLVER.OPTIMIZER=Muon", "SOLVER.BASE_LR=0.01", "SOLVER.WEIGHT_DECAY=0.5"]
FPN = "coco/mask_rcnn_R_50_FPN_gn_2x.yaml"


def evened_out(momentum):
    """Jordan's polynomial on the singular values of each 32 filters."""
    blocks = momentum.double().flatten(1).unflatten(0, (-1, 32))
    left, values, right = torch.linalg.svd(blocks, full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    assert values.min() > 0.6 and values.max() < 1.25
    rms_of_one = max(blocks.shape[1:]) ** 0.5
    return (rms_of_one * left * values[:, None] @ right).view_as(momentum)


@pytest.mark.parametrize("size", [1e-6, 1.0, 1e4])
def test_hidden_layers_take_muons_step_and_the_rest_adamws(size, device):
    torch.manual_seed(0)
    layers = [nn.Conv2d(16, 64, 3), nn.Linear(8, 32), nn.GroupNorm(1, 32), nn.Linear(32, 5)]
    model = nn.Sequential(*layers).to(device)
    twin = deepcopy(model)
    muon = build_optimizer(config(FPN, *MUON), model)
    adamw = build_optimizer(config(FPN, *MUON[1:], "SOLVER.OPTIMIZER=AdamW"), twin)
    expected = {
        name: twin.get_parameter(name).detach().double() for name in ("0.weight", "1.weight")
    }
    momenta = dict.fromkeys(expected, 0)
    for _ in range(3):
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            ours.grad = size * torch.randn_like(ours)
            theirs.grad = ours.grad.clone()
        muon.step()
        adamw.step()
        for name, weight in expected.items():
            momenta[name] = 0.9 * momenta[name] + model.get_parameter(name).grad
            expected[name] = weight * (1 - 0.01 * 0.5) - 0.01 * 0.2 * evened_out(momenta[name])
    for name, ours in model.named_parameters():
        wanted = expected.get(name, twin.get_parameter(name))
        torch.testing.assert_close(ours, wanted.float(), rtol=0, atol=2e-6)


@pytest.mark.parametrize("gradient", [torch.zeros, torch.ones])
def test_a_momentum_of_low_rank_gives_a_step_of_ordinary_size(gradient):
    layer = nn.Linear(4608, 32, bias=False)
    before = layer.weight.detach().clone()
    layer.weight.grad = gradient(32, 4608) * torch.rand(32, 1)
    build_optimizer(config(FPN, *MUON[:2], "SOLVER.WEIGHT_DECAY=0.0"), layer).step()
    rms = (layer.weight - before).square().mean().sqrt().item() / (0.01 * 0.2)
    # One direction of 32, or none.
    assert rms == pytest.approx(0.7 / 32**0.5 if layer.weight.grad.any() else 0, rel=0.05)


def test_output_layers_stay_with_adamw_whatever_the_number_of_classes():
    anchors = ["MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS", "[[1, 2, 3, 4, 5, 6, 7, 8]]"]
    options = [*SLIM[:14], "MODEL.ROI_HEADS.NUM_CLASSES=32", "MODEL.DEVICE=cpu", *anchors]
    model = build_model(config(FPN, *options))
    hidden = hidden_weights(model)
    others = [name for name, p in model.named_parameters() if p.dim() > 1 and p not in hidden]
    assert [name.split(".")[-2] for name in others] == [
        *("objectness_logits", "anchor_deltas", "cls_score", "bbox_pred", "predictor")
    ]


def test_an_overflow_skips_the_step_and_the_next_is_unscaled(device):
    torch.manual_seed(0)
    layer = nn.Linear(64, 32, bias=False, device=device)
    before = layer.weight.detach().clone()
    gradient = torch.randn_like(before)
    muon = build_optimizer(config(FPN, *MUON), layer)
    scaler = torch.amp.GradScaler(device)
    for factor in (torch.inf, 1):
        assert layer.weight.equal(before)
        muon.zero_grad()
        scaler.scale((layer.weight * gradient).sum() * factor).backward()
        scaler.step(muon)
        scaler.update()
    expected = before * (1 - 0.01 * 0.5) - 0.01 * 0.2 * evened_out(gradient)
    torch.testing.assert_close(layer.weight, expected.float(), rtol=0, atol=2e-6)


def test_a_state_that_an_own_trainer_saved_under_format_3_resumes():
    torch.manual_seed(0)
    layer = nn.Linear(64, 32, bias=False)
    before = layer.weight.detach().clone()
    muon = build_optimizer(config(FPN, *MUON), layer)
    saved = muon.state_dict()
    del saved["param_groups"][0]["muon"]
    saved["param_groups"][0]["eps"] = torch.inf
    muon.load_state_dict(saved)
    layer.weight.grad = torch.randn_like(before)
    muon.step()
    expected = before * (1 - 0.01 * 0.5) - 0.01 * 0.2 * evened_out(layer.weight.grad)
    torch.testing.assert_close(layer.weight, expected.float(), rtol=0, atol=2e-6)
