"""MODEL.ROI_HEADS.JITTERED_BOXES and IOU_SCORES."""

import pytest
import torch
from detectron2.structures import Boxes, pairwise_iou
from detectron2.utils.events import EventStorage

from gn_plugins.errors import InputError
from gn_plugins.modeling.batched import roi_heads
from gn_plugins.modeling.builders import inapplicable_settings

from .detectors import (
    CASCADE,
    FPN,
    R18,
    detect,
    in_float64,
    mean_of_each_alone,
    require_close,
    scenes,
    seeded_model,
    step,
)

BOTH = ["MODEL.ROI_HEADS.JITTERED_BOXES=4", "MODEL.ROI_HEADS.IOU_SCORES=True"]


@pytest.mark.parametrize("options", [[], CASCADE, ["MODEL.GN.IGNORE_PADDING=False"]])
def test_jittered_boxes_lie_around_their_objects_and_most_are_positives(options):
    _, model = seeded_model("cpu", FPN, *R18, "MODEL.ROI_HEADS.JITTERED_BOXES=50", *options)
    seen = []
    model.roi_heads.register_forward_pre_hook(lambda _, args: seen.extend(args[2]))
    samples = scenes()
    step(model, samples)
    assert [len(proposals) for proposals in seen] == [10 + 4 * 50, 10 + 50, 10]
    true_boxes = samples[0]["instances"].gt_boxes
    assert true_boxes.tensor.equal(scenes()[0]["instances"].gt_boxes.tensor)
    overlaps = pairwise_iou(seen[0].proposal_boxes[10:], true_boxes)
    own = overlaps[torch.arange(200), torch.arange(200) // 50]
    assert 0.25 <= own.min() < own.max() < 1
    assert 0.8 < (own > 0.5).float().mean() < 1


@pytest.mark.parametrize("options", [[], ["MODEL.GN.IGNORE_PADDING=False"], ["MODEL.FPN.NORM=BN"]])
def test_a_class_learns_the_iou_of_its_predicted_box(options, monkeypatch):
    _, model = seeded_model("cpu", FPN, *R18, *BOTH, *options)
    predictor = model.roi_heads.box_predictor
    torch.nn.init.normal_(predictor.bbox_pred.bias, std=1)
    seen = {}
    predictor.register_forward_hook(lambda _, __, outputs: seen.update(outputs=outputs))
    sample_rois = roi_heads._sample_rois
    monkeypatch.setattr(
        roi_heads, "_sample_rois", lambda *args: seen.setdefault("rois", sample_rois(*args))
    )
    sample = scenes()[0]
    losses, _ = step(model, [sample])

    _, boxes, classes, matched = seen["rois"]
    logits, deltas = (output.detach() for output in seen["outputs"])
    predicted = predictor.box2box_transform.apply_deltas(deltas, boxes).view(len(boxes), 3, 4)
    expected = []
    for row, log_scores in enumerate(logits.double().log_softmax(dim=1)):
        label = classes[row]
        overlap = 0
        if label < 3:
            found = Boxes(predicted[row, label][None])
            overlap = pairwise_iou(found, sample["instances"].gt_boxes)[0, matched[row]]
            assert 0 < overlap < 1
        expected.append(-overlap * log_scores[label] - (1 - overlap) * log_scores[3])
    assert 0 < (classes < 3).sum() < len(classes)
    assert losses["loss_cls"].item() == pytest.approx(sum(expected).item() / len(expected), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["together", "apart"])
def test_an_image_still_gets_the_losses_that_it_has_alone(mode, device):
    _, model = seeded_model(device, FPN, *R18, *BOTH, "MODEL.GN.BATCHING", mode)
    model = in_float64(model)
    together = step(model, scenes())
    require_close(together, mean_of_each_alone(model, scenes()))
    model.proposal_generator.jittered_boxes = 0
    assert step(model, scenes())[0]["loss_box_reg"] != together[0]["loss_box_reg"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["together", "apart"])
def test_hooks_and_pictures_change_no_loss(mode):
    options = [FPN, *R18, *BOTH, "MODEL.GN.BATCHING", mode]
    expected, _ = step(seeded_model("cpu", *options)[1], scenes())
    _, model = seeded_model("cpu", *options, "VIS_PERIOD=1")
    called = set()
    for part in model.modules():
        part.register_forward_hook(lambda part, *_: called.add(part))
    with EventStorage() as storage:
        torch.testing.assert_close(model(scenes()), expected, rtol=0, atol=0)
    assert {model.proposal_generator, model.roi_heads} <= called
    pictures = {name.split(";")[0] for name, *_ in storage._vis_data}
    assert pictures == {"Left: GT bounding boxes", "Left: mask prediction"}


@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("IOU_SCORES", CASCADE),
        ("IOU_SCORES", ["MODEL.KEYPOINT_ON=True", "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS=[8]"]),
        ("IOU_SCORES", ["MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES=True"]),
        (
            "JITTERED_BOXES",
            [
                "MODEL.META_ARCHITECTURE=GNRetinaNet",
                'MODEL.RETINANET.IN_FEATURES=["p3"]',
                "MODEL.ANCHOR_GENERATOR.SIZES=[[32]]",
                "MODEL.RETINANET.SCORE_THRESH_TEST=0.0",
            ],
        ),
    ],
)
def test_a_setting_that_cannot_be_obeyed_stops_training_but_not_prediction(key, options):
    cfg, model = seeded_model("cpu", FPN, *R18, *BOTH, *options)
    detect(model, scenes()[:1])
    with pytest.raises(InputError, match=key):
        step(model, scenes())
    assert f"MODEL.ROI_HEADS.{key}" in inapplicable_settings(cfg)
