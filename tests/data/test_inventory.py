"""Every file of a folder is used, belongs to a split, or is counted. Nothing is read in part."""

import base64
import cProfile
import itertools
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from gn_plugins.data.inventory import Inventory
from gn_plugins.data.sources import read_dataset
from gn_plugins.errors import InputError

from ..classifiers import RESNET, write_tinted_noise
from ..support import DETECTOR, results
from .folders import (
    CLASSES,
    FORMATS,
    LINE,
    NAMES,
    PICTURE,
    coco,
    labelled,
    objects,
    pictures,
    read,
    region,
    stems,
    voc,
    write,
)


def other_splits(path):
    return read_dataset(path).other_splits


def random_layout(generator):
    """Returns the files, each labelled image's split and class, and whether the layout is usual."""
    choose = generator.choice
    form = choose(list(FORMATS))
    suffix, content = FORMATS[form]
    case = choose([str.lower, str.title, str.upper])
    top = choose(["", "export/", "my data/v2/"])
    pattern = choose(["{group}{part}", "{part}{group}"])
    parts = choose(
        [("", ""), ("images/", "labels/"), ("JPEGImages/", "Annotations/"), ("img/", "")]
    )
    by = choose(["nothing", "folders", "lists"])
    files = {f"{top}classes.txt": NAMES["classes.txt"]} if form == "yolo" else {}
    truth, lists = {}, {}
    for split in (
        ["train"] if by == "nothing" else ["train", *choose([["val"], ["test"], ["val", "test"]])]
    ):
        for day in generator.sample(
            ["", "monday/", "tuesday/", "monday/late/"], generator.randint(1, 3)
        ):
            group = case(f"{split}/") * (by == "folders") + day
            images, labels = (top + pattern.format(group=group, part=case(part)) for part in parts)
            for number in range(generator.randint(1, 3)):
                stem = f"{split[1]}{number}" if by == "lists" else f"frame{number}"
                name, label = stem + choose([".jpg", ".JPG", ".png"]), generator.randrange(2)
                files[images + name] = PICTURE
                files[labels + stem + choose([suffix, suffix.upper()])] = content(name, label)
                truth[images + name] = (split, CLASSES[label])
                lists.setdefault(split, []).append(choose(["", "/old/", "data\\"]) + images + name)
    if by == "lists":
        files |= {f"{top}{case(split)}.txt": "\n".join(own) for split, own in lists.items()}
    strays = {"samples/s.jpg": PICTURE, "docs/README.txt": "Photos", "notes.json": {"by": "us"}}
    files |= dict(generator.sample(list(strays.items()), generator.randint(0, 3)))
    ordinary = generator.random() < 0.7
    if not ordinary:
        other = choose(list(FORMATS))
        files |= {
            "late/z.jpg": PICTURE,
            f"late/z{FORMATS[other][0]}": FORMATS[other][1]("z.jpg", 1),
        }
        truth["late/z.jpg"] = ("train", CLASSES[1])
    return files, truth, ordinary


@pytest.mark.parametrize("seed", range(120))
def test_a_random_layout_gives_all_its_objects_or_a_refusal(seed, tmp_path):
    files, truth, ordinary = random_layout(random.Random(seed))
    folder = write(tmp_path, files)
    try:
        splits = {"train": folder} | other_splits(str(folder))
        datasets = {split: read(name) for split, name in splits.items()}
    except InputError as refusal:
        assert not ordinary and any(Path(name).name in str(refusal) for name in files), refusal
        return
    found = [
        (
            str(Path(record["file_name"]).relative_to(folder)),
            (split, dataset.classes[item["category_id"]]),
        )
        for split, dataset in datasets.items()
        for record in dataset.records
        for item in record["annotations"]
    ]
    assert sorted(found) == sorted(truth.items())
    counted = [name for names in datasets["train"].findings.notes.values() for name in names]
    images = {name for name, content in files.items() if content is PICTURE}
    assert images - {*counted} == {name for name, (split, _) in truth.items() if split == "train"}


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    "names", [("a", "more/b", "more/c"), ("monday/a", "tuesday/a", "tuesday/b")]
)
def test_annotations_in_subfolders_are_all_read(form, names, tmp_path):
    dataset = read(write(tmp_path, labelled(form, *names)))
    assert [record["name"] for record in dataset.records] == [f"{name}.jpg" for name in names]
    assert len(dataset.objects()) == 3


