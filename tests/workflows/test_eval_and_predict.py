import json
import shutil

import numpy as np
import pytest
import torch
from detectron2.modeling import build_model
from PIL import Image

from gn_plugins.data import read_clips
from gn_plugins.data.video.clips import write_video
from gn_plugins.ops.backends import cpu_has_bf16
from gn_plugins.tasks import precision
from gn_plugins.tasks.fonts import lettering

from ..easy_data import write_coco
from ..support import DETECTOR, VIDEO_MODEL, config, final_weights, results, scores


def test_eval_repeats_the_runs_scores_whatever_the_class_numbering(
    cli, detection_run, scenes, tmp_path
):
    content = json.loads(scenes.read_text())
    for entry in content["categories"]:
        entry["id"] = 10 - entry["id"]
    for entry in content["annotations"]:
        entry["category_id"] = 10 - entry["category_id"]
    (tmp_path / "val.json").write_text(json.dumps(content))
    data = ["--val", tmp_path / "val.json", "--root", scenes.parent]
    cli("eval", detection_run, *data, "--out", tmp_path / "run")
    cli(
        *("eval", *DETECTOR, "--weights", detection_run / "model_final.pth"),
        *(*data, "--out", tmp_path / "config"),
    )
    assert scores(tmp_path / "run") == scores(tmp_path / "config") == scores(detection_run)


def test_predictions_on_a_folder_score_as_the_run_did(cli, detection_run, scenes, tmp_path):
    cli("predict", detection_run, scenes.with_suffix(""), "--out", tmp_path, "--threshold", "0.1")
    assert len(list(tmp_path.glob("*_pred.png"))) == 7
    picture = np.asarray(Image.open(tmp_path / "00000_pred.png")).astype(int)
    assert np.ptp(picture, axis=2).max() > 30  # The scenes are grey, and the masks are not.
    cli("eval", "--predictions", tmp_path / "coco_results.json", "--val", scenes, "--out", tmp_path)
    assert scores(tmp_path) == scores(detection_run)


def test_class_names_that_no_font_can_draw_get_numbers_and_a_key(cli, tmp_path):
    names = ["cat", "\U00018b00", "\U00018b01"]  # Khitan script
    pixels = np.zeros((64, 64, 3), np.uint8)
    assert lettering(tuple(names)).shown == ["cat", "#2", "#3"]
    data = write_coco(
        tmp_path / "a.json", [(pixels, [(1, 8, 8, 30, 30), (2, 30, 30, 30, 30)])], names
    )
    assert f"{names[1]} [#2], {names[2]} [#3]" in cli(
        "check", data, "--out", tmp_path / "sheet.png"
    )


def test_a_font_that_has_the_letters_is_found():
    # Not in matplotlib's usual font.
    letters = lettering(("cat", "\N{MATHEMATICAL SCRIPT CAPITAL A}"))
    assert letters.shown[1] != "#2" and letters.family != "DejaVu Sans"


def test_any_class_name_and_any_file_name_can_be_drawn(cli, scenes, tmp_path):
    data = shutil.copytree(scenes.parent, tmp_path / "data") / "train.json"
    data.write_text(
        data.read_text().replace("triangle", "$1^$ caf\\u00e9").replace("ellipse", "007")
    )
    cli("train", *DETECTOR, "--train", data, "--out", tmp_path / "run", "SOLVER.MAX_ITER", "1")
    inputs = [
        shutil.copy(data.parent / "train/00000.png", folder) for folder in (tmp_path, data.parent)
    ]
    cli("predict", tmp_path / "run", *inputs, "--out", tmp_path, "--threshold", "0")
    found = json.loads((tmp_path / "coco_results.json").read_text())
    assert {entry["category_name"] for entry in found} == {"$1^$ café", "parallelogram", "007"}
    assert len(list(tmp_path.glob("*_pred.png"))) == 2


@pytest.mark.parametrize("crops", [1, 3])
def test_a_videos_score_is_the_mean_softmax_of_its_clips(crops, cli, video_run, tmp_path):
    video = tmp_path / "wide.mp4"
    write_video(video, np.random.default_rng(0).integers(256, size=(30, 48, 80, 3), dtype=np.uint8))
    printed = cli(
        *("predict", video_run, video, "--out", tmp_path),
        *("TEST.NUM_CLIPS", "10", "TEST.NUM_CROPS", crops),
    )
    cfg = config(video_run / "config.yaml")
    model = build_model(cfg).eval()
    model.load_state_dict(final_weights(video_run))
    clips = read_clips(video, 8, 2, 10)
    views = (
        clips
        if crops == 1
        else torch.cat([clips[..., start : start + 48] for start in (0, 16, 32)])
    )
    expected = model([{"image": view} for view in views]).mean(0).tolist()
    top = json.loads((tmp_path / "predictions.json").read_text())[0]["top"]
    assert {t["class"]: t["score"] for t in top} == pytest.approx(
        dict(zip(cfg.MODEL.CLASS_NAMES, expected, strict=True))
    )
    assert f"wide.mp4: {top[0]['class']}" in printed
    assert Image.open(tmp_path / "wide_pred.png").width > 1000


