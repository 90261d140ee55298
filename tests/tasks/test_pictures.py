"""Objects that touch can be told apart, and their labels read."""

from itertools import combinations, pairwise

import numpy as np

from gn_plugins.tasks.detection.objects import objects_among
from gn_plugins.tasks.detection.pictures import choose_colours, place_labels


def test_only_touching_objects_of_one_class_differ_in_shade():
    row = [[10 * index, 0, 10 * index + 10, 10] for index in range(6)]
    boxes = np.array([*row, [200, 200, 210, 210], [0, 0, 10, 10]], float)
    colours = choose_colours(boxes, [0] * 7 + [1])
    for left, right in pairwise(colours[:6]):
        assert np.abs(np.subtract(left, right)).max() > 60
    assert colours[6] == colours[0]
    assert colours[7] == choose_colours(boxes[:1], [1])[0] != colours[0]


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
