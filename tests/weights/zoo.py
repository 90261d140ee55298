"""Slim models of detectron2's zoo, built and written by its own code."""

import pickle
import re

import torch
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.modeling import build_model
from detectron2.modeling.backbone.resnet import BottleneckBlock, ResNet

from .builders import zoo_config

GN = "Misc/mask_rcnn_R_50_FPN_3x_gn"
LSJ = "new_baselines/mask_rcnn_R_50_FPN_400ep_LSJ"
PANOPTIC = "COCO-PanopticSegmentation/panoptic_fpn_R_50_3x"
SMALL = {"INPUT.MIN_SIZE_TEST": 128, "MODEL.RPN.POST_NMS_TOPK_TEST": 12}
SLIM = SMALL | {
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 32,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 32,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 32,
    "MODEL.FPN.OUT_CHANNELS": 32,
    "MODEL.ROI_BOX_HEAD.CONV_DIM": 32,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 32,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 32,
    "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (16, 16),
    "MODEL.SEM_SEG_HEAD.CONVS_DIM": 32,
    "MODEL.PANOPTIC_FPN.COMBINE.STUFF_AREA_LIMIT": 64,
}


def as_words(values):
    return [word for pair in values.items() for word in pair]


def as_if_trained(model, input_scale=1.0):
    """Gives every layer its own values, at a scale that keeps the outputs finite and distinct."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.dim() > 1 and "anchors" not in name:
            gain = 1.3
            if re.search("bbox_pred|anchor_deltas", name):
                gain = 0.1
            elif "cls_score" in name:
                gain = 4
            elif tensor.shape[1] == 3:
                gain = 1 / input_scale
            tensor.normal_(0, gain / tensor[0].numel() ** 0.5, generator=generator)
        elif name.endswith(("bias", "running_mean")):
            tensor.normal_(0, 0.1, generator=generator)
        elif tensor.dim() == 1:
            tensor.uniform_(0.7, 1.1, generator=generator)
            if re.search(r"(conv3\.norm|bn3|norm_c)\.weight", name):
                tensor *= 0.2
    return model.eval()


def zoo_model(name):
    if name == LSJ:
        model = LazyConfig.load(zoo_config(f"{name}.py")).model
        resnet = model.backbone.bottom_up
        resnet.stem.out_channels = 32
        resnet.stages.in_channels = [32, 32, 64, 128]
        resnet.stages.out_channels = [32, 64, 128, 256]
        resnet.stages._target_ = slim_stages
        model.backbone.out_channels = model.proposal_generator.head.in_channels = 32
        model.proposal_generator.post_nms_topk = (12, 12)
        heads = model.roi_heads
        heads.box_head.conv_dims = [32] * 4
        heads.box_head.fc_dims = [32]
        heads.mask_head.conv_dims = [32] * 5
        for head in (heads.box_head, heads.box_predictor, heads.mask_head):
            head.input_shape = type(instantiate(head.input_shape))(32, *head_size(head, heads))
        return as_if_trained(instantiate(model), 60)
    cfg = get_cfg()
    cfg.merge_from_file(zoo_config(f"{name}.yaml"))
    cfg.merge_from_list([*as_words(SLIM), "MODEL.DEVICE", "cpu"])
    return as_if_trained(build_model(cfg), 60 / cfg.MODEL.PIXEL_STD[0])


def head_size(head, heads):
    return () if head is heads.box_predictor else (7, 7)


def slim_stages(depth, in_channels, out_channels, **options):
    stages = []
    for index, blocks in enumerate((3, 4, 6, 3)):
        strides = [1 + (index > 0)] + [1] * (blocks - 1)
        stage = ResNet.make_stage(
            BottleneckBlock,
            blocks,
            stride_per_block=strides,
            in_channels=in_channels[index],
            out_channels=out_channels[index],
            bottleneck_channels=out_channels[index],
            **options,
        )
        stages.append(stage)
    return stages


def write_zoo_file(model, path):
    arrays = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    path.write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}, 2))
    return path
