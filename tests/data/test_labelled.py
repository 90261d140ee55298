import csv
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from gn_plugins.data.formats import Source
from gn_plugins.data.formats.labelled.reader import read_labelled
from gn_plugins.data.sources import read_dataset
from gn_plugins.errors import InputError

KINETICS_HEADER = "label,youtube_id,time_start,time_end,split\n"


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.fixture
def read(tmp_path):
    """Reads a list with the given text, beside a few files."""
    touch(tmp_path, "a.mp4", "b c.MP4", "d,e;f.mp4", "café.mp4", "clip 7", "sub/g.mkv")

    def read(text, classes=None):
        (tmp_path / "list.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_labelled(Source(str(tmp_path / "list.csv"), classes=classes))

    return read


def column(data, key):
    return [record[key] for record in data.records]


def label_names(data):
    return [data.classes[label] for label in column(data, "label")]


@pytest.mark.parametrize(
    "text",
    [
        "a.mp4 0\nb c.MP4 3\n",
        "a.mp4   0 \n\n \n  b c.MP4\t3",
        "a.mp4,0\rb c.MP4,3\r",
        "a.mp4 , 0\nb c.MP4 , 3\n",
        "a.mp4\t0\r\nb c.MP4\t3\r\n",
        "\ufeffa.mp4;0;;\n;;;\nb c.MP4;3;;\n",
        'a.mp4 0\n"b c.MP4" 3\n',
        '"a.mp4","0"\n"b c.MP4","3"\n',
        '"a.mp4 0",,\n"b c.MP4 3",,\n',
        "a.mp4 0.0\nb c.MP4 3.000000000000000000e+00\n",
        "a.mp4;0,0\nb c.MP4;3,0\n",
        "sep=;\na.mp4;00\nb c.MP4;03\n",
        "path label\na.mp4 0\nb c.MP4 3\n",
        "label path\n0 a.mp4\n3 b c.MP4\n",
        "0,a.mp4\n3,b c.MP4\n",
        "Class ID,File name\n0,a.mp4\n3,b c.MP4\n",
        "Video labels\n\npath;label\na.mp4;0\nb c.MP4;3\n",
        "My videos, 2024\nBy;me\n;;\nlabel;path\n0;a.mp4\n3;b c.MP4\n",
        ",path,frames,label\n0,a.mp4,300,0\n1,b c.MP4,250,3\n",
        "path,label\na.mp4,0\npath,label\nb c.MP4,3\n",
        "./a.mp4 0\nsub/../b\u00a0c.MP4 3\n",
    ],
)
def test_ways_of_saving_one_list(read, tmp_path, text):
    data = read(text)
    assert column(data, "file_name") == [str(tmp_path / "a.mp4"), str(tmp_path / "b c.MP4")]
    assert (column(data, "label"), data.classes) == ([0, 3], ["0", "1", "2", "3"])
    assert (data.kind, data.numbered, data.skipped) == ("video", True, [])


def test_paths_and_class_names_both_hold_spaces_and_commas(read):
    data = read(
        'clip 7 air drumming\nd,e;f.mp4 tench, Tinca\nb c.MP4 air  drumming\na.mp4 "100 m"\n'
    )
    assert column(data, "name") == ["clip 7", "d,e;f.mp4", "b c.MP4", "a.mp4"]
    assert (data.classes, column(data, "label")) == (
        ["100 m", "air drumming", "tench, Tinca"],
        [1, 2, 1, 0],
    )
    assert not data.numbered


@pytest.mark.slow
@given(
    st.lists(st.text("ab ,;'\"é", max_size=6), min_size=1, max_size=5),
    st.sampled_from(",;\t "),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.booleans(),
)
def test_what_the_csv_module_writes_reads_back(tmp_path_factory, texts, delimiter, quoting, header):
    rows = [
        (f"v{text}{index}.mp4", f"x{' '.join(text.split())}y") for index, text in enumerate(texts)
    ]
    source = tmp_path_factory.mktemp("list") / "list.csv"
    with source.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(
            [("path", "label")] * header + rows
        )
    touch(source.parent, *(name for name, _ in rows))
    data = read_labelled(Source(str(source)))
    assert list(zip(column(data, "name"), label_names(data), strict=True)) == rows


def test_names_from_another_system_find_their_files(read, tmp_path):
    decomposed = unicodedata.normalize("NFD", "café")
    data = read(f"sub\\g.mkv,café\n{decomposed}.mp4,{decomposed}\n")
    assert column(data, "name") == ["sub\\g.mkv", f"{decomposed}.mp4"]
    assert column(data, "file_name") == [str(tmp_path / "sub/g.mkv"), str(tmp_path / "café.mp4")]
    assert (data.classes, data.skipped) == (["café"], [])


def test_root_and_absolute_paths(tmp_path, monkeypatch):
    touch(tmp_path, "photos/a.jpg", "b.PNG")
    (tmp_path / "list.txt").write_text(f"a.jpg 0\n{tmp_path}/b.PNG 1\n")
    monkeypatch.chdir(tmp_path)
    data = read_dataset("list.txt", "photos")
    assert column(data, "file_name") == [str(tmp_path / "photos/a.jpg"), str(tmp_path / "b.PNG")]
    assert (data.kind, data.skipped) == ("image", [])
    with pytest.raises(InputError, match="--root absent is not a folder"):
        read_dataset("list.txt", "absent")
    with pytest.raises(InputError, match="no file, folder or registered dataset named 'absent'"):
        read_dataset("absent")


def test_missing_files_are_kept_and_marked(read, tmp_path):
    text = "a.mp4 0\nabsent.mp4 1\nclip 7 2\nclip 8 2\n"
    data = read(text)
    assert (column(data, "label"), data.classes) == ([0, 2], ["0", "1", "2"])
    assert data.skipped == [("absent.mp4", "no such file"), ("clip 8", "no such file")]
    touch(tmp_path, "absent.mp4", "clip 8")
    assert column(read(text), "label") == [0, 1, 2, 2]


def test_kind_of_files_without_an_extension(read, tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "photo 1", "PNG")
    assert read("clip 7 0").kind == "video"
    assert read("photo 1 0").kind == "image"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.mp4\nb c.MP4 1\n", "then a label.*line 1"),
        ("a.mp4 0\n\nb c.MP4\n", "then a label.*line 3"),
        ("a.mp4 0\nclip 7\n", "then a label.*line 2"),
        ("a.mp4,0\nb c.MP4,\n", "then a label.*line 2"),
        ("path,label\n,1\n", "then a label.*line 2"),
        ("a.mp4 300 0\nb c.MP4 1\n", "one whole number.*line 1"),
        ("a.mp4,300,0\nb c.MP4,1\n", "more columns.*line 1"),
        ("a.mp4 0 train\nb c.MP4 1 val\n", "more columns.*line 1.*line 2"),
        ("a.mp4 0\n./a.mp4 0\n", "listed twice.*line 2.*line 1"),
        ("a.mp4 -1\n", "from 0 to 99999.*line 1"),
        ("a.mp4 100000\n", "from 0 to 99999.*line 1"),
        ("a.mp4 " + "9" * 4500, "from 0 to 99999.*line 1"),
        ("a.mp4 1.5\n", "whole number.*line 1"),
        ("a.mp4 1.000\n", "whole number.*line 1"),
        ("a.mp4 1.2E+03\n", "whole number.*line 1"),
        ("a.mp4 3,5\n", "whole number.*line 1"),
        ("a.mp4 0\nclip 7 1\nb c.MP4 1O\n", "mix numbers and class names.*line 3"),
        ("a.mp4,cat\nb c.MP4,#N/A\n", "missing value.*line 2"),
        ("a.mp4,cat\nb c.MP4,Cat\n", "only in case.*line 2"),
        ("a.mp4,cat\nb c.MP4,cat.\n", "final punctuation.*line 2"),
        ("Kinetics 400\na.mp4 0\n", "title.*line 1"),
        ("a.mp4,0\nTotal,1\n", "title.*line 2"),
        ("a.mp4,0\npath,label\nb c.MP4,1\n", "header.*line 2"),
        ("a.mp4,b c.MP4\n", "file name where the label should be.*line 1"),
        ('a.mp4,cat\nclip 7,"dog\nb c.MP4,cat\n', "line 2 has a quote"),
        ('a.mp4,cat\nclip 7,"dog\nb c.MP4,cat"\n', "line 2 has a quote"),
        (
            "path,class,category\na.mp4,0,1\n",
            "line 1: the label could be in the column class or category",
        ),
        (
            "a.mp4 0\nclip 7 0\nb c.MP4 0\nx.jpg 1\n",
            r"mixes images \(1\) and videos \(2\).*line 4 \('x.jpg'",
        ),
        ("a.mp4 0\ncafé.mp4 1\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("a.mp4 0\n".encode("utf-16-le"), "not UTF-8"),
        ("x" * 200_000, "too long.*line 1"),
        ("", "lists no files"),
        ("path,label\n", "lists no files"),
        ("youtube_id,time_start,time_end,split\nabc,0,10,test\n", "has no labels"),
        ("label,youtube_id,split\nx,abc,test\n", "needs the columns youtube_id"),
        (KINETICS_HEADER + "x,abc,0,10,val\n,def,0,10,val\n", "a label.*line 3"),
        (KINETICS_HEADER + "x,,0,10,val\n", "not a YouTube id.*line 2"),
        (KINETICS_HEADER + "x,#NAME?,0,10,val\n", "not a YouTube id.*line 2"),
        (KINETICS_HEADER + "x,abc,0.5,10,val\n", "whole seconds.*line 2"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_refusals_name_the_file_the_line_and_the_cause(read, text, message):
    with pytest.raises(InputError, match=rf"(?s)list\.csv.*{message}"):
        read(text)


def test_problems_are_grouped_and_capped(read):
    with pytest.raises(InputError) as caught:
        read("".join(f"{index}.mp4\n" for index in range(1000)) + "a.mp4 0\na.mp4 0\n")
    assert "line 10 ('9.mp4')\n    and 990 more\n  listed twice (1)\n    line 1002" in str(
        caught.value
    )


@pytest.mark.parametrize(
    "stem", ["-abc_def123_000007_000017.mp4", "-abc_def123.mp4", "-abc_def123.webm"]
)
@pytest.mark.parametrize(
    "folder", ["", "air drumming/", "air_drumming/", "val/", "val/air drumming/"]
)
def test_kinetics_csv_in_each_layout(read, tmp_path, folder, stem):
    touch(tmp_path, folder + stem)
    data = read(KINETICS_HEADER + "air drumming,-abc_def123,7,17,val\nabseiling,gone,0,10,val\n")
    assert column(data, "name") == [folder + stem]
    assert column(data, "file_name") == [str(tmp_path / folder / stem)]
    assert (data.classes, column(data, "label")) == (["abseiling", "air drumming"], [1])
    assert data.skipped == [("gone_000000_000010.mp4", "no such file")]


def test_kinetics_rows_sorted_above_their_header_are_read(read, tmp_path):
    touch(tmp_path, "x_000000_000010.mp4", "y_000000_000010.mp4")
    data = read("Kinetics\narchery,x,0,10,val\n" + KINETICS_HEADER + "yoga,y,0,10,val\n")
    assert label_names(data) == ["archery", "yoga"]


def test_class_folders(tmp_path):
    wanted = ["archery/a.MP4", "archery/deep/b.mkv", "climbing/c.webm"]
    hidden = [
        ".DS_Store",
        "archery/._a.MP4",
        "archery/.cache/x.mp4",
        "__MACOSX/archery/a.mp4",
        ".git/x.mp4",
    ]
    touch(tmp_path, *wanted, *hidden, "README.txt", "archery/notes.txt", "bowling/.DS_Store")
    data = read_labelled(Source(str(tmp_path)))
    assert column(data, "name") == wanted
    assert [Path(path) for path in column(data, "file_name")] == [
        tmp_path / name for name in wanted
    ]
    assert (data.classes, column(data, "label")) == (["archery", "bowling", "climbing"], [0, 0, 2])
    assert (data.kind, data.numbered) == ("video", False)
    assert list(data.findings.notes.values()) == [["archery/notes.txt"]]


def test_links_are_followed_once_and_broken_ones_are_missing(tmp_path):
    touch(tmp_path, "store/a.jpg", "data/dog/b.jpg")
    (tmp_path / "data/cat").symlink_to(tmp_path / "store")
    (tmp_path / "data/dog/loop").symlink_to(tmp_path / "data")
    (tmp_path / "data/dog/gone.jpg").symlink_to(tmp_path / "absent.jpg")
    data = read_labelled(Source(str(tmp_path / "data")))
    assert column(data, "name") == ["cat/a.jpg", "dog/b.jpg"]
    assert data.skipped == [("dog/gone.jpg", "no such file")]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["cat/a.jpg", "loose.jpg"], "not inside a class folder.*loose.jpg"),
        (["train/cat/a.jpg", "val/cat/a.jpg"], "holds splits"),
        (["cat/a.jpg", "cat/b.jpg", "dog/c.mp4"], "mixes images.*dog/c.mp4"),
        (["hex nut/a.jpg", "hex  nut/b.jpg"], "more than one class of this name.*hex nut"),
        (["cat/notes.txt"], "no class folders with images or videos"),
    ],
)
def test_folders_that_are_refused(tmp_path, names, message):
    with pytest.raises(InputError, match=f"(?s){message}"):
        read_labelled(Source(str(touch(tmp_path, *names))))


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        (["cat", "emu"], ["emu", "dog", "cat"], [2, 0]),
        (["café", "café"], ["tea", unicodedata.normalize("NFD", "café")], [1, 1]),
        ([2, 0], ["emu", "dog", "cat"], [2, 0]),
        ([2, 0], ["0", "1", "2", "3"], [2, 0]),
        ([2, 10], ["1", "10", "2"], [2, 1]),
        ([1, 2], ["01", "02", "03"], [0, 1]),
        ([0, 2], ["0", "1", "other"], [0, 2]),
    ],
)
def test_labels_take_their_place_among_a_models_classes(read, labels, classes, expected):
    data = read("a.mp4 {}\nclip 7 {}\n".format(*labels), classes)
    assert (column(data, "label"), data.classes) == (expected, classes)


