import re
from pathlib import Path

import pytest
import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from detectron2.solver import build_optimizer
from detectron2.utils.events import EventStorage

from gn_plugins import add_gn_config
from gn_plugins.config import SHIPPED_CONFIGS, flatten
from gn_plugins.modeling.builders import with_our_builders
from gn_plugins.modeling.norm_settings import backbone_norm

from ..support import ROOT, SLIM, ZOO, config, detection_sample, validate

NAMES = sorted(
    str(path.relative_to(SHIPPED_CONFIGS))
    for path in SHIPPED_CONFIGS.rglob("*.yaml")
    if "base" not in path.name
)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_builds_in_a_users_own_script(name):
    cfg = get_cfg()
    add_gn_config(cfg)
    cfg.merge_from_file(str(SHIPPED_CONFIGS / name))
    cfg.MODEL.DEVICE = "meta"
    validate(cfg)
    assert flatten(cfg) == flatten(with_our_builders(config(name, "MODEL.DEVICE", "meta")))
    with torch.device("meta"):
        assert sum(p.numel() for p in build_model(cfg).parameters()) > 0


@pytest.mark.parametrize("name", NAMES)
def test_each_is_in_the_docs(name):
    page = "papers.md" if name.startswith("study/") else "reference/recipes.md"
    assert Path(name).stem in re.findall(r"\w+", (ROOT / "docs" / page).read_text())


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("coco/mask_rcnn_R_50_FPN_gn_2x.yaml", 45_711_152),
        ("coco/mask_rcnn_R_50_C4_gn_2x.yaml", 35_962_732),
    ],
)
def test_parameter_counts_equal_stock(name, count):
    with torch.device("meta"):
        assert (
            sum(p.numel() for p in build_model(config(name, "MODEL.DEVICE", "meta")).parameters())
            == count
        )


def architectures():
    """One name for each MODEL section that differs in more than its weights."""
    models = {
        name: flatten(config(name).MODEL) | {"WEIGHTS": ""}
        for name in NAMES
        if name.startswith("coco")
    }
    return sorted({str(model): name for name, model in models.items()}.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", architectures())
def test_each_architecture_takes_a_training_step(name):
    torch.manual_seed(0)
    cfg = config(name, *SLIM, "MODEL.PIXEL_STD", "[57, 57, 57]")
    model = build_model(cfg)
    optimizer = build_optimizer(cfg, model)
    before = model.roi_heads.box_predictor.cls_score.weight.clone()
    with EventStorage():
        sum(model([detection_sample(64, 64)]).values()).backward()
    optimizer.step()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
    assert not torch.equal(before, model.roi_heads.box_predictor.cls_score.weight)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("d2_mask_rcnn_R_50_FPN_gn_3x", "mask_rcnn_R_50_FPN_3x_gn"),
        ("d2_scratch_mask_rcnn_R_50_FPN_gn_3x", "scratch_mask_rcnn_R_50_FPN_3x_gn"),
        ("d2_scratch_mask_rcnn_R_50_FPN_gn_9x", "scratch_mask_rcnn_R_50_FPN_9x_gn"),
    ],
)
def test_detectron2s_recipes_equal_its_own_files(ours, theirs):
    mine, stock = flatten(config(f"coco/{ours}.yaml")), flatten(config(ZOO / f"Misc/{theirs}.yaml"))
    different = {key for key in mine if mine[key] != stock[key]}
    names = {f"MODEL.{part}.NAME" for part in ("BACKBONE", "ROI_BOX_HEAD", "ROI_MASK_HEAD")}
    assert different == names | {"MODEL.META_ARCHITECTURE", "SOLVER.MICRO_BATCH"}


@pytest.mark.parametrize(
    "path",
    sorted(ZOO.glob("COCO-[DI]*/[fm]*er_rcnn*.yaml"))
    + sorted(ZOO.glob("*/mask_rcnn*.yaml"))
    + sorted(ZOO.glob("COCO-*/[rkp][ea][tyn]*_R_50*1x.yaml")),
    ids=lambda p: p.stem,
)
def test_detectron2s_files_load_as_detectron2_loads_them(path):
    stock = get_cfg()
    stock.merge_from_file(str(path))
    stock.MODEL.DEVICE = "cpu"
    assert flatten(stock).items() <= flatten(config(path)).items()


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("imagenet")])
def test_imagenet_configs_keep_the_recipe_and_match_their_names(name):
    cfg, vgg = config(name), "vgg" in name
    solver, model = cfg.SOLVER, cfg.MODEL
    named = {word: int(number) for word, number in re.findall(r"([a-z]+)_?(\d+)", name)}
    per_device = named.get("batch", 32)
    epochs = [step * solver.IMS_PER_BATCH / 1_281_167 for step in (*solver.STEPS, solver.MAX_ITER)]
    assert epochs == pytest.approx([30, 60, 80 if vgg else 90, 100], abs=0.01)
    assert (8 * per_device, 0, 5) == (
        solver.IMS_PER_BATCH,
        solver.WARMUP_ITERS,
        cfg.TEST.MEDIAN_EPOCHS,
    )
    assert pytest.approx(0.01 if vgg else 0.1 * per_device / 32) == solver.BASE_LR
    assert {solver.WEIGHT_DECAY, solver.WEIGHT_DECAY_NORM} == {5e-4 if vgg else 1e-4}
    assert solver.WEIGHT_DECAY_BIAS in (None, solver.WEIGHT_DECAY)
    assert (
        0.4,
        0.1,
        not vgg,
    ) == (cfg.INPUT.COLOR_JITTER, cfg.INPUT.PCA_LIGHTING, model.RESNETS.ZERO_LAST_GAMMA)

    norm = Path(name).stem.split("_")[2]
    assert (backbone_norm(cfg).lower() or "none") == norm
    assert norm not in ("bn", "br") or per_device == (model.BN.BATCH or solver.MICRO_BATCH)
    assert (
        named.get("resnet", 50),
        named.get("groups", 32),
        named.get("channels", 0),
    ) == (model.RESNETS.DEPTH, model.GN.NUM_GROUPS, model.GN.CHANNELS_PER_GROUP)
    assert ("_ws" in name) == model.WEIGHT_STANDARDIZATION
