import copy
import json
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from gn_plugins.workflows.evaluate import evaluate_predictions

from ..data.coco_cases import bent, change, good, outline, packed_rle, write
from ..support import results

NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl")


def reference_scores(annotations, predictions, kind):
    truth = COCO(str(annotations))
    kept = ("image_id", "category_id", "score", "bbox" if kind == "bbox" else "segmentation")
    found = truth.loadRes([{key: entry[key] for key in kept} for entry in predictions])
    evaluation = COCOeval(truth, found, kind)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return [100 * score if score >= 0 else None for score in evaluation.stats[:6]]


def random_case(rng):
    def entry(image, category, box):
        return {
            "image_id": image,
            "category_id": category,
            "bbox": box,
            "segmentation": packed_rle(box),
        }

    content = good() | {"annotations": []}
    predictions = []
    for number in range(1, rng.randint(3, 12)):
        box = [rng.randint(0, 40), rng.randint(0, 20), rng.randint(8, 50), rng.randint(8, 40)]
        image, category = rng.choice([1, 2]), rng.choice([1, 2])
        extra = {
            "id": number,
            "area": box[2] * box[3],
            "iscrowd": int(number > 1 and rng.random() < 0.2),
        }
        content["annotations"].append(
            entry(image, category, box) | extra | {"segmentation": outline(box)}
        )
        for _ in range(rng.randint(number == 1, 2)):
            near = [side + rng.uniform(0, 2) for side in box]
            predictions.append(
                entry(image, rng.choice([category] * 3 + [1]), near) | {"score": rng.random()}
            )
    return content, predictions


def score(folder, content, predictions):
    (folder / "data.json").write_text(json.dumps(content))
    (folder / "found.json").write_text(json.dumps(predictions))
    return evaluate_predictions(folder / "found.json", str(folder / "data.json"), "", None).results


def perfect(content):
    return [item | {"score": 1.0} for item in content["annotations"]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("scores")


@pytest.mark.slow
@given(st.integers(0, 2**31))
def test_scores_equal_pycocotools_on_clean_files(folder, seed):
    content, predictions = random_case(random.Random(seed))
    ours = score(folder, content, predictions)
    for kind in ("bbox", "segm"):
        assert [ours[kind][name] for name in NAMES] == reference_scores(
            folder / "data.json", predictions, kind
        )


@pytest.mark.slow
@given(st.integers(0, 2**31))
def test_scores_do_not_change_with_ids_or_order(folder, seed):
    rng = random.Random(seed)
    content, predictions = random_case(rng)
    expected = score(folder, content, predictions)
    content, predictions = copy.deepcopy((content, predictions))
    for section, key in (("images", "image_id"), ("categories", "category_id")):
        new = dict(zip((1, 2), rng.sample(range(5), 2), strict=True))
        for entry in content[section]:
            entry["id"] = new[entry["id"]]
        for entry in content["annotations"] + predictions:
            entry[key] = new[entry[key]]
    for entries in (content["images"], content["categories"], content["annotations"], predictions):
        rng.shuffle(entries)
    for number, entry in enumerate(content["annotations"]):
        entry["id"] = number
    actual = score(folder, content, predictions)
    for kind in ("bbox", "segm"):
        assert actual[kind] == pytest.approx(expected[kind])


@pytest.mark.parametrize(
    "fault",
    [
        change("annotations", id=lambda a: a["id"] - 1),
        change("annotations", area=-1),
        change("annotations", 0, segmentation=[]),
    ],
)
def test_perfect_predictions_score_100(fault, tmp_path):
    scores = score(tmp_path, bent(fault), perfect(good()))
    assert (scores["bbox"]["AP"], scores["segm"]["AP"]) == pytest.approx((100, 100))


def test_no_detections_score_zero(cli, tmp_path):
    (tmp_path / "found.json").write_text("[]")
    cli(
        *("eval", "--predictions", tmp_path / "found.json"),
        *("--val", write(tmp_path, good()), "--out", tmp_path / "out"),
    )
    assert [results(tmp_path / "out")[kind]["AP"] for kind in ("bbox", "segm")] == [0, 0]


def test_names_in_predictions_outrank_another_numbering(tmp_path):
    content = good()
    del content["annotations"][1:3]
    names = {1: "red", 2: "green"}
    predictions = [
        entry
        | {
            "file_name": f"photos/{entry['image_id']}.png",
            "category_name": names[entry["category_id"]],
        }
        | {"image_id": 3 - entry["image_id"], "category_id": 3 - entry["category_id"]}
        for entry in perfect(content)
    ]
    assert score(tmp_path, content, predictions)["bbox"]["AP"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (change("annotations", 0, image_id=9), "detection 1: 9"),
        (
            change("annotations", category_id=lambda a: a["category_id"] - 1),
            "not among the categories",
        ),
        (
            change(
                "annotations", bbox=lambda a: a["segmentation"][0][:2] + a["segmentation"][0][4:6]
            ),
            "corners",
        ),
        (change("annotations", bbox=[0.1, 0.1, 0.2, 0.2]), "fractions"),
    ],
)
def test_predictions_that_would_score_wrongly_are_refused(fault, message, cli, tmp_path):
    (tmp_path / "found.json").write_text(json.dumps(perfect(bent(fault))))
    assert message in cli(
        "eval", "--predictions", tmp_path / "found.json", "--val", write(tmp_path, good()), status=1
    )


def test_a_runs_scores_equal_pycocotools_on_its_predictions(detection_run, scenes):
    predictions = json.loads(Path(detection_run / "coco_results.json").read_text())
    for kind in ("bbox", "segm"):
        scores = results(detection_run)[kind]
        assert [scores[name] for name in NAMES] == reference_scores(scenes, predictions, kind)
