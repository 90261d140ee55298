"""Public layouts are read with all their splits, or refused by their cause."""

import json
import shutil

import pytest

from gn_plugins.data.sources import read_dataset
from gn_plugins.errors import InputError

from .folders import FORMATS, LINE, PICTURE, coco, labelled, objects, pictures, read, stems, write


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    "folders",
    [
        ("images", "annotations", "val_images", "val_annotations"),
        ("train_images", "train_labels", "valid_images", "valid_labels"),
        ("Images-Train", "Labels-Train", "Val Images", "labels_val"),
        ("train", "train_xml", "val", "val_xml"),
    ],
)
def test_a_folders_name_may_hold_both_its_split_and_its_contents(form, folders, tmp_path):
    files = labelled(form, "a", "b", images=f"{folders[0]}/", labels=f"{folders[1]}/")
    files |= labelled(form, "a", "c", images=f"{folders[2]}/", labels=f"{folders[3]}/")
    write(tmp_path, files | pictures("val_masks/a.png"))
    found = [record["file_name"] for record in read(f"{tmp_path}#val").records]
    assert found == [str(tmp_path / folders[2] / name) for name in ("a.jpg", "c.jpg")]
    assert stems(tmp_path) == ["a", "b"]


@pytest.mark.parametrize("form", ["voc", "labelme"])
def test_annotations_that_are_given_alone_take_no_other_splits_images(form, cli, tmp_path):
    files = labelled(form, "a", images="val_images/", labels="val_annotations/")
    folder = write(tmp_path, files | pictures("images/a.jpg")) / "val_annotations"
    assert "check --root" in cli("check", folder, status=1)
    (record,) = read(folder, tmp_path / "val_images").records
    assert record["file_name"] == f"{tmp_path}/val_images/a.jpg"


def test_a_voc_file_may_name_an_image_of_another_name(tmp_path):
    xml = FORMATS["voc"][1]("photo.jpg", 0)
    write(tmp_path, {"Annotations/1.xml": xml, "JPEGImages/photo.jpg": PICTURE})
    assert stems(tmp_path) == ["photo"]


def test_coco_files_find_the_folders_of_their_splits(tmp_path):
    files = {"annotations/train.json": coco("a.jpg"), "annotations/val.json": coco("a.jpg")}
    write(tmp_path, files | pictures("train_images/a.jpg", "val_images/a.jpg"))
    assert read(f"{tmp_path}#val").records[0]["file_name"] == f"{tmp_path}/val_images/a.jpg"


def coco_of(*names):
    images = [
        {"id": number, "file_name": name, "width": 100, "height": 50}
        for number, name in enumerate(names, 1)
    ]
    return coco(names[0]) | {"images": images}


@pytest.mark.parametrize("places", [("", "", "images/"), ("images/", "images/", "")])
def test_the_images_of_a_coco_file_may_lie_in_two_folders(places, tmp_path):
    names = ("a.jpg", "b.jpg", "c.jpg")
    paths = [place + name for place, name in zip(places, names, strict=True)]
    write(tmp_path, pictures(*paths) | {"boxes.json": coco_of(*names)})
    found = [record["file_name"] for record in read(tmp_path).records]
    assert found == [str(tmp_path / path) for path in paths]


@pytest.mark.parametrize(
    "others", [("images/a.jpg", "images/d.jpg"), ("images/d.jpg", "data/d.jpg")]
)
def test_a_missing_coco_image_is_not_replaced_by_a_doubtful_namesake(others, cli, tmp_path):
    files = pictures("val/a.jpg", "val/b.jpg", "val/c.jpg", *others)
    write(tmp_path, files | {"val.json": coco_of("a.jpg", "b.jpg", "c.jpg", "d.jpg")})
    assert "d.jpg: no such file" in cli("check", tmp_path / "val.json", status=1)


@pytest.mark.parametrize("split", ["", "train/"])
@pytest.mark.parametrize(
    "listings",
    [
        {"hardware.names": "bolt\nnut"},
        {"My Parts.names": "bolt\nnut"},
        {"classes.txt": "bolt\nnut", "coco.names": "person\nbicycle"},
    ],
)
def test_darknets_list_of_classes_may_have_any_name(listings, split, tmp_path):
    write(tmp_path, {f"{split}a.jpg": PICTURE, f"{split}a.txt": LINE(1)} | listings)
    assert [name for _, name, *_ in objects(read(tmp_path))] == ["nut"]


@pytest.mark.parametrize("names", [("coco.names", "parts.names"), ("classes.txt", "obj.names")])
def test_lists_of_classes_that_differ_are_not_chosen_from(names, tmp_path):
    write(tmp_path, {"a.jpg": PICTURE, "a.txt": LINE(0), names[0]: "person", names[1]: "bolt"})
    with pytest.raises(InputError, match=f"{names[0]}, .*{names[1]}. Keep only"):
        read(tmp_path)
    (tmp_path / names[0]).unlink()
    assert read(tmp_path).classes == ["bolt"]


def test_a_names_file_outside_the_export_is_not_its_own(tmp_path):
    write(tmp_path, {"set/a.jpg": PICTURE, "set/a.txt": LINE(0), "coco.names": "person"})
    with pytest.raises(InputError, match="does not name its classes"):
        read(tmp_path / "set")


