import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.modeling import build_model
from detectron2.solver import build_optimizer
from detectron2.structures import Boxes, Instances
from torch import nn

from gn_plugins.errors import InputError

from ..support import DETECTOR, SLIM, config, detection_sample
from .detectors import C4, FPN, detect, step, stock_twin

# channels_last sums in another order; test_economy.py compares it.
STOCK_LAYOUT = ("MODEL.GN.CHANNELS_LAST", "False")


@pytest.fixture(scope="module", params=[FPN, C4])
def pair(request):
    torch.manual_seed(0)
    cfg = config(request.param, *SLIM, *STOCK_LAYOUT)
    model = build_model(cfg)
    return model, stock_twin(cfg, model)


def test_losses_gradients_and_detections_equal_stock(pair):
    samples = [detection_sample(64, 96), detection_sample(90, 70, 1)]
    torch.testing.assert_close(*(step(model, samples) for model in pair), rtol=0, atol=0)
    torch.testing.assert_close(*(detect(model, samples[:1]) for model in pair), rtol=0, atol=0)


def test_detections_do_not_depend_on_batch_mates(pair):
    ours, stock = pair
    samples = [detection_sample(64, 96), detection_sample(150, 130, 1), detection_sample(64, 96, 2)]
    alone = [detect(stock, [sample])[0] for sample in samples]
    for together, expected in zip(detect(ours, samples), alone, strict=True):
        torch.testing.assert_close(together[:3], expected[:3], rtol=1e-3, atol=1e-3)
    assert not torch.allclose(detect(stock, samples)[0][1], alone[0][1], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", [FPN, C4])
def test_training_without_padding_is_the_mean_of_stock_on_each_image_alone(name):
    torch.manual_seed(0)
    cfg = config(name, *SLIM, "MODEL.GN.IGNORE_PADDING", "True")
    model = build_model(cfg)
    stock = stock_twin(cfg, model)
    samples = [detection_sample(64, 96) | {"seed": 5}, detection_sample(130, 70, 1) | {"seed": 6}]
    alone = [step(stock, [sample], sample["seed"]) for sample in samples]
    mean = tuple(
        {key: (first[key] + second[key]) / 2 for key in first}
        for first, second in zip(*alone, strict=True)
    )
    torch.testing.assert_close(step(model, samples), mean, rtol=1e-4, atol=1e-5)


def test_an_image_without_objects_trains_and_no_rois_predict(pair):
    model, _ = pair
    sample = detection_sample(64, 64)
    sample["instances"] = sample["instances"][:0]
    losses, gradients = step(model, [sample])
    assert losses["loss_mask"] == 0
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    nothing = Instances(
        (64, 64), pred_boxes=Boxes(torch.zeros(0, 4)), pred_classes=torch.zeros(0).long()
    )
    assert model.eval().inference([sample], [nothing])[0]["instances"].pred_masks.shape == (
        0,
        64,
        64,
    )


def test_an_object_without_a_mask_trains_only_the_boxes():
    model = build_model(config(*DETECTOR))
    sample = detection_sample(64, 64)
    masked, _ = step(model, [sample])
    sample["instances"].gt_has_mask = torch.tensor([False])
    unmasked, _ = step(model, [sample])
    assert unmasked["loss_mask"] == 0 < masked["loss_mask"]
    assert unmasked["loss_box_reg"] == masked["loss_box_reg"]


def test_gamma_and_beta_do_not_decay():
    cfg = config(FPN, *SLIM)
    model = build_model(cfg)
    groups = {
        p: group for group in build_optimizer(cfg, model).param_groups for p in group["params"]
    }
    norms = [m for m in model.modules() if isinstance(m, nn.GroupNorm) and m.weight.requires_grad]
    assert {(groups[m.weight]["weight_decay"], groups[m.weight]["lr"]) for m in norms} == {
        (0, 0.02)
    }
    assert {(groups[m.bias]["weight_decay"], groups[m.bias]["lr"]) for m in norms} == {(0, 0.04)}
    assert groups[model.roi_heads.box_head.conv1.weight]["weight_decay"] == 1e-4


def test_each_part_has_its_own_norm():
    norms = ["MODEL.FPN.NORM", "LN", "MODEL.ROI_BOX_HEAD.NORM", "IN"]
    norms += ["MODEL.ROI_MASK_HEAD.NORM", ""]
    model = build_model(config(FPN, *SLIM, *norms, "MODEL.GN.CHANNELS_PER_GROUP", "16"))
    assert model.backbone.bottom_up.res5[0].conv3.norm.num_groups == 512 // 16
    assert model.backbone.fpn_output2.norm.num_groups == 1
    assert model.roi_heads.box_head.conv1.norm.num_groups == 64
    assert model.roi_heads.mask_head.mask_fcn1.norm is None
    assert model.roi_heads.mask_head.mask_fcn1.bias is not None


@pytest.mark.parametrize(
    ("name", "key", "part"),
    [
        (FPN, "MODEL.RESNETS.STEM_OUT_CHANNELS", "the stem"),
        (C4, "MODEL.RESNETS.WIDTH_PER_GROUP", "res2"),
        (FPN, "MODEL.FPN.OUT_CHANNELS", "the FPN"),
        (FPN, "MODEL.ROI_BOX_HEAD.CONV_DIM", "the box head"),
        (FPN, "MODEL.ROI_MASK_HEAD.CONV_DIM", "the mask head"),
    ],
)
def test_channels_that_do_not_divide_name_their_part_and_the_key(name, key, part):
    message = f"In {part}, 48 channels do not divide into 32 groups. Change MODEL.GN.NUM_GROUPS"
    with pytest.raises(InputError, match=message):
        build_model(config(name, *SLIM, key, "48"))


@pytest.mark.slow
def test_a_trained_checkpoint_runs_in_stock_detectron2(cli, scenes, tmp_path):
    short = ["SOLVER.IMS_PER_BATCH", "1", "SOLVER.MAX_ITER", "1", "INPUT.MIN_SIZE_TRAIN", "64"]
    name = "coco/scratch_mask_rcnn_R_50_FPN_gn_3x.yaml"
    cli(
        *("train", name, "--train", scenes, "--out", tmp_path),
        *(*SLIM, *short, "DATALOADER.NUM_WORKERS", "0", "SEED", "1"),
    )
    cfg = config(tmp_path / "config.yaml", *STOCK_LAYOUT)
    model = build_model(cfg)
    stock = stock_twin(cfg, model)
    DetectionCheckpointer(stock).load(str(tmp_path / "model_final.pth"), checkpointables=[])
    model.load_state_dict(torch.load(tmp_path / "model_final.pth")["model"])
    sample = [detection_sample(64, 96)]
    torch.testing.assert_close(detect(stock, sample), detect(model, sample), rtol=0, atol=0)
