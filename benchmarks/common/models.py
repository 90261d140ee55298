"""The models and inputs that benchmark.py compares."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances, PolygonMasks
from torch import nn

from gn_plugins.config import flatten, set_value
from gn_plugins.layers import FrozenBatchNorm
from gn_plugins.modeling.norm_settings import OURS_FOR_STOCK
from gn_plugins.modeling.roi_guards import pool_in_full_precision
from gn_plugins.workflows.request import Request
from gn_plugins.workflows.resolve import resolve

CONFIGS = {
    "FPN": "coco/mask_rcnn_R_50_FPN_gn_2x.yaml",
    "C4": "coco/mask_rcnn_R_50_C4_gn_2x.yaml",
    "I3D": "kinetics/i3d_R_50_gn_64x1.yaml",
}
FROZEN, STOCK, OURS = "stock BN*", "stock GN", "ours"
VARIANTS = {
    "frozen": FROZEN,
    "stock": STOCK,
    "cheap": OURS,
    "all": "ours, RECOMPUTE all",
    "none": "ours, RECOMPUTE none",
}
_STOCK_FOR_OURS = {ours: stock for stock, ours in OURS_FOR_STOCK.items()}
_NORMS_AFTER_THE_BODY = ("MODEL.FPN.NORM", "MODEL.ROI_BOX_HEAD.NORM", "MODEL.ROI_MASK_HEAD.NORM")

Samples = list[dict[str, Any]]


def as_stock(cfg: CfgNode, frozen: bool) -> CfgNode:
    """The same model from detectron2's builders: with GN, or with BN* in the body alone."""
    cfg = cfg.clone()
    cfg.defrost()
    for key, value in flatten(cfg).items():
        set_value(cfg, key, _STOCK_FOR_OURS.get(str(value), value))
    if frozen:
        cfg.MODEL.RESNETS.NORM = "FrozenBN"
        for key in _NORMS_AFTER_THE_BODY:
            set_value(cfg, key, "")
    return cfg


def tame_frozen_bn(model: Any) -> Any:
    """Untrained, frozen BN would let the activations grow and grow."""
    for norm in model.modules():
        if "FrozenBatchNorm" in type(norm).__name__:
            norm.weight.fill_(0.7)
    return model


def build(name: str, variant: str, share: float, device: str, together: bool = False) -> nn.Module:
    """With random weights and the same heads in every variant. ``share`` scales the RoIs."""
    cfg = resolve(Request(CONFIGS[name], ["MODEL.DEVICE", device]).sources()).cfg
    cfg.defrost()
    cfg.MODEL.PIXEL_STD = [57.0] * 3
    cfg.MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE = round(512 * share)
    cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = 0.0125  # About what 81 untrained classes score.
    cfg.TEST.DETECTIONS_PER_IMAGE = round(100 * share)
    if together:
        cfg.MODEL.GN.BATCHING, cfg.MODEL.GN.IGNORE_PADDING = "together", True
        # The RPN's own proposals are used here, so this fills every mask head's quota.
        cfg.MODEL.ROI_HEADS.IOU_THRESHOLDS = [0.01]
    if variant in ("frozen", "stock"):
        cfg = as_stock(cfg, frozen=variant == "frozen" or name == "I3D")
    else:
        cfg.MODEL.GN.RECOMPUTE = variant
    torch.manual_seed(0)
    model = tame_frozen_bn(build_model(cfg))

    if variant == "stock":  # pytorchvideo's own blocks around torch's own GN
        for parent in list(model.modules()):
            for key, norm in list(parent.named_children()):
                if isinstance(norm, FrozenBatchNorm):
                    setattr(parent, key, nn.GroupNorm(32, len(norm.weight), device=device))
    if name != "I3D":
        if not together:
            _fix_proposals(model, round(1000 * share))
        if variant in ("frozen", "stock"):
            pool_in_full_precision(model.roi_heads)
    return model


def _fix_proposals(model: Any, count: int) -> None:
    """The RPN still runs, but every variant's heads get the same boxes and so the same work."""

    def replace(
        _: nn.Module, __: Any, output: tuple[list[Instances], Any]
    ) -> tuple[list[Instances], Any]:
        fixed = []
        for own in output[0]:
            boxes = Boxes(_random_boxes(count, own.image_size, seed=1)).to(model.device)
            logits = torch.zeros(count, device=model.device)
            fixed.append(Instances(own.image_size, proposal_boxes=boxes, objectness_logits=logits))
        return fixed, output[1]

    model.proposal_generator.register_forward_hook(replace)


def inputs(name: str, share: float, batch: int) -> Samples:
    """800x1333 images with 32 objects or 64x224x224 clips. ``share`` scales pixels and objects."""
    side = share**0.5
    if name == "I3D":
        clip = torch.randint(256, (3, 64, round(224 * side), round(224 * side)), dtype=torch.uint8)
        return [{"image": clip, "label": 0}] * batch
    return [_photo((round(800 * side), round(1333 * side)), share)] * batch


def mixed_inputs(share: float) -> Samples:
    """Images of 800x1333 and 640x853, so that the second is half padding in their batch."""
    side = share**0.5
    return [_photo((round(h * side), round(w * side)), share) for h, w in ((800, 1333), (640, 853))]


def _photo(size: tuple[int, int], share: float) -> dict[str, Any]:
    boxes = _random_boxes(round(32 * share), size, seed=0)
    objects = Instances(
        size,
        gt_boxes=Boxes(boxes),
        gt_classes=torch.arange(len(boxes)) % 80,
        gt_masks=PolygonMasks([[box[[0, 1, 2, 1, 2, 3]].numpy()] for box in boxes]),
    )
    return {"image": torch.randint(256, (3, *size), dtype=torch.uint8), "instances": objects}


def _random_boxes(count: int, size: tuple[int, int], seed: int) -> torch.Tensor:
    draws = torch.rand(2, count, 2, generator=torch.Generator().manual_seed(seed))
    extent = 0.03 + 0.5 * draws[0] ** 2
    corner = draws[1] * (1 - extent)
    return torch.cat([corner, corner + extent], dim=1) * torch.tensor(size[::-1] * 2)