@pytest.mark.parametrize(
    ("labels", "classes", "message"),
    [
        (["cat", "emu"], ["cat", "dog"], r"not among the model's 2 classes.*line 2 \('emu'\)"),
        (["cat", "cat"], ["0", "1"], r"not among.*line 1 \('cat'\)$"),
        (["cat", "crane"], ["cat", "crane", "crane"], "more than one class.*line 2"),
        ([0, 400], [f"class {index}" for index in range(400)], r"out of range.*line 2 \('400'\)"),
        ([0, 400], [str(index) for index in range(400)], r"400 classes.*line 2 \('400'\)"),
        ([1, 0], ["1", "10", "2"], r"(?s)not among.*line 2 \('0'\)"),
        ([1, 2], ["1", "2", "other"], "index of one.*name of another.*line 1"),
    ],
)
def test_labels_without_a_sure_place_are_refused(read, labels, classes, message):
    with pytest.raises(InputError, match=f"(?s){message}"):
        read("a.mp4 {}\nclip 7 {}\n".format(*labels), classes)


def test_folders_named_by_numerals_are_names(tmp_path):
    folder = str(touch(tmp_path, "1/a.jpg", "2/a.jpg", "10/a.jpg"))
    data = read_labelled(Source(folder))
    assert (data.classes, data.numbered) == (["1", "10", "2"], False)
    data = read_labelled(Source(folder, classes=[str(index) for index in range(11)]))
    assert column(data, "label") == [1, 10, 2]
    with pytest.raises(InputError, match="not among"):
        read_labelled(Source(folder, classes=list("abcdefghijk")))


def test_a_numeral_among_names_is_a_name_where_its_folder_says_so(read):
    assert read("7/x.png 7\nA/x.png A\na/x.png a\n").classes == ["7", "A", "a"]


def test_matching_keeps_each_files_class(read):
    for classes in (["1", "10", "2"], ["2", "10"]):
        assert label_names(read("a.mp4 2\nclip 7 10\n", classes)) == ["2", "10"]
