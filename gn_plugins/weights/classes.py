"""Carries a trained predictor's rows over to a model with other classes or keypoints, by name."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .rename import Tensors

# A new class starts this much less likely than the classes that it competes with.
_NEW_CLASS_BIAS = math.log(1e-3)


def match_classes(trained: Sequence[str], wanted: Sequence[str]) -> list[int | None]:
    """Returns the index in ``trained`` of each wanted class, in any letter case, or None."""
    exact = {str(name): index for index, name in enumerate(trained)}
    folded = {name.casefold(): index for name, index in exact.items() if name not in wanted}
    return [exact.get(name, folded.get(name.casefold())) for name in wanted]


def carry_over(
    trained: Tensors, initial: Tensors, matches: Sequence[int | None], num_trained: int
) -> Tensors | None:
    """Returns a predictor's tensors for the new classes.

    Args:
        trained: The tensors of the trained predictor, whose first dimension follows the classes.
        initial: The same tensors of the new model, as they were initialised.
        matches: What ``match_classes`` returned.
        num_trained: The number of trained classes, without the background.

    Returns:
        None if the two predictors differ in more than their classes.
    """
    if trained.keys() != initial.keys():
        return None
    tensors = {}
    for name, tensor in trained.items():
        tensors[name] = _select_rows(name, tensor.float(), initial[name], matches, num_trained)
        if tensors[name].shape != initial[name].shape:
            return None
    return tensors


def carry_keypoints(trained: Tensors, initial: Tensors, matches: Sequence[int | None]) -> Tensors:
    """Returns a keypoint predictor's tensors, in which only new keypoints keep ``initial``'s."""
    tensors = {name: tensor.clone() for name, tensor in initial.items()}
    for name, tensor in tensors.items():
        outputs = 1 if name.endswith("weight") else 0  # It is a transposed conv.
        if trained[name].shape[:outputs] != tensor.shape[:outputs]:
            return trained  # It reads other features, so its shape will not fit.
        for place, index in enumerate(matches):
            if index is not None:
                tensor.select(outputs, place).copy_(trained[name].select(outputs, index))
    return tensors


def _select_rows(
    name: str, trained: Tensor, initial: Tensor, matches: Sequence[int | None], count: int
) -> Tensor:
    is_box_score = "box_predictor" in name and "cls_score" in name
    is_shape = name.startswith("roi_heads.") and not is_box_score
    if is_shape and len(trained) == len(initial) == (4 if "bbox_pred" in name else 1):
        return trained  # One box or mask serves every class.
    if len(trained) % (count + is_box_score) or trained.shape[1:] != initial.shape[1:]:
        return trained  # Its shape will not fit.

    if name.startswith("head."):
        # A dense head has a sigmoid for each anchor and class, and its initial prior is low.
        rows = trained.unflatten(0, (-1, count)).transpose(0, 1)
        new = initial[:: len(matches)]
        if new.shape != rows.shape[1:]:
            return trained
        return _stack(rows, new, matches).transpose(0, 1).flatten(0, 1)

    rows = trained.unflatten(0, (count + is_box_score, -1))
    known = [index for index in matches if index is not None]
    if is_shape or not known:  # There is nothing to disturb, so a new class is the mean object.
        new = rows[:count].mean(dim=0)
    else:
        # Its logit stays below the background's, or below the highest of the known classes.
        new = rows[-1] if is_box_score else rows[known].mean(dim=0)
        if name.endswith("bias"):
            new = new + _NEW_CLASS_BIAS
    if is_box_score:
        matches = [*matches, count]
    return _stack(rows, new, matches).flatten(0, 1)


def _stack(rows: Tensor, new: Tensor, matches: Sequence[int | None]) -> Tensor:
    return torch.stack([new if index is None else rows[index] for index in matches])
