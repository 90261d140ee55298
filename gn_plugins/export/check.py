"""Compares an exported model's outputs with the run's own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from detectron2.structures import Instances

from ..errors import InputError
from .subject import Outputs

_SCORE, _PIXELS, _MASK = 0.01, 1.0, 0.05
# Rounding can tip a proposal over a threshold or change which of two boxes NMS keeps.
_MAY_DIFFER = 0.05


def outputs_of(answer: Any) -> Outputs:
    """From what a Predictor returns."""
    if isinstance(answer, dict):
        return {name: value.numpy() for name, value in answer.items() if hasattr(value, "numpy")}
    if not isinstance(answer, Instances):
        return {"probabilities": answer.numpy()}
    masks = {"masks": answer.pred_masks} if answer.has("pred_masks") else {}
    tensors = {
        "boxes": answer.pred_boxes.tensor,
        "scores": answer.scores,
        "classes": answer.pred_classes,
    } | masks
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def compare(wanted: Sequence[Outputs], got: Sequence[Outputs]) -> str:
    """The differences in a sentence. Raises if they are too large."""
    pairs = list(zip(wanted, got, strict=True))
    if "boxes" not in wanted[0]:
        gap = np.max(
            [np.abs(own[name] - other[name]).max() for own, other in pairs for name in own]
        )
        return _passed(f"the outputs differ by at most {gap:.1e}", gap <= _SCORE)
    count = sum(max(len(own["boxes"]), len(other["boxes"])) for own, other in pairs)
    if not count:
        raise InputError(
            "The run finds nothing in these images, so the export cannot be checked. "
            "Give images that have objects with --check-on, or a lower --threshold."
        )
    gaps = np.array([gap for own, other in pairs for gap in _twins(own, other)]).reshape(-1, 3)
    box, score, mask = gaps.max(axis=0, initial=0)
    masks = f" and masks in {mask:.2%} of their box" if "masks" in wanted[0] else ""
    found = (
        f"{len(gaps)} of {count} detections agree. Their boxes differ by at most {box:.1e} pixels"
    )
    found += f", scores by {score:.1e}{masks}"
    return _passed(found, len(gaps) >= (1 - _MAY_DIFFER) * count)


def _twins(own: Outputs, other: Outputs) -> list[tuple[float, float, float]]:
    """For each detection that both have, how its box, score and mask differ."""
    gaps, free = [], np.ones(len(other["boxes"]), bool)
    for index, box in enumerate(own["boxes"] if len(free) else ()):
        distances = np.abs(other["boxes"] - box).max(axis=1)
        distances[~free | (other["classes"] != own["classes"][index])] = np.inf
        twin, area = distances.argmin(), (box[2:] - box[:2] + 1).prod()
        mask = (
            np.count_nonzero(own["masks"][index] != other["masks"][twin]) / area
            if "masks" in own
            else 0
        )
        gap = distances[twin], abs(own["scores"][index] - other["scores"][twin]), mask
        if gap[0] <= _PIXELS and gap[1] <= _SCORE and gap[2] <= _MASK:
            gaps.append(gap)
            free[twin] = False
    return gaps


def _passed(finding: str, is_close: Any) -> str:
    if not is_close:
        raise InputError(f"The export does not match the run, so it is not kept: {finding}.")
    return finding
