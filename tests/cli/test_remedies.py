"""A remedy that a message gives works when it is followed to the letter."""

import json
import re
import shlex

import pytest
import torch
from detectron2.modeling import build_model

from ..classifiers import RESNET, with_norm, write_tinted_noise
from ..support import DETECTOR, VIDEO_MODEL, config, results

STOCK_HEAD = "MODEL.ROI_BOX_HEAD.NAME=FastRCNNConvFCHead"
# The model, a setting that it is refused with, and where the remedy stands in the message.
REFUSED = [
    (DETECTOR, "MODEL.BACKBONE.FREEZE_AT=2", r"with: (.*)"),
    (with_norm("FrozenBN"), "MODEL.GN.NUM_GROUPS=32", r"with: (.*)"),
    (DETECTOR, f"{STOCK_HEAD} MODEL.ROI_BOX_HEAD.NORM=LN", r"Set (.*)\."),
    (RESNET, "INPUT.CROP.ENABLED=True", r"(\S+) would be .* Set it to (.*)\."),
    (RESNET, "INPUT.MIN_SIZE_TRAIN=[64]", r"(\S+) would be .* Set it to (.*)\."),
    (VIDEO_MODEL, "INPUT.SMALL_IMAGES=True", r"(\S+) would be .* Set it to (.*)\."),
    (
        VIDEO_MODEL,
        "MODEL.RESNETS.NORM=BN MODEL.GN.NUM_GROUPS=32 MODEL.BACKBONE.FREEZE_AT=1",
        r"use (.*), or",
    ),
]


def follow(cli, command, pattern):
    found = re.search(pattern, cli(*command, status=1))
    return cli(*command, *shlex.split(" ".join(found.groups())))


@pytest.fixture
def train(scenes, motions, tmp_path):
    def command(model, out="run"):
        data = {DETECTOR[0]: scenes, VIDEO_MODEL[0]: motions}.get(model[0])
        data = data or write_tinted_noise(tmp_path / "data", 2)
        return ["train", *model, "SOLVER.MAX_ITER=1", "--train", data, "--out", tmp_path / out]

    return command


@pytest.mark.parametrize(("model", "setting", "pattern"), REFUSED)
def test_settings(model, setting, pattern, cli, train):
    wide = ["MODEL.RESNETS.STEM_OUT_CHANNELS=32", "MODEL.RESNETS.RES2_OUT_CHANNELS=32"] * (
        "FrozenBN" in model
    )
    follow(cli, [*train(model), *wide, *setting.split()], pattern)


@pytest.mark.slow
def test_bn_weights_of_a_video_model_for_a_gn_one(cli, train, tmp_path):
    command = train(VIDEO_MODEL)
    cli(*train(VIDEO_MODEL, "bn"), "MODEL.RESNETS.NORM=BN", "MODEL.GN.NUM_GROUPS=32")
    follow(cli, [*command, "--weights", tmp_path / "bn"], r"or set (.*)\.")


@pytest.mark.slow
def test_the_convert_command_that_is_named(cli, train, tmp_path):
    cli(*train(RESNET, "bn"), "MODEL.RESNETS.NORM=BN", "MODEL.GN.NUM_GROUPS=32")
    photos, converted = write_tinted_noise(tmp_path / "photos", 4), tmp_path / "gn"
    command = ["eval", *RESNET, "--val", photos, "--out", tmp_path / "scores"]
    named = re.search(r"`gn-plugins (.*)`", cli(*command, "--weights", tmp_path / "bn", status=1))[
        1
    ]
    cli(*named.replace("DATA", str(photos)).replace("NEW_RUN", str(converted)).split())
    cli(*command, "--weights", converted)


def test_weights_of_other_groups(cli, train, tmp_path):
    torch.save({"model": build_model(config(*DETECTOR)).state_dict()}, tmp_path / "a.pth")
    follow(cli, [*train(DETECTOR), "--weights", tmp_path / "a.pth"], r"scratch with: (.*)")


def test_an_unfinished_run(cli, train, scenes, tmp_path):
    cli(*train(DETECTOR), "SOLVER.MAX_ITER=2", "SOLVER.CHECKPOINT_PERIOD=1")
    (tmp_path / "run/model_final.pth").unlink()
    follow(cli, ["eval", tmp_path / "run", "--val", scenes], r"add (--weights .*)")


def test_training_files_that_break_during_the_run(cli, train, tmp_path):
    command = [*train(RESNET), "SOLVER.MAX_ITER=6"]
    for name in ("red/0.png", "blue/0.png"):
        (tmp_path / "data" / name).write_bytes(b"broken")
    remedy = cli(*command, status=1).rpartition("or add ")[2].strip(".\n").split()
    (tmp_path / "data/red/0.png").unlink()
    cli(*command, *remedy)


def test_validation_files_that_are_then_mended(cli, train, tmp_path):
    val = write_tinted_noise(tmp_path / "val", 2, seed=1)
    whole = (val / "red/0.png").read_bytes()
    (val / "red/0.png").write_bytes(whole[:99])
    command, evaluation = (
        [*train(RESNET), "--val", val],
        ["eval", tmp_path / "run", "--out", tmp_path / "out"],
    )
    assert "also add --resume" in cli(*command, status=1)
    cli(*command, "--skip-bad", "--resume")
    assert "Fix them" in cli(*evaluation, status=1)
    (val / "red/0.png").write_bytes(whole)
    cli(*evaluation)
    assert results(tmp_path / "out")["classification"]["scored"] == 6
    assert json.loads((tmp_path / "run/results.json").read_text())["classification"]["scored"] == 5


@pytest.mark.parametrize("words", [["predict", "run", "a.png"], ["export", "run", "--format=hub"]])
def test_a_threshold_that_is_no_score_is_bad_input(words, cli, tmp_path):
    assert "from 0 to 1" in cli(*words, "--out", tmp_path, "--threshold", 50, status=1)
