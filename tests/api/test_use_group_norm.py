"""One call changes a detectron2 config to the paper's."""

import pytest
import torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultTrainer
from detectron2.modeling import build_model
from torch import nn

import gn_plugins
from gn_plugins.errors import InputError

from ..easy_data import COLOURS, write_tiles
from ..support import DETECTOR, SLIM, final_weights, results, script_config, zoo_config

MASK_RCNN = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"
NARROW = [*SLIM, "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS", (32, 32), "MODEL.RETINANET.NUM_CLASSES", 3]


def changed(name, *options, heads=True):
    cfg = script_config(zoo_config(name), *options)
    gn_plugins.use_group_norm(cfg, heads)
    return cfg


def normed(model):
    """The names of the convs that have GN. No other norm may be left."""
    assert not [name for name in model.state_dict() if "running_" in name]
    return [name for name, layer in model.named_modules() if isinstance(layer, nn.GroupNorm)]


def test_mask_rcnn_becomes_detectron2s_own_gn_model():
    cfg = changed(MASK_RCNN, *SLIM)
    stock = get_cfg()
    stock.merge_from_file(str(zoo_config("Misc/mask_rcnn_R_50_FPN_3x_gn.yaml")))
    stock.merge_from_list([*SLIM, "MODEL.DEVICE", "cpu"])
    ours, theirs = (
        {name: x.shape for name, x in build_model(own).state_dict().items()} for own in (cfg, stock)
    )
    assert ours == theirs and cfg.MODEL.WEIGHTS == stock.MODEL.WEIGHTS
    assert not cfg.MODEL.RESNETS.STRIDE_IN_1X1
    once = cfg.dump()
    gn_plugins.use_group_norm(cfg)
    assert cfg.dump() == once


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("COCO-InstanceSegmentation/mask_rcnn_R_50_C4_1x.yaml", ["roi_heads.res5"]),
        ("COCO-Detection/faster_rcnn_R_50_DC5_1x.yaml", ["box_head.conv4"]),
        ("Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml", ["fpn_", "box_head.2.conv4", "mask_fcn4"]),
        ("COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x.yaml", ["box_head.conv4", "keypoint_head"]),
        ("COCO-Detection/retinanet_R_50_FPN_1x.yaml", ["fpn_", "cls_subnet", "bbox_subnet"]),
        ("COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml", ["mask_fcn4", "sem_seg_head"]),
    ],
)
def test_every_part_of_other_detectors_gets_gn(name, parts):
    layers = " ".join(normed(build_model(changed(name, *NARROW))))
    assert all(part in layers for part in ["stem", *parts])


def test_without_heads_only_the_norms_that_exist_are_swapped():
    cfg = changed(MASK_RCNN, *SLIM, "MODEL.WEIGHTS", "mine.pth", heads=False)
    assert all("bottom_up" in name for name in normed(build_model(cfg)))
    assert (cfg.MODEL.WEIGHTS, cfg.MODEL.RESNETS.STRIDE_IN_1X1) == ("mine.pth", True)
    assert (cfg.MODEL.ROI_BOX_HEAD.NUM_CONV, cfg.MODEL.ROI_BOX_HEAD.NUM_FC) == (0, 2)


def test_the_gn_resnet_has_the_depth_of_the_bn_one():
    cfg = changed("COCO-Detection/faster_rcnn_R_101_FPN_3x.yaml")
    assert cfg.MODEL.WEIGHTS == "catalog://ImageNetPretrained/FAIR/R-101-GN"
    with pytest.raises(InputError, match="after add_gn_config"):
        gn_plugins.use_group_norm(get_cfg())


