"""train with data alone: what it chooses, and that the result is an ordinary run."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from PIL import Image

from gn_plugins.config import ConfigSource, Origin, read_config
from gn_plugins.data.dataset import Dataset
from gn_plugins.data.findings import Findings
from gn_plugins.data.loaders import seeded_everywhere
from gn_plugins.data.sources import read_dataset
from gn_plugins.errors import InputError
from gn_plugins.tasks import task_for, task_of
from gn_plugins.tasks.recipe import Hardware
from gn_plugins.weights.fetch import fetch
from gn_plugins.weights.published import PUBLISHED
from gn_plugins.workflows import conversion
from gn_plugins.workflows import recipe as choose
from gn_plugins.workflows.request import Request, check_settings
from gn_plugins.workflows.resolve import resolve

from ..classifiers import RESNET, with_norm, write_tinted_noise
from ..easy_data import (
    COLOURS,
    add_keypoints,
    ramp,
    write_coco,
    write_ramps,
    write_segments,
    write_tiles,
)
from ..support import COMMON, DETECTOR, config, final_weights, metrics, results

SMALL = [
    *COMMON,
    "INPUT.MIN_SIZE_TRAIN=64,64",
    "INPUT.MIN_SIZE_TEST=64",
    "MODEL.RPN.POST_NMS_TOPK_TEST=10",
]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def fail(name):
        if "://" not in name and name not in PUBLISHED:
            return fetch(name)
        raise InputError(f"Cannot download {name}.")

    monkeypatch.setattr(choose, "fetch", fail)


def boxes_of(side, image=(1600, 1200)):
    objects = [{"category_id": 0, "bbox": [5, 5, side, side], "iscrowd": 0}]
    records = [
        {"file_name": "a", "width": image[0], "height": image[1], "annotations": objects}
    ] * 50
    return Dataset("data", "coco", records, ["a"], Findings("data"))


def chosen_for(data, hardware):
    recipe = task_for(data).config.recipe(data, hardware)
    chosen = [*read_config(recipe.config), ConfigSource(Origin.PLUGIN, "recipe", recipe.changes)]
    check_settings(resolve([*chosen, ConfigSource(Origin.PLUGIN, "recipe", recipe.from_scratch)]))
    return check_settings(resolve(chosen)).cfg


@pytest.mark.parametrize("hardware", [Hardware(2), Hardware(16, 24)])
@pytest.mark.parametrize("side", [8, 20, 40, 300])
def test_objects_reach_the_model_large_enough_for_its_anchors(side, hardware):
    cfg = chosen_for(boxes_of(side), hardware)
    seen = side * cfg.INPUT.MIN_SIZE_TEST / (cfg.INPUT.TILE or 1200)
    anchors = [size for level in cfg.MODEL.ANCHOR_GENERATOR.SIZES for size in level]
    assert seen >= 11 and min(max(seen / size, size / seen) for size in anchors) < 1.3
    assert (side > 8 or cfg.INPUT.TILE) and (side < 300 or not cfg.INPUT.TILE)
    assert not cfg.MODEL.MASK_ON


@pytest.mark.parametrize(
    ("side", "classes", "expected"), [(900, "a", 192), (900, "ab", 256), (300, "a", 256)]
)
def test_a_cpu_sees_one_class_of_large_objects_in_fewer_pixels(side, classes, expected):
    data = replace(boxes_of(side), classes=list(classes))
    assert expected == chosen_for(data, Hardware(2)).INPUT.MIN_SIZE_TEST
    assert chosen_for(data, Hardware(2, 24)).INPUT.MIN_SIZE_TEST == 800


@pytest.mark.parametrize("hardware", [Hardware(2), Hardware(16, 24)])
@pytest.mark.parametrize(
    ("sides", "zoom"),
    [
        ([(100, 300), (150, 400)], 0.25),
        ([(200, 208), (240, 250)], 0.02),  # Coins under a fixed camera.
        ([(100, 300), (200, 200)], 0),
    ],
)
def test_the_zoom_cannot_confuse_classes_that_differ_in_size(sides, zoom, hardware):
    data = replace(boxes_of(300), classes=["a", "b", "rare"])
    objects = [{"category_id": 2, "bbox": [5, 5, 300, 300], "iscrowd": 0}]
    for label, own in enumerate(sides):
        objects += 5 * [{"category_id": label, "bbox": [5, 5, s, s], "iscrowd": 0} for s in own]
    data.records = [data.records[0] | {"annotations": objects}]
    assert zoom == chosen_for(data, hardware).INPUT.SCALE_JITTER


def test_a_gpu_gets_a_full_model_in_a_micro_batch_that_follows_its_memory(motions, tmp_path):
    for data in (
        boxes_of(300),
        read_dataset(str(motions)),
        read_dataset(str(write_tinted_noise(tmp_path, 2))),
    ):
        small, large = (chosen_for(data, Hardware(8, memory)) for memory in (2.5, 80))
        assert large.MODEL.RESNETS.DEPTH == 50 and large.SOLVER.AMP.ENABLED
        assert small.SOLVER.MICRO_BATCH < large.SOLVER.MICRO_BATCH == large.SOLVER.IMS_PER_BATCH
        assert large.MODEL.GN.CHANNELS_LAST and large.MODEL.GN.RECOMPUTE == "cheap"
        assert not chosen_for(data, Hardware(2)).SOLVER.AMP.ENABLED
        assert chosen_for(data, Hardware(2, cpu_has_bf16=True)).SOLVER.AMP.ENABLED


@pytest.mark.slow
def test_a_detector_offline_holds_out_resumes_and_repeats(cli, tmp_path):
    write_tiles(tmp_path / "train.json", 12, 0, COLOURS)
    content = json.loads((tmp_path / "train.json").read_text())
    content["categories"].append({"id": 99, "name": "unicorn"})
    content["annotations"] = [
        o for o in content["annotations"] if o["image_id"] != content["images"][0]["id"]
    ]
    (tmp_path / "train.json").write_text(json.dumps(content))
    run, data = tmp_path / "run", tmp_path / "train.json"
    command = ["train", "--train", data, "--out", run, *SMALL]
    assert 'add: --weights ""' in cli(*command, status=1) and not run.exists()
    command += ["--weights", ""]
    said = cli(*command, "SOLVER.MAX_ITER=2")
    assert "should take about" in said and re.search("no training example.*unicorn", said)
    assert "Training on 11 files" in said  # The image without objects is among them.
    assert "seen_in_training" not in results(run)
    cli("train", run / "config.yaml", "--out", tmp_path / "again")
    torch.testing.assert_close(
        final_weights(tmp_path / "again"), final_weights(run), rtol=0, atol=0
    )
    cli(*command, "--resume", "SOLVER.MAX_ITER=3")
    assert len(metrics(run)) == 3
    assert "training score" not in cli("eval", run)


@pytest.mark.slow
def test_a_video_model(cli, motions, tmp_path):
    cli(
        *("train", "--weights", "", "--train", motions, "--out", tmp_path, *COMMON),
        *("SOLVER.MAX_ITER=1", "SOLVER.IMS_PER_BATCH=2", "TEST.NUM_CLIPS=1", "--val", motions),
    )
    assert results(tmp_path)["classification"]["scored"] == 8


@pytest.mark.slow
def test_bn_weights_are_converted_once_and_bring_their_shape(cli, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "_SAMPLES", 48)
    photos = write_tinted_noise(tmp_path / "photos", 6)
    cli(
        "train", *with_norm("BN"), "SOLVER.MAX_ITER=60", "--train", photos, "--out", tmp_path / "bn"
    )
    command = ["train", "--train", photos, "--val", photos, "--weights", tmp_path / "bn", *COMMON]
    command += ["INPUT.CROP_SIZE=40", "INPUT.MIN_SIZE_TEST=40"]
    command += ["SOLVER.MAX_ITER=1", "SOLVER.BASE_LR=0", "--out"]
    assert "Converting" in cli(*command, tmp_path / "first")
    assert "Converting" not in cli(*command, tmp_path / "second")
    cli("eval", tmp_path / "bn", "--val", photos)
    assert (
        results(tmp_path / "second")["classification"]["top1"]
        >= results(tmp_path / "bn")["classification"]["top1"] - 6
        > 60
    )

    by_default = ["train", "--train", scenes, *SMALL, "SOLVER.MAX_ITER=1", "--weights"]
    assert "keeps its BN" in cli(*by_default, tmp_path / "bn", "--out", tmp_path / "frozen")
    assert "Convert" not in cli(*by_default, tmp_path / "frozen", "--out", tmp_path / "again")
    model = config(tmp_path / "again/config.yaml").MODEL
    assert (model.RESNETS.NORM, model.FPN.NORM) == ("FrozenBN", "GN")

    command = ["train", "quick/mask_rcnn_gn.yaml"]
    command += ["--train", scenes, "--weights", tmp_path / "bn", *SMALL]
    assert "Remove that setting" in cli(
        *command, "--out", tmp_path / "detector", "MODEL.RESNETS.DEPTH=34", status=1
    )
    cli(*command, "--out", tmp_path / "detector", "SOLVER.MAX_ITER=1")
    cli(*command, "--out", tmp_path / "detector", "SOLVER.MAX_ITER=2", "--resume")
    resnet = config(tmp_path / "detector/config.yaml").MODEL.RESNETS
    assert (resnet.NORM, resnet.STEM_OUT_CHANNELS) == ("WideGN", 8)


@pytest.mark.slow
def test_minutes_that_cannot_work_are_refused(cli, scenes, tmp_path):
    command = ["train", *DETECTOR, "--train", scenes, "--out", tmp_path, "--minutes"]
    assert "above 0" in cli(*command, 0, status=1)
    assert "only one of" in cli(*command, 1, "--epochs", 2, status=1)
    assert "too short" in cli(*command, 1e-5, status=1)


@pytest.mark.slow
def test_the_best_model_is_handed_back_and_a_longer_run_goes_on_from_the_last(tmp_path):
    from detectron2.engine import HookBase

    import gn_plugins

    class Spoil(HookBase):
        def after_step(self):
            if self.trainer.steps_done == 40:
                self.trainer.model.linear.weight.data.neg_()

    data, unseen = (
        write_tinted_noise(tmp_path / "data", 8, faintest=50),
        write_tinted_noise(tmp_path / "val", 4, 1, 50),
    )
    opts = [*RESNET[1:], "TEST.KEEP_BEST", True, "TEST.EVAL_PERIOD", 10]
    opts += ["INPUT.COLOR_JITTER", 0, "INPUT.PCA_LIGHTING", 0, "SOLVER.MAX_ITER"]
    run = {"train": data, "val": unseen, "out": tmp_path / "run"}
    top1 = gn_plugins.train(RESNET[0], opts=[*opts, 40], hooks=[Spoil()], **run)["classification"][
        "top1"
    ]
    assert (
        top1 == max(line.get("classification/top1", 0) for line in metrics(tmp_path / "run")) > 50
    )
    best = torch.load(tmp_path / "run/model_best.pth")["model"]
    torch.testing.assert_close(gn_plugins.load(tmp_path / "run").model.state_dict(), best)
    gn_plugins.train(RESNET[0], opts=[*opts, 41], resume=True, **run)
    losses = [line["total_loss"] for line in metrics(tmp_path / "run")]
    assert losses[40] > 1.1 > min(losses)


def test_the_backbone_has_its_own_rate():
    from detectron2.modeling import build_model

    import gn_plugins

    cfg = config(*DETECTOR, "SOLVER.BACKBONE_LR_FACTOR", "0.1", "SOLVER.BASE_LR", "1")
    model = build_model(cfg)
    rates = {
        p: group["lr"]
        for group in gn_plugins.build_optimizer(cfg, model).param_groups
        for p in group["params"]
    }
    assert {name: rates[p] for name, p in model.named_parameters()} == {
        name: 0.1 if "bottom_up" in name else 1 for name, _ in model.named_parameters()
    }


def chosen_from(path, *options):
    """The config that train would start from, and the data."""
    command_line = Request(None, [*COMMON, *options], train=str(path), weights="").command_line()
    data = read_dataset(str(path))
    sources, _, _ = choose.choose_recipe(command_line, [data], 1)
    return resolve([*sources, command_line]).cfg, data


class ShapeDetector(torch.nn.Module):
    """Finds the left half of an image, and is sure of it only at the width that it learned."""

    def __init__(self, width):
        super().__init__()
        self.width = width
        self.seen = []

    def forward(self, samples):
        outputs = []
        for sample in samples:
            self.seen.append(tuple(sample["image"].shape[1:]))
            scores = [0.9] if sample["image"].shape[2] == self.width else [0.3] * 4
            box = [0, 0, sample["width"] / 2, sample["height"]]
            found = Instances((sample["height"], sample["width"]), scores=torch.tensor(scores))
            found.pred_boxes = Boxes(torch.tensor([box] * len(scores)))
            outputs.append({"instances": found})
        return outputs


def answers(cfg, model, *sizes):
    task = task_of(cfg)
    records = [task.data.record_of(Image.new("RGB", size)) for size in sizes]
    return task.inference.outputs(cfg, model, [*map(task.data.mapper(cfg, False), records)])


@pytest.mark.parametrize(
    ("width", "bars", "notes", "seen"),
    [
        (64, 0, "", [384, 256]),
        (64, 0, "* Resize to 64x64 (Stretch)", [256]),
        (64, 0, "* Resize to 64x64 (Fill (with center crop))", [384, 256]),
        (64, 0, "* Resize to 640x640 (Stretch)", [384, 256]),
        (64, 8, "", [384]),
        (96, 0, "", [384]),
    ],
)
def test_only_an_exports_notes_show_that_squares_were_stretched(width, bars, notes, seen, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(64, width, 3), dtype=np.uint8)
    pixels[:bars] = pixels[64 - bars :] = 0
    (tmp_path / "README.roboflow.txt").write_text(notes)
    path = write_coco(tmp_path / "train/images/a.json", [(pixels, [(0, 5, 9, 20, 20)])], ["a"])
    model = ShapeDetector(256)
    answers(chosen_from(path)[0], model, (300, 200))
    assert model.seen == [(256, own) for own in seen]


@pytest.mark.parametrize(("learned", "best"), [(64, [0.9, 0.9]), (96, [0.3, 0.9])])
def test_each_image_gets_the_shape_that_the_model_is_surer_of(learned, best):
    model = ShapeDetector(learned)
    found = answers(config(*DETECTOR, "TEST.BOTH_SHAPES=True"), model, (200, 200), (300, 200))
    assert [float(own.scores[0]) for own in found] == pytest.approx(best)
    assert model.seen == [(64, 64), (64, 96), (64, 64)]


@pytest.mark.parametrize(
    ("classes", "options", "flipped"),
    [
        (["b", "d"], [], {False}),
        (["tooth_11", "tooth_21"], [], {False}),
        (["left", "right"], [], {False}),
        (["tile"], [], {False, True}),
        (["b", "d"], ["INPUT.RANDOM_FLIP=horizontal"], {False, True}),
    ],
)
def test_a_detector_flips_only_a_single_class(classes, options, flipped, tmp_path):
    pixels = ramp(np.random.default_rng(0), 0, 48, 64)
    objects = [(label, 5, 5, 20, 20) for label in range(len(classes))]
    cfg, data = chosen_from(write_coco(tmp_path / "a.json", [(pixels, objects)], classes), *options)
    mapper = task_for(data).data.mapper(cfg, True)
    with seeded_everywhere(0):
        images = [mapper(data.records[0])["image"] for _ in range(12)]
    assert {bool(image[..., 0].sum() < image[..., -1].sum()) for image in images} == flipped
    assert (True in flipped) == cfg.TEST.AUG.FLIP


def test_no_other_task_flips_labels_that_a_mirror_may_change(tmp_path):
    pixels = np.zeros((48, 64, 3), np.uint8)
    one_class = write_coco(tmp_path / "points/a.json", [(pixels, [(0, 5, 5, 20, 20)])], ["tile"])
    paths = [
        write_ramps(tmp_path / "images", 1, 0, classes=("b", "d")),
        write_ramps(tmp_path / "videos", 1, 0, ".mp4", ("east", "west")),
        write_segments(tmp_path / "segments", 2, 0),
        add_keypoints(one_class),
    ]
    assert [chosen_from(path)[0].INPUT.RANDOM_FLIP for path in paths] == ["none"] * 4


@pytest.mark.parametrize("pretrained", [True, False])
def test_a_timm_backbone_with_its_own_weights_is_fine_tuned(pretrained, scenes):
    options = ["MODEL.BACKBONE.NAME=build_timm_fpn_backbone", f"MODEL.TIMM.PRETRAINED={pretrained}"]
    command_line = Request(None, [*COMMON, *options], weights="").command_line()
    sources, _, _ = choose.choose_recipe(command_line, [read_dataset(str(scenes))], 1)
    assert resolve(sources)["SOLVER.BACKBONE_LR_FACTOR"] == (0.2 if pretrained else 1)


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("MODEL.MASK_ON=True", (4, True)),
        ("MODEL.KEYPOINT_ON=True", (4, False)),
        ("MODEL.ROI_HEADS.NAME=CascadeROIHeads", (4, False)),
        ("MODEL.META_ARCHITECTURE=RetinaNet", (0, False)),
    ],
)
def test_the_recipe_sets_only_what_the_heads_can_obey(option, expected, scenes):
    command_line = Request(None, [*COMMON, option], weights="").command_line()
    sources, _, _ = choose.choose_recipe(command_line, [read_dataset(str(scenes))], 1)
    heads = resolve(sources).cfg.MODEL.ROI_HEADS
    assert expected == (heads.JITTERED_BOXES, heads.IOU_SCORES)