def test_a_missing_image_is_not_replaced_by_its_namesake(cli, tmp_path):
    folder = write(tmp_path, labelled("yolo", "monday/a", "monday/b") | {"tuesday/a.jpg": PICTURE})
    (folder / "monday/a.jpg").unlink()
    assert "monday/a.txt: no image" in cli("check", folder, status=1)


@pytest.mark.parametrize("form", FORMATS)
def test_a_damaged_annotation_file_is_no_missing_one(form, tmp_path):
    folder = write(tmp_path, labelled(form, "a", "b"))
    damaged = folder / f"b{FORMATS[form][0]}"
    damaged.write_bytes(damaged.read_bytes()[:8])
    with pytest.raises(InputError, match=damaged.name):
        read(folder)


@pytest.mark.parametrize(
    ("more", "named"),
    [
        (labelled("labelme", "late/z"), r"\.(xml|json) \("),
        ({"more.json": coco("a.jpg")}, r"more.json \(COCO\)"),
        ({"ImageSets/Main/train.txt": "a"}, r"b.xml \(Pascal VOC\)"),
        ({"cvat/annotations.xml": "<annotations><version>"}, "CVAT's XML"),
    ],
)
def test_annotations_that_nothing_uses_stop_a_run_by_name(more, named, cli, tmp_path):
    folder = write(tmp_path / "data", labelled("voc", "a", "b") | more)
    with pytest.raises(InputError, match=named):
        read(folder)
    command = ["train", *DETECTOR, "MODEL.MASK_ON=False", "SOLVER.MAX_ITER=1", "--train", folder]
    assert "would not be used" in cli(*command, "--out", tmp_path / "run", status=1)
    assert "in no split: left out" in cli(*command, "--out", tmp_path / "run", "--skip-bad")


def test_a_given_description_chooses_among_the_annotations(tmp_path):
    files = labelled("yolo", "a", "b", images="images/", labels="labels/") | labelled(
        "voc", "old/a"
    )
    folder = write(tmp_path, files | {"data.yaml": "train: images\nnames: [bolt]"})
    assert stems(folder / "data.yaml") == ["a", "b"]


@pytest.mark.parametrize(
    "lists",
    [
        {"trainval.txt": "a\nb", "test.txt": "c"},
        {"Train.txt": "a\nb", "Test.txt": "c"},
        {"test.txt": "c"},
        {
            "train.txt": "a\nb",
            "test.txt": "c",
            "train_test.txt": "c -1",
            "../Layout/train.txt": "c 1",
        },
    ],
)
def test_test_images_stay_out_of_training(lists, tmp_path):
    files = labelled("voc", "a", "b", "c", images="JPEGImages/", labels="Annotations/")
    folder = write(
        tmp_path, files | {f"ImageSets/Main/{name}": text for name, text in lists.items()}
    )
    assert (stems(folder), stems(f"{folder}#test")) == (["a", "b"], ["c"])


@pytest.mark.parametrize(
    "description",
    [
        {"data.yaml": "Train: Train.txt\nValidation: Validation.txt\npath: .\nnames: [bolt]"},
        {"obj.names": "bolt"},
    ],
)
def test_lists_with_the_paths_of_another_machine(description, tmp_path):
    files = labelled("yolo", "a", "b", "c", images="images/", labels="Labels/")
    del files["classes.txt"]
    lists = {
        "Train.txt": "data/images/a.jpg\nC:\\set\\images\\b.jpg",
        "Validation.txt": "/set/images/c.jpg",
    }
    folder = write(tmp_path, files | lists | description)
    assert (stems(folder), stems(f"{folder}#val")) == (["a", "b"], ["c"])


