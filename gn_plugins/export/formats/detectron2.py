"""A config and weights for stock detectron2, and a Python file for what its keys cannot say."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import jinja2
import numpy as np
import torch
import yaml
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import FPN, GeneralizedRCNN, PanopticFPN, RetinaNet
from omegaconf import OmegaConf
from torch import nn

from ...config import Values, as_lists, flatten
from ...errors import InputError
from ...files import write_json
from ...modeling.builders import OURS_FOR_STOCK, is_a, parts_of
from ...modeling.norm_table import DETECTRON2_NORMS, GROUP_NORMS
from ...tasks.detection.objects import SAME_BOX_IOU
from ..subject import Outputs, Runner, Subject

_STOCK_FOR_OURS = {ours: stock for stock, ours in OURS_FOR_STOCK.items()}
_SECTIONS = ("MODEL.", "INPUT.", "TEST.DETECTIONS_PER_IMAGE", "TEST.KEYPOINT_OKS_SIGMAS")
_MODULE = "gn_model"
_PREDICT = f"""
import os, sys, numpy as np, torch
sys.modules["gn_plugins"], sys.dont_write_bytecode = None, True
if os.path.exists("{_MODULE}.py"):
    import {_MODULE}
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
cfg = get_cfg()
cfg.merge_from_file("config.yaml")
cfg.merge_from_list(["MODEL.WEIGHTS", "model.pth", "MODEL.DEVICE", "cpu"])
predictor = DefaultPredictor(cfg)
for path in sys.argv[1:]:
    found = predictor(np.load(path)["image"][:, :, ::-1])["instances"]
    masks = {{"masks": found.pred_masks}} if found.has("pred_masks") else {{}}
    boxes = found.pred_boxes.tensor
    np.savez(path, boxes=boxes, scores=found.scores, classes=found.pred_classes, **masks)
"""


def write_detectron2(subject: Subject, folder: Path) -> Runner:
    """Writes config.yaml, model.pth, metadata.json and, if it is needed, gn_model.py."""
    cfg = subject.cfg
    model = subject.folded_model()
    _require_stock_parts(cfg, model)
    values = _stock_values(cfg) | {"MODEL.WEIGHTS": str(subject.destination / "model.pth")}
    values["MODEL.DEVICE"] = "cuda" if torch.cuda.is_available() else "cpu"
    if cfg.INPUT.STRETCH:
        values["INPUT.MIN_SIZE_TEST"] = 0

    resnet = cfg.MODEL.RESNETS
    slim = (
        "resnet" in cfg.MODEL.BACKBONE.NAME and resnet.DEPTH < 50 and resnet.RES2_OUT_CHANNELS != 64
    )
    square = cfg.INPUT.MIN_SIZE_TEST if cfg.INPUT.STRETCH or cfg.TEST.BOTH_SHAPES else 0
    norms = _group_norms(model)
    norm_keys = {part.norm_key: part.norm for part in parts_of(cfg) if part.norm in GROUP_NORMS}
    has_stock_norms = (
        set(norm_keys.values()) <= {"GN"}
        and all(layer[1:] == (32, 1e-5, False) for layer in norms.values())
        # detectron2 0.6 cannot build RetinaNet's head with GN.
        and "MODEL.RETINANET.NORM" not in norm_keys
    )
    has_rival_classes = len(cfg.MODEL.CLASS_NAMES) > 1
    ends_early = isinstance(model.backbone, FPN) and model.backbone.top_block is None
    if slim or square or ends_early or has_rival_classes or not has_stock_norms:
        template = Path(__file__).with_name(f"{_MODULE}.py.j2").read_text()
        source = jinja2.Template(template, keep_trailing_newline=True).render(
            norms=norms,
            base=values.get("MODEL.META_ARCHITECTURE", "GeneralizedRCNN"),
            slim=slim,
            ends_early=ends_early,
            same_box_iou=SAME_BOX_IOU,
            square=square,
            both_shapes=cfg.TEST.BOTH_SHAPES and not cfg.INPUT.STRETCH,
        )
        (folder / f"{_MODULE}.py").write_text(source)
        values |= dict.fromkeys(norm_keys, "BN")
        values["MODEL.META_ARCHITECTURE"] = "ExportedGNModel"

    tree = OmegaConf.create({"VERSION": 2})
    for key, value in values.items():
        OmegaConf.update(tree, key, value)
    (folder / "config.yaml").write_text(yaml.safe_dump(OmegaConf.to_container(tree)))
    torch.save({"model": model.state_dict()}, folder / "model.pth")
    write_json(folder / "metadata.json", subject.metadata(), indent=2)
    return partial(_run_stock, folder)


def _require_stock_parts(cfg: CfgNode, model: nn.Module) -> None:
    if isinstance(model, PanopticFPN) or not isinstance(model, GeneralizedRCNN | RetinaNet):
        raise InputError(
            "The detectron2 format is for R-CNNs and RetinaNet. Use --format onnx, torch or hub."
        )
    for part in parts_of(cfg):
        known = part.norm in ("", *GROUP_NORMS, *DETECTRON2_NORMS)
        if not known or (part.norm and "KEYPOINT" in part.norm_key):
            raise InputError(f"detectron2 has no {part.norm_key} {part.norm}. Use --format hub.")


def _stock_values(cfg: CfgNode) -> Values:
    """Only what differs from detectron2's defaults, so that its other versions know every key."""
    defaults = flatten(get_cfg())
    values = {
        key: _STOCK_FOR_OURS.get(str(value), as_lists(value))
        for key, value in flatten(cfg).items()
        if key in defaults and key.startswith(_SECTIONS)
    }
    if (
        values["MODEL.BACKBONE.NAME"] == "build_resnet_fpn_backbone"
        and is_a(cfg, RetinaNet)
        and "p7" in cfg.MODEL.RETINANET.IN_FEATURES
    ):
        # Ours adds p6 and p7 by itself.
        values["MODEL.BACKBONE.NAME"] = "build_retinanet_resnet_fpn_backbone"
    return {key: value for key, value in values.items() if value != as_lists(defaults[key])}


def _group_norms(model: nn.Module) -> dict[str, tuple[int, int, float, bool]]:
    """Each layer's channels, groups and eps, and whether its conv has a bias."""
    return {
        name: (
            layer.num_channels,
            layer.num_groups,
            layer.eps,
            getattr(layer, "needs_conv_bias", False),
        )
        for name, layer in model.named_modules()
        if isinstance(layer, nn.GroupNorm)
    }


def _run_stock(folder: Path, images: list[np.ndarray]) -> list[Outputs]:
    """In a process of its own, in which none of our builders is registered."""
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{number}.npz") for number in range(len(images))]
        for path, image in zip(paths, images, strict=True):
            np.savez(path, image=image)
        command = [sys.executable, "-c", _PREDICT, *map(str, paths)]
        process = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if process.returncode:
            cause = process.stderr.strip().rpartition("\n")[2]
            raise InputError(
                f"Stock detectron2 cannot run this model: {cause:.300} Use another --format."
            )
        return [dict(np.load(path)) for path in paths]
