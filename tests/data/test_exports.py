"""The formats of labelling tools and public datasets, each built as its documentation says."""

import base64
import io
import math
import shutil
from collections import Counter

import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools.coco import COCO

from gn_plugins.data import read_clips
from gn_plugins.data.sources import read_dataset
from gn_plugins.errors import InputError
from gn_plugins.tasks.detection.scores import coco_scores

from ..support import DETECTOR, VIDEO_MODEL, results
from .folders import PICTURE, coco, objects, region, shape, voc, write

BOX, TRIANGLE = (
    ("a.jpg", "no", [10, 5, 20, 10], False),
    ("a.jpg", "hex nut", [50, 10, 40, 30], True),
)
YOLO_LINES = "0 0.2 0.2 0.2 0.2\n\n1 0.5 0.2 0.9 0.2 0.9 0.8\n"
VIA_REGIONS = [
    region(
        {"Class": {"no": True, "other": False}, "quality": "good"},
        name="rect",
        x=10,
        y=5,
        width=20,
        height=10,
    ),
    region(
        {"Class": "hex nut"}, name="polygon", all_points_x=[50, 90, 90], all_points_y=[10, 10, 40]
    ),
    region({}, name="point", cx=1, cy=1),
]
DETECTION = {
    "ultralytics": {
        "d.yaml": "path: /another/machine\ntrain: images/train\nval: images/val\ntest:\n"
        "names:\n  0: no\n  1: hex nut\n",
        "images/train/a.jpg": PICTURE,
        "labels/train/a.txt": YOLO_LINES,
    },
    "roboflow yolo": {
        "data.yaml": "train: ../train/images\nnames: [no, hex nut]",
        "train/images/a.jpg": PICTURE,
        "train/labels/a.txt": YOLO_LINES,
    },
    "yolo with a list": {
        "data.yaml": "train: train.txt\nnames: [no, hex nut]",
        "train.txt": "./images/a.jpg",
        "images/a.jpg": PICTURE,
        "labels/a.txt": YOLO_LINES,
    },
    "label studio yolo": {
        "classes.txt": "no\nhex nut\n",
        "images/a.jpg": PICTURE,
        "labels/a.txt": YOLO_LINES,
    },
    "labelimg yolo": {"classes.txt": "no\nhex nut\n", "a.jpg": PICTURE, "a.txt": YOLO_LINES},
    "voc": {
        "JPEGImages/a.jpg": PICTURE,
        "Annotations/a.xml": voc(
            ("no", (11, 6, 30, 15), "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>")
        ),
    },
    "labelimg": {"a.jpg": PICTURE, "a.xml": voc(("no", (11.0, 6, 30, 15), ""))},
    "labelme": {
        "a.jpg": PICTURE,
        "a.json": {
            "shapes": [
                shape("no", "rectangle", [30, 15], [10, 5]),
                shape("no", "line", [0, 0], [9, 9]),
                shape("hex nut", "polygon", [50, 10], [60, 10], [60, 20], group_id=0),
                shape("hex nut", "polygon", [80, 30], [90, 30], [90, 40], group_id=0),
            ],
            "imagePath": "..\\elsewhere\\a.jpg",
        },
    },
    "via export": {
        "a.jpg": PICTURE,
        "via.json": {"a.jpg9": {"filename": "a.jpg", "regions": VIA_REGIONS}},
    },
    "via 1 project": {
        "a.jpg": PICTURE,
        "via.json": {
            "_via_img_metadata": {
                "a": {"filename": "a.jpg", "regions": dict(enumerate(VIA_REGIONS))}
            }
        },
    },
    "cvat folder": {
        "images/default/a.jpg": PICTURE,
        "annotations/instances_default.json": coco("a.jpg"),
    },
    "roboflow coco": {
        "train/a.jpg": PICTURE,
        "train/_annotations.coco.json": coco("a.jpg"),
        "valid/_annotations.coco.json": coco("b.jpg"),
        "valid/b.jpg": PICTURE,
        "README.txt": "",
    },
    "repeated categories": {
        "a.jpg": PICTURE,
        "set.json": coco("%61.jpg", categories=[{"id": 1, "name": "no"}] * 2),
    },
}


@pytest.mark.parametrize("name", DETECTION)
def test_each_export_is_read_from_its_folder_and_written_as_coco(name, cli, tmp_path):
    folder = write(tmp_path / "export", DETECTION[name])
    expected = (
        [BOX, TRIANGLE]
        if any(word in name for word in ("yolo", "ultra", "labelme", "via"))
        else [BOX]
    )
    assert objects(read_dataset(str(folder))) == expected
    cli("check", folder, "--as-coco", tmp_path / "out.json")
    assert objects(read_dataset(str(tmp_path / "out.json"))) == expected
    assert COCO(tmp_path / "out.json").imgs[1]["file_name"] == str(next(folder.rglob("a.jpg")))
    assert "already exists" in cli("check", folder, "--as-coco", tmp_path / "out.json", status=1)