@pytest.mark.parametrize(
    "places",
    [
        "path: {old}\ntrain: images/train\nval: images/val",
        "path: ../old\ntrain: images/train\nval: images/val",
        "train: {old}/images/train\nval: ../old/images/val",
        "path: {old}\ntrain: train.txt\nval: images/val",
    ],
)
@pytest.mark.parametrize("given", ["", "data.yaml"])
def test_a_copied_dataset_is_read_and_not_its_original(places, given, tmp_path):
    old = tmp_path / "old"
    files = labelled("yolo", "train/a", "val/b", images="images/", labels="labels/")
    files |= {"data.yaml": places.format(old=old) + "\nnames: [bolt, nut]"}
    write(old, files | ({"train.txt": f"{old}/images/train/a.jpg"} if "txt" in places else {}))
    new = shutil.copytree(old, tmp_path / "new")
    for name in ("train/a", "val/b"):
        (new / f"labels/{name}.txt").write_text(LINE(1))
    for split in ("train", "val"):
        dataset = read(f"{new / given}#{split}")
        assert Path(dataset.records[0]["file_name"]).is_relative_to(new)
        assert [name for _, name, *_ in objects(dataset)] == ["nut"]


def test_another_dataset_may_be_the_val_split(tmp_path):
    for name in "ab":
        write(tmp_path / name, labelled("yolo", name, images="images/", labels="labels/"))
    folder = write(tmp_path / "a", {"data.yaml": "train: images\nval: ../b/images\nnames: [bolt]"})
    assert (stems(folder), stems(f"{folder}#val")) == (["a"], ["b"])


@pytest.mark.parametrize("places", ["path: {}\ntrain: images", "train: all.txt"])
def test_a_description_may_lie_apart_from_its_images(places, tmp_path):
    data = write(tmp_path / "data", labelled("yolo", "a", "b", images="images/", labels="labels/"))
    files = {"d.yaml": places.format(data) + "\nnames: [bolt]"}
    files["all.txt"] = f"{data}/images/a.jpg\n../data/images/b.jpg"
    dataset = read(write(tmp_path / "project", files) / "d.yaml")
    assert len(dataset.objects()) == 2


def test_labels_find_their_images_under_a_root(tmp_path):
    files = labelled("yolo", "a", images="../photos/", labels="obj_train_data/")
    folder = write(tmp_path / "export", files | {"train.txt": "data/obj_train_data/a.jpg"})
    assert stems(folder, tmp_path / "photos") == ["a"]


@pytest.mark.parametrize("val", ["../valid/images", "../old_name/images/"])
def test_a_val_split_that_is_absent_or_the_train_split_is_none(val, tmp_path):
    files = labelled("yolo", "a", images="images/", labels="labels/")
    folder = write(
        tmp_path, files | {"data.yaml": f"train: ../old_name/images/\nval: {val}\nnames: [a]"}
    )
    assert stems(folder) == ["a"] and not other_splits(str(folder))


@pytest.mark.parametrize(
    ("listing", "labels", "expected"),
    [
        ({"classes.txt": "a\n\nb\n\n"}, [0, 2], ["a", "b"]),
        ({"classes.txt": "a\n\nb\n"}, [0, 1], ["a", "b"]),
        ({"classes.txt": "\na\nb\n"}, [1, 2], ["a", "b"]),
        ({"classes.txt": "a\n\nb\nc"}, [0, 2], "line 2 is blank"),
        ({"data.yaml": "train: .\nnc: 3"}, [0, 2], ["0", "2"]),
        ({"data.yaml": "train: .\nnc: 2", "classes.txt": "a\nb"}, [1, 0], ["b", "a"]),
    ],
)
def test_the_names_of_yolos_classes(listing, labels, expected, tmp_path):
    folder = write(tmp_path, {"x.jpg": PICTURE, "x.txt": "".join(map(LINE, labels))} | listing)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read(folder)
    else:
        assert [name for _, name, *_ in objects(read(folder))] == expected


