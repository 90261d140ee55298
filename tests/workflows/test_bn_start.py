"""Which conversion a run gets that starts from a BN ResNet."""

import pytest
import torch
from detectron2.modeling import build_model

from gn_plugins.engine.checkpoint import read_weights
from gn_plugins.weights.settings import propose_conversion
from gn_plugins.workflows import conversion

from ..classifiers import RESNET, with_norm, write_tinted_noise
from ..support import config, final_weights


@pytest.mark.slow
def test_the_usual_groups_come_from_convert(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "_SAMPLES", 48)
    monkeypatch.setattr("gn_plugins.weights.convert.distill._EPOCHS", 2)
    photos, bn = write_tinted_noise(tmp_path / "photos", 6), tmp_path / "bn"
    cli("train", *with_norm("BN"), "SOLVER.MAX_ITER=60", "--train", photos, "--out", bn)
    groups = "MODEL.GN.NUM_GROUPS=4"
    command = ["train", *RESNET, groups, "--train", photos, "SOLVER.MAX_ITER=1", "--weights"]

    def norm_and_bias(name, *words):
        cli(*command, *words, "--out", tmp_path / name)
        norm = config(tmp_path / name / "config.yaml").MODEL.RESNETS.NORM
        return norm, "backbone.stem.conv1.bias" in final_weights(tmp_path / name)

    assert norm_and_bias("quick", bn) == ("WideGN", True)
    asked = [bn, "MODEL.RESNETS.NORM=GN", "--out", tmp_path / "own"]
    assert "convert with --out FILE.pth" in cli(*command, *asked, status=1)
    file = tmp_path / "gn.pth"
    cli("convert", bn, "--calibrate", photos, "--out", file, "--min-agreement", 0, groups)
    assert norm_and_bias("own", file, "MODEL.RESNETS.NORM=GN") == ("GN", False)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_device_gets_the_same_conversion(device, tmp_path):
    torch.save(build_model(config(*with_norm("BN"))).state_dict(), tmp_path / "bn.pth")
    cfg = config(*RESNET, "MODEL.GN.NUM_GROUPS=4", f"MODEL.DEVICE={device}")
    _, shape, norm = propose_conversion(cfg, read_weights(str(tmp_path / "bn.pth")))
    assert shape.values["MODEL.RESNETS.STEM_OUT_CHANNELS"] == 8
    assert norm.values == {"MODEL.RESNETS.NORM": "WideGN"}


def test_no_groups_are_refused_before_the_weights_are_read(cli, tmp_path):
    command = ["train", *RESNET, "--train", tmp_path, "--out", tmp_path / "run"]
    said = cli(*command, "--weights", "missing.pth", "MODEL.GN.NUM_GROUPS=0", status=1)
    assert "MODEL.GN.NUM_GROUPS" in said
