"""check says "ready to use" only of what train can use."""

import pytest

from ..data.folders import PICTURE, coco, labelled, pictures, voc, write

BOXES = labelled("voc", "train/a", "train/b", "val/c")
CLASSES = pictures("train/cat/a.jpg", "train/dog/b.jpg", "val/cat/c.jpg")


def exported(train, val):
    return pictures("a.jpg", "b.jpg") | {"train.json": train, "val.json": val}


def with_mask(name):
    content = coco(name)
    content["annotations"][0]["segmentation"] = [[10, 5, 30, 5, 30, 15, 10, 15]]
    return content


def with_keypoints(name, keypoints):
    content = coco(name, categories=[{"id": 1, "name": "no", "keypoints": keypoints}])
    content["annotations"][0]["keypoints"] = [12, 6, 2, 20, 10, 2]
    return content


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (BOXES | labelled("voc", "val/d") | {"val/d.jpg": "no picture"}, "d.jpg"),
        (BOXES | {"val/d.xml": voc(("bolt", (1, 1, 9, 9), ""), name="d.jpg")}, "d.jpg"),
        (BOXES | {"val/c.xml": voc(("washer", (1, 1, 9, 9), ""))}, "washer"),
        (BOXES | {"val/c.xml": voc()}, "#val has no objects"),
        (BOXES | {"val/more.json": coco("c.jpg")}, "would not be used"),
        (CLASSES | {"val/bird/d.jpg": PICTURE}, "bird"),
        (pictures("train/a.jpg", "val/b.jpg") | {"train/a.json": coco("a.jpg")}, "b.jpg"),
        (exported(with_mask("a.jpg"), coco("b.jpg")), "#val has no masks"),
        (exported(with_keypoints("a.jpg", ["eye", "toe"]), coco("b.jpg")), "#val has no keypoints"),
        (
            exported(
                with_keypoints("a.jpg", ["eye", "toe"]), with_keypoints("b.jpg", ["ear", "toe"])
            ),
            "the model's keypoints",
        ),
    ],
)
def test_a_validation_split_that_train_refuses_is_not_ready(files, cause, cli, tmp_path):
    data = write(tmp_path / "data", files)
    assert cause in cli("check", data, status=1)
    train = ["train", "--train", data, "--weights", "", "--out", tmp_path / "run"]
    assert cause in cli(*train, status=1)


def test_a_classifiers_validation_files_are_decoded(cli, tmp_path):
    write(tmp_path, CLASSES | {"val/dog/d.jpg": "no picture"})
    assert "dog/d.jpg" in cli("check", tmp_path, status=1)


@pytest.mark.parametrize("files", [BOXES, CLASSES, exported(coco("a.jpg"), with_mask("b.jpg"))])
def test_a_sound_export_is_ready_whatever_its_test_split_holds(files, cli, tmp_path):
    printed = cli("check", write(tmp_path, files | {"test/cat/z.jpg": "no picture"}))
    assert "#val has 1 images" in printed and "ready to use" in printed
