import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from detectron2.structures import pairwise_iou
from PIL import Image

import gn_plugins
from gn_plugins.data import Dataset, Findings
from gn_plugins.data.synthetic.files import write_scenes
from gn_plugins.tasks.detection.errors import NOTHING, confusion_pairs, explain_errors
from gn_plugins.tasks.detection.results import as_results
from gn_plugins.tasks.detection.scores import coco_scores

from ..support import DETECTOR, results


def box(label, x, width=10, **more):
    return {"category_id": label, "bbox": [x, 0, width, 10]} | more


OBJECTS = [
    box(label, x, iscrowd=0, area=100) for label, x in [(0, 0), (0, 20), (0, 40), (0, 60), (1, 80)]
]
CROWD = box(0, 200, 50, iscrowd=1, area=500)
DATASET = Dataset(
    "",
    "coco",
    [{"image_id": 1, "height": 10, "width": 300, "annotations": [*OBJECTS, CROWD]}],
    ["a", "b"],
    Findings(""),
)
FOUND = {
    "background": box(0, 100, score=0.95),
    "hit": box(0, 0, score=0.9),
    "duplicate": box(0, 1, score=0.8),
    "class": box(1, 20, score=0.7),
    "position": box(0, 46, score=0.6),
    "both": box(0, 86, score=0.5),
    "other hit": box(1, 80, score=0.4),
    "in a crowd": box(0, 210, score=0.3),
}


def explained(tmp_path, found):
    Image.new("RGB", (300, 10)).save(tmp_path / "a.png")
    record = DATASET.records[0] | {"file_name": str(tmp_path / "a.png"), "name": "a.png"}
    dataset = replace(DATASET, records=[record], category_ids=[1, 2])
    ap = coco_scores(dataset, [found], ["bbox"])["bbox"]["AP"]
    return explain_errors(dataset, as_results(dataset, [found]), ap)


def test_each_kind_of_error_and_what_mending_it_gives(tmp_path):
    errors = explained(tmp_path, [*FOUND.values()])
    counts = {kind: count for kind, _, count, _ in errors.kinds}
    # A user never gets the duplicate.
    assert counts == dict.fromkeys(["class", "position", "both", "background", "miss"], 1) | {
        "duplicate": 0
    }
    # Class a reaches a recall of 1/4, which is 26 of the 101 points, at a precision of 1/2.
    # Class b has 1/2 throughout.
    before = 50 * (26 / 101 / 2 + 1 / 2)
    after = {kind: before + cost for kind, _, _, cost in errors.kinds}
    assert after["background"] == pytest.approx(50 * (26 / 101 + 1 / 2))
    assert after["class"] == pytest.approx(50 * (51 / 101 / 2 + 1))
    assert after["miss"] == pytest.approx(50 * (34 / 101 / 2 + 1 / 2))


def test_each_class_has_its_precision_and_recall_at_each_threshold(tmp_path):
    curves = dict(explained(tmp_path, [*FOUND.values()]).by_threshold)
    assert curves["a"] == pytest.approx(
        np.array([[0.95, 0.9, 0.6, 0.5], [0, 1 / 2, 1 / 3, 1 / 4], [0, 1 / 4, 1 / 4, 1 / 4]])
    )
    assert curves["b"].tolist() == [[0.7, 0.4], [0, 1 / 2], [0, 1]]
    assert curves["all classes"][:, -1].tolist() == [0.4, 2 / 6, 2 / 5]


def test_the_confusion_counts_each_box_once():
    wrong = [(NOTHING, "a")] * 4 + [("a", NOTHING)] * 2
    assert sorted(confusion_pairs([*OBJECTS, CROWD], [*FOUND.values()], "ab")) == sorted(
        [("a", "a"), ("b", "b"), ("a", "b"), *wrong]
    )


def test_the_best_f1():
    # A user never gets the duplicate. So the top two give 2/7, and the top six 4/11.
    best = coco_scores(DATASET, [[*FOUND.values()]], ["bbox"])["best_f1"]
    assert best == pytest.approx(
        {"threshold": 0.4, "F1": 400 / 11, "precision": 200 / 6, "recall": 40}
    )
    # Equal scores stand or fall together.
    tied = [FOUND["hit"], FOUND["background"] | {"score": 0.9}]
    assert coco_scores(DATASET, [tied], ["bbox"])["best_f1"]["precision"] == 50
    assert "best_f1" not in coco_scores(DATASET, [[FOUND["background"]]], ["bbox"])


