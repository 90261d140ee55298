"""Runs of 0.2.0 and before, which recorded neither their files nor the range of deep images."""

import shutil

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from gn_plugins.data.sources import read_dataset
from gn_plugins.workflows.models import build_on_cpu
from gn_plugins.workflows.request import Request, configure

from ..classifiers import RESNET, write_tinted_noise
from ..support import config, results, scores


def as_0_2_0_wrote_it(run, fingerprint):
    settings = yaml.safe_load((run / "config.yaml").read_text())
    del settings["MODEL"]["TRAINED_WEIGHTS"], settings["INPUT"]["VALUE_RANGE"]
    del settings["FORMAT_VERSION"], settings["HOOKS"]
    settings["MODEL"]["WEIGHTS"] = settings["MODEL"].pop("INITIAL_WEIGHTS")
    (run / "config.yaml").write_text(yaml.safe_dump(settings))
    checkpoint = torch.load(run / "model_final.pth")
    checkpoint["gn_plugins"]["version"] = 1
    del checkpoint["files"], checkpoint["config"]
    for part in ("gn_plugins", "trainer"):
        del checkpoint[part]["settings"]["INPUT.VALUE_RANGE"]
    checkpoint["trainer"] |= {"data": fingerprint, "best": None}
    torch.save(checkpoint, run / "model_final.pth")


@pytest.fixture
def run(cli, tmp_path):
    data = write_tinted_noise(tmp_path / "data", 4)
    for path in data.glob("*/*"):  # 12 bits, which those releases took at the full range of 16.
        Image.fromarray(np.asarray(Image.open(path))[..., 0].astype(np.uint16) * 16).save(path)
    options = [
        "SOLVER.MAX_ITER=3",
        "DATASETS.HOLD_OUT=0.5",
        "TEST.MEDIAN_EPOCHS=0",
        "INPUT.VALUE_RANGE=0,65535",
    ]
    cli("train", *RESNET, *options, "--train", data, "--out", tmp_path / "run")
    as_0_2_0_wrote_it(tmp_path / "run", read_dataset(str(data)).split(0.5)[0].fingerprint())
    return tmp_path / "run"


def test_it_scores_as_it_did_and_knows_its_training_files(cli, run, tmp_path):
    cli("eval", run, "--out", tmp_path / "again")
    assert (tmp_path / "again/predictions.json").read_text() == (
        run / "predictions.json"
    ).read_text()
    cli(
        *("eval", run, "--val", shutil.copytree(tmp_path / "data", tmp_path / "all")),
        *("--out", tmp_path / "seen"),
    )
    assert results(tmp_path / "seen")["seen_in_training"] == 6


def test_it_resumes_and_then_remembers_its_split(cli, run, tmp_path):
    cli("train", run / "config.yaml", "--resume", "SOLVER.MAX_ITER=4")
    assert config(run / "config.yaml").INPUT.VALUE_RANGE == [0, 65535]
    Image.new("RGB", (40, 40)).save(tmp_path / "data/blue/00.png")
    cli("eval", run, "--out", tmp_path / "again")
    assert scores(tmp_path / "again") == scores(run)


def test_its_held_out_part_is_not_guessed_once_the_data_has_changed(cli, run, tmp_path):
    Image.new("RGB", (40, 40)).save(tmp_path / "data/blue/00.png")
    assert "Give other data with --val" in cli("eval", run, status=1)
    cli("eval", run, "--val", write_tinted_noise(tmp_path / "other", 1, seed=1))


def test_a_backbone_that_kept_its_32_groups_keeps_them(tmp_path):
    """An R-CNN on detectron2's RetinaNet backbone took MODEL.GN only for its heads."""
    values = {
        "VERSION": 2,
        "MODEL": {
            "CATEGORY_IDS": [1],
            "BACKBONE": {"NAME": "build_retinanet_resnet_fpn_backbone"},
            "GN": {"NUM_GROUPS": 4},
        },
    }
    base = {"_BASE_": "coco/mask_rcnn_R_50_FPN_gn_2x.yaml"}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(base | values))
    model = build_on_cpu(configure(Request(str(tmp_path / "config.yaml")).sources()))
    assert model.backbone.bottom_up.stem.conv1.norm.num_groups == 32
    assert model.roi_heads.box_head.conv1.norm.num_groups == 4
