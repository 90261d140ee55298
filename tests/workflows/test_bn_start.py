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
def test_a_config_keeps_its_own_groups(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "_SAMPLES", 48)
    monkeypatch.setattr("gn_plugins.weights.convert.distill._EPOCHS", 2)
    photos = write_tinted_noise(tmp_path / "photos", 6)
    cli(
        "train", *with_norm("BN"), "SOLVER.MAX_ITER=60", "--train", photos, "--out", tmp_path / "bn"
    )
    command = ["train", *RESNET, "--train", photos, "--weights", tmp_path / "bn"]

    def norm_and_bias(name, *words):
        cli(*command, "--out", tmp_path / name, *words)
        norm = config(tmp_path / name / "config.yaml").MODEL.RESNETS.NORM
        return norm, "backbone.stem.conv1.bias" in final_weights(tmp_path / name)

    groups = "MODEL.GN.NUM_GROUPS=4"
    assert norm_and_bias("own", groups, "SOLVER.MAX_ITER=1") == ("GN", False)
    assert norm_and_bias("own", groups, "SOLVER.MAX_ITER=2", "--resume") == ("GN", False)
    quick = ["MODEL.RESNETS.NORM=WideGN", "MODEL.GN.NUM_GROUPS=32", "SOLVER.MAX_ITER=1"]
    assert norm_and_bias("quick", *quick) == ("WideGN", True)


@pytest.mark.parametrize(
    ("device", "is_timed", "groups", "norm"),
    [
        ("cpu", False, 4, None),
        ("cuda", True, 4, None),
        ("cpu", True, 4, "WideGN"),
        ("cuda", False, 8, "WideGN"),
        ("cuda", False, 32, "WideGN"),
    ],
)
def test_when_the_quick_conversion_is_chosen(device, is_timed, groups, norm, tmp_path):
    torch.save(build_model(config(*with_norm("BN"))).state_dict(), tmp_path / "bn.pth")
    cfg = config(*RESNET, f"MODEL.GN.NUM_GROUPS={groups}", f"MODEL.DEVICE={device}")
    proposals = propose_conversion(cfg, read_weights(str(tmp_path / "bn.pth")), is_timed)
    assert proposals[0].values["MODEL.RESNETS.STEM_OUT_CHANNELS"] == 8
    assert proposals[-1].values.get("MODEL.RESNETS.NORM") == norm


def test_no_groups_are_refused_before_the_weights_are_read(cli, tmp_path):
    command = ["train", *RESNET, "--train", tmp_path, "--out", tmp_path / "run"]
    said = cli(*command, "--weights", "missing.pth", "MODEL.GN.NUM_GROUPS=0", status=1)
    assert "MODEL.GN.NUM_GROUPS" in said
