"""detectron2's box regression losses, one value for each box."""

from collections.abc import Callable
from typing import Any

from detectron2.layers import ciou_loss, diou_loss
from fvcore.nn import giou_loss, smooth_l1_loss
from torch import Tensor

_OVERLAP_LOSSES = {"giou": giou_loss, "diou": diou_loss, "ciou": ciou_loss}
BOX_LOSSES = ("smooth_l1", *_OVERLAP_LOSSES)


def box_loss_of(owner: Any, boxes: Tensor, objects: Tensor) -> Callable[[Tensor], Tensor]:
    """From predicted deltas to their losses, by the settings of an RPN or a box predictor.

    Call this before starting the layers that predict them: get_deltas waits for the device.
    """
    transform = owner.box2box_transform
    if owner.box_reg_loss_type != "smooth_l1":
        overlap_loss = _OVERLAP_LOSSES[owner.box_reg_loss_type]
        return lambda deltas: overlap_loss(transform.apply_deltas(deltas, boxes), objects)
    wanted = transform.get_deltas(boxes, objects)
    return lambda deltas: smooth_l1_loss(deltas, wanted, owner.smooth_l1_beta).sum(dim=1)
