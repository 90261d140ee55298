import sys

import pytest

from gn_plugins.config import Proposal, Rule
from gn_plugins.errors import InputError
from gn_plugins.workflows.request import check_settings

from ..support import ZOO, config, load_settings, validate

PAPER = "coco/mask_rcnn_R_50_FPN_gn_2x.yaml"
STOCK_GN = ZOO / "Misc/mask_rcnn_R_50_FPN_3x_gn.yaml"


def test_a_length_on_the_command_line_rescales_the_schedule():
    solver = config(PAPER, "SOLVER.MAX_ITER", "1800").SOLVER
    assert (solver.STEPS, solver.WARMUP_ITERS, solver.BASE_LR) == ((1200, 1600), 5, 0.02)
    assert config(PAPER, "SOLVER.MAX_ITER", "1800", "SOLVER.STEPS", "(7,)").SOLVER.STEPS == (7,)
    assert config(PAPER, "SOLVER.MAX_ITER", "1").SOLVER.STEPS == ()


def test_a_smaller_batch_follows_the_linear_rule():
    solver = config(PAPER, "SOLVER.IMS_PER_BATCH", "4").SOLVER
    assert (solver.BASE_LR, solver.MAX_ITER, solver.STEPS) == (0.005, 720_000, (480_000, 640_000))
    assert (solver.WARMUP_ITERS, solver.MICRO_BATCH) == (2000, 2)
    assert config(PAPER, "SOLVER.IMS_PER_BATCH", "4", "SOLVER.BASE_LR", "0.1").SOLVER.BASE_LR == 0.1


def test_adamws_rate_falls_linearly_and_rises_by_the_root():
    rates = [
        config("quick/i3d_gn.yaml", "SOLVER.IMS_PER_BATCH", size).SOLVER.BASE_LR
        for size in ("4", "8", "32")
    ]
    assert rates == [0.001, 0.002, 0.004]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["SOLVER.BASE_RL", "1"], "Did you mean SOLVER.BASE_LR"),
        (["max_iter", "1"], "Did you mean SOLVER.MAX_ITER"),
        (["SOLVER.MAX_ITER"], "SOLVER.MAX_ITER has no value"),
        (["SOLVER.MAX_ITER", "SEED", "1"], "SOLVER.MAX_ITER has no value"),
        (["SOLVER.MAX_ITER", "1.5"], "must be a whole number"),
        (["SOLVER.MAX_ITER", "0"], "at least 1"),
        (["SOLVER.BASE_LR", "0,01"], "must be a number"),
        (["MODEL.MASK_ON", "maybe"], "True or False"),
        (["SOLVER.STEPS", "(9, 3)"], "rising"),
        (["MODEL.BACKBONE.NAME", "resnet"], "build_gn_resnet_fpn_backbone"),
        (["MODEL.FPN.NORM", "GroupNorm"], "MODEL.FPN.NORM is 'GroupNorm'"),
        (["MODEL.GN.NUM_GROUPS", "8", "MODEL.GN.CHANNELS_PER_GROUP", "8"], "not both"),
        (["MODEL.LOAD_PROPOSALS", "True"], "precomputed proposals"),
    ],
)
def test_mistakes_name_their_cause(options, message):
    with pytest.raises(InputError, match=message):
        validate(config(PAPER, *options))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (
            STOCK_GN,
            ["MODEL.GN.NUM_GROUPS", "16"],
            "Set MODEL.BACKBONE.NAME build_gn_resnet_fpn_backbone",
        ),
        (STOCK_GN, ["MODEL.ROI_MASK_HEAD.NORM", "LN"], "Set MODEL.ROI_MASK_HEAD.NAME GNMaskHead"),
        (
            PAPER,
            ["MODEL.GN.EPS", "1e-3", "MODEL.ROI_BOX_HEAD.NAME", "FastRCNNConvFCHead"],
            "GNConvFCHead",
        ),
        (
            "coco/mask_rcnn_R_50_C4_gn_2x.yaml",
            ["MODEL.GN.NUM_GROUPS", "8", "MODEL.ROI_HEADS.NAME", "Res5ROIHeads"],
            "GNRes5",
        ),
        ("coco/mask_rcnn_R_50_C4_ln_2x.yaml", ["MODEL.GN.NUM_GROUPS", "16"], "would be ignored"),
    ],
)
def test_a_setting_that_would_be_ignored_is_an_error(name, options, message):
    settings = load_settings(name, options)
    with pytest.raises(InputError, match=message):
        check_settings(settings)


