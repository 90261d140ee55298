import json

import pytest
import torch
from torchvision.models.resnet import BasicBlock, ResNet

import gn_plugins
from gn_plugins.layers import GroupNorm

from ..classifiers import RESNET, with_norm, write_tinted_noise
from ..easy_data import COLOURS, write_ramps, write_tiles
from ..support import DETECTOR, VIDEO_MODEL, config, final_weights, results

BN = ["MODEL.GN.NUM_GROUPS=32", "MODEL.RESNETS.NORM=BN", "MODEL.RESNETS.STEM_OUT_CHANNELS=16"]
DETECTORS = {
    "FPN": [
        *("MODEL.FPN.NORM=SyncBN", "MODEL.ROI_BOX_HEAD.NORM=BN"),
        *("MODEL.ROI_MASK_HEAD.NORM=BN", "MODEL.FPN.OUT_CHANNELS=16"),
        *("MODEL.ROI_BOX_HEAD.CONV_DIM=16", "MODEL.ROI_MASK_HEAD.CONV_DIM=16"),
    ],
    "C4": [
        *(
            "MODEL.BACKBONE.NAME=build_gn_resnet_backbone",
            "MODEL.RESNETS.OUT_FEATURES=res4",
            "MODEL.RPN.IN_FEATURES=res4",
        ),
        *(
            "MODEL.ROI_HEADS.NAME=GNRes5ROIHeads",
            "MODEL.ROI_HEADS.IN_FEATURES=res4",
            "MODEL.ANCHOR_GENERATOR.SIZES=[[32]]",
        ),
        *("MODEL.ROI_MASK_HEAD.NUM_CONV=0", "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION=8"),
    ],
}


def norms_of(run):
    return {
        type(layer)
        for layer in gn_plugins.load(run).model.modules()
        if "Norm" in type(layer).__name__ and not hasattr(layer, "norm")
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", DETECTORS)
def test_a_detector_keeps_its_ap_and_fine_tunes(kind, cli, tmp_path):
    train = write_tiles(tmp_path / "a.json", 60, 0, COLOURS)
    # On a dozen images, one box moves the AP by a tenth.
    val = write_tiles(tmp_path / "b.json", 100, 1, COLOURS)
    options = [*BN, *DETECTORS[kind]]
    options += ["MODEL.RESNETS.RES2_OUT_CHANNELS=16", "INPUT.MIN_SIZE_TRAIN=64,64"]
    options += ["SOLVER.MAX_ITER=160", "SOLVER.BASE_LR=0.004", "SOLVER.WARMUP_ITERS=5"]
    bn, gn = tmp_path / "bn", tmp_path / "gn"
    cli("train", *DETECTOR, *options, "--train", train, "--val", val, "--out", bn)
    said = cli("convert", bn, "--calibrate", train, "--out", gn)
    assert "Agreement" in said and norms_of(gn) == {GroupNorm}
    cli("eval", gn)
    for score in ("bbox", "segm"):
        assert results(gn)[score]["AP"] > 0.9 * results(bn)[score]["AP"] > 10
    cli("predict", gn, tmp_path / "b_1.png", "--out", tmp_path / "new")
    assert "already holds a run. Choose" in cli(
        "convert", bn, "--calibrate", train, "--out", gn, status=1
    )
    still = ["--train", train, "SOLVER.MAX_ITER=1", "SOLVER.BASE_LR=0"]
    cli("train", gn / "config.yaml", *still, "--out", tmp_path / "own")
    cli("train", bn / "config.yaml", "--weights", gn, *still, "--out", tmp_path / "old")
    for name in ("own", "old"):
        torch.testing.assert_close(
            final_weights(tmp_path / name), final_weights(gn), rtol=0, atol=0
        )


@pytest.mark.slow
def test_an_i3d_with_its_config(cli, tmp_path):
    videos, model = (
        write_ramps(tmp_path / "videos", 10, 0, ".mp4"),
        [*VIDEO_MODEL[1:], *BN[:2], "MODEL.RESNETS.STEM_OUT_CHANNELS=8"],
    )
    cli(
        *("train", VIDEO_MODEL[0], *model, "SOLVER.MAX_ITER=20", "TEST.PRECISE_BN.NUM_ITER=4"),
        *("TEST.PRECISE_BN.ENABLED=True", "--train", videos, "--out", tmp_path / "bn"),
    )
    (tmp_path / "loose").mkdir()
    torch.save({"model": final_weights(tmp_path / "bn")}, weights := tmp_path / "loose/i3d.pth")
    command = ["convert", weights, "--calibrate", videos, "--out", tmp_path / "gn"]
    assert "--config" in cli(*command, status=1)
    cli(*command, "--config", tmp_path / "bn/config.yaml")
    paths = sorted(videos.glob("*/*"))
    theirs, ours = (
        torch.stack(gn_plugins.load(tmp_path / name)(paths)).log() for name in ("bn", "gn")
    )
    assert (ours - theirs).square().sum() < 0.1 * (theirs - theirs.mean(0)).square().sum()
    assert norms_of(tmp_path / "gn") == {GroupNorm}


@pytest.mark.slow
def test_a_resnet_from_elsewhere_becomes_a_run_that_any_gn_config_starts_from(
    cli, scenes, tmp_path
):
    torch.manual_seed(0)
    torch.save(ResNet(BasicBlock, [2, 2, 2, 2], num_classes=5).state_dict(), tmp_path / "bn.pth")
    photos, small = (
        write_tinted_noise(tmp_path / "photos", 12),
        ["INPUT.CROP_SIZE=40", "INPUT.MIN_SIZE_TEST=40"],
    )
    cli("convert", tmp_path / "bn.pth", "--calibrate", photos, "--out", tmp_path / "gn", *small)
    cli("predict", tmp_path / "gn", photos / "red/0.png", "--out", tmp_path / "new")
    assert len(json.loads((tmp_path / "new/predictions.json").read_text())[0]["top"]) == 5
    wide = [
        "MODEL.RESNETS.STEM_OUT_CHANNELS=64",
        "MODEL.RESNETS.RES2_OUT_CHANNELS=64",
        "--weights",
        tmp_path / "gn",
    ]
    for name, model, data in (("detector", DETECTOR, scenes), ("classifier", RESNET, photos)):
        command = ["train", *model, *wide, "--train", data, "--out", tmp_path / name]
        cli(*command, "SOLVER.MAX_ITER=1")
        cli(*command, "SOLVER.MAX_ITER=2", "--resume")
        assert config(tmp_path / name / "config.yaml").MODEL.RESNETS.NORM == "WideGN"
    refused = ["train", *RESNET, *wide]
    refused += ["--train", photos, "--out", tmp_path / "typed", "MODEL.RESNETS.NORM=GN"]
    assert "Set MODEL.RESNETS.NORM WideGN" in cli(*refused, status=1)


@pytest.mark.slow
def test_a_poor_copy_is_not_written(cli, tmp_path):
    photos = write_tinted_noise(tmp_path / "photos", 4)
    cli("train", *with_norm("BN"), "SOLVER.MAX_ITER=2", "--train", photos, "--out", tmp_path / "bn")
    command = ["convert", tmp_path / "bn", "--calibrate", photos, "--out", tmp_path / "gn"]
    remedy = cli(*command, "--min-agreement", 1, status=1).partition("add: ")[2].split()
    assert not (tmp_path / "gn").exists()
    cli(*command, *remedy)
    assert "names no BN" in cli(
        "convert", tmp_path / "gn", *command[2:4], "--out", tmp_path / "again", status=1
    )
