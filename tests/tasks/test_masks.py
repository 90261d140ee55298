import numpy as np
import pytest
import torch
from detectron2.layers import paste_masks_in_image
from detectron2.structures import Boxes, Instances
from pycocotools import mask as mask_utils

from gn_plugins.tasks.detection import masks


@pytest.mark.parametrize("strip", [2**21, 200])
@pytest.mark.parametrize(
    "box", [[0, 0, 70, 50], [3.3, 7.9, 41.2, 30.5], [60.5, 0, 70, 50], [9, 9, 9.6, 30]]
)
@pytest.mark.parametrize("least", [0.0, 0.9])
def test_masks_are_those_that_detectron2_pastes(box, strip, least, monkeypatch):
    monkeypatch.setattr(masks, "_STRIP_PIXELS", strip)
    mask, box = (
        torch.rand(28, 28, generator=torch.Generator().manual_seed(0)).clamp(min=least),
        torch.tensor(box).float(),
    )
    expected = paste_masks_in_image(mask[None], box[None], (50, 70))[0].numpy()
    assert expected.any()
    rle = mask_utils.encode(np.asfortranarray(expected, np.uint8))
    assert masks.paste_as_rle(mask, box, (50, 70)) == {
        "size": [50, 70],
        "counts": rle["counts"].decode(),
    }
    found = Instances((50, 70), pred_boxes=Boxes(box[None]), box_masks=mask[None])
    assert np.array_equal(masks.with_pasted_masks(found).pred_masks[0], expected)