def test_values_are_taken_as_people_type_them(tmp_path):
    path = tmp_path / "mine.yaml"
    text = (
        "_BASE_: coco\\mask_rcnn_R_50_FPN_gn_2x.yaml\nOUTPUT_DIR: 2026\nTEST:\n"
        "INPUT:\n  MIN_SIZE_TRAIN: 640\n"
        'DATASETS:\n  TRAIN: ("mine")\n'
        "SOLVER:\n  BASE_LR: 1\n  WEIGHT_DECAY: 1e-3\n  MAX_ITER: 1e4\n"
    )
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    settings = load_settings(path, ["MODEL.MASK_ON=false"])
    cfg = settings.cfg
    assert (cfg.OUTPUT_DIR, cfg.INPUT.MIN_SIZE_TRAIN, cfg.DATASETS.TRAIN) == (
        "2026",
        (640,),
        ("mine",),
    )
    assert (cfg.SOLVER.BASE_LR, cfg.SOLVER.WEIGHT_DECAY, cfg.SOLVER.MAX_ITER) == (
        1.0,
        0.001,
        10_000,
    )
    assert cfg.MODEL.MASK_ON is False
    with pytest.raises(InputError, match=f"{path} sets 1.0"):
        settings.adopt(Proposal(Rule.REQUIRED, {"SOLVER.BASE_LR": 2.0}))
    required = Proposal(Rule.REQUIRED, {"MODEL.PIXEL_MEAN": [1, 2, 3]})
    assert settings.adopt(required)["MODEL.PIXEL_MEAN"] == [1, 2, 3]


def test_the_python_config_loads_without_pkg_resources(monkeypatch):
    for name in ("pkg_resources", "detectron2.model_zoo"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delattr("detectron2.model_zoo", raising=False)
    assert load_settings("lazy/mask_rcnn_R_50_FPN_gn_100ep_LSJ.py").cfg.SOLVER.MAX_ITER == 184375


def aliases(template, width, depth):
    """Returns YAML in which each of ``depth`` levels names the one before it ``width`` times."""
    lines = ["levels:", "- &a0 {x: 1}"]
    for level in range(depth):
        lines.append(f"- &a{level + 1} " + template % ", ".join([f"*a{level}"] * width))
    return "\n".join([*lines, f"MODEL: *a{depth}"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SOLVER:\n  MAX_ITER: 5\nSOLVER:\n  BASE_LR: 1\n", "line 3.*SOLVER is given twice"),
        ("SOLVER:\n\tMAX_ITER: 5\n", "line 2.*not tabs"),
        ("SOLVER:\nMAX_ITER: 5\n", "Did you mean SOLVER.MAX_ITER"),
        ("_BASE_: mine.yaml\n", "inherits from itself"),
        ("_BASE_: ../absent.yaml\n", "no config file"),
        ("", "not a config"),
        ("SEED: !!python/object/apply:eval ['1']\n", "not a valid config"),
        ("MODEL: &m\n  GN: *m\n", "nested too deeply"),
        ("SEED: 2026-13-45\n", "not a valid config: month"),
        pytest.param("SEED: " + "[" * 1000 + "]" * 1000, "nested too deeply", id="deep"),
        pytest.param(aliases("[%s]", 9, 9), "expands to more than", id="lists"),
        pytest.param(aliases("{<<: [%s]}", 9, 9), "expands to more than", id="merges"),
        pytest.param(aliases("{k: %s}", 1, 990), "config: maximum recursion", id="chain"),
    ],
)
def test_broken_files_name_their_cause(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_settings(tmp_path / "mine.yaml")
