"""Parts that others wrote, under our meta-architectures."""

from copy import deepcopy

import pytest
import torch
from detectron2 import model_zoo
from detectron2.config import get_cfg
from detectron2.layers import Conv2d, get_norm
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY, build_model
from detectron2.modeling.roi_heads import FastRCNNConvFCHead
from detectron2.projects.point_rend import add_pointrend_config
from torch import nn
from torch.nn import functional as F

from gn_plugins import modeling
from gn_plugins.config import add_gn_config, changed, flatten
from gn_plugins.engine.checkpoint import upgrade
from gn_plugins.errors import InputError

from ..support import DETECTOR, SLIM, config
from .detectors import CASCADE, FPN, R18, scenes, seeded_model, step

OWN_HEAD = "MODEL.ROI_BOX_HEAD.NAME=UsersBoxHead"
TIMM = ["MODEL.BACKBONE.NAME=build_timm_fpn_backbone", "MODEL.TIMM.NAME=mobilenetv3_small_050"]
BOTH = ["MODEL.ROI_HEADS.JITTERED_BOXES=4", "MODEL.ROI_HEADS.IOU_SCORES=True"]


@ROI_BOX_HEAD_REGISTRY.register()
class UsersBoxHead(FastRCNNConvFCHead):
    pass


def test_a_config_that_names_only_our_meta_architecture_gets_our_parts():
    cfg = get_cfg()
    add_gn_config(cfg)
    cfg.merge_from_file(model_zoo.get_config_file("Misc/mask_rcnn_R_50_FPN_3x_gn.yaml"))
    cfg.merge_from_list([*SLIM, "MODEL.DEVICE", "cpu", "MODEL.GN.NUM_GROUPS", 16])
    cfg.MODEL.META_ARCHITECTURE = "GNGeneralizedRCNN"
    model = build_model(cfg)
    assert [type(part) for part in model.children()] == [
        *(modeling.GNFPN, modeling.GNRPN, modeling.GNStandardROIHeads)
    ]
    assert {part.num_groups for part in model.modules() if isinstance(part, nn.GroupNorm)} == {16}


@pytest.mark.parametrize(
    ("setting", "groups", "eps"),
    [
        ("MODEL.GN.NUM_GROUPS=8", 8, 1e-5),
        ("MODEL.GN.CHANNELS_PER_GROUP=16", 4, 1e-5),
        ("MODEL.GN.EPS=0.1", 32, 0.1),
        ("MODEL.WEIGHT_STANDARDIZATION=True", 32, 1e-5),
    ],
)
def test_a_users_head_obeys_the_config(setting, groups, eps):
    cfg, model = seeded_model("cpu", FPN, *R18, OWN_HEAD, setting)
    layers = list(model.modules())
    modeling.regroup(model, cfg)
    assert list(model.modules()) == layers
    head = model.roi_heads.box_head.double()
    pooled = torch.randn(3, 64, 7, 7, dtype=torch.float64)
    expected = pooled
    for conv in head.conv_norm_relus:
        weight = conv.weight
        if cfg.MODEL.WEIGHT_STANDARDIZATION:
            std, mean = torch.std_mean(weight, (1, 2, 3), keepdim=True)
            weight = (weight - mean) / (std + 1e-5)
        expected = F.conv2d(expected, weight, padding=1)
        expected = F.group_norm(expected, groups, conv.norm.weight, conv.norm.bias, eps).relu()
    expected = head.fc1(expected.flatten(1)).relu()
    assert expected.any()
    torch.testing.assert_close(head(pooled), expected)


def test_in_a_backbone_only_detectron2s_convs_are_regrouped():
    backbone = nn.Sequential(Conv2d(3, 64, 1, norm=get_norm("GN", 64)), nn.GroupNorm(32, 64))
    model = nn.ModuleDict({"backbone": backbone})
    with pytest.raises(InputError, match=r"In backbone\.0\.norm, 64 .* MODEL\.GN\.NUM_GROUPS"):
        modeling.regroup(model, config(FPN, "MODEL.GN.NUM_GROUPS=5"))
    modeling.regroup(model, config(FPN, "MODEL.GN.NUM_GROUPS=8"))
    assert (backbone[0].norm.num_groups, backbone[1].num_groups) == (8, 32)