def test_each_folder_may_number_its_own_classes(tmp_path):
    files = labelled("yolo", "monday/a", "tuesday/b")
    files |= {"monday/classes.txt": files.pop("classes.txt"), "tuesday/classes.txt": "washer\nbolt"}
    dataset = read(write(tmp_path, files))
    assert [name for _, name, *_ in objects(dataset)] == ["bolt", "washer"]
    assert dataset.classes == ["bolt", "nut", "washer"]


def test_repeated_lines_are_one_object(tmp_path):
    dataset = read(
        write(tmp_path, NAMES | {"a.jpg": PICTURE, "a.txt": LINE(0) + LINE(1) + LINE(0)})
    )
    assert (
        len(dataset.objects()) == 2 and len(dataset.findings.notes["repeated lines: left out"]) == 1
    )


def test_check_lists_rotated_photos_whose_labels_have_no_size(cli, tmp_path):
    folder, exif = write(tmp_path, labelled("yolo", "a", "b")), Image.Exif()
    exif[274] = 6
    Image.new("RGB", (50, 100)).save(folder / "b.jpg", exif=exif)
    assert "as displayed (1)\n    b.jpg" in cli("check", folder)


VIA = {
    name: {
        "filename": f"{name}.jpg",
        "regions": [region({}, name="rect", x=1, y=1, width=9, height=9)][:count],
    }
    for name, count in (("a", 1), ("todo", 0))
}


@pytest.mark.parametrize(
    ("files", "trained"),
    [
        (labelled("yolo", "a", "empty") | {"empty.txt": ""}, ["a", "empty"]),
        (
            labelled("yolo", "a") | {"listed.jpg": PICTURE, "train.txt": "a.jpg\nlisted.jpg"},
            ["a", "listed"],
        ),
        (labelled("voc", "a"), ["a"]),
        ({"a.jpg": PICTURE, "via.json": VIA}, ["a"]),
    ],
)
def test_only_an_empty_label_file_or_a_list_says_no_objects(files, trained, tmp_path):
    dataset = read(write(tmp_path, files | {"todo.jpg": PICTURE}))
    assert [Path(record["name"]).stem for record in dataset.records] == trained
    assert [cause for cause, names in dataset.findings.notes.items() if names == ["todo.jpg"]]


def test_unlabelled_images_are_predicted_but_neither_trained_on_nor_scored(cli, tmp_path):
    files = labelled("yolo", "train/a", "train/b", "val/c") | {
        "train/x.jpg": PICTURE,
        "val/y.jpg": PICTURE,
    }
    data = write(tmp_path / "data", files | {"d.yaml": "train: train\nval: val\nnames: [bolt]"})
    options = [
        "MODEL.MASK_ON=False",
        "SOLVER.MAX_ITER=1",
        "DATALOADER.FILTER_EMPTY_ANNOTATIONS=False",
    ]
    printed = cli("train", *DETECTOR, *options, "--train", data, "--out", tmp_path / "run")
    assert "Training on 2 files" in printed and printed.count("not labelled") == 2
    scored = {
        entry["file_name"] for entry in json.loads((tmp_path / "run/coco_results.json").read_text())
    }
    assert scored == {"c.jpg"}
    assert "x.jpg: " in cli("predict", tmp_path / "run", data / "d.yaml", "--out", tmp_path / "new")


def test_a_run_that_took_unlabelled_images_for_background_resumes_without_them(cli, tmp_path):
    empty = {f"{name}.txt": "" for name in "cdefgh"}
    data = write(tmp_path / "data", labelled("yolo", *"abcdefghijkl") | empty)
    options = [
        "MODEL.MASK_ON=False",
        "DATALOADER.FILTER_EMPTY_ANNOTATIONS=False",
        "DATASETS.HOLD_OUT=0.5",
    ]
    command = ["train", *DETECTOR, *options, "--train", data, "--out", tmp_path / "run"]
    cli(*command, "SOLVER.MAX_ITER=1")
    held_out = {*torch.load(tmp_path / "run/model_final.pth")["files"]["held_out"].values()}
    unlabelled = {name.replace("txt", "jpg") for name in empty}
    assert held_out & unlabelled and unlabelled - held_out
    for name in empty:
        (data / name).unlink()
    trained = 6 - len(held_out - unlabelled)
    assert f"Training on {trained} files" in cli(*command, "--resume", "SOLVER.MAX_ITER=2")