def test_predict_and_the_report_use_that_threshold(cli, detection_run, scenes, tmp_path):
    run = shutil.copytree(detection_run, tmp_path / "run")
    photo, scores = scenes.with_suffix("") / "00000.png", results(run)
    scores["best_f1"]["threshold"] = 0.999
    (run / "results.json").write_text(json.dumps(scores))
    # It is a training score.
    assert "0.999" not in cli("predict", run, photo, "--out", tmp_path / "seen")
    del scores["seen_in_training"]
    (run / "results.json").write_text(json.dumps(scores))
    assert "nothing scores 0.999" in cli("predict", run, photo, "--out", tmp_path / "unseen")
    assert "nothing" not in cli(
        "predict", run, photo, "--out", tmp_path / "given", "--threshold", 0
    )
    cli("report", detection_run, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert f"{results(detection_run)['best_f1']['threshold']:.2f}" in page and "AP50 lost" in page


def test_the_threshold_counts_one_class_of_a_box_and_the_ap_counts_all():
    rivals = [box(0, 80, score=0.9), box(1, 80, score=0.8), box(0, 0, score=0.7)]
    scores = coco_scores(DATASET, [rivals], ["bbox"])
    assert scores["bbox"]["AP-b"] == pytest.approx(100)
    assert (scores["best_f1"]["precision"], scores["best_f1"]["recall"]) == (50, 20)


def test_predict_labels_and_load_give_the_same_objects(cli, detection_run, scenes, tmp_path):
    photos = sorted(scenes.with_suffix("").iterdir())
    cli("predict", detection_run, *photos, "--out", tmp_path, "--labels", "coco", "--threshold", 0)
    labels = json.loads((tmp_path / "coco_labels/annotations.json").read_text())["annotations"]
    found = gn_plugins.load(detection_run)(photos)
    scored = json.loads((tmp_path / "coco_results.json").read_text())
    assert 0 < len(labels) == sum(map(len, found)) < len(scored)
    for own in found:
        assert pairwise_iou(own.pred_boxes, own.pred_boxes).triu(1).max() <= 0.7


@pytest.mark.slow
def test_the_report_explains_the_errors_on_held_out_files(cli, detection_run, tmp_path):
    sets = [write_scenes(tmp_path / f"{seed}/a.json", 8, seed, [(64, 64)]) for seed in (7, 8)]
    command = ["train", *DETECTOR, "--weights", detection_run, "--out", tmp_path / "run"]
    cli(
        *command,
        "--train",
        sets[0],
        "--train",
        sets[1],
        "DATASETS.HOLD_OUT=0.4",
        "SOLVER.MAX_ITER=1",
    )
    cli("eval", tmp_path / "run", "--out", tmp_path / "scores")
    cli("report", tmp_path / "run", tmp_path / "scores", "--out", tmp_path / "a.html")
    assert (tmp_path / "a.html").read_text().count("AP50 lost, by kind") == 4
    run = (tmp_path / "run").rename(tmp_path / "moved")
    data = (tmp_path / "7").rename(tmp_path / "elsewhere") / "a.json"
    cli("report", run, "--val", data, "--out", tmp_path / "b.html")
    assert (tmp_path / "b.html").read_text().count("AP50 lost, by kind") == 2


def test_augmented_testing_follows_the_models_own_size(cli, detection_run, tmp_path):
    def sizes(*opts):
        model = gn_plugins.load(detection_run, opts=["TEST.AUG.ENABLED", True, *opts])
        return model.cfg.TEST.AUG.MIN_SIZES

    assert sizes() == (48, 56, 64, 72, 80)
    assert sizes("TEST.AUG.MIN_SIZES", "(400, 500)") == (400, 500)
    cli("eval", detection_run, "--out", tmp_path, "TEST.AUG.ENABLED=True")
    assert results(tmp_path)["bbox"]["AP50"] > 0.7 * results(detection_run)["bbox"]["AP50"]
