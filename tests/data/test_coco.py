import json

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.structures import BoxMode
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as mask_utils

from gn_plugins.data import verify
from gn_plugins.data.formats.coco.objects import as_rle, clean_mask
from gn_plugins.data.sources import read_dataset
from gn_plugins.errors import InputError

from ..support import DETECTOR, metrics, results, scores
from .coco_cases import BOXES, bent, change, good, outline, packed_rle, picture, write

NOTES = "annotations"


def meaning(source, classes=None):
    """What a dataset says, without its ids and its form."""
    dataset = read_dataset(str(source), classes=classes)
    verify.verify_files(dataset)
    verify.report_skipped(dataset)
    dataset.findings.require_sound()
    objects = [
        [
            (
                dataset.classes[item["category_id"]],
                item["bbox"],
                item["area"],
                item["iscrowd"],
                as_rle(item["segmentation"], (64, 96)),
            )
            for item in record["annotations"]
        ]
        for record in dataset.records
    ]
    return sorted(dataset.classes), objects


@pytest.fixture
def clean(tmp_path):
    return meaning(write(tmp_path / "clean", good()))


def roboflow(content):
    change("categories", supercategory="red")(content)
    content["categories"].insert(0, {"id": 0, "name": "red", "supercategory": "none"})


SAME = {
    "ids from 0": [change(NOTES, id=lambda a: a["id"] - 1)],
    "one id for all": [change(NOTES, id=1)],
    "no area, id or iscrowd": [change(NOTES, drop=["area", "id", "iscrowd"])],
    "zero area": [change(NOTES, area=0)],
    "negative area": [change(NOTES, 0, area=-480)],
    "no box": [change(NOTES, bbox=[])],
    "no sizes": [change("images", drop=["width", "height"])],
    "numbers as text": [
        change(
            NOTES, bbox=lambda a: [str(v) for v in a["bbox"]], image_id=lambda a: str(a["image_id"])
        )
    ],
    "outlines as text": [
        change(NOTES, area="?", segmentation=lambda a: [[*map(str, a["segmentation"][0])]])
    ],
    "ids as floats": [change(NOTES, category_id=lambda a: float(a["category_id"]))],
    "text ids": [
        change("images", id=lambda i: f"im{i['id']}"),
        change(NOTES, image_id=lambda a: f"im{a['image_id']}"),
    ],
    "sparse classes": [
        change("categories", id=lambda c: c["id"] * 45),
        change(NOTES, category_id=lambda a: a["category_id"] * 45),
    ],
    "swapped classes": [
        change("categories", id=lambda c: 3 - c["id"]),
        change(NOTES, category_id=lambda a: 3 - a["category_id"]),
    ],
    "mixed RLE": [change(NOTES, 1, segmentation=packed_rle(BOXES[2]))],
    "unnested polygon": [change(NOTES, segmentation=lambda a: a["segmentation"][0])],
    "labelme's background": [
        lambda content: content["categories"].append({"id": 0, "name": "_background_"})
    ],
    "CVAT's brush": [
        change(
            NOTES, 1, iscrowd=1, segmentation=packed_rle(BOXES[2]), attributes={"occluded": False}
        )
    ],
    "roboflow's parent": [roboflow],
    "another machine's folders": [
        change("images", file_name=lambda i: f"C:\\label-studio\\upload\\{i['file_name']}")
    ],
}


@pytest.mark.parametrize("case", SAME)
def test_the_same_data_in_another_form_means_the_same(case, clean, tmp_path):
    assert meaning(write(tmp_path, bent(*SAME[case]))) == clean


def cvat(content, **attributes):
    """The second object becomes a mask in two pieces, as CVAT exports a crowd or a brush mask."""
    change(NOTES, attributes={"occluded": False} | dict.fromkeys(attributes, False))(content)
    pieces = as_rle(outline([50, 30, 10, 24]) + outline([70, 30, 10, 24]), (64, 96))
    pieces["counts"] = pieces["counts"].decode()
    change(NOTES, 1, iscrowd=1, segmentation=pieces, attributes={"occluded": False} | attributes)(
        content
    )
    return content


