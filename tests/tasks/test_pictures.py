"""Objects that touch can be told apart, and their labels read."""

from itertools import combinations

import numpy as np
from PIL import Image

from gn_plugins.tasks.detection.objects import objects_among
from gn_plugins.tasks.detection.pictures import draw_on, place_labels


def test_a_black_line_parts_the_masks_of_touching_objects():
    objects = [
        {"category_id": 0, "bbox": [20, 40, 160, 140], "segmentation": [triangle]}
        for triangle in ([20, 40, 180, 40, 20, 180], [180, 180, 180, 40, 20, 180])
    ]
    picture = Image.new("RGB", (200, 200), "white")
    draw_on(picture, objects, ["cell"], (200, 200))
    is_black = (np.asarray(picture) == 0).all(axis=2)
    assert is_black[110, 95:105].any() and not is_black[110, 30:90].any()


def test_labels_of_one_corner_stay_apart_and_on_the_page():
    for corner in (0, 100, 590):
        boxes = np.array([[corner, corner, corner + 10, corner + 10]] * 4, float)
        places = np.array(place_labels(boxes, [(80, 16)] * 4, (600, 600)))
        assert places.min() >= 0 and places.max() <= 600
        for one, other in combinations(places, 2):
            assert (np.minimum(one[2:], other[2:]) <= np.maximum(one[:2], other[:2])).any()


def test_one_label_is_drawn_for_each_box_that_reaches_the_threshold():
    rival, best, apart, faint = (
        {"bbox": [x, 0, 20, 20], "score": score}
        for x, score in [(1, 0.6), (0, 0.9), (15, 0.5), (60, 0.4)]
    )
    assert objects_among([rival, best, apart, faint], 0.5) == [best, apart]