@pytest.mark.slow
def test_the_flag_trains_what_the_call_does(cli, scenes, tmp_path):
    options = [*SLIM, "MODEL.BACKBONE.FREEZE_AT", 0, "SOLVER.IMS_PER_BATCH", 2, "SEED", 3]
    options += ["SOLVER.MAX_ITER", 2, "SOLVER.WARMUP_ITERS", 1, "SOLVER.BASE_LR", 0.001]
    options += ["SOLVER.STEPS", (), "INPUT.MIN_SIZE_TRAIN", (64,), "DATALOADER.NUM_WORKERS", 0]
    options += ["MODEL.WEIGHTS", "", "MODEL.DEVICE", "cpu", "DATASETS.TEST", ()]
    options += ["DATASETS.TRAIN", (str(scenes),), "SOLVER.MICRO_BATCH", 2]
    cli("train", zoo_config(MASK_RCNN), "--gn", "--out", tmp_path / "flag", *options)
    trainer = gn_plugins.Trainer(changed(MASK_RCNN, *options, "OUTPUT_DIR", str(tmp_path / "call")))
    trainer.resume_or_load(resume=False)
    trainer.train()
    flag, call = (final_weights(tmp_path / name) for name in ("flag", "call"))
    assert "roi_heads.box_head.conv4.norm.weight" in flag
    torch.testing.assert_close(flag, call, rtol=0, atol=0)
    assert "give one" in cli("train", "--gn", "--train", scenes, status=1)


@pytest.mark.slow
@pytest.mark.parametrize("is_ours", [True, False], ids=["our checkpoint", "a plain state dict"])
def test_a_trained_detector_keeps_its_heads(is_ours, cli, tmp_path):
    data = write_tiles(tmp_path / "data/a.json", 12, 0, COLOURS)
    bn = ["MODEL.RESNETS.NORM", "BN", "MODEL.FPN.NORM", "", "MODEL.ROI_BOX_HEAD.NORM", ""]
    bn += [
        "MODEL.ROI_MASK_HEAD.NORM",
        "",
        "MODEL.GN.NUM_GROUPS",
        32,
        "MODEL.ROI_HEADS.NUM_CLASSES",
        2,
    ]
    given = ["--train", data, "--val", data, "--out", tmp_path / "bn"]
    cli("train", *DETECTOR, *bn, *given, "SOLVER.MAX_ITER=120", "SOLVER.BASE_LR=0.004")
    weights = tmp_path / "bn/model_final.pth"
    if not is_ours:
        weights = weights.with_name("plain.pth")
        torch.save({"model": dict(final_weights(tmp_path / "bn"))}, weights)
    names = ["DATASETS.TRAIN", (str(data),), "DATASETS.TEST", (str(data),)]
    cfg = script_config(*DETECTOR, *bn, *names, "MODEL.WEIGHTS", str(weights))
    gn_plugins.use_group_norm(cfg, heads=False)
    trainer = gn_plugins.Trainer(cfg)
    trainer.resume_or_load(resume=False)
    assert normed(trainer.model)
    after = trainer.test(trainer.cfg, trainer.model)["bbox"]["AP50"]
    assert after > 0.85 * results(tmp_path / "bn")["bbox"]["AP50"] > 20


@pytest.mark.parametrize("by_assignment", [True, False])
def test_a_shipped_config_can_be_switched_to_bn(by_assignment, cli, scenes, tmp_path):
    parts = ("RESNETS", "FPN", "ROI_BOX_HEAD", "ROI_MASK_HEAD")
    options = [word for part in parts for word in (f"MODEL.{part}.NORM", "BN")]
    if by_assignment:
        cfg = script_config(DETECTOR[0])
        for part in parts:
            cfg.MODEL[part].NORM = "BN"
        model = DefaultTrainer.build_model(cfg)
        assert not any(isinstance(layer, nn.GroupNorm) for layer in model.modules())
        cfg.MODEL.GN.NUM_GROUPS = 4
        with pytest.raises(InputError, match="NUM_GROUPS would be ignored"):
            build_model(cfg)
    else:
        given = ["--train", scenes, "--out", tmp_path, "MODEL.DEVICE=cpu", "SOLVER.MAX_ITER=1"]
        cli("train", DETECTOR[0], *options, *given)
