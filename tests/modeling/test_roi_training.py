"""MODEL.ROI_HEADS.JITTERED_BOXES and IOU_SCORES."""

import pytest
import torch
from detectron2.structures import Boxes, pairwise_iou

from gn_plugins.modeling.batched import roi_heads
from gn_plugins.modeling.batched.matching import GroundTruth
from gn_plugins.modeling.batched.rpn import Proposals

from .detectors import (
    FPN,
    R18,
    in_float64,
    mean_of_each_alone,
    require_close,
    scenes,
    seeded_model,
    step,
)

BOTH = ["MODEL.ROI_HEADS.JITTERED_BOXES=4", "MODEL.ROI_HEADS.IOU_SCORES=True"]


def test_jittered_boxes_lie_around_their_objects_and_most_are_positives():
    targets = [sample["instances"] for sample in scenes()]
    gt = GroundTruth(targets, torch.device("cpu"))
    true_boxes = gt.boxes.clone()
    proposals = Proposals(torch.ones(3, 2, 4), torch.ones(3, 2, dtype=torch.bool), torch.tensor(0))
    generators = [torch.Generator().manual_seed(seed) for seed in range(3)]
    joined = roi_heads.with_jittered_boxes(proposals, gt, generators, 50)
    assert joined.valid.sum(dim=1).tolist() == [2 + 4 * 50, 2 + 50, 2]
    assert joined.boxes[:, :2].eq(1).all() and gt.boxes.equal(true_boxes)
    overlaps = pairwise_iou(Boxes(joined.boxes[0, 2:]), targets[0].gt_boxes)
    own = overlaps[torch.arange(200), torch.arange(200) // 50]
    assert 0.25 <= own.min() < own.max() < 1
    assert 0.8 < (own > 0.5).float().mean() < 1


def test_a_class_learns_the_iou_of_its_predicted_box(monkeypatch):
    _, model = seeded_model("cpu", FPN, *R18, *BOTH)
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
    model.jittered_boxes = 0
    assert step(model, scenes())[0]["loss_box_reg"] != together[0]["loss_box_reg"]