def test_what_may_be_a_crowd_from_cvat_is_neither_guessed_nor_lost(tmp_path):
    def crowds(content):
        return [item[3] for items in meaning(write(tmp_path, content))[1] for item in items]

    with pytest.raises(InputError, match=r'(?s)"cvat_masks": "crowds".*annotation 2'):
        crowds(cvat(good()))
    for stated, flag in (("crowds", 1), ("objects", 0)):
        assert crowds(cvat(good()) | {"info": {"cvat_masks": stated}}) == [0, flag, 0, 0]
        assert crowds(cvat(good(), crowd=bool(flag))) == [0, flag, 0, 0]
    all_brushed = cvat(good())
    del all_brushed[NOTES][3]
    assert crowds(all_brushed) == [0, 0, 0]


REFUSED = {
    "corners": (change(NOTES, 0, bbox=[8, 8, 32, 28]), "annotation 1 of 1.png", "corners"),
    "centres": (
        change(NOTES, 1, bbox=[65, 42, 30, 24]),
        "annotation 2",
        "disagree with their masks",
    ),
    "negative": (change(NOTES, 0, bbox=[32, 28, -24, -20]), "annotation 1", "no negative size"),
    "nan": (change(NOTES, 0, bbox=[8, 8, float("nan"), 20]), "annotation 1", "finite"),
    "outside": (
        change(NOTES, 1, bbox=[50, 30, 80, 54], drop=["segmentation"]),
        "annotation 2",
        "outside their image",
    ),
    "fractions": (
        change(NOTES, bbox=[0.1, 0.1, 0.3, 0.3], drop=["segmentation"]),
        "0.1",
        "fractions",
    ),
    "odd polygon": (
        change(NOTES, 0, segmentation=[[1, 2, 3, 4, 5, 6, 7]]),
        "annotation 1",
        "must be polygons",
    ),
    "endless polygon": (
        change(NOTES, 0, segmentation=[[8, 8, 1e12, 8, 8, 28]]),
        "annotation 1",
        "far outside",
    ),
    "turned RLE": (
        change(NOTES, 0, segmentation=packed_rle(BOXES[1]) | {"size": [96, 64]}),
        "annotation 1",
        "RLE's size",
    ),
    "cut RLE": (
        change(NOTES, 0, segmentation={"size": [64, 96], "counts": "X`0d0"}),
        "annotation 1",
        "add up",
    ),
    "overlong RLE": (
        change(NOTES, 0, segmentation={"size": [64, 96], "counts": [520, 20, 5605]}),
        "annotation 1",
        "add up",
    ),
    "rotated": (
        change(NOTES, 0, segmentation=[], attributes={"occluded": False, "rotation": 30}),
        "annotation 1",
        "rotated",
    ),
    "image id twice": (change("images", id=1), "1.png and 2.png", "same id"),
    "orphan": (change(NOTES, 0, image_id=99), "annotation 1: 99", "not among the images"),
    "unknown class": (change(NOTES, 0, category_id=5), "annotation 1", "not among the categories"),
    "nameless class": (change("categories", 0, name=None), "'id': 1", "needs an id and a name"),
    "class name twice": (change("categories", name="red"), "ids 1 and 2", "same name"),
    "absent file": (change("images", 0, file_name="absent.png"), "absent.png", "--skip-bad"),
    "wrong size": (change("images", 0, width=192), "96x64 but is recorded as 192x64", "--skip-bad"),
    "huge size": (change("images", 0, width=10**9), "1.png", "pixels"),
    "no objects": (lambda content: content[NOTES].clear(), "data.json", "no objects"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_faults_are_refused_before_training_with_place_and_cause(case, cli, tmp_path):
    fault, *expected = REFUSED[case]
    data = write(tmp_path, bent(fault))
    original = data.read_bytes()
    for command in (
        ["check", data],
        ["train", *DETECTOR, "--train", data, "--out", tmp_path / "run"],
    ):
        message = cli(*command, status=1)
        assert all(part in message for part in [*expected, "data.json"]), message
    assert not (tmp_path / "run").exists()
    assert data.read_bytes() == original


@pytest.mark.parametrize("loose", [1, 2])
def test_one_loose_box_in_a_thousand_is_noise_and_two_are_refused(loose, cli, tmp_path):
    content = good()
    content[NOTES] = [dict(item) for item in content[NOTES] * 250]
    for item in content[NOTES][:loose]:
        item["bbox"] = [0, 0, 96, 64]
    assert f"in pixels ({loose})" in cli("check", write(tmp_path, content), status=loose - 1)


def test_a_box_off_by_a_pixel_is_clipped(tmp_path):
    data = write(
        tmp_path,
        bent(change(NOTES, 0, bbox=[-1, 40, 30, 26], segmentation=outline([0, 40, 29, 24]))),
    )
    assert read_dataset(str(data)).objects()[0]["bbox"] == [0, 40, 29, 24]


@pytest.mark.slow
@pytest.mark.parametrize(
    "unusual",
    [
        change(NOTES, 0, segmentation=[]),
        change(NOTES, 1, drop=["segmentation"]),
        change(NOTES, 0, segmentation=[[8, 8, 32, 28]]),
        change(NOTES, 2, segmentation=packed_rle(BOXES[1])),
        change(NOTES, 0, iscrowd=1, segmentation={"size": [64, 96], "counts": [520, 20, 5604]}),
    ],
)
@pytest.mark.parametrize("crop", [False, True])
def test_unusual_masks_train_and_evaluate(unusual, crop, cli, tmp_path):
    data, run = write(tmp_path, bent(unusual)), tmp_path / "run"
    options = ["SOLVER.MAX_ITER", "2", "INPUT.CROP.ENABLED", crop, "INPUT.CROP.SIZE", "[0.3, 0.3]"]
    cli("train", *DETECTOR, "--train", data, "--val", data, "--out", run, *options)
    assert len(metrics(run)) == 2
    assert set(scores(run)) == {"bbox", "segm"}


def test_objects_without_masks_and_images_without_objects_are_counted(cli, tmp_path):
    content = bent(change(NOTES, 0, segmentation=[]))
    del content[NOTES][2:]
    report = cli("check", write(tmp_path, content), "--out", tmp_path / "sheet")
    assert "left out of masks (1)" in report
    assert "images without objects" in report
    assert Image.open(tmp_path / "sheet/contact_sheet.png").width > 900


def test_data_without_masks_names_the_setting_and_trains_boxes(cli, tmp_path):
    data = write(tmp_path, bent(change(NOTES, drop=["segmentation"])))
    command = ["train", *DETECTOR, "--train", data, "--val", data]
    command += ["--out", tmp_path / "run", "SOLVER.MAX_ITER", "1"]
    assert "MODEL.MASK_ON False" in cli(*command, status=1)
    cli(*command, "MODEL.MASK_ON", "False")
    assert set(scores(tmp_path / "run")) == {"bbox"}


def test_a_cut_validation_image_stops_training_unless_skipped(cli, tmp_path):
    train, val = write(tmp_path / "train", good()), write(tmp_path / "val", good())
    (tmp_path / "val/2.png").write_bytes((tmp_path / "val/1.png").read_bytes()[:150])
    command = ["train", *DETECTOR, "--train", train, "--val", val]
    command += ["--out", tmp_path / "run", "SOLVER.MAX_ITER", "1"]
    assert "2.png: cannot be decoded" in cli(*command, status=1)
    cli(*command, "--skip-bad")
    assert results(tmp_path / "run")["failed"] == ["2.png"]


def test_classes_are_matched_to_the_models_by_name(tmp_path):
    data = str(write(tmp_path, good()))
    dataset = read_dataset(data, classes=["blue", "green", "red"])
    assert [item["category_id"] for item in dataset.objects()] == [2, 1, 2, 1]
    assert dataset.category_ids == [None, 2, 1]
    with pytest.raises(InputError, match=r"does not have.*\n +green"):
        meaning(data, classes=["red"])


@pytest.mark.parametrize(
    ("name", "images"),
    [
        ("result.json", "images"),
        ("annotations/instances_val2017.json", "val2017"),
        ("annotations/instances_default.json", "images"),
        ("annotations/instances_train.json", "images/train"),
        ("annotations.json", "JPEGImages"),
    ],
)
def test_images_are_found_where_tools_put_them(name, images, clean, tmp_path):
    assert meaning(write(tmp_path / "export", good(), name, images)) == clean


def test_two_folders_with_different_images_need_root(tmp_path):
    write(tmp_path, good(), images="images")
    data = str(write(tmp_path, good(), images="data"))
    Image.fromarray(255 - picture()).save(tmp_path / "data/1.png")
    with pytest.raises(InputError, match="--root"):
        read_dataset(data)
    assert read_dataset(data, str(tmp_path / "data")).records[0]["file_name"] == str(
        tmp_path / "data/1.png"
    )


def test_registered_datasets_get_the_same_checks(clean, tmp_path):
    data = write(tmp_path, bent(change(NOTES, drop=["area"])))
    register_coco_instances("from_file", {}, str(data), str(tmp_path))
    objects = [
        {"bbox": [x, y, x + w, y + h], "bbox_mode": BoxMode.XYXY_ABS, "category_id": category - 1}
        | {"segmentation": outline([x, y, w, h])}
        for category, (x, y, w, h) in BOXES.items()
    ]
    records = [
        {"file_name": str(tmp_path / f"{image}.png"), "annotations": objects} for image in (1, 2)
    ]
    DatasetCatalog.register("from_function", lambda: records)
    MetadataCatalog.get("from_function").thing_classes = ["red", "green"]
    assert meaning("from_file") == meaning("from_function") == clean
    objects[0]["bbox_mode"] = BoxMode.XYWH_ABS
    with pytest.raises(InputError, match="corners"):
        meaning("from_function")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"images": [', "line 1, column 13"),
        (b"[" * 100_000, "nested too deeply"),
        (b"[]", "--predictions"),
        (b'{"shapes": []}', "labelme. Give the folder"),
        (json.dumps(good()).encode("utf-16"), "UTF-8"),
    ],
    ids=["cut", "deep", "results", "labelme", "utf-16"],
)
def test_other_files_are_named_for_what_they_are(content, message, tmp_path):
    (tmp_path / "data.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_dataset(str(tmp_path / "data.json"))


def test_unchanged_files_are_not_decoded_again(tmp_path, monkeypatch):
    data = write(tmp_path, good())
    meaning(data)
    decoded, inspect = [], verify.inspect_image
    monkeypatch.setattr(verify, "inspect_image", lambda path: decoded.append(path) or inspect(path))
    meaning(data)
    assert decoded == []
    (tmp_path / "2.png").write_bytes(b"gone")
    with pytest.raises(InputError, match=r"2\.png"):
        meaning(data)
    assert decoded == [str(tmp_path / "2.png")]


@given(st.integers(0, 2**31), st.sampled_from([0.001, 0.1, 0.5, 0.999]))
def test_packed_rle_is_unpacked_as_pycocotools_packs_it(seed, density):
    mask = np.asfortranarray(np.random.default_rng(seed).random((150, 97)) < density, np.uint8)
    mask[0, 0] |= mask.sum() == 0
    assert clean_mask(mask_utils.encode(mask), (150, 97))[0] == mask_utils.encode(mask)


def test_real_coco_is_read_as_detectron2_reads_it(real_data):
    from detectron2.data.datasets import load_coco_json

    path = real_data / "coco/annotations/instances_train2017.json"
    dataset = read_dataset(str(path))
    dataset.findings.require_sound()
    stock = load_coco_json(str(path), str(real_data / "coco/train2017"), "tiny_coco")

    def summary(records):
        return {
            r["file_name"]: [(a["category_id"], a["bbox"], a["iscrowd"]) for a in r["annotations"]]
            for r in records
        }

    assert summary(dataset.records) == summary(stock)