def test_circles_ellipses_and_painted_masks(tmp_path):
    png = io.BytesIO()
    Image.new("1", (4, 3), 1).save(png, "PNG")
    shapes = [
        shape("a", "circle", [20, 20], [26, 28]),
        shape("a", "mask", [5, 6], [8, 8], mask=base64.b64encode(png.getvalue()).decode()),
    ]
    folder = write(
        tmp_path / "labelme", {"a.jpg": PICTURE, "a.json": {"shapes": shapes, "imagePath": "a.jpg"}}
    )
    assert [box for _, _, box, _ in objects(read_dataset(str(folder)))] == [
        [10, 10, 20, 20],
        [5, 6, 4, 3],
    ]
    turned = region({}, name="ellipse", cx=50, cy=25, rx=20, ry=5, theta=math.pi / 2)
    folder = write(
        tmp_path / "via",
        {"a.jpg": PICTURE, "via.json": {"a": {"filename": "a.jpg", "regions": [turned]}}},
    )
    assert objects(read_dataset(str(folder / "via.json"))) == [
        ("a.jpg", "object", [45, 5, 10, 40], True)
    ]


def test_yolos_fractions_are_of_the_upright_photo(tmp_path):
    folder, exif = write(tmp_path, DETECTION["labelimg yolo"]), Image.Exif()
    exif[274] = 6
    Image.new("RGB", (50, 100)).save(folder / "a.jpg", exif=exif)
    assert objects(read_dataset(str(folder))) == [BOX, TRIANGLE]


@pytest.mark.slow
def test_an_exports_own_splits_are_used(cli, tmp_path):
    files = {
        "data.yaml": "train: ../train/images\nval: ../valid/images\n"
        "test: ../test/images\nnames: [a, b]"
    }
    for split, names in (("train", "ab"), ("valid", "c")):
        for name in names:
            files |= {
                f"{split}/images/{name}.jpg": PICTURE,
                f"{split}/labels/{name}.txt": YOLO_LINES,
            }
    data, run = write(tmp_path / "data", files) / "data.yaml", tmp_path / "run"
    assert "Training on 2 files" in cli(
        "train", *DETECTOR, "SOLVER.MAX_ITER=1", "--train", data, "--out", run
    )
    cli("eval", run, "--val", data, "--out", tmp_path / "again")
    assert (
        results(run)["data"] == results(tmp_path / "again")["data"]
        and results(run)["data"]["path"] == f"{data}#val"
    )
    assert "seen_in_training" not in results(run)
    assert "c.jpg: " in cli("predict", run, f"{data}#val", "--out", tmp_path / "new")
    cli("report", run, "--out", tmp_path / "report.html")
    assert "No pictures" not in (tmp_path / "report.html").read_text()
    assert "has no split 'test'" in cli("check", f"{data}#test", status=1)


def found(label, box, score):
    return {"category_id": label, "bbox": box, "score": score}


@pytest.mark.parametrize("hits", [1, 2])
def test_a_difficult_object_is_neither_missed_nor_false(hits, tmp_path):
    xml = voc(("a", (11, 6, 30, 15), ""), ("a", (51, 6, 70, 15), "<difficult>1</difficult>"))
    dataset = read_dataset(str(write(tmp_path, {"a.jpg": PICTURE, "a.xml": xml})))
    detections = [found(0, [10, 5, 20, 10], 0.5), found(0, [50, 5, 20, 10], 0.9)][:hits]
    assert coco_scores(dataset, [detections], ["bbox"])["bbox"]["AP"] == pytest.approx(100)


@pytest.mark.parametrize(("absent", "partly", "ap"), [([], [1], 100), ([], [], 50), ([1], [1], 50)])
def test_lvis_judges_only_what_was_looked_for(absent, partly, ap, tmp_path):
    content = coco("")
    images = [
        {
            "id": number,
            "width": 100,
            "height": 50,
            "coco_url": f"http://images.invalid/val2017/{number}.jpg",
        }
        | {"neg_category_ids": none, "not_exhaustive_category_ids": some}
        for number, none, some in ((1, [], partly), (2, absent, []))
    ]
    write(
        tmp_path,
        {
            "lvis/set.json": content | {"images": images},
            "coco/val2017/1.jpg": PICTURE,
            "coco/val2017/2.jpg": PICTURE,
        },
    )
    dataset = read_dataset(str(tmp_path / "lvis/set.json"))
    assert dataset.records[0]["file_name"] == str(tmp_path / "coco/val2017/1.jpg")
    wrong = found(0, [60, 5, 20, 10], 0.9)
    assert coco_scores(dataset, [[wrong, found(0, [10, 5, 20, 10], 0.5)], [wrong]], ["bbox"])[
        "bbox"
    ]["AP"] == pytest.approx(ap)