def test_clips_are_as_in_training_unless_the_user_asks_for_others(
    cli, video_run, motions, tmp_path
):
    cli("eval", video_run, "--out", tmp_path / "longer", "INPUT.VIDEO.NUM_FRAMES", "16")
    shipped = [word for word in VIDEO_MODEL if word not in ("INPUT.VIDEO.NUM_FRAMES", "8")]
    cli("eval", *shipped, "--weights", video_run, "--val", motions, "--out", tmp_path / "named")
    cli("eval", video_run, "--out", tmp_path / "same")
    trained, same, longer, named = (
        (folder / "predictions.json").read_text()
        for folder in (video_run, *(tmp_path / name for name in ("same", "longer", "named")))
    )
    assert trained == same != longer == named


def test_every_video_is_accounted_for(cli, video_run, motions, tmp_path):
    shutil.copy(motions / "up/up_000.mp4", tmp_path / "good.mp4")
    (tmp_path / "cut.mp4").write_bytes((tmp_path / "good.mp4").read_bytes()[:900])
    (tmp_path / "broken.txt").write_text("good.mp4 up\ncut.mp4 left\n")
    (tmp_path / "missing.txt").write_text("good.mp4 up\ncut.mp4 left\nabsent.mp4 up\n")

    def account(name, *flags, status):
        message = cli(
            *("eval", video_run),
            *("--val", tmp_path / f"{name}.txt", "--out", tmp_path / name, *flags),
            status=status,
        )
        assert "cut.mp4" in message
        if not (tmp_path / name).exists():
            return None
        scores = results(tmp_path / name)["classification"]
        return (
            scores["listed"],
            scores["scored"],
            sorted(scores["failed"]),
            list(scores["per_class"]),
        )

    assert account("broken", status=1) == (2, 1, ["cut.mp4"], ["up"])
    assert account("missing", status=1) is None
    assert account("missing", "--skip-bad", status=0) == (3, 1, ["absent.mp4", "cut.mp4"], ["up"])


def test_mistakes_give_one_message(cli, detection_run, video_run, scenes, motions, tmp_path):
    (tmp_path / "file").touch()
    out = ["--out", tmp_path / "out"]
    for words, expected in [
        (["train", "quick/mask_rcnn.yaml"], "Did you mean quick/mask_rcnn_gn.yaml"),
        (["train", *DETECTOR, *out], "--train"),
        (["train", *DETECTOR, "--train", tmp_path / "absent.json", *out], "absent.json"),
        (["train", *DETECTOR, "--train", motions, *out], "needs COCO annotations"),
        (["train", *VIDEO_MODEL, "--train", scenes, *out], "needs labelled videos"),
        (
            ["train", *VIDEO_MODEL, "--train", motions, *out, "INPUT.CROP_SIZE", "200"],
            "INPUT.CROP_SIZE",
        ),
        (["train", *DETECTOR, "--train", scenes, "--out", tmp_path / "file"], "needs a folder"),
        (
            ["train", *DETECTOR, "--train", scenes, *out, "SOLVER.LR_SCHEDULER_NAME", "Cosine"],
            "Cosine",
        ),
        (
            ["train", *DETECTOR, "--train", scenes, *out, "--weights", tmp_path / "absent.pth"],
            "absent.pth",
        ),
        (["train", "coco/scratch_mask_rcnn_R_50_FPN_gn_3x.yaml", *out], "DETECTRON2_DATASETS"),
        (["eval", *DETECTOR, "--val", scenes], "--weights"),
        (["eval", tmp_path, "--val", scenes], "not a run folder"),
        (["eval", video_run, "--val", scenes], "needs labelled videos"),
        (["eval", "--predictions", scenes], "--val"),
        (["predict", detection_run, tmp_path / "absent.png", *out], "absent.png"),
        (["predict", video_run, scenes.parent, *out], "no videos"),
    ]:
        message = cli(*words, status=1)
        assert expected in message
        assert len(message.splitlines()) == 1
    assert not (tmp_path / "out").exists()


def test_without_pictures_the_predictions_are_the_same(cli, detection_run, scenes, tmp_path):
    photos = scenes.with_suffix("")
    cli("predict", detection_run, photos, "--out", tmp_path / "drawn")
    cli("predict", detection_run, photos, "--out", tmp_path / "plain", "--no-pictures")
    drawn, plain = (tmp_path / name / "coco_results.json" for name in ("drawn", "plain"))
    assert json.loads(plain.read_text()) == json.loads(drawn.read_text()) != []
    assert list(drawn.parent.glob("*.png")) and not list(plain.parent.glob("*.png"))


@pytest.mark.skipif(not cpu_has_bf16(), reason="needs a CPU with bf16")
def test_scores_say_which_precision_they_had(cli, detection_run, tmp_path, monkeypatch):
    assert results(detection_run)["precision"] == "fp32"  # The model is too small to gain.
    monkeypatch.setattr(precision, "_FEWEST_PARAMETERS", 0)
    assert "ran in bf16" in cli("eval", detection_run, "--out", tmp_path / "mixed")
    cli("eval", detection_run, "--out", tmp_path / "full", "TEST.MIXED_PRECISION", False)
    mixed, full = results(tmp_path / "mixed"), results(tmp_path / "full")
    assert (mixed["precision"], full["precision"]) == ("bf16", "fp32")
    assert full["bbox"] == results(detection_run)["bbox"]
    assert mixed["bbox"]["AP"] == pytest.approx(full["bbox"]["AP"], rel=0.2)
    found = [(tmp_path / name / "coco_results.json").read_text() for name in ("mixed", "full")]
    assert found[0] != found[1]
