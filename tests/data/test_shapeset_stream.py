import numpy as np
import pytest
from PIL import Image, ImageDraw

from gn_plugins.data.loaders import TrainingSamples
from gn_plugins.data.sampling import SampleStream
from gn_plugins.data.sources import read_dataset
from gn_plugins.data.synthetic import stream
from gn_plugins.data.synthetic.shapes import OUTLINES, SHAPE_SETS, random_poses
from gn_plugins.errors import InputError

from ..easy_data import shapeset_example


def pictures(records):
    return {record["values"].tobytes() for record in records}


@pytest.mark.slow
def test_an_example_depends_only_on_the_seed_and_its_place():
    first = stream.stream_record(3, 10**9)["values"].copy()
    for place in range(0, 2 * stream.drawn.capacity, 200)[:140]:  # Pushes it out of memory.
        stream.stream_record(3, place)
    assert np.array_equal(stream.stream_record(3, 10**9)["values"], first)
    assert not np.array_equal(stream.stream_record(4, 10**9)["values"], first)


def test_the_test_set_is_balanced_and_apart_from_training():
    test = read_dataset("shapeset")
    assert np.bincount([record["label"] for record in test.records]).tolist() == [500] * 9
    assert len(pictures(test.records)) == 4500
    assert not pictures(test.records) & pictures(stream.stream_start(0))


def test_training_goes_on_past_the_first_epoch():
    start = stream.stream_start(0)
    samples, draws = TrainingSamples(start, dict), SampleStream([1] * len(start), 0)
    later = [samples[draws[place]] for place in range(len(start), len(start) + 300)]
    assert (
        len(pictures(later) - pictures(start)) == len({sample["seed"] for sample in later}) == 300
    )


def test_the_upper_shape_hides_at_most_half_of_the_lower():
    _, labels, (lower, upper) = stream.draw_block(np.random.default_rng(0))
    hidden = (lower * upper).sum(axis=1) / lower.sum(axis=1)
    assert 0.4 < hidden.max() <= 0.5
    assert [1 + cover.any() for cover in upper] == [len(SHAPE_SETS[label]) for label in labels]


@pytest.mark.parametrize("kind", range(3))
def test_shapes_are_those_that_pillow_draws(kind):
    covers = stream._covers(np.random.default_rng(kind), np.full(20, kind))
    matrices, centres = random_poses(np.random.default_rng(kind), OUTLINES[kind], 20)
    for cover, corners in zip(covers, OUTLINES[kind] @ matrices + centres, strict=True):
        assert corners.min() >= 0 and corners.max() <= 32
        canvas = Image.new("L", (1024, 1024))
        ImageDraw.Draw(canvas).polygon((corners * 32).flatten().tolist(), fill=255)
        expected = np.asarray(canvas.reduce(32)).flatten() / 255
        assert np.abs(cover - expected).max() < 0.5
        assert np.abs(cover - expected).sum() < 3


@pytest.mark.slow
def test_pictures_show_their_class_as_those_drawn_one_by_one_do():
    def areas(examples):
        shares = [(np.abs(image - np.median(image)) > 10).mean() for image, _ in examples]
        labels = [label for _, label in examples]
        return np.bincount(labels, shares) / np.bincount(labels)

    ours = areas(
        [(record["values"], record["label"]) for record in read_dataset("shapeset").records]
    )
    assert ours == pytest.approx(
        areas([shapeset_example(0, index) for index in range(1350)]), rel=0.2
    )


def test_a_folder_of_the_same_name_is_not_passed_over(tmp_path, monkeypatch):
    (tmp_path / "shapeset").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"Write \./shapeset"):
        read_dataset("shapeset")