def upgraded(cfg, tensors=()):
    """The config of a run of format 3, as it is read today."""
    values = flatten(cfg)
    del values["MODEL.GN.REGROUP"], values["MODEL.TIMM.FREEZE_BN"]
    upgrade({"gn_plugins": {"version": 3}, "config": values, "model": dict.fromkeys(tensors)})
    return changed(cfg, values)


def test_a_stored_run_keeps_the_32_groups_of_a_users_head():
    options = [FPN, *SLIM, *R18, "MODEL.GN.NUM_GROUPS=8"]
    assert upgraded(config(*options)).MODEL.GN.REGROUP
    heads = build_model(upgraded(config(*options, OWN_HEAD))).roi_heads
    assert heads.box_head.conv1.norm.num_groups == 32
    assert heads.mask_head.mask_fcn1.norm.num_groups == 8


@pytest.mark.parametrize(
    ("options", "tensors", "had_effect"),
    [
        ([], [], True),
        (["MODEL.GN.IGNORE_PADDING=False", "MODEL.GN.BATCHING=together"], [], True),
        (["MODEL.GN.IGNORE_PADDING=False"], [], False),
        ([], ["backbone.bn1.num_batches_tracked"], False),
        (["MODEL.KEYPOINT_ON=True"], [], False),
        (["MODEL.RPN.CONV_DIMS=[-1,-1]"], [], False),
        ([OWN_HEAD], [], False),
        (CASCADE, [], False),
    ],
)
def test_a_stored_run_drops_the_settings_that_had_no_effect(options, tensors, had_effect):
    heads = upgraded(config(*DETECTOR, *BOTH, *options), tensors).MODEL.ROI_HEADS
    assert (4 * had_effect, had_effect) == (heads.JITTERED_BOXES, heads.IOU_SCORES)


def test_pointrend_trains_on_an_image_without_objects():
    cfg = config(FPN, *SLIM, *R18, "MODEL.GN.IGNORE_PADDING=True", "MODEL.BACKBONE.FREEZE_AT=0")
    add_pointrend_config(cfg)
    cfg.MODEL.ROI_MASK_HEAD.update(NAME="PointRendMaskHead", POOLER_TYPE="", POINT_HEAD_ON=True)
    cfg.MODEL.ROI_MASK_HEAD.FC_DIM = 16
    cfg.MODEL.POINT_HEAD.update(NUM_CLASSES=3, FC_DIM=16)
    model = build_model(cfg)
    objects, _, background = scenes(polygons=False)
    alone, _ = step(model, [objects])
    both, _ = step(model, [objects, background])
    assert both["loss_mask_point"] == alone["loss_mask_point"] / 2 > 0
    _, gradients = step(model, [background])
    assert not any(own.any() for name, own in gradients.items() if "mask_head" in name)


@pytest.mark.parametrize("options", [[], CASCADE, ["MODEL.GN.BATCHING=together"]])
def test_a_mask_head_with_sync_bn_trains_on_a_batch_without_objects(options):
    _, model = seeded_model("cpu", FPN, *R18, "MODEL.ROI_MASK_HEAD.NORM=SyncBN", *options)
    step(model, scenes())
    norm = model.roi_heads.mask_head.mask_fcn1.norm
    before = norm.running_mean.clone()
    losses, gradients = step(model, scenes()[2:])
    assert losses["loss_mask"] == 0 < losses["loss_rpn_cls"]
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    assert before.any() and norm.running_mean.equal(before)


def test_timms_pretrained_bn_is_frozen_with_its_activation(monkeypatch):
    timm = pytest.importorskip("timm")
    network = timm.create_model("mobilenetv3_small_050", features_only=True)
    for _ in range(20):  # It stands for the download, so it needs statistics of its own.
        network(torch.randn(4, 3, 32, 32))
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: deepcopy(network))
    cfg = config(*DETECTOR, *TIMM)
    images = torch.randn(2, 3, 64, 64)
    frozen, stored = (
        build_model(own).train().backbone.bottom_up.network(images)[-1]
        for own in (cfg, upgraded(cfg))
    )
    torch.testing.assert_close(stored, deepcopy(network)(images)[-1])
    expected = network.eval().double()(images.double())[-1]
    assert (frozen - expected).norm() < 1e-4 * expected.norm()
