"""Slim models, and files that hold them in other libraries' formats."""

import pickle
import re
from importlib.resources import files

import torch
from detectron2.modeling import build_model

from gn_plugins.config import ConfigSource, Origin, flatten, get_value, set_value
from gn_plugins.engine.checkpoint import read_weights
from gn_plugins.tasks import task_of
from gn_plugins.weights.describe import describe
from gn_plugins.weights.load import load_weights
from gn_plugins.weights.settings import propose_for_inference, propose_for_training
from gn_plugins.workflows.models import adopt_weights
from gn_plugins.workflows.request import Request
from gn_plugins.workflows.resolve import Settings, resolve

CLASSIFIER = "imagenet/resnet_50_gn.yaml"
FPN = "coco/mask_rcnn_R_50_FPN_gn_2x.yaml"
C4 = "coco/mask_rcnn_R_50_C4_gn_2x.yaml"
I3D = "kinetics/i3d_R_50_gn_32x2.yaml"

# The narrowest widths that divide into 32 groups.
SLIM = {
    "MODEL.DEVICE": "cpu",
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 32,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 32,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 32,
    "MODEL.FPN.OUT_CHANNELS": 32,
    "MODEL.ROI_BOX_HEAD.CONV_DIM": 32,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 16,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 32,
    "MODEL.ROI_HEADS.NUM_CLASSES": 3,
    "MODEL.CLASSIFIER.NUM_CLASSES": 3,
}
WS = "MODEL.WEIGHT_STANDARDIZATION"
R18 = {"MODEL.RESNETS.DEPTH": 18}
FROZEN_BN = {"MODEL.RESNETS.NORM": "FrozenBN"}


def loaded(name, options=()):
    """A config that a test may change, and where the user set each key."""
    sources = Request(str(name), options).sources()
    cfg = resolve(sources).cfg
    cfg.defrost()
    return cfg, {key: own.name for own in sources if own.origin for key in own.values}


def adopt_settings(cfg, weights, explicit, evaluating):
    """Values ``cfg`` as the weights need, and returns what changed."""
    sources = [
        ConfigSource(Origin.USER_FILE, name, {key: get_value(cfg, key)})
        for key, name in explicit.items()
    ]
    if evaluating:
        proposals = propose_for_inference(cfg, weights, task_of(cfg).config.recorded_keys(cfg))
    else:
        proposals = propose_for_training(cfg, weights)
    adopted = adopt_weights(resolve(sources, Settings(cfg.clone())), proposals)
    changes = {key: own for key, own in flatten(adopted.cfg).items() if own != get_value(cfg, key)}
    for key, value in changes.items():
        set_value(cfg, key, value)
    return changes


def record_of(cfg, model):
    return describe(cfg, model, task_of(cfg).config.recorded_keys(cfg))


def config(name, settings=None):
    cfg, _ = loaded(name)
    for key, value in (SLIM | (settings or {})).items():
        set_value(cfg, key, value)
    return cfg


def zoo_config(name):
    return str(files("detectron2") / "model_zoo/configs" / name)


def randomized(model):
    """As if trained: no two norms or biases are alike."""
    for tensor in model.state_dict().values():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 1)
    return model.eval()


def trained(cfg):
    return randomized(build_model(cfg))


def save(path, contents):
    torch.save(contents, path)
    return str(path)


def save_ours(path, cfg, model):
    return save(path, {"model": model.state_dict(), "gn_plugins": record_of(cfg, model)})


def save_pickle(path, contents):
    path.write_bytes(pickle.dumps(contents, protocol=2))
    return str(path)


def load(source, cfg, *, evaluating=False, explicit=()):
    """What a command does: returns the filled model and the lines of the loading."""
    weights = read_weights(source)
    adopt_settings(cfg, weights, dict.fromkeys(explicit, "the command line"), evaluating=evaluating)
    model = build_model(cfg).eval()
    return model, load_weights(model, weights, cfg, evaluating=evaluating)


def same_tensors(first, second):
    first, second = first.state_dict(), second.state_dict()
    return first.keys() == second.keys() and all(
        torch.equal(first[name], second[name]) for name in first
    )


_BRANCHES = {"shortcut": "1", "conv1": "2a", "conv2": "2b", "conv3": "2c"}
_LAST_BLOCK = {"2": 2, "3": 3, "4": 5, "5": 2}
_CAFFE2_LAYERS = {
    r"stem\.conv1": "conv1",
    r"(res\d)\.(\d+)\.(\w+)": lambda m: f"{m[1]}_{m[2]}_branch{_BRANCHES[m[3]]}",
    r"linear": "pred",
    r"fpn_lateral5": "fpn_inner_res5_2_sum",
    r"fpn_lateral(\d)": lambda m: f"fpn_inner_res{m[1]}_{_LAST_BLOCK[m[1]]}_sum_lateral",
    r"fpn_output(\d)": lambda m: f"fpn_res{m[1]}_{_LAST_BLOCK[m[1]]}_sum",
    r"rpn_head\.conv": "conv_rpn_fpn2",
    r"objectness_logits": "rpn_cls_logits_fpn2",
    r"anchor_deltas": "rpn_bbox_pred_fpn2",
    r"box_head\.(conv\d)": r"head_\1",
    r"box_head\.fc1": "fc6",
    r"(cls_score|bbox_pred)": r"\1",
    r"(mask_fcn\d)": r"_\1",
    r"deconv": "conv5_mask",
    r"mask_head\.predictor": "mask_fcn_logits",
}
GN_BLOBS = {"weight": "gn_s", "bias": "gn_b"}
AFFINE_BLOBS = {"weight": "bn_s", "bias": "bn_b"}
BN_BLOBS = {
    "weight": "bn_gamma",
    "bias": "bn_beta",
    "running_mean": "bn_running_mean",
    "running_var": "bn_running_var",
}


def caffe2_blobs(model, norm_blobs):
    """Random arrays with the names and shapes that Detectron gives an R-50 like ``model``."""
    blobs = {}
    for name, tensor in model.state_dict().items():
        layer, in_norm, kind = re.fullmatch(r"(.*?)(\.norm)?\.(\w+)", name).groups()
        if in_norm and kind not in norm_blobs:
            continue
        pattern = next(pattern for pattern in _CAFFE2_LAYERS if re.search(f"{pattern}$", layer))
        blob = re.sub(f"^.*?{pattern}$", _CAFFE2_LAYERS[pattern], layer)
        if blob == "conv1" and in_norm and norm_blobs is not GN_BLOBS:
            blob = "res_conv1"
        background = {"bbox_pred": 4, "mask_fcn_logits": 1}.get(blob, 0)
        array = torch.rand(len(tensor) + background, *tensor.shape[1:]).numpy()
        blobs[f"{blob}_{norm_blobs[kind] if in_norm else kind[0]}"] = array
    return blobs
