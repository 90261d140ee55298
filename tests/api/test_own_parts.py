import json
import sys
from pathlib import Path

import pytest
import torch
from detectron2.config import LazyConfig, instantiate
from detectron2.modeling import build_model

from gn_plugins.config import SHIPPED_CONFIGS
from gn_plugins.extensions import CONFIG_KEYS, import_parts
from gn_plugins.layers import GroupNorm
from gn_plugins.modeling.batching import follows_extents

from ..easy_data import COLOURS, write_tiles
from ..support import (
    DETECTOR,
    ROOT,
    ZOO,
    config,
    final_weights,
    finish,
    load_settings,
    metrics,
    results,
    scores,
    start,
)

PARTS = ["--import", Path(__file__).with_name("point_parts.py")]
POINTS = [
    "MODEL.ROI_MASK_HEAD.NAME=PointMaskHead",
    "MODEL.ROI_HEADS.NAME=PointROIHeads",
    "MODEL.POINT_HEAD.POINTS=9",
]
LSJ = "lazy/mask_rcnn_R_50_FPN_gn_100ep_LSJ.py"
SMALL_LSJ = [
    *(
        "dataloader.train.total_batch_size=2",
        "train.max_iter=2",
        "optimizer.lr=0.001",
        "train.amp.enabled=False",
    ),
    *(
        "model.roi_heads.batch_size_per_image=4",
        "dataloader.train.num_workers=0",
        "SEED=0",
        "MODEL.DEVICE=cpu",
    ),
    *(
        "dataloader.train.mapper.augmentations.0.target_height=64",
        "dataloader.train.mapper.augmentations.0.target_width=64",
    ),
    "dataloader.train.mapper.augmentations.1.crop_size=[64,64]",
]


@pytest.fixture
def parts():
    """Other tests of this process must not find these config keys."""
    import_parts([str(PARTS[1])])
    CONFIG_KEYS[:] = [sys.modules["point_parts"].add_point_keys]
    yield
    CONFIG_KEYS.clear()


@pytest.mark.slow
@pytest.mark.usefixtures("parts")
@pytest.mark.parametrize("model", ["GNGeneralizedRCNN", "PointRCNN"])
def test_parts_like_pointrends_train_score_and_predict(model, cli, tmp_path):
    train, val, run = (
        write_tiles(tmp_path / "a.json", 16, 0, COLOURS),
        write_tiles(tmp_path / "b.json", 4, 1, COLOURS),
        tmp_path / "run",
    )
    options = [*POINTS, f"MODEL.META_ARCHITECTURE={model}"]
    options += ["SOLVER.MAX_ITER=150", "SOLVER.BASE_LR=0.006", "SOLVER.WARMUP_ITERS=5"]
    cli("train", *DETECTOR, *options, *PARTS, "--train", train, "--val", val, "--out", run)
    assert results(run)["segm"]["AP50"] > 10 and metrics(run)[0]["loss_mask_point"] > 0
    assert len(final_weights(run)["roi_heads.mask_head.fine.weight"]) == len(COLOURS)
    cli("eval", run, *PARTS, "--out", tmp_path / "again")
    assert scores(tmp_path / "again") == scores(run)
    cli("predict", run, val, *PARTS, "--out", tmp_path / "new")
    assert (tmp_path / "new/coco_results.json").read_text() == (
        run / "coco_results.json"
    ).read_text()


@pytest.mark.slow
def test_every_process_imports_them_and_a_run_never_does(tmp_path, monkeypatch):
    monkeypatch.setenv("POINT_DATA", str(write_tiles(tmp_path / "a.json", 4, 0, COLOURS)))
    options = [*POINTS, "SOLVER.MAX_ITER=2"]
    options += ["--train", "points", "--val", "points", "--num-gpus", 2]
    finish(start("train", *DETECTOR, *options, *PARTS, "--out", tmp_path / "run"))
    assert len(metrics(tmp_path / "run")) == 2
    assert "add --import" in finish(start("eval", tmp_path / "run"), status=1)[1]


