import numpy as np
from pycocotools.coco import COCO

from gn_plugins.data.synthetic.files import write_scenes
from gn_plugins.data.synthetic.shapes import MOTIONS, SHAPE_SETS, draw_scene, moving_shapes

from ..easy_data import shapeset_example


def test_the_stream_is_seeded_and_has_nine_classes():
    examples = [shapeset_example(0, index) for index in range(90)]
    assert {label for _, label in examples} == set(range(9)) == set(range(len(SHAPE_SETS)))
    assert examples[5][0].shape == (32, 32)
    assert np.array_equal(examples[5][0], shapeset_example(0, 5)[0])
    assert not np.array_equal(examples[5][0], shapeset_example(1, 5)[0])


def test_masks_are_disjoint_and_lie_on_the_shapes():
    for seed in range(20):
        scene = draw_scene(np.random.default_rng(seed), [0, 1, 2], (96, 128), (0.3, 0.6))
        covered = np.sum(scene.masks, axis=0)
        assert covered.max() == 1
        shades = [np.median(scene.image[mask]) for mask in [*scene.masks, covered == 0]]
        assert len(set(shades)) == 4
        assert all(
            (scene.image[mask] == shade).mean() > 0.5
            for mask, shade in zip(scene.masks, shades, strict=False)
        )


def test_scenes_are_an_ordinary_coco_file(tmp_path):
    first, second = (write_scenes(tmp_path / name / "train.json", 5, seed=3) for name in "ab")
    assert first.read_bytes() == second.read_bytes()
    coco = COCO(str(first))
    for item in coco.anns.values():
        rows, columns = np.nonzero(coco.annToMask(item))
        assert item["bbox"] == [columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]
        assert item["area"] == len(rows)


def test_motions_share_their_first_frame_and_move_their_own_way():
    videos = {motion: moving_shapes(np.random.default_rng(0), motion, 2, 48) for motion in MOTIONS}
    for motion, video in videos.items():
        assert np.array_equal(video[0], videos["up"][0])
        shifts = [np.multiply(MOTIONS[motion], pixels) for pixels in (1, 2)]
        assert any(np.array_equal(np.roll(video[0], shift, (0, 1)), video[1]) for shift in shifts)