def test_roboflows_copies_are_known_by_their_names(cli, tmp_path):
    def copies(split, hash_digit, *names):
        return labelled("yolo", *(f"{split}/{name}_jpg.rf.{32 * hash_digit}" for name in names))

    files = (
        copies("train", "a", "p", "q", "r")
        | copies("valid", "b", "p", "s")
        | copies("test", "c", "q", "t")
    )
    data = write(tmp_path / "data", files)
    options = ["MODEL.MASK_ON=False", "SOLVER.MAX_ITER=1"]
    printed = cli("train", *DETECTOR, *options, "--train", data, "--out", tmp_path / "run")
    assert "Training on 2 files" in printed and "seen_in_training" not in results(tmp_path / "run")
    cli("eval", tmp_path / "run", "--val", f"{data}#test", "--out", tmp_path / "test")
    assert results(tmp_path / "test")["seen_in_training"] == 1


def test_labelme_with_the_image_inside_its_file(tmp_path):
    image = write(tmp_path, {"a.jpg": PICTURE}) / "a.jpg"
    data = image.read_bytes() + bytes(20_000)
    content = {"imageData": base64.b64encode(data).decode()} | FORMATS["labelme"][1]("gone.jpg", 0)
    folder = write(tmp_path / "data", {"a.json": content})
    dataset = read(folder)
    assert objects(dataset) == [("a.jpg", "bolt", [10, 5, 20, 10], False)]
    assert Path(dataset.records[0]["file_name"]).read_bytes() == data
    assert [path.name for path in folder.iterdir()] == ["a.json"]


def test_masks_follow_the_splits_of_their_images(tmp_path):
    names = ("train/a.png", "train/b.png", "val/c.png")
    files = {f"{part}/{name}": PICTURE for part in ("Images", "Masks") for name in names}
    folder = write(tmp_path, files | NAMES | {"Images/train/todo.png": PICTURE})
    assert (stems(folder), stems(f"{folder}#val")) == (["a", "b"], ["c"])


@pytest.mark.parametrize(
    ("files", "classes", "splits"),
    [
        (pictures("train/cat/a.jpg", "Val/cat/b.jpg", "samples/c.jpg"), ["cat"], ["val"]),
        (pictures("train/cat/a.jpg", "train/dog/b.jpg", "samples/c.jpg"), ["cat", "dog"], []),
        (pictures("train/a.jpg", "bus/b.jpg"), ["bus", "train"], []),
        (pictures("test/a.jpg", "control/b.jpg"), ["control", "test"], []),
        (
            pictures("mask/a.jpg", "no_mask/b.jpg") | {"docs/about.md": "Faces"},
            ["mask", "no_mask"],
            [],
        ),
        (
            pictures("cat/a.jpg", "dog/b.jpg") | {"cat/a.txt": "A cat, 2 years old"},
            ["cat", "dog"],
            [],
        ),
    ],
)
def test_which_folders_are_classes(files, classes, splits, tmp_path):
    folder = write(tmp_path, files)
    assert (read(folder).classes, list(other_splits(str(folder)))) == (classes, splits)


