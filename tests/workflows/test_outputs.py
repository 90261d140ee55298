"""No command replaces an input, or a result of other data or weights."""

import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from PIL import Image

from gn_plugins import add_gn_config
from gn_plugins.data.synthetic.files import write_scenes

from ..support import DETECTOR, final_weights, results, scores


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def run(detection_run, tmp_path):
    return shutil.copytree(detection_run, tmp_path / "copy")


@pytest.fixture
def other(tmp_path):
    return write_scenes(tmp_path / "other/val.json", 2, 5, [(64, 64)])


@pytest.mark.parametrize("name", ["results.json", "coco_results.json"])
def test_annotations_are_never_replaced(name, cli, run, other):
    data = other.rename(other.with_name(name))
    before, out = contents(data.parent), ["--out", data.parent]
    assert "an input" in cli("eval", run, "--val", data, *out, status=1)
    assert "another --out" in cli("predict", run, data, *out, status=1)
    assert "another --out" in cli("train", *DETECTOR, "--train", data, *out, "--resume", status=1)
    assert before.items() <= contents(data.parent).items()


def test_a_users_own_config_is_never_replaced(cli, scenes, tmp_path):
    (tmp_path / "config.yaml").write_text("_BASE_: quick/mask_rcnn_gn.yaml  # mine\n")
    command = ["train", tmp_path / "config.yaml", "--train", scenes, "--out", tmp_path, "--resume"]
    assert "would replace its config.yaml" in cli(*command, status=1)


def test_other_scores_go_below_the_run_and_say_what_they_are_of(cli, run, other, scenes, tmp_path):
    checkpoint = torch.load(run / "model_final.pth")
    checkpoint["model"]["roi_heads.box_predictor.bbox_pred.bias"] += 1
    torch.save(checkpoint, tmp_path / "b.pth")
    before = contents(run)
    for words, data, weights in [
        ([run, "--val", other], other, run / "model_final.pth"),
        ([run / "config.yaml", "--weights", tmp_path / "b.pth"], scenes, tmp_path / "b.pth"),
        ([run, "INPUT.MIN_SIZE_TEST", "48"], scenes, run / "model_final.pth"),
    ]:
        printed = cli("eval", *words)
        assert f"Loaded {weights}" in printed
        written = results(run / printed.partition("Wrote ")[2].partition("/results.json")[0])
        assert (written["data"]["path"], written["weights"]["path"]) == (str(data), str(weights))
        assert written["bbox"] != scores(run)["bbox"]
    assert len(list((run / "eval").iterdir())) == 3
    assert "so it is kept" in cli("eval", run, "--val", other, "--out", run, status=1)
    assert "so it is kept" in cli(
        "eval", "--predictions", run / "coco_results.json", "--val", scenes, "--out", run, status=1
    )
    assert contents(run) == before
    assert f"Wrote {run / 'results.json'}" in cli("eval", run)


def test_resuming_with_other_validation_data_keeps_the_earlier_scores(cli, run, other):
    before = results(run)
    cli("train", run / "config.yaml", "--resume", "--val", other)
    assert results(run)["data"]["path"] == str(other)
    assert [results(folder) for folder in (run / "eval").iterdir()] == [before]


def test_a_second_predict_adds_to_the_first(cli, run, other, scenes, tmp_path):
    out, (first, second) = (
        tmp_path / "out",
        (data.with_suffix("") / "00000.png" for data in (scenes, other)),
    )

    def predict(*inputs):
        cli("predict", run, *inputs, "--out", out)
        return json.loads((out / "coco_results.json").read_text())

    alone, both = predict(first), predict(second)
    assert alone and both[: len(alone)] == alone
    assert {(entry["image_id"], entry["file_name"]) for entry in both} == {
        (1, str(first)),
        (2, str(second)),
    }
    assert predict(first, second) == both
    assert len(list(out.glob("*_pred.png"))) == 2
    cli("train", *DETECTOR, "--train", scenes, "--out", tmp_path / "b", "SOLVER.MAX_ITER=1")
    before = contents(out)
    assert "other weights" in cli("predict", tmp_path / "b", first, "--out", out, status=1)
    assert "image id" in cli("predict", run, other, "--out", out, status=1)
    assert contents(out) == before