@pytest.mark.parametrize(("outside", "refused"), [(1, False), (10, True)])
def test_a_few_boxes_may_overhang(outside, refused, tmp_path):
    content = coco("a.jpg")
    content["annotations"] = [
        content["annotations"][0] | {"id": n, "bbox": [90 if n < outside else 0, 5, 30, 10]}
        for n in range(50)
    ]
    dataset = read_dataset(str(write(tmp_path, {"a.jpg": PICTURE, "set.json": content})))
    assert bool(dataset.findings.errors) == refused and dataset.objects()[0]["bbox"] == [
        90,
        5,
        10,
        10,
    ]


VIDEOS = {f"videos/{name}.avi": "" for name in ("Wave/w", "Clap/c 1", "Clap/c2")}
INDEX = {"splits/classInd.txt": "1 Wave\n2 Clap\n"}
PHOTOS = {"p1.jpg": PICTURE, "p2.png": PICTURE, "p3.jpg": PICTURE}
LABELLED = {
    "splits/trainlist01.txt": VIDEOS
    | INDEX
    | {"splits/trainlist01.txt": "Wave/w.avi 1\nClap/c 1.avi 2\nClap/c2.avi 2\n"},
    "splits/testlist02.txt": VIDEOS
    | INDEX
    | {"splits/testlist02.txt": "Wave/w.avi\nClap/c 1.avi\nClap/c2.avi\n"},
    "splits": VIDEOS
    | {
        "splits/Wave_test_split1.txt": "w.avi 1 \nx.avi 0 \n",
        "splits/Clap_test_split1.txt": "c 1.avi 1 \ny.avi 2 \nc2.avi 1 ",
    },
    "labels/train.json": {f"videos/{n}.webm": "" for n in "123"}
    | {
        "labels/train.json": [
            {"id": n, "template": t} for n, t in zip("123", ["[Wave]", "Clap", "Clap"], strict=True)
        ]
    },
    "ids.csv": PHOTOS | {"ids.csv": "ImageId;Class\np1;Wave\np2;Clap\np3;Clap"},
    "_classes.csv": PHOTOS
    | {"_classes.csv": "filename, Wave, Clap\np1.jpg, 1, 0\np2.png, 0, 1\np3.jpg, 0, 1.0"},
    "": {f"images/{name}": PICTURE for name in PHOTOS}
    | {
        "val_annotations.txt": "p1.jpg\tWave\t0\t0\t9\t9\np2.png\tClap\t0\t0\t9\t9\n"
        "p3.jpg\tClap\t0\t0\t9\t9"
    },
    "set": {
        "set/train/Wave/a.jpg": PICTURE,
        "set/train/Clap/a.jpg": PICTURE,
        "set/train/Clap/b.jpg": PICTURE,
        "set/valid/Clap/c.jpg": PICTURE,
    },
}


@pytest.mark.parametrize("name", LABELLED)
@pytest.mark.parametrize("classes", [None, ["Jump", "Clap", "Wave"]])
def test_each_list_gives_its_files_their_class_by_name(name, classes, tmp_path):
    dataset = read_dataset(str(write(tmp_path / "data", LABELLED[name]) / name), classes=classes)
    assert Counter(dataset.classes[record["label"]] for record in dataset.records) == {
        "Wave": 1,
        "Clap": 2,
    }
    assert sorted(dataset.classes) == sorted(classes or ["Clap", "Wave"]) and not dataset.skipped


def test_folders_of_frames_are_videos(cli, tmp_path):
    for name in ("a/take0", "a/take1", "b/take0"):
        (folder := tmp_path / "frames" / name).mkdir(parents=True)
        for index in range(12):
            Image.new("L", (64, 48), 15 * index + len(list(folder.parent.parent.glob("*/*")))).save(
                folder / f"img_{index}.png"
            )
    clip = read_clips(tmp_path / "frames/a/take0", 8, 2, 1, short_side=24)
    assert clip.shape == (1, 3, 8, 24, 32) and clip[0, 0, :, 0, 0].tolist() == [
        1,
        31,
        61,
        91,
        121,
        151,
        1,
        31,
    ]
    write(tmp_path, {"list.txt": "a/take0 12 0\na/take1 12 0\nb\\take0 12 1\n"})
    for number, data in enumerate(("frames", "list.txt")):
        command = ["train", *VIDEO_MODEL, "SOLVER.MAX_ITER=1"]
        command += ["--train", tmp_path / data, "--val", tmp_path / data]
        assert "Training on 3 files of 2 classes" in cli(
            *command, "--out", tmp_path / f"run{number}"
        )
    assert "3 videos" in cli("check", tmp_path / "list.txt", "--out", tmp_path)
    (tmp_path / "frames/a/take1/img_3.png").unlink()
    assert "but has 11" in cli("check", tmp_path / "list.txt", status=1)