def with_lists(folder, lists):
    """Each list is given as the letters that name its images."""
    files = labelled("yolo", *"abcd")
    for name, letters in lists.items():
        files[name] = "\n".join(f"{folder}/{letter}.jpg" for letter in letters)
    return write(folder, files)


@pytest.mark.parametrize(
    ("kept", "alternatives"),
    [
        ({"train.txt": "abc", "test.txt": "d"}, {"train1.txt": "bcd", "test1.txt": "a"}),
        ({"train1.txt": "ab", "val1.txt": "cd"}, {"train2.txt": "cd", "val2.txt": "ab"}),
        ({"1/train.txt": "abc", "1/val.txt": "d"}, {"2/train.txt": "abd", "2/val.txt": "c"}),
        ({"train.txt": "abc", "test.txt": "d"}, {"test2.txt": "a"}),
        ({"train.txt": "abcd"}, {"train10.txt": "a"}),
    ],
)
def test_alternative_lists_are_never_joined(kept, alternatives, tmp_path):
    with pytest.raises(InputError, match="alternatives") as refusal:
        read(with_lists(tmp_path, kept | alternatives))
    assert all(name in str(refusal.value) for name in alternatives)
    for name in alternatives:
        (tmp_path / name).unlink()
    assert stems(tmp_path) == list(next(iter(kept.values())))


@pytest.mark.parametrize(
    "lists",
    [
        {"train2007.txt": "ab", "train2012.txt": "c", "val.txt": "d"},
        {"train.txt": "abc", "copy/train.txt": "abc", "val.txt": "d", "valid.txt": "d"},
    ],
)
def test_parts_and_copies_of_a_list_are_one_split(lists, tmp_path):
    folder = with_lists(tmp_path, lists)
    assert (stems(folder), stems(f"{folder}#val")) == (["a", "b", "c"], ["d"])


@pytest.mark.parametrize("given", ["", "train"])
@pytest.mark.parametrize(
    ("suffix", "table"),
    [
        (".csv", "a.jpg,4,4,24,22,wing nut\na.jpg,74,8,94,42,bolt"),
        (".csv", "b.jpg,,,,,\nimages/a.jpg,4,4,24,22,bolt"),
        (".csv", '"a.jpg"; "4"; "4"; "24.5"; "22"; "bolt"'),
        (".tsv", "a.jpg\twing nut\t4\t4\t24\t22"),
        (".txt", "images/a.jpg 4,4,24,22,0 74,8,94,42,1"),
        (".csv", "path,x1,y1,x2,y2,label\nimages/a.jpg,4,4,24,22,bolt"),
        (".csv", "y2,label,x2,path,y1,x1\n22,bolt,24,images/a.jpg,4,4"),
        (".csv", "sep=;\nMy boxes;;\n\na.jpg;4;4;24;22;bolt"),
        (".csv", "My boxes\nimage,label,x,y,width,height\nimages/a.jpg,bolt,4,4,20,18"),
        (".csv", "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,100,50,bolt,4,4,24,22"),
    ],
)
def test_a_table_of_boxes_is_refused_as_one(suffix, table, given, tmp_path):
    write(tmp_path, pictures("images/a.jpg", "images/b.jpg") | {f"train{suffix}": table})
    with pytest.raises(InputError, match="a table of boxes"):
        read_dataset(str(tmp_path / (given and given + suffix)))


def test_a_readme_about_boxes_is_no_table_of_them(tmp_path):
    readme = {"README.txt": "Each image has boxes: xmin, ymin, xmax, ymax"}
    assert stems(write(tmp_path, labelled("voc", "a") | readme)) == ["a"]


def test_a_classifiers_list_may_have_a_region(tmp_path):
    table = "Width,Height,Roi.X1,Roi.Y1,Roi.X2,Roi.Y2,ClassId,Path\n100,50,5,5,22,20,1,a.jpg"
    write(tmp_path, {"a.jpg": PICTURE, "Train.csv": table})
    assert [record["label"] for record in read(tmp_path / "Train.csv").records] == [1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "listing",
    [
        "youtube_id,time_start,time_end,split\n-a,5,15,test\nb,0,10,test",
        "label,youtube_id,time_start,time_end,split\n,-a,5,15,test\n,b,0,10,test",
        "-a_000005_000015.mp4\nb_000000_000010.mp4",
    ],
)
def test_a_list_without_labels_is_only_predicted(listing, cli, video_run, motions, tmp_path):
    names = ["-a_000005_000015.mp4", "b_000000_000010.mp4"]
    clips = tmp_path / "clips"
    clips.mkdir()
    for name in (*names, "not_listed.mp4"):
        shutil.copy(next(motions.glob("*/*.mp4")), clips / name)
    data = [write(tmp_path, {"test.csv": listing}) / "test.csv", "--root", clips]
    cli("predict", video_run, *data, "--out", tmp_path / "out")
    entries = json.loads((tmp_path / "out/predictions.json").read_text())
    assert [entry["file_name"] for entry in entries] == names
    train = ["train", "--out", tmp_path / "run", "--train"]
    for command in (["check"], ["eval", video_run, "--val"], train):
        assert "has no labels" in cli(*command, *data, status=1)
