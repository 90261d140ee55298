"""Slim detectors, their stock twins, and scenes to compare them on."""

import numpy as np
import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import BitMasks, Boxes, Instances, PolygonMasks
from detectron2.utils.events import EventStorage
from torch.utils._pytree import tree_map

from gn_plugins.config import flatten, set_value

from ..support import SLIM, config

FPN, C4 = "coco/mask_rcnn_R_50_FPN_gn_2x.yaml", "coco/mask_rcnn_R_50_C4_gn_2x.yaml"
STOCK_NAMES = {
    "GNGeneralizedRCNN": "GeneralizedRCNN",
    "build_gn_resnet_backbone": "build_resnet_backbone",
    "build_gn_resnet_fpn_backbone": "build_resnet_fpn_backbone",
    "GNRPN": "RPN",
    "GNStandardROIHeads": "StandardROIHeads",
    "GNRes5ROIHeads": "Res5ROIHeads",
    "GNConvFCHead": "FastRCNNConvFCHead",
    "GNMaskHead": "MaskRCNNConvUpsampleHead",
}


def stock_twin(cfg, model):
    """The same settings and weights, from detectron2's own keys and builders alone."""
    stock, ours = get_cfg(), flatten(cfg)
    for key in flatten(stock):
        set_value(stock, key, STOCK_NAMES.get(str(ours[key]), ours[key]))
    twin = build_model(stock)
    assert not any(type(module).__module__.startswith("gn_plugins") for module in twin.modules())
    assert list(twin.state_dict()) == list(model.state_dict())
    twin.load_state_dict(model.state_dict())
    return twin


def step(model, samples, seed=0):
    model.train().zero_grad()
    torch.manual_seed(seed)
    with EventStorage():
        losses = model(samples)
    sum(losses.values()).backward()
    return losses, {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}


def detect(model, samples):
    with torch.no_grad():
        found = [output["instances"] for output in model.eval()(samples)]
    assert all(len(instances) for instances in found)
    return [
        (i.pred_boxes.tensor, i.scores, i.pred_classes, i.get_fields().get("pred_masks"))
        for i in found
    ]


ALONE = [
    "MODEL.GN.IGNORE_PADDING=True",
    "MODEL.BACKBONE.FREEZE_AT=0",
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE=12",
]
# Few proposals, so that the images end up with different numbers of RoIs.
ALONE += ["MODEL.RPN.POST_NMS_TOPK_TRAIN=10", "MODEL.RPN.PRE_NMS_TOPK_TRAIN=60"]
R18 = ["MODEL.RESNETS.DEPTH=18"]
CASCADE = ["MODEL.ROI_HEADS.NAME=CascadeROIHeads", "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG=True"]


def scene(height, width, objects, seed, polygons=True):
    """Noise with triangles. The first is a corner sliver, where RoIAlign reaches past the map."""
    generator = np.random.default_rng(seed)
    starts = generator.uniform(0, 0.5, (objects, 2)) * (width, height)
    boxes = np.hstack(
        [starts, starts + generator.uniform(0.2, 0.5, (objects, 2)) * (width, height)]
    )
    boxes[:1] = width - 2, height - 3, width, height
    masks = PolygonMasks([[box[[0, 1, 2, 1, 2, 3]]] for box in boxes])
    instances = Instances(
        (height, width),
        gt_boxes=Boxes(torch.tensor(boxes).float()),
        gt_classes=torch.tensor(generator.integers(3, size=objects)),
        gt_masks=masks if polygons else BitMasks.from_polygon_masks(masks, height, width),
    )
    image = torch.tensor(generator.integers(256, size=(3, height, width), dtype=np.uint8))
    return {"image": image, "instances": instances, "seed": seed}


def scenes(polygons=True):
    return [
        scene(*sizes, seed, polygons)
        for seed, sizes in enumerate([(64, 96, 4), (131, 70, 1), (45, 50, 0)])
    ]


def seeded_model(device, name, *options):
    torch.manual_seed(0)
    cfg = config(name, *SLIM, *ALONE, "MODEL.DEVICE", device, *options)
    model = build_model(cfg)
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):  # With zeros, padding would stay zero by itself.
            torch.nn.init.normal_(parameter, std=0.1)
    return cfg, model


def in_float64(model):
    for module in model.modules():  # detectron2's NMS and mask pasting take only fp32.
        if module is model.proposal_generator.rpn_head or isinstance(module, FastRCNNOutputLayers):
            module.register_forward_hook(lambda _, __, output: tree_map(torch.Tensor.float, output))
    if model.roi_heads.mask_on:
        model.roi_heads.mask_head.predictor.register_forward_hook(
            lambda _, __, output: output.float()
        )
    return model.double()


def mean_of_each_alone(stock, samples):
    alone = [step(stock, [sample], sample["seed"]) for sample in samples]
    return [
        {key: sum(own[key] for own in part) / len(part) for key in part[0]}
        for part in zip(*alone, strict=True)
    ]


def require_close(ours, expected, tolerance=1e-5):
    for actual, wanted in zip(ours, expected, strict=True):
        assert list(actual) == list(wanted)
        assert sum(bool(value.any()) for value in wanted.values()) > 0.8 * len(wanted)
        for key, value in wanted.items():
            assert (actual[key] - value).norm() <= tolerance * value.norm() + 1e-12, key