@pytest.mark.parametrize(
    ("files", "name", "message"),
    [
        (
            {"images/a.jpg": PICTURE, "labels/a.txt": YOLO_LINES},
            "",
            "YOLO's format, but does not name its classes",
        ),
        (
            DETECTION["labelimg yolo"] | {"a.txt": "0 20 10 20 10"},
            "",
            "in fractions of the image.*a.txt, line 1",
        ),
        (DETECTION["labelimg yolo"] | {"a.txt": "0 .2 .2 .2 .2 .9"}, "", "a box or a polygon"),
        (DETECTION["labelimg yolo"] | {"a.txt": "2 .2 .2 .2 .2"}, "", "a number from 0 to 1"),
        ({"data.yaml": "train: absent\nnames: [a]"}, "", "absent, which does not exist"),
        ({"a.jpg": PICTURE, "a.xml": "<annotation><object>"}, "", "not whole Pascal VOC.*a.xml"),
        (
            {
                "a.jpg": PICTURE,
                "v.json": {
                    "a": {
                        "filename": "a.jpg",
                        "regions": [region({"x": "1", "y": "2"}, name="point")],
                    }
                },
            },
            "",
            "attribute x or y",
        ),
        ({"images/a.jpg": PICTURE, "annotations.xml": "<annotations><version>"}, "", "CVAT's XML"),
        (
            {"a.json": [{"image": "a.jpg", "annotations": [{"coordinates": {}}]}]},
            "a.json",
            "CreateML",
        ),
        (
            {"a.json": [{"annotations": [{"result": [{"from_name": "label"}]}]}]},
            "a.json",
            "Label Studio",
        ),
        (
            {
                "a.jpg": PICTURE,
                "a.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,9,9,cat,1,1,2,2",
            },
            "a.csv",
            "a table of boxes",
        ),
        ({"image_2/a.png": PICTURE, "label_2/a.txt": "Car 0.00 0 -1.5" + " 1.0" * 11}, "", "KITTI"),
        ({"images/a.jpg": PICTURE, "notes/a.bin": ""}, "", "parts of an export and not classes"),
        (
            PHOTOS | {"a.csv": "file,cat,dog\np1.jpg,1,1\np3.jpg,0,1"},
            "a.csv",
            "exactly one class.*line 2",
        ),
        (PHOTOS | {"a.csv": "file,cat,dog\n-,-,-\np1.jpg,1,0"}, "a.csv", "name each class once"),
        (
            {"a.jpg": PICTURE, "a.xml": voc(("Cat", (1, 1, 9, 9), ""), ("cat", (1, 1, 9, 9), ""))},
            "",
            "Spell them alike",
        ),
        (
            VIDEOS | INDEX | {"splits/trainlist01.txt": "Wave/w.avi 2"},
            "splits",
            "one class of classInd",
        ),
        (
            LABELLED["splits"] | {"splits/Jump_test_split2.txt": "j.avi 1"},
            "splits",
            "missing.*Jump",
        ),
        (LABELLED["splits"], "splits/Wave_test_split1.txt", "Give the folder"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(files, name, message, tmp_path):
    with pytest.raises(InputError, match=f"(?s){message}"):
        read_dataset(str(write(tmp_path / "data", files) / name)).findings.require_sound()


def test_car_parts_reads_the_same_from_yolo_polygons(real_data, tmp_path):
    original = read_dataset(str(real_data / "car_parts/test"))
    records = [
        r
        for r in original.records
        if all(len(item.get("segmentation", ())) == 1 for item in r["annotations"])
    ][:20]
    files = {"data.yaml": yaml.safe_dump({"train": "images", "names": original.classes})}
    (tmp_path / "images").mkdir()
    for number, record in enumerate(records):
        shutil.copy(record["file_name"], tmp_path / f"images/{number:02}.jpg")
        size = record["width"], record["height"]
        lines = [
            [item["category_id"], *(np.reshape(item["segmentation"], (-1, 2)) / size).ravel()]
            for item in record["annotations"]
        ]
        files[f"labels/{number:02}.txt"] = "\n".join(" ".join(map(str, line)) for line in lines)
    dataset = read_dataset(str(write(tmp_path, files)))
    perfect = [
        [found(item["category_id"], item["bbox"], 1.0) for item in record["annotations"]]
        for record in records
    ]
    assert len(records) == 20 and coco_scores(dataset, perfect, ["bbox"])["bbox"][
        "AP50"
    ] == pytest.approx(100)
