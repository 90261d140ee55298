import pytest
from detectron2.modeling import build_model

from gn_plugins.config import get_value
from gn_plugins.engine.checkpoint import read_weights
from gn_plugins.errors import InputError
from gn_plugins.weights.settings import resnet_settings

from .builders import (
    C4,
    CLASSIFIER,
    FPN,
    FROZEN_BN,
    I3D,
    R18,
    adopt_settings,
    config,
    loaded,
    save_ours,
)

NARROW = FROZEN_BN | {"MODEL.RESNETS.STEM_OUT_CHANNELS": 4, "MODEL.RESNETS.WIDTH_PER_GROUP": 4}
DETECTRON2_MEAN = [103.53, 116.28, 123.675]


@pytest.fixture
def weights_of(tmp_path):
    def build(name, settings=None):
        cfg = config(name, NARROW | (settings or {}))
        return read_weights(save_ours(tmp_path / "a.pth", cfg, build_model(cfg)))

    return build


def test_defaults_give_way_to_the_weights(weights_of, caplog):
    caplog.set_level("INFO", "gn_plugins")
    weights = weights_of(CLASSIFIER, {"MODEL.RESNETS.STRIDE_IN_1X1": True})
    cfg, explicit = loaded(FPN, ["INPUT.FORMAT", "RGB"])
    adopt_settings(cfg, weights, explicit, evaluating=False)
    assert "STRIDE_IN_1X1 True" in caplog.text
    assert cfg.MODEL.RESNETS.STRIDE_IN_1X1
    assert cfg.MODEL.PIXEL_STD == config(CLASSIFIER).MODEL.PIXEL_STD
    assert adopt_settings(cfg, weights, explicit, evaluating=False) == {}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("INPUT.FORMAT", "BGR"),
        ("MODEL.PIXEL_MEAN", str(DETECTRON2_MEAN)),
        ("MODEL.PIXEL_STD", "[1, 1, 1]"),
        ("MODEL.RESNETS.STRIDE_IN_1X1", "True"),
    ],
)
def test_a_contradicting_setting_is_an_error(weights_of, key, value):
    cfg, explicit = loaded(FPN, [key, value])
    with pytest.raises(InputError, match=f"needs {key} .*the command line sets"):
        adopt_settings(cfg, weights_of(CLASSIFIER), explicit, evaluating=False)


def test_the_stride_position_does_not_matter_without_bottlenecks(weights_of):
    cfg, explicit = loaded(CLASSIFIER, ["MODEL.RESNETS.STRIDE_IN_1X1", "True"])
    assert adopt_settings(cfg, weights_of(CLASSIFIER, R18), explicit, evaluating=True) == {}


def test_the_two_bgr_means_agree_but_evaluation_prefers_the_trained_one(weights_of):
    weights = weights_of(FPN, {"MODEL.PIXEL_MEAN": DETECTRON2_MEAN})
    cfg, _ = loaded(FPN)
    assert adopt_settings(cfg, weights, {}, evaluating=False) == {}
    assert adopt_settings(cfg, weights, {"MODEL.PIXEL_MEAN": "my.yaml"}, evaluating=True) == {}
    adopt_settings(cfg, weights, {}, evaluating=True)
    assert cfg.MODEL.PIXEL_MEAN == DETECTRON2_MEAN


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        (FPN, "MODEL.ANCHOR_GENERATOR.SIZES", [[8], [16], [32], [64], [128]]),
        (FPN, "MODEL.ROI_MASK_HEAD.POOLER_TYPE", "ROIAlignV2"),
        (C4, "MODEL.RPN.BBOX_REG_WEIGHTS", (2.0, 2.0, 1.0, 1.0)),
        (CLASSIFIER, "MODEL.RESNETS.RES5_DILATION", 2),
    ],
)
def test_head_settings_bind_evaluation_only(weights_of, name, key, value):
    weights = weights_of(name, {key: value})
    cfg, _ = loaded(name)
    assert adopt_settings(cfg, weights, {key: "my.yaml"}, evaluating=False) == {}
    with pytest.raises(InputError, match=f"needs {key} .*my.yaml sets"):
        adopt_settings(cfg, weights, {key: "my.yaml"}, evaluating=True)
    adopt_settings(cfg, weights, {}, evaluating=True)
    assert get_value(cfg, key) == value


def test_clips_follow_the_weights_unless_the_user_chose_them(weights_of):
    key = "INPUT.VIDEO.STRIDE"
    weights = weights_of(I3D, {key: 8})
    cfg, _ = loaded(I3D)
    adopt_settings(cfg, weights, {key: "my.yaml"}, evaluating=True)
    assert get_value(cfg, key) == 2
    adopt_settings(cfg, weights, {}, evaluating=True)
    assert get_value(cfg, key) == 8


@pytest.mark.parametrize(("depth", "groups"), [(18, 1), (34, 1), (50, 1), (101, 2)])
def test_the_architecture_is_read_from_the_tensors(weights_of, depth, groups):
    built = {"MODEL.RESNETS.DEPTH": depth, "MODEL.RESNETS.NUM_GROUPS": groups}
    found = resnet_settings(weights_of(CLASSIFIER, built))
    assert built.items() <= found.items()
    assert config(CLASSIFIER, NARROW | found) == config(CLASSIFIER, NARROW | built)


def test_an_unknown_depth_is_refused(weights_of):
    weights = weights_of(CLASSIFIER, {"MODEL.RESNETS.OUT_FEATURES": ["res4"]})
    with pytest.raises(InputError, match=r"\(3, 4, 6, 0\) blocks"):
        resnet_settings(weights)
