"""Under detectron2's own trainer and predictor, each of our keys is obeyed or refused."""

import ast

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.modeling import META_ARCH_REGISTRY, ROI_MASK_HEAD_REGISTRY, GeneralizedRCNN
from detectron2.modeling.roi_heads import MaskRCNNConvUpsampleHead
from detectron2.utils.env import seed_all_rng

import gn_plugins
from gn_plugins.config import default_config, flatten, get_value
from gn_plugins.errors import InputError

from ..classifiers import RESNET, VGG
from ..support import DETECTOR, SLIM, VIDEO_MODEL, script_config, zoo_config

# It names only detectron2's builders.
ZOO_MODEL = [
    zoo_config("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"),
    *DETECTOR[1:],
    *("MODEL.WEIGHTS", "", "MODEL.BACKBONE.FREEZE_AT", 0, "MODEL.RESNETS.WIDTH_PER_GROUP", 4),
    *("MODEL.RESNETS.NORM", "GN", "MODEL.ROI_HEADS.NUM_CLASSES", 3),
    *("MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.0, "INPUT.MASK_FORMAT", "bitmask"),
]
KEYPOINTS = [*ZOO_MODEL, "MODEL.KEYPOINT_ON", True, "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS", (8,)]
WIDE = [*ZOO_MODEL, *SLIM]
WITH_BN = [*ZOO_MODEL, "MODEL.RESNETS.NORM", "BN", "MODEL.GN.NUM_GROUPS", 32]
WITH_BN += ["MODEL.BACKBONE.NAME", "build_gn_resnet_fpn_backbone"]
WITH_RENORM = [*WITH_BN, "MODEL.RESNETS.NORM", "BR"]
TIMM = [*WITH_BN, "MODEL.BACKBONE.NAME", "build_timm_fpn_backbone"]
TIMM += ["MODEL.TIMM.NAME", "test_resnet", "MODEL.TIMM.PRETRAINED", False]
PRETRAINED_TIMM = [*TIMM, "MODEL.TIMM.PRETRAINED", True]
VGG = [*VGG, "MODEL.GN.NUM_GROUPS", 2]
MLP = ["glorot/tanh.yaml", "MODEL.MLP.WIDTH", 8]

# Each key with a model that it applies to, and another value.
OBEYED = {
    "MODEL.GN.NUM_GROUPS": (ZOO_MODEL, 4),
    "MODEL.GN.CHANNELS_PER_GROUP": (
        [*ZOO_MODEL, "MODEL.GN.NUM_GROUPS", 32, "MODEL.GN.CHANNELS_PER_GROUP", 2],
        4,
    ),
    "MODEL.GN.EPS": (ZOO_MODEL, 0.1),
    "MODEL.GN.IGNORE_PADDING": (ZOO_MODEL, True),
    "MODEL.GN.REGROUP": (WIDE, False),
    "MODEL.WEIGHT_STANDARDIZATION": (ZOO_MODEL, True),
    "MODEL.RESNETS.ZERO_LAST_GAMMA": (ZOO_MODEL, True),
    "MODEL.ROI_HEADS.JITTERED_BOXES": (ZOO_MODEL, 4),
    "MODEL.ROI_HEADS.IOU_SCORES": (ZOO_MODEL, True),
    "MODEL.ROI_MASK_HEAD.MSRA_PREDICTOR": (ZOO_MODEL, True),
    "MODEL.ROI_KEYPOINT_HEAD.NORM": (KEYPOINTS, "GN"),
    "MODEL.BN.BATCH": (WITH_BN, 1),
    "MODEL.BN.RENORM_R_MAX": (WITH_RENORM, 3.0),
    "MODEL.BN.RENORM_D_MAX": (WITH_RENORM, 2.0),
    "MODEL.TIMM.NAME": (TIMM, "test_byobnet"),
    "MODEL.TIMM.FREEZE_BN": (PRETRAINED_TIMM, False),
    "MODEL.TIMM.PRETRAINED": (PRETRAINED_TIMM, False),
    "MODEL.VGG.NORM": ([*VGG, "MODEL.GN.NUM_GROUPS", 32, "MODEL.VGG.NORM", "IN"], "LN"),
    "MODEL.VGG.WIDTH": (VGG, 4),
    "MODEL.VGG.FC_DIM": (VGG, 8),
    "MODEL.I3D.STEM_TIME_STRIDE": (VIDEO_MODEL, 1),
    "MODEL.I3D.SLOW": (VIDEO_MODEL, True),
    "MODEL.CLASSIFIER.NUM_CLASSES": (RESNET, 5),
    "MODEL.CLASSIFIER.DROPOUT": (RESNET, 0.3),
    "MODEL.CLASSIFIER.INIT": (RESNET, "normalized"),
    "MODEL.CLASSIFIER.LOSS": (RESNET, "quadratic"),
    "MODEL.MLP.DEPTH": (MLP, 2),
    "MODEL.MLP.WIDTH": (MLP, 4),
    "MODEL.MLP.ACTIVATION": (MLP, "softsign"),
    "MODEL.MLP.INPUT_SIZE": (MLP, 16),
}
REFUSED_IN_BOTH = {
    "INPUT.STRETCH": True,
    "INPUT.TILE": 64,
    "INPUT.VALUE_RANGE": [0, 4095],
    "INPUT.CROP_SIZE": 32,
    "INPUT.SMALL_IMAGES": True,
    "INPUT.VIDEO.NUM_FRAMES": 8,
    "INPUT.VIDEO.STRIDE": 1,
    "INPUT.VIDEO.FPS": 10.0,
    "MODEL.PYTHON_CONFIG": "mine.py",
}
REFUSED_IN_TRAINING = REFUSED_IN_BOTH | {
    "INPUT.COLOR_JITTER": 0.2,
    "INPUT.SCALE_JITTER": 0.2,
    "INPUT.PCA_LIGHTING": 0.1,
    "INPUT.AUGMENTATIONS": ["mine"],
    "DATASETS.ROOT": "images",
    "DATASETS.HOLD_OUT": 0.2,
    "SOLVER.OPTIMIZER": "AdamW",
    "SOLVER.BETAS": [0.8, 0.9],
    "SOLVER.BACKBONE_LR_FACTOR": 0.1,
    "SOLVER.MICRO_BATCH": 1,
    "SOLVER.AMP.DTYPE": "bfloat16",
    "TEST.MEDIAN_EPOCHS": 5,
    "TEST.KEEP_BEST": True,
    "HOOKS": ["Mine"],
    "MONITOR.PERIOD": 1,
}
REFUSED_IN_PREDICTION = REFUSED_IN_BOTH | {
    "TEST.BOTH_SHAPES": True,
    "TEST.NUM_CLIPS": 1,
    "TEST.NUM_CROPS": 3,
}
NO_EFFECT_ON_RESULTS = [
    # Speed, memory and disk.
    *("MODEL.GN.RECOMPUTE", "MODEL.GN.CHANNELS_LAST", "MODEL.GN.BATCHING", "MODEL.GN.COMPILE"),
    *("TEST.MIXED_PRECISION", "DATALOADER.CACHE_GB", "SOLVER.KEEP_CHECKPOINTS"),
    # detectron2's loader stops at any file that it cannot read.
    *("DATALOADER.SKIP_BAD", "DATALOADER.MAX_BAD_SHARE"),
    # Details of DATASETS.HOLD_OUT and MONITOR.PERIOD, which are refused.
    *("DATASETS.HOLD_OUT_GROUPS", "MONITOR.PROBE_SIZE"),
    # It applies where the plugin inflates an image model: tests/api/test_video.py.
    "MODEL.I3D.MOTION_GAIN",
    # What a run notes about itself.
    *("MODEL.CLASS_NAMES", "MODEL.CATEGORY_IDS", "MODEL.KEYPOINT_NAMES", "MODEL.MLP.INPUT_NAMES"),
    *("MODEL.INITIAL_WEIGHTS", "MODEL.TRAINED_WEIGHTS", "MODEL.LICENCE", "INPUT.TRAINED_SIDE"),
    "FORMAT_VERSION",
]


class PlainTrainer(DefaultTrainer):
    """detectron2's, without its files. It has no loader for a classifier, so that gets noise."""

    build_hooks = staticmethod(list)

    @classmethod
    def build_train_loader(cls, cfg):
        if cfg.MODEL.META_ARCHITECTURE != "Classifier":
            return super().build_train_loader(cfg)
        shapes = {
            "build_i3d_backbone": (3, 8, 48, 48),
            "build_mlp_backbone": (cfg.MODEL.MLP.INPUT_SIZE,),
        }
        shape = shapes.get(cfg.MODEL.BACKBONE.NAME, (3, 224, 224))
        return [[{"image": torch.rand(shape) * 255, "label": label} for label in (0, 1)]] * 2


def config(model, *options):
    """Returns the config for two steps, without any key that detectron2's trainer refuses."""
    cfg = script_config(*model, "DATASETS.TRAIN", ("registered_scenes",), "DATASETS.TEST", ())
    for key in REFUSED_IN_TRAINING | REFUSED_IN_PREDICTION:
        cfg.merge_from_list([key, get_value(default_config(), key)])
    cfg.merge_from_list(["SOLVER.MAX_ITER", 2, "SOLVER.WARMUP_ITERS", 0, "SOLVER.STEPS", ()])
    cfg.merge_from_list(["SOLVER.IMS_PER_BATCH", 2, "SOLVER.BASE_LR", 1e-4])
    cfg.merge_from_list(
        ["DATALOADER.ASPECT_RATIO_GROUPING", False, "SOLVER.REFERENCE_WORLD_SIZE", 0, *options]
    )
    return cfg


def train(cfg, trainer_class=PlainTrainer):
    seed_all_rng(0)
    trainer = trainer_class(cfg)
    trainer.train()
    return torch.cat([tensor.flatten() for tensor in trainer.model.parameters()]).detach()


def predict(cfg):
    seed_all_rng(0)
    photo = np.random.default_rng(0).integers(0, 255, (64, 96, 3), np.uint8)
    found = DefaultPredictor(cfg)(photo)["instances"]
    return found.pred_keypoints if cfg.MODEL.KEYPOINT_ON else found.scores


def test_every_key_is_listed():
    ours = flatten(default_config()).keys() - flatten(get_cfg()).keys()
    listed = [*OBEYED, *(REFUSED_IN_TRAINING | REFUSED_IN_PREDICTION), *NO_EFFECT_ON_RESULTS]
    assert sorted(listed) == sorted(ours)


@pytest.mark.slow
@pytest.mark.parametrize("key", OBEYED)
def test_a_key_changes_the_trained_weights(key, registered_scenes):
    model, value = OBEYED[key]
    if "TIMM" in key:
        pytest.importorskip("timm")
    run = predict if model is KEYPOINTS else train  # The scenes have no keypoints.
    try:
        before = run(config(model))
    except InputError:
        if model is not PRETRAINED_TIMM:
            raise
        pytest.skip("the hub cannot be reached")
    assert before.isfinite().all() and torch.equal(before, run(config(model)))
    after = run(config(model, key, value))
    assert after.isfinite().all() and not torch.equal(before, after)


@pytest.mark.parametrize(
    "key", ["MODEL.GN.NUM_GROUPS", "MODEL.GN.EPS", "MODEL.WEIGHT_STANDARDIZATION"]
)
def test_a_key_changes_the_prediction(key):
    model, value = OBEYED[key]
    before = predict(config(model))
    assert len(before) and torch.equal(before, predict(config(model)))
    assert not torch.equal(before, predict(config(model, key, value)))


@pytest.mark.parametrize(
    ("run", "key", "value"),
    [
        *((train, *pair) for pair in REFUSED_IN_TRAINING.items()),
        *((predict, *pair) for pair in REFUSED_IN_PREDICTION.items()),
    ],
)
def test_a_key_is_refused(run, key, value, registered_scenes):
    with pytest.raises(InputError, match=r"this needs gn_plugins\.(Trainer|train)"):
        run(config(ZOO_MODEL, key, value))


def test_each_remedy_works_when_followed(registered_scenes):
    class WithOurOptimizer(PlainTrainer):
        build_optimizer = staticmethod(gn_plugins.build_optimizer)

    cfg = config(ZOO_MODEL, "SOLVER.OPTIMIZER", "AdamW", "INPUT.SCALE_JITTER", 0.2)
    with pytest.raises(InputError, match=r"sets INPUT\.SCALE_JITTER, and") as refusal:
        train(cfg, WithOurOptimizer)
    cfg.merge_from_list(ast.literal_eval(str(refusal.value).partition("merge_from_list")[2]))
    assert not torch.equal(train(cfg, WithOurOptimizer), train(config(ZOO_MODEL)))


def test_a_classifier_with_a_loader_of_ones_own_is_refused_too():
    with pytest.raises(InputError, match=r"SOLVER\.OPTIMIZER, and this needs"):
        train(config(RESNET, "SOLVER.OPTIMIZER", "AdamW"))


def test_eval_takes_the_checkpoint_of_detectron2s_trainer(cli, scenes, registered_scenes, tmp_path):
    cfg = config(ZOO_MODEL, "OUTPUT_DIR", str(tmp_path))
    trainer = DefaultTrainer(cfg)
    trainer.train()
    (tmp_path / "mine.yaml").write_text(cfg.dump())
    command = ["eval", tmp_path / "mine.yaml", "--weights", tmp_path / "model_final.pth"]
    cli(*command, "--val", scenes, "--out", tmp_path / "scores")
    refusal = cli(
        *command, "--val", scenes, "--out", tmp_path / "4", "MODEL.GN.NUM_GROUPS=4", status=1
    )
    assert "2 groups" in refusal


@META_ARCH_REGISTRY.register()
class PlainRCNN(GeneralizedRCNN):
    pass


@ROI_MASK_HEAD_REGISTRY.register()
class PlainMaskHead(MaskRCNNConvUpsampleHead):
    pass


def test_a_head_in_a_meta_architecture_of_ones_own_never_keeps_32_groups_in_silence():
    own = ["MODEL.META_ARCHITECTURE", "PlainRCNN", "MODEL.ROI_MASK_HEAD.NAME", "PlainMaskHead"]
    cfg = config(WIDE, *own, "MODEL.ROI_MASK_HEAD.NORM", "GN")
    with pytest.raises(InputError, match=r"NUM_GROUPS, and this needs gn_plugins\.Trainer"):
        predict(cfg)
    model = gn_plugins.Trainer.build_model(cfg).eval()
    assert model.roi_heads.mask_head.mask_fcn1.norm.num_groups == 2
    assert len(model([{"image": torch.rand(3, 64, 64) * 255}])[0]["instances"])


def test_our_loader_serves_its_keys_under_detectron2s_trainer(registered_scenes):
    class WithOurLoader(PlainTrainer):
        build_train_loader = gn_plugins.Trainer.build_train_loader

    jittered = train(config(ZOO_MODEL, "INPUT.SCALE_JITTER", 0.2), WithOurLoader)
    assert not torch.equal(jittered, train(config(ZOO_MODEL), WithOurLoader))
