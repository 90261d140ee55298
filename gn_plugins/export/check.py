"""Compares an exported model's outputs with the run's own."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

from ..errors import InputError
from ..tasks.base import Prediction
from ..tasks.detection.results import detections_of
from .subject import Outputs

_SCORE_TOLERANCE = 0.01
_BOX_TOLERANCE = 1.0  # In pixels.
_MASK_TOLERANCE = 0.05  # As a share of the box.
# Rounding can tip a proposal over a threshold or change which of two boxes NMS keeps.
_MAY_DIFFER = 0.05


def outputs_of(prediction: Instances | Tensor | dict) -> Outputs:
    """Converts what a ``Predictor`` returns for one input to an exported model's named arrays."""
    if isinstance(prediction, Tensor):
        prediction = {"probabilities": prediction}
    elif isinstance(prediction, Instances):
        prediction = {
            "boxes": prediction.pred_boxes.tensor,
            "scores": prediction.scores,
            "classes": prediction.pred_classes,
            "masks": prediction.get_fields().get("pred_masks"),
        }
    return {name: value.numpy() for name, value in prediction.items() if hasattr(value, "numpy")}


def prediction_of(outputs: Outputs) -> Prediction:
    """Converts an exported model's arrays for one input to what its task scores."""
    if "probabilities" in outputs:
        return outputs["probabilities"]
    tensors = {name: torch.from_numpy(array) for name, array in outputs.items()}
    found = Instances((0, 0), pred_boxes=Boxes(tensors["boxes"]))
    found.scores = tensors["scores"]
    found.pred_classes = tensors["classes"]
    if "masks" in tensors:
        found.pred_masks = tensors["masks"]
    return detections_of(found)


def compare(expected: Sequence[Outputs], actual: Sequence[Outputs]) -> str:
    """Checks an export, and raises an InputError if it differs too much from the run.

    Args:
        expected: The run's outputs for each input.
        actual: The exported model's outputs for the same inputs.

    Returns:
        The differences in a sentence.
    """
    pairs = list(zip(expected, actual, strict=True))
    if "boxes" in expected[0]:
        finding, is_close = _compare_detections(pairs)
    else:
        gaps = [np.abs(run[name] - export[name]).max() for run, export in pairs for name in run]
        finding = f"the outputs differ by at most {np.max(gaps):.1e}"
        is_close = np.max(gaps) <= _SCORE_TOLERANCE
    if not is_close:
        raise InputError(f"The export does not match the run, so it is not kept: {finding}.")
    return finding


def _compare_detections(pairs: list[tuple[Outputs, Outputs]]) -> tuple[str, bool]:
    count = 0
    gaps: list[tuple] = []
    for run, export in pairs:
        count += max(len(run["boxes"]), len(export["boxes"]))
        gaps += _matched_gaps(run, export)
    if not count:
        raise InputError(
            "The run finds nothing in these images, so the export cannot be checked. "
            "Give images that have objects with --check-on, or a lower --threshold."
        )
    box, score, mask = np.reshape(gaps, (-1, 3)).max(axis=0, initial=0)
    finding = (
        f"{len(gaps)} of {count} detections agree. Their boxes differ by at most {box:.1e} pixels, "
        f"scores by {score:.1e}"
    )
    if "masks" in pairs[0][0]:
        finding += f" and masks in {mask:.2%} of their box"
    return finding, len(gaps) >= (1 - _MAY_DIFFER) * count


def _matched_gaps(run: Outputs, export: Outputs) -> Iterator[tuple[float, float, float]]:
    """For each detection that both have, how much its box, score and mask differ."""
    free = np.ones(len(export["boxes"]), bool)
    if not len(free):
        return
    for index, box in enumerate(run["boxes"]):
        distances = np.abs(export["boxes"] - box).max(axis=1)
        distances[~free | (export["classes"] != run["classes"][index])] = np.inf
        twin = distances.argmin()
        score = abs(run["scores"][index] - export["scores"][twin])
        mask = 0
        if "masks" in run:
            area = (box[2:] - box[:2] + 1).prod()
            mask = np.count_nonzero(run["masks"][index] != export["masks"][twin]) / area
        if (
            distances[twin] <= _BOX_TOLERANCE
            and score <= _SCORE_TOLERANCE
            and mask <= _MASK_TOLERANCE
        ):
            free[twin] = False
            yield distances[twin], score, mask
