"""Runs that start from a whole trained model: an earlier run, or a published one."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from detectron2.utils.file_io import Detectron2Handler
from PIL import Image
from pytorchvideo.models import hub as video_models

import gn_plugins
from gn_plugins.engine.checkpoint import Checkpoint
from gn_plugins.tasks.recipe import Hardware
from gn_plugins.weights.published import PUBLISHED
from gn_plugins.workflows import conversion, recipe

from ..classifiers import RESNET, write_tinted_noise
from ..easy_data import COLOURS, write_ramps, write_tiles
from ..support import COMMON, DETECTOR, config, final_weights, results
from ..weights.zoo import GN, PANOPTIC, SLIM, as_if_trained, write_zoo_file, zoo_model

NO_LEARNING = ["SOLVER.MAX_ITER=1", "SOLVER.BASE_LR=0"]
SMALL = ["INPUT.MIN_SIZE_TRAIN=64,", "INPUT.MIN_SIZE_TEST=64", "SOLVER.IMS_PER_BATCH=2"]
SMALL += ["MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE=8", "SOLVER.MICRO_BATCH=2"]


def with_classes(source, path, rename):
    """Copies a COCO file beside itself, with ``rename`` applied to the list of its class names."""
    content = json.loads(source.read_text())
    old = {category["id"]: category["name"] for category in content["categories"]}
    names = rename(list(old.values()))
    ids = {name.lower(): number for number, name in enumerate(names, 1)}
    content["categories"] = [{"id": ids[name.lower()], "name": name} for name in names]
    for item in content["annotations"]:
        item["category_id"] = ids[old[item["category_id"]].lower()]
    path.write_text(json.dumps(content))
    return path


@pytest.mark.slow
@pytest.mark.parametrize("form", ["--weights", "config"])
def test_a_continued_run_begins_where_the_first_ended(form, cli, detection_run, scenes, tmp_path):
    more = with_classes(
        scenes, scenes.with_name("more.json"), lambda old: ["new", *map(str.upper, old[::-1])]
    )
    moved = shutil.copytree(detection_run, tmp_path / "moved")
    start = [moved / "config.yaml"]
    if form == "--weights":
        start = ["--weights", moved, *COMMON, "MODEL.ROI_HEADS.SCORE_THRESH_TEST=0.05"]
    run = tmp_path / "run"
    said = cli("train", *start, "--train", more, "--val", more, "--out", run, *NO_LEARNING)
    assert "New classes: new." in said
    for kind in ("bbox", "segm"):
        after = {name.lower(): score for name, score in results(run)[kind].items()}
        for name, score in results(detection_run)[kind].items():
            if name.startswith("AP-"):
                assert after[name.lower()] == pytest.approx(score, abs=0.1)
    cli("train", run / "config.yaml", "--resume", "SOLVER.MAX_ITER=2")


def test_a_classifier_keeps_its_answers_when_a_class_is_added(cli, tmp_path):
    photos = write_ramps(tmp_path / "photos", 4, 0)
    cli("train", *RESNET, "--train", photos, "--out", tmp_path / "first", "SOLVER.MAX_ITER=10")
    write_ramps(photos, 4, 1, classes=("a_new_one",))
    going_on = ["--weights", tmp_path / "first", "--out", tmp_path / "second"]
    cli("train", "--train", photos, *going_on, *COMMON, *NO_LEARNING)
    photo = np.array(Image.open(photos / "lit_left/0.png"))
    before, after = (gn_plugins.load(tmp_path / run)(photo) for run in ("first", "second"))
    assert abs(before[0] - 0.5) > 0.02
    torch.testing.assert_close(after[1:], before, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_held_out_files_stay_held_out_and_trained_files_never_join_them(cli, tmp_path):
    photos = write_tinted_noise(tmp_path / "photos", 10)
    options = [*NO_LEARNING, "DATASETS.HOLD_OUT=0.2"]
    cli("train", *RESNET, "--train", photos, "--out", tmp_path / "first", *options)
    more = write_tinted_noise(tmp_path / "more", 10, 1)
    for path in sorted(photos.glob("*/*")):  # A new export gives the old files new names.
        path.rename(more / path.parent.name / f"renamed_{path.name}")
    going_on = ["--weights", tmp_path / "first", "--out", tmp_path / "second"]
    said = cli("train", *RESNET, "--train", more, *going_on, *options)

    first, second = (
        Checkpoint.load(tmp_path / run / "model_final.pth").files for run in ("first", "second")
    )
    old = {name.replace("renamed_", "") for name in second.held_out.values() if "renamed" in name}
    assert old == set(first.held_out.values())
    assert len(second.held_out) == 2 * len(old) > 0
    assert "seen_in_training" not in results(tmp_path / "second")
    assert f"This score is from only {len(second.held_out)} files" in said


def test_training_sets_are_joined_by_class_name(cli, tmp_path):
    first = write_tiles(tmp_path / "a/a.json", 4, 0, COLOURS)
    second = write_tiles(tmp_path / "b/b.json", 6, 1, ("blue", "red"))
    command = ["train", *DETECTOR, "--train", first, "--train", second, *NO_LEARNING]
    said = cli(*command, "--out", tmp_path / "run")
    assert "Training on 10 files of 3 classes (red, green, blue)" in said
    with_classes(second, second, lambda old: [name.upper() for name in old])
    assert "Spell them alike" in cli(*command, "--out", tmp_path / "other", status=1)


@pytest.mark.parametrize("flag", ["--val", "--out", "--weights", "--epochs"])
def test_any_other_flag_given_twice_is_refused(flag, cli, capsys):
    with pytest.raises(SystemExit):
        cli("train", flag, 1, flag, 2)
    assert f"{flag} is given twice" in capsys.readouterr().err


def test_a_finished_run_of_a_recipe_keeps_no_periodic_checkpoint(cli, tmp_path):
    photos = write_tinted_noise(tmp_path / "photos", 2)
    command = ["train", "--train", photos, "--out", tmp_path / "run", "--weights", "", *COMMON]
    command += ["SOLVER.CHECKPOINT_PERIOD=1", "SOLVER.IMS_PER_BATCH=2", "SOLVER.MICRO_BATCH=2"]
    cli(*command, "SOLVER.MAX_ITER=3")
    assert [path.name for path in tmp_path.glob("run/*.pth")] == ["model_final.pth"]
    cli(*command, "SOLVER.MAX_ITER=4", "--resume")
    assert Checkpoint.load(tmp_path / "run/model_final.pth").trainer.steps_done == 4


@pytest.fixture
def serve(publish, server, monkeypatch):
    """Chooses as for a GPU, and serves a narrow model in the place of a published one."""
    monkeypatch.setattr(recipe, "_hardware", lambda *_: Hardware(8, 24))
    monkeypatch.setattr(Detectron2Handler, "S3_DETECTRON2_PREFIX", f"{server.url}/")

    def put(name, path, values):
        path = publish(name, path)
        server.files[path.name] = path.read_bytes()
        row = replace(PUBLISHED[name], values=PUBLISHED[name].values | values)
        if row.address.startswith("https"):
            row = replace(row, address=f"{server.url}/{path.name}")
        monkeypatch.setitem(PUBLISHED, name, row)
        return path

    return put


def train_by_default(cli, data, run, *options, status=0):
    options = [*COMMON, *NO_LEARNING, "SOLVER.AMP.ENABLED=False", *options]
    return cli("train", "--train", data, "--out", run, *options, status=status)


@pytest.mark.slow
def test_a_gpu_starts_a_detector_from_coco(serve, cli, tmp_path):
    theirs = zoo_model(GN)
    serve(GN, write_zoo_file(theirs, tmp_path / "new"), SLIM)
    data = write_tiles(tmp_path / "data/a.json", 4, 0, ("Car", "tile"))
    assert train_by_default(cli, data, "run", *SMALL).count("CC BY-SA 3.0") == 1

    ours = final_weights(tmp_path / "run")
    for name, tensor in theirs.state_dict().items():
        if "cls_score" in name:  # COCO's car, and the background.
            assert torch.equal(ours[name][[0, 2]], tensor[[2, 80]])
        elif "bbox_pred" in name:
            assert torch.equal(ours[name][:4], tensor[8:12])
        elif "mask_head.predictor" in name:
            assert torch.equal(ours[name][0], tensor[2])
        else:
            assert torch.equal(ours[name], tensor)
    anchors = config("run/config.yaml").MODEL.ANCHOR_GENERATOR
    assert anchors.SIZES == [[32], [64], [128], [256], [512]]
    train_by_default(cli, data, "run", *SMALL, "--resume", "SOLVER.MAX_ITER=2")
    cli("export", "run", "--format", "hub", "--out", "hub", "--check-on", "data/a_1.png")
    assert "CC BY-SA 3.0" in (tmp_path / "hub/README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", [PANOPTIC, "COCO-Detection/retinanet_R_50_FPN_3x"])
def test_other_kinds_of_detector_keep_a_class(name, serve, cli, tmp_path):
    theirs = zoo_model(name)
    serve(name, write_zoo_file(theirs, tmp_path / "new"), SLIM)
    data = write_tiles(tmp_path / "data/a.json", 4, 0, ("tile", "car"))
    keeping_bn = ["--weights", name, "MODEL.RESNETS.NORM=FrozenBN"]
    assert "newly init" not in train_by_default(cli, data, "run", *SMALL, *keeping_bn).lower()
    ((key, ours),) = [x for x in final_weights(tmp_path / "run").items() if "cls_score.w" in x[0]]
    trained = theirs.state_dict()[key]
    if name == PANOPTIC:
        assert torch.equal(ours[1], trained[2])
    else:  # One row for each anchor and class.
        assert torch.equal(ours[1::2], trained[2::80])


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["absent", "changed", "another model"])
def test_a_bad_download_gives_way_to_imagenet(
    fault,
    serve,
    server,
    cli,
    tmp_path,
    monkeypatch,
    caplog,
):
    values = SLIM | {"MODEL.ROI_BOX_HEAD.FC_DIM": 16 if fault == "another model" else 32}
    path = serve(GN, write_zoo_file(zoo_model(GN), tmp_path / "new"), values)
    if fault == "absent":
        server.files.clear()
    elif fault == "changed":
        server.files[path.name] = server.files[path.name].replace(b"Model Zoo", b"model Zoo")

    def stop(name, _):
        raise SystemExit(name)

    monkeypatch.setattr(recipe, "_initial_weights", stop)
    with pytest.raises(SystemExit, match="hf://timm/resnet50"):
        train_by_default(cli, write_tiles(tmp_path / "data/a.json", 4, 0), "run")
    assert f"Starting from ImageNet, since {GN} cannot be used" in caplog.text


@pytest.mark.slow
def test_a_gpu_starts_a_video_model_from_kinetics_converted(serve, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "_MOST_FILES", 10)
    theirs = as_if_trained(video_models.i3d_r50(stem_dim_out=8))
    torch.save({"model_state": theirs.state_dict()}, tmp_path / "new")
    slim = {"STEM_OUT_CHANNELS": 8, "WIDTH_PER_GROUP": 8, "RES2_OUT_CHANNELS": 32}
    serve("I3D_8x8_R50", tmp_path / "new", {f"MODEL.RESNETS.{k}": v for k, v in slim.items()})
    videos = write_ramps(tmp_path / "videos", 10, 0, ".mp4", ("archery", "knitting socks"))
    options = ["SOLVER.IMS_PER_BATCH=2", "SOLVER.MICRO_BATCH=2", "TEST.NUM_CLIPS=1"]
    options += ["INPUT.CROP_SIZE=32", "INPUT.MIN_SIZE_TEST=32"]
    said = train_by_default(cli, videos, "run", *options)
    assert "converted to GN" in said and "New classes: knitting socks." in said
    cfg = config("run/config.yaml")
    assert (cfg.MODEL.RESNETS.NORM, cfg.INPUT.VIDEO.NUM_FRAMES) == ("WideGN", 8)
    train_by_default(cli, videos, "run", *options, "--resume", "SOLVER.MAX_ITER=2")


@pytest.mark.slow
def test_a_bn_detector_is_frozen_or_converted_with_its_heads(cli, scenes, tmp_path):
    norms = [
        f"MODEL.{part}.NORM=BN" for part in ("RESNETS", "FPN", "ROI_BOX_HEAD", "ROI_MASK_HEAD")
    ]
    data = write_tiles(tmp_path / "data/a.json", 12, 0, COLOURS)
    given = ["--train", data, "--val", data]
    first = [*DETECTOR, *norms, "MODEL.GN.NUM_GROUPS=32", "SOLVER.BASE_LR=0.006"]
    cli("train", *first, *given, "--out", tmp_path / "bn", "SOLVER.MAX_ITER=120")
    frozen = ["--weights", tmp_path / "bn", "--out", tmp_path / "frozen"]
    assert "Converting" not in cli("train", *given, *frozen, *COMMON, *NO_LEARNING)
    assert config(tmp_path / "frozen/config.yaml").MODEL.FPN.NORM == "FrozenBN"
    assert results(tmp_path / "frozen")["bbox"]["AP50"] == pytest.approx(
        results(tmp_path / "bn")["bbox"]["AP50"], rel=0.1
    )
    going_on = ["--weights", tmp_path / "bn", "--out", tmp_path / "gn", "MODEL.RESNETS.NORM=WideGN"]
    said = cli("train", *given, *going_on, *COMMON, *NO_LEARNING)
    assert "newly initialised" not in said.lower()
    assert not [name for name in final_weights(tmp_path / "gn") if "running_" in name]
    before, after = (results(tmp_path / run)["bbox"]["AP50"] for run in ("bn", "gn"))
    assert after > 0.85 * before > 20