@pytest.mark.parametrize(
    "step",
    [
        "gn_plugins.workflows.predict.predict_dataset",
        "gn_plugins.data.label_writers._yolo_line",
        "gn_plugins.workflows.prediction_folder.PredictionFolder.picture_of",
        "gn_plugins.workflows.predict._annotate_videos",
    ],
)
def test_an_interrupted_predict_with_labels_can_be_repeated(step, cli, run, other, monkeypatch):
    photos = other.with_suffix("")
    command = ["predict", run, photos, "--labels", "yolo", "--threshold", 0.1, "--out"]
    with monkeypatch.context() as patch:
        patch.setattr(step, Mock(side_effect=KeyboardInterrupt))
        cli(*command, photos / "out", status=130)
    cli(*command, photos / "out")
    cli(*command, run / "whole")
    for folder in ("", "yolo_labels/labels"):
        again, whole = (contents(out / folder) for out in (photos / "out", run / "whole"))
        assert whole and sorted(again.values()) == sorted(whole.values())


def test_corrected_labels_are_never_replaced(cli, run, other, scenes, tmp_path):
    photos, out = other.with_suffix(""), ["--out", tmp_path / "out"]
    command = ["predict", run, photos, *out, "--labels", "yolo"]
    cli(*command)
    corrected = tmp_path / "out/yolo_labels/labels/00000.txt"
    corrected.write_text("0 0.5 0.5 0.1 0.1\n")
    cli("predict", run, photos, *out, "--labels", "voc")
    assert "Kept" in cli(*command)
    for change in (["--threshold", 0.01], ["--tile", 32]):
        assert "may have been corrected" in cli(*command, *change, status=1)
    shutil.copy(scenes.with_suffix("") / "00003.png", photos / "00000.png")
    assert "may have been corrected" in cli(*command, status=1)
    assert corrected.read_text() == "0 0.5 0.5 0.1 0.1\n"


def test_predict_reads_what_phones_and_browsers_save_and_counts_the_rest(
    cli, run, scenes, tmp_path
):
    (tmp_path / "in").mkdir()
    picture = Image.open(scenes.with_suffix("") / "00000.png").convert("RGB")
    formats = {
        "a.HEIC": "HEIF",
        "b.avif": "AVIF",
        "c.jp2": "JPEG2000",
        "d.jpe": "JPEG",
        "e.webp": "WEBP",
    }
    for name, kind in formats.items():
        picture.save(tmp_path / "in" / name, kind)
    (tmp_path / "in/f.dng").touch()
    for _ in range(2):  # What the first call writes there is no input.
        printed = cli("predict", run, tmp_path / "in", "--out", tmp_path / "in")
        assert "5 pictures" in printed and "Leaving out 1 files" in printed and "f.dng" in printed


def test_detectron2s_predictor_runs_the_trained_weights_of_a_runs_config(detection_run, scenes):
    cfg = get_cfg()
    add_gn_config(cfg)
    cfg.merge_from_file(detection_run / "config.yaml")
    found = DefaultPredictor(cfg)(
        np.array(Image.open(scenes.with_suffix("") / "00000.png").convert("RGB"))
    )
    ours = [
        e["score"]
        for e in json.loads((detection_run / "coco_results.json").read_text())
        if e["image_id"] == 1
    ]
    assert ours and found["instances"].scores.tolist() == pytest.approx(ours)


@pytest.mark.slow
def test_a_runs_config_repeats_the_run_unless_it_is_given_other_weights(cli, scenes, tmp_path):
    first = tmp_path / "first"
    cli("train", *DETECTOR, "--train", scenes, "--out", first, "SOLVER.MAX_ITER=2")
    assert "Loaded" not in cli("train", first / "config.yaml", "--out", tmp_path / "again")
    torch.testing.assert_close(
        final_weights(tmp_path / "again"), final_weights(first), rtol=0, atol=0
    )
    (tmp_path / "heir.yaml").write_text(
        f"_BASE_: first/config.yaml\nMODEL: {{WEIGHTS: {first}/model_final.pth}}"
    )
    assert f"Loaded {first}" in cli("train", tmp_path / "heir.yaml", "--out", tmp_path / "tuned")
    assert f"Loaded {first}" in cli(
        "train", tmp_path / "tuned/config.yaml", "--out", tmp_path / "tuned_again"
    )
