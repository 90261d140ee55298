"""Small configs and data that many tests share."""

import json
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import detectron2
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.structures import BitMasks, Boxes, Instances, pairwise_iou

import gn_plugins
from gn_plugins.workflows.request import Request, check_settings
from gn_plugins.workflows.resolve import Settings, resolve

_SCORES = ("bbox", "segm", "keypoints", "sem_seg", "panoptic_seg", "classification", "median")
ROOT = Path(__file__).parent.parent
ZOO = Path(detectron2.__file__).parent / "model_zoo/configs"
COMMON = ["SEED", "1", "DATALOADER.NUM_WORKERS", "0", "MODEL.DEVICE", "cpu"]
# A detector and a video model on which a step takes a few hundredths of a second.
DETECTOR = [
    "quick/mask_rcnn_gn.yaml",
    *COMMON,
    *("MODEL.RESNETS.STEM_OUT_CHANNELS", "8", "MODEL.RESNETS.RES2_OUT_CHANNELS", "8"),
    *("MODEL.GN.NUM_GROUPS", "2", "MODEL.FPN.OUT_CHANNELS", "8", "MODEL.ROI_BOX_HEAD.FC_DIM", "16"),
    *("MODEL.ROI_BOX_HEAD.CONV_DIM", "8", "MODEL.ROI_MASK_HEAD.CONV_DIM", "8"),
    *("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", "8", "MODEL.RPN.POST_NMS_TOPK_TEST", "10"),
    *("INPUT.MIN_SIZE_TRAIN", "(48, 80)", "INPUT.MIN_SIZE_TEST", "64"),
]
VIDEO_MODEL = [
    "quick/i3d_gn.yaml",
    *COMMON,
    *("MODEL.RESNETS.STEM_OUT_CHANNELS", "4"),
    *("MODEL.GN.NUM_GROUPS", "1", "INPUT.VIDEO.NUM_FRAMES", "8"),
    *("INPUT.CROP_SIZE", "48", "INPUT.MIN_SIZE_TRAIN", "(48, 56)", "INPUT.MIN_SIZE_TEST", "48"),
    *("SOLVER.IMS_PER_BATCH", "4", "TEST.NUM_CLIPS", "2"),
]
SLIM = [
    *("MODEL.RESNETS.STEM_OUT_CHANNELS", "32", "MODEL.RESNETS.RES2_OUT_CHANNELS", "64"),
    *("MODEL.RESNETS.WIDTH_PER_GROUP", "32", "MODEL.FPN.OUT_CHANNELS", "64"),
    *("MODEL.ROI_BOX_HEAD.CONV_DIM", "64", "MODEL.ROI_BOX_HEAD.FC_DIM", "32"),
    *("MODEL.ROI_MASK_HEAD.CONV_DIM", "64", "MODEL.ROI_HEADS.NUM_CLASSES", "3"),
    *("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", "8", "MODEL.RPN.POST_NMS_TOPK_TEST", "8"),
    *("MODEL.ROI_HEADS.SCORE_THRESH_TEST", "0.0", "TEST.DETECTIONS_PER_IMAGE", "5"),
]


def needs(*packages):
    """A mark that skips a test unless these optional packages are installed."""
    missing = [name for name in packages if find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def load_settings(name, options=()):
    return resolve(Request(str(name), options).sources())


def config(name, *options):
    cfg = load_settings(name, ["MODEL.DEVICE", "cpu", *options]).cfg
    cfg.defrost()
    return cfg


def validate(cfg):
    check_settings(Settings(cfg.clone()))


def detection_sample(height, width, seed=0):
    """Noise with one square object."""
    generator = torch.Generator().manual_seed(seed)
    mask = torch.zeros(1, height, width, dtype=torch.bool)
    mask[:, 8:40, 8:40] = True
    instances = Instances(
        (height, width),
        gt_boxes=Boxes(torch.tensor([[8.0, 8, 40, 40]])),
        gt_classes=torch.tensor([1]),
        gt_masks=BitMasks(mask),
    )
    image = torch.randint(256, (3, height, width), generator=generator, dtype=torch.uint8)
    return {"image": image, "instances": instances}


def start(*words, launcher=("-m", "gn_plugins")):
    """The real program, in a process group of its own, as a terminal would start it."""
    return subprocess.Popen(
        [sys.executable, *launcher, *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"},
        start_new_session=True,
    )


def finish(process, status=0):
    out, err = process.communicate(timeout=300)
    assert process.returncode == status, err
    return out, err


def final_weights(run):
    return torch.load(run / "model_final.pth")["model"]


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.json").read_text().splitlines()]


def results(folder):
    return json.loads((folder / "results.json").read_text())


def scores(folder):
    """The results without the data and the weights that they are of."""
    return {key: value for key, value in results(folder).items() if key in _SCORES}


def best_of_each_box(boxes):
    """The places of those XYXY boxes, in order of score, that no better one overlaps by 0.7."""
    overlaps, kept = pairwise_iou(Boxes(boxes), Boxes(boxes)), []
    for place in range(len(boxes)):
        if all(overlaps[place, other] <= 0.7 for other in kept):
            kept.append(place)
    return kept


def wait_for_steps(process, run, count):
    deadline = time.monotonic() + 200
    while (
        not (run / "metrics.json").exists()
        or (run / "metrics.json").read_text().count("\n") < count
    ):
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.005)


def script_config(name, *options):
    """As a user's own script builds it."""
    cfg = get_cfg()
    gn_plugins.add_gn_config(cfg)
    cfg.merge_from_file(str(name))
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", *options])
    return cfg


def zoo_config(name):
    return Path(detectron2.__file__).parent / "model_zoo/configs" / name