DAYS = pictures("monday/a.jpg", "tuesday/b.jpg")
NESTED_ALIASES = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [{', '.join([f'*a{level}'] * 9)}]\n" for level in range(9)
)
XML = voc(("a", (11, 6, 30, 15), ""))
CVAT_ROTATION = (
    "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (pictures("set/train/cat/a.jpg", "set/val/cat/b.jpg"), "holds splits"),
        (pictures("cat/train/a.jpg", "cat/test/b.jpg", "dog/train/c.jpg"), "holds splits"),
        (pictures("cat/a.jpg", "dog/a.jpg", "val/cat/b.jpg"), "holds splits"),
        (pictures("images/a.jpg", "samples/b.jpg"), "parts of an export"),
        (
            pictures("monday/images/a.jpg", "monday/masks/a.png", "tuesday/b.jpg"),
            "parts of an export",
        ),
        (
            pictures("JPEGImages/a.jpg", "SegmentationClass/a.png", "Preview/a.jpg"),
            "Pascal VOC's masks",
        ),
        (
            DAYS | {"labels.csv": "file,label\nmonday/a.jpg,cat\ntuesday/b.jpg,dog"},
            "labels.csv lists files",
        ),
        (DAYS | {"test.txt": "monday/a"}, r"test.txt \(a list of a split\)"),
        (DAYS | {"monday/a.json": {"objects": [{"points": [[1, 2]]}]}}, "a.json.*unknown form"),
        (DAYS | {"monday/a.txt": LINE(0)}, "does not name its classes"),
        (DAYS | {"monday/a.txt": "8 8 22 8 22 24 8 24 spoon 0"}, "DOTA"),
        (DAYS | {"monday/a.xml": "<annotation><object><polygon><pt><x>1</x>"}, "LabelMe's XML"),
        (DAYS | {"monday/a.xml": voc(("a", (1, 1, 9, 9), CVAT_ROTATION))}, "rotated boxes"),
        (DAYS | {"monday/a.xml": XML.replace("bndbox", "robndbox")}, "rotated boxes"),
        (
            DAYS | {"monday/a.xml": f'<?xml version="1.0" encoding="ansi-x"?>{XML}'},
            "not whole Pascal VOC",
        ),
        (DAYS | NAMES | {"monday/a.txt": "0 .5 .5 .4 .4 .5 .5 2 .6 .6 2"}, "kpt_shape"),
        (DAYS | NAMES | {"monday/a.txt": "0 .5 .5 .4 .4 .5 .5 1 .6 .6 0"}, "kpt_shape"),
        (DAYS | NAMES | {"monday/a.txt": "0 .5 .5 .4 .4 .5 .5 .6 .6"}, "kpt_shape"),
        (labelled("yolo", "a") | {"a.png": PICTURE}, "a.jpg or for .*a.png"),
        ({"data.yaml": NESTED_ALIASES + "train: .\nnames: *a9"}, "expands to more than"),
        ({"data.yaml": "names: " + 5000 * "["}, "nested too deeply"),
        ({"data.yaml": "names: [[a], b]"}, "plain values"),
        ({"data.yaml": "train: .\nnc: 1000000000"}, "limit of 100,000 classes"),
        (
            DAYS | {"monday/a.json": {"shapes": [], "imageWidth": 10**9, "imageHeight": 10**9}},
            "a.json.*not between 1 and",
        ),
    ],
)
def test_folders_that_are_refused_with_their_cause(files, message, tmp_path):
    with pytest.raises(InputError, match=f"(?s){message}"):
        read(write(tmp_path, files))