@pytest.mark.parametrize(
    "setting", ["HOOKS=Absent", "INPUT.AUGMENTATIONS=absent", "MODEL.BACKBONE.NAME=absent"]
)
def test_an_unknown_name_is_refused_before_the_run_begins(setting, cli, scenes, tmp_path):
    assert "--import" in cli(
        "train", *DETECTOR, setting, "--train", scenes, "--out", tmp_path / "run", status=1
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "name",
    ["resnet10t", "mobilenetv3_small_050", "convnext_atto", "efficientnet_lite0", "pvt_v2_b0"],
)
def test_a_timm_network_gets_the_input_that_it_expects(name):
    pytest.importorskip("timm")
    options = [
        "MODEL.BACKBONE.NAME=build_timm_fpn_backbone",
        f"MODEL.TIMM.NAME={name}",
        "MODEL.TIMM.PRETRAINED=False",
    ]
    model = build_model(config(*DETECTOR, *options)).eval()
    rgb, network = (
        torch.randint(256, (3, 64, 96), dtype=torch.uint8),
        model.backbone.bottom_up.network,
    )
    mean, std = (
        torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std")
    )
    pixels = model.preprocess_image([{"image": rgb.flip(0)}]).tensor
    expected = network(((rgb / 255 - mean) / std)[None])[-1]
    torch.testing.assert_close(
        model.backbone.bottom_up(pixels)["res5"],
        expected,
        rtol=1e-3,
        atol=1e-3 * expected.abs().max().item(),
    )
    assert expected.abs().max() > 0 and model.backbone(pixels)["p2"].shape[2:] == (16, 24)


@pytest.mark.slow
def test_the_lazy_recipe_is_detectron2s_with_our_gn():
    ours, theirs = (
        LazyConfig.load(str(path))
        for path in (SHIPPED_CONFIGS / LSJ, ZOO / "new_baselines/mask_rcnn_R_50_FPN_100ep_LSJ.py")
    )
    model, stock = instantiate(ours.model), instantiate(theirs.model)
    assert {n: p.shape for n, p in model.named_parameters()} == {
        n: p.shape for n, p in stock.named_parameters()
    }
    assert sum(isinstance(layer, GroupNorm) for layer in model.modules()) == sum(
        "BatchNorm" in type(layer).__name__ for layer in stock.modules()
    )
    assert follows_extents(model.backbone)
    solver = load_settings(LSJ).cfg.SOLVER
    assert (solver.IMS_PER_BATCH, solver.BASE_LR, solver.WEIGHT_DECAY, solver.MAX_ITER) == (
        64,
        0.1,
        4e-5,
        184375,
    )


@pytest.mark.slow
def test_train_net_runs_a_python_config_and_its_run_folder_runs_no_code(cli, tmp_path):
    data, run = write_tiles(tmp_path / "a.json", 4, 0, COLOURS), tmp_path / "run"
    options = [*SMALL_LSJ, f"DATASETS.TRAIN={data}", "DATASETS.TEST=[]", f"train.output_dir={run}"]
    finish(start("--config-file", LSJ, *options, launcher=[ROOT / "tools/train_net.py"]))
    assert [line["lr"] for line in metrics(run)] == pytest.approx([0.001 * 0.067, 0.001])
    assert len(final_weights(run)["roi_heads.box_predictor.cls_score.weight"]) == len(COLOURS) + 1
    for command in (
        ["eval", run],
        ["eval", run / "model_final.pth"],
        ["train", run / "config.yaml", "--resume"],
    ):
        assert "run only when you name it" in cli(*command, status=1)
    cli("train", LSJ, *options, "train.max_iter=3", "--resume")
    assert len(metrics(run)) == 3


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("MODEL.GN.NUM_GROUPS=8", "ignored with a Python config"),
        ("optimizer.dampening=0.5", "would ignore optimizer.dampening"),
    ],
)
def test_a_python_config_refuses_what_it_would_ignore(setting, message, cli):
    assert message in cli("train", LSJ, setting, status=1)


def test_other_python_in_yaml_is_not_run(cli, tmp_path):
    code = json.dumps(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "a.yaml").write_text(f"SEED: !!python/object/apply:eval [{code}]")
    assert "Python code is not run" in cli("train", tmp_path / "a.yaml", status=1)
    assert not (tmp_path / "ran").exists()
