"""What reaches the model: pixels, boxes, masks and labels, flipped or not."""

import numpy as np
import pytest
import torch
from detectron2.data import DatasetMapper
from detectron2.structures import BitMasks
from PIL import Image

from gn_plugins.data.loaders import seeded_everywhere
from gn_plugins.data.sources import read_dataset
from gn_plugins.tasks.classification.mappers import ImageMapper, VideoMapper
from gn_plugins.tasks.detection.mapper import DetectionMapper
from gn_plugins.tasks.mirror import mirrored_labels, obstacles_to_flipping

from ..classifiers import RESNET
from ..easy_data import SIDES, write_ramps, write_tiles
from ..support import DETECTOR, VIDEO_MODEL, config


def samples_of(mapper, records):
    for seed in range(12):
        with seeded_everywhere(seed):
            yield records[seed % len(records)], mapper(records[seed % len(records)])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options", [[], ["INPUT.FORMAT=RGB", "INPUT.MIN_SIZE_TEST=100", "INPUT.MAX_SIZE_TEST=90"]]
)
def test_a_detectors_samples_are_detectron2s(training, options, scenes):
    cfg, records = (
        config(*DETECTOR, "INPUT.MASK_FORMAT=bitmask", *options),
        read_dataset(str(scenes)).records,
    )
    mapped = [
        list(samples_of(mapper(cfg, training), records))
        for mapper in (DetectionMapper, DatasetMapper)
    ]
    for (_, ours), (_, stock) in zip(*mapped, strict=True):
        assert torch.equal(ours["image"], stock["image"])
        if training:
            ours, stock = ours["instances"], stock["instances"]
            assert len(stock) and torch.equal(ours.gt_boxes.tensor, stock.gt_boxes.tensor)
            assert torch.equal(ours.gt_masks.tensor, stock.gt_masks.tensor)
            assert torch.equal(ours.gt_classes, stock.gt_classes)


@pytest.mark.parametrize("crop", [False, True])
def test_a_flipped_object_has_its_partners_label_and_stays_inside_the_image(crop, tmp_path):
    records = read_dataset(str(write_tiles(tmp_path / "tiles.json", 4, 0))).records
    options = [
        "INPUT.FORMAT=RGB",
        f"INPUT.CROP.ENABLED={crop}",
        f"INPUT.MASK_FORMAT={'bitmask' if crop else 'polygon'}",
    ]
    mapper, swapped = (
        DetectionMapper(config(*DETECTOR, *options, "MODEL.CLASS_NAMES", str(SIDES)), True),
        set(),
    )
    for record, sample in samples_of(mapper, records):
        objects, (red, green, _) = sample["instances"], sample["image"] > 200
        masks = (
            objects.gt_masks if crop else BitMasks.from_polygon_masks(objects.gt_masks, *red.shape)
        )
        assert (red | green)[masks.tensor[0]].float().mean() > 0.85
        assert objects.gt_boxes.inside_box(red.shape, 1e-3).all()
        red_is_right = red.nonzero()[:, 1].float().mean() > green.nonzero()[:, 1].float().mean()
        assert objects.gt_classes.tolist() == [red_is_right]
        swapped.add(bool(red_is_right) != record["annotations"][0]["category_id"])
    assert swapped == {True, False}


@pytest.mark.parametrize(
    ("model", "mapper", "suffix"),
    [(RESNET, ImageMapper, ".png"), (VIDEO_MODEL, VideoMapper, ".mp4")],
)
def test_a_flipped_file_has_its_partners_label(model, mapper, suffix, tmp_path):
    records, swapped = read_dataset(str(write_ramps(tmp_path, 1, 0, suffix))).records, set()
    for record, sample in samples_of(
        mapper(config(*model, "MODEL.CLASS_NAMES", str(SIDES)), True), records
    ):
        pixels = sample["image"].float()
        assert sample["label"] == (pixels[..., -4:].mean() > pixels[..., :4].mean())
        swapped.add(sample["label"] != record["label"])
    assert swapped == {True, False}


@pytest.mark.parametrize(
    "pair",
    [
        ("left", "right"),
        ("back_left_door", "Back Right Door"),
        ("swipeleft", "swiperight"),
        ("TurnLeft", "TurnRight"),
        ("pushing from left to right", "pushing from right to left"),
        ("turn counter-clockwise", "turn clockwise"),
        ("Tür links", "Tür rechts"),
        ("左手", "右手"),
    ],
)
def test_pairs_are_swapped(pair):
    classes = [pair[0], "bright upright cleft", pair[1]]
    assert mirrored_labels(classes) == [2, 1, 0]
    assert obstacles_to_flipping(classes, "horizontal") == []
    assert obstacles_to_flipping(classes, "vertical") == list(pair)


@pytest.mark.parametrize("ends", [("+", "-"), ("", "-"), (" 1", " -1"), ("1.5", "15"), ("<", ">")])
def test_a_flip_changes_the_side_and_keeps_the_sign(ends):
    classes = [side + end for side in ("left", "right") for end in ends]
    assert mirrored_labels(classes) == [2, 3, 0, 1]


def test_two_flips_give_every_label_back():
    classes = ["left_a", "left_A", "right_a"]
    assert mirrored_labels(classes) == [0, 2, 1]
    assert obstacles_to_flipping(classes, "horizontal") == ["left_a"]


@pytest.mark.parametrize(
    "unsure",
    [["left_mirror"], ["RightTurn"], ["左手"], ["L_eye", "R_eye"], ["L", "R"], ["left+", "right-"]],
)
def test_a_side_without_a_sure_partner_is_not_swapped_and_stops_the_flip(unsure):
    classes = ["size M", *unsure]
    assert mirrored_labels(classes) == list(range(len(classes)))
    assert obstacles_to_flipping(classes, "horizontal") == unsure


def test_a_run_does_not_flip_a_side_without_a_partner_unless_told_to(cli, tmp_path):
    data = write_ramps(tmp_path / "data", 2, 0, classes=("left", "other"))
    command = ["train", *RESNET, "SOLVER.MAX_ITER=1", "--train", data]
    remedy = cli(*command, "--out", tmp_path / "a").partition("name none, add ")[2].split()[:2]
    cli(*command, "--out", tmp_path / "b", *remedy)
    flips = [config(tmp_path / name / "config.yaml").INPUT.RANDOM_FLIP for name in "ab"]
    assert flips == ["none", "horizontal"]


def test_a_test_view_is_the_middle_of_the_image(tmp_path):
    (record, _) = read_dataset(str(write_ramps(tmp_path, 1, 0))).records
    views = ImageMapper(config(*RESNET, "INPUT.CROP_SIZE=32"), False)(record)["views"]
    assert np.array_equal(
        views[0].permute(1, 2, 0), np.asarray(Image.open(record["file_name"]))[4:36, 4:36]
    )