@pytest.mark.slow
def test_our_own_outputs_are_never_classes(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(write_tinted_noise(tmp_path, 2))
    command = ["train", *RESNET, "SOLVER.MAX_ITER=1", "--train", "."]
    assert "Training on 6 files of 3 classes" in cli(*command, "--out", "output/mine")
    cli("predict", "output/mine", "red", "--out", "output/pictures")
    cli("predict", "output/mine", "red", "--out", "blue")
    cli("check", ".", "--out", "sheets")
    assert "Training on 6 files of 3 classes" in cli(*command, "--out", "output/second")


def test_our_own_outputs_are_never_annotations(cli, detection_run, tmp_path):
    folder = write(tmp_path, labelled("voc", "a", "b"))
    cli("check", folder, "--as-coco", folder / "read.json")
    cli(
        *("predict", detection_run, folder),
        *("--labels", "voc", "--threshold", "0", "--out", folder / "new"),
    )
    assert list(folder.glob("new/voc_labels/**/*.xml")) and stems(folder) == ["a", "b"]


def test_a_one_hot_table_in_any_order_of_columns(tmp_path):
    table = "dog,file,cat\n0,a.jpg,1\n1,b.jpg,0"
    dataset = read(write(tmp_path, pictures("a.jpg", "b.jpg") | {"t.csv": table}) / "t.csv")
    assert [dataset.classes[record["label"]] for record in dataset.records] == ["cat", "dog"]


def test_hmdb_with_only_its_second_fold(tmp_path):
    files = {
        "videos/Wave/a.avi": "",
        "videos/Wave/b.avi": "",
        "splits/Wave_test_split2.txt": "a.avi 1\nb.avi 2",
    }
    folder = write(tmp_path, files) / "splits"
    assert (stems(folder), stems(f"{folder}#val")) == (["a"], ["b"])


@pytest.mark.parametrize("delimiter", ";, ")
def test_a_list_of_frame_folders_with_class_names(delimiter, tmp_path):
    table = f"310{delimiter}Nod Twice\n327{delimiter}Point Up"
    write(tmp_path, pictures("frames/310/1.jpg", "frames/327/1.jpg") | {"train.csv": table})
    dataset = read(tmp_path / "train.csv", tmp_path / "frames")
    assert (dataset.kind, dataset.classes, len(dataset.records)) == (
        "video",
        ["Nod Twice", "Point Up"],
        2,
    )


@pytest.mark.parametrize("folder", ["", "monday/"])
def test_a_listed_image_elsewhere_is_not_taken_for_its_namesake(tmp_path, folder):
    files = {
        f"set/{folder}images/a.jpg": PICTURE,
        f"set/{folder}labels/a.txt": LINE(0),
        "more/images/a.jpg": PICTURE,
        "more/labels/a.txt": LINE(1),
        "set/train.txt": f"{folder}images/a.jpg\n{tmp_path}/more/images/a.jpg\n",
        "set/data.yaml": "train: train.txt\nnames: [bolt, nut]\n",
    }
    write(tmp_path, files)
    dataset = read(tmp_path / "set/data.yaml")
    assert [item["category_id"] for item in dataset.objects()] == [0, 1]


def test_many_listed_folders_take_linear_work(tmp_path):
    def count_calls(folders):
        top = tmp_path / str(folders)
        files = {}
        for video in range(folders):
            files |= labelled("yolo", *"abc", images=f"{video}/images/", labels=f"{video}/labels/")
        places = [str(top / f"{video}/images") for video in range(folders)]
        write(top, files | {"set/data.yaml": f"train: {places}\nnames: [bolt, nut]\n"})
        with cProfile.Profile() as profile:
            assert len(read(top / "set/data.yaml").objects()) == 3 * folders
        return sum(entry.callcount for entry in profile.getstats())

    count_calls(1)  # Pillow loads its plugins on first use.
    assert count_calls(100) < 6 * count_calls(20)


@pytest.mark.parametrize("count", [2, 12])
def test_folders_that_link_to_each_other_are_each_read_once(count, tmp_path):
    names = [f"class{number:02}" for number in range(count)]
    write(tmp_path, pictures(*(f"{name}/a.jpg" for name in names)))
    for one, other in itertools.permutations(names, 2):
        (tmp_path / one / other).symlink_to(tmp_path / other)
    dataset = read(tmp_path)
    assert [record["name"] for record in dataset.records] == [f"{name}/a.jpg" for name in names]
    assert [len(links) for links in dataset.findings.notes.values()] == [count * (count - 1)]


def test_links_that_fork_again_and_again_are_each_followed_once(tmp_path):
    write(tmp_path, pictures(*(f"{depth}/a.jpg" for depth in range(30))))
    for depth, name in itertools.product(range(30), "xy"):
        (tmp_path / f"{depth}/{name}").symlink_to(tmp_path / f"{(depth + 1) % 30}")
    assert len(Inventory(tmp_path / "0").files) == 30


def test_splits_may_link_to_the_same_images_and_files_keep_their_order(tmp_path):
    files = labelled("yolo", "a", "c", images="../store/", labels="labels/train/")
    files |= labelled("yolo", "b", images="../store/", labels="labels/val/")
    folder = write(tmp_path / "data", files | labelled("yolo", "images/z/train/d"))
    for split in ("train", "val"):
        (folder / "images" / split).symlink_to(tmp_path / "store")
    assert (stems(folder), stems(f"{folder}#val")) == (["a", "c", "d"], ["b"])
