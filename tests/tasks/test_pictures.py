from gn_plugins.tasks.detection.pictures import worth_drawing


def test_one_label_is_drawn_for_each_box_that_reaches_the_threshold():
    rival, best, apart, faint = (
        {"bbox": [x, 0, 20, 20], "score": score}
        for x, score in [(1, 0.6), (0, 0.9), (15, 0.5), (60, 0.4)]
    )
    assert worth_drawing([rival, best, apart, faint], 0.5) == [best, apart]
