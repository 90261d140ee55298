import gzip

import numpy as np
import pytest
from PIL import Image

from gn_plugins.data.formats import vector_table
from gn_plugins.data.sources import read_dataset
from gn_plugins.errors import InputError

VALUES = [[1.5, 2, -3], [4, 5, 6.25], [7, 8, 9]]
PLAIN = "1.5,2,-3,cat\n4,5,6.25,dog\n7,8,9,cat\n"


def read(tmp_path, text, name="table.csv", classes=None):
    (tmp_path / name).write_bytes(
        gzip.compress(text.encode()) if name.endswith(".gz") else text.encode()
    )
    return read_dataset(str(tmp_path / name), classes=classes)


@pytest.mark.parametrize("name", ["table.csv", "table.CSV.gz"])
@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", ",\r\n\r\n"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", ";").replace(".", ","),
        "My table,,,\n\na,b,c,species\n" + PLAIN,
        'Label,a,b,c\n"cat",1.5,2,-3\ndog, 4, 5, 6.25\ncat,7,8,9',
        ",a,b,c,class\n0,1.5,2,-3,cat\n1,4,5,6.25,dog\n2,7,8,9,cat\n",
        "0,1,2,label\n" + PLAIN,
        '"a\nin cm",b,c,label\n"1,5",2,-3,cat\n4,5,"6,25",dog\n7,8,9,cat',
    ],
)
def test_forms_of_one_table(tmp_path, text, name):
    table = read(tmp_path, text, name)
    assert (table.kind, table.classes, table.values().tolist()) == (
        "vector",
        ["cat", "dog"],
        VALUES,
    )
    assert [record["label"] for record in table.records] == [0, 1, 0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (PLAIN + "1,2,dog\n", "needs 4 cells.*line 4"),
        (PLAIN + "1,,3,dog\n", "finite number.*line 4"),
        (PLAIN + "1,nan,3,dog\n", "finite number.*line 4"),
        (PLAIN + "1,1e99,3,dog\n", "finite number.*line 4"),
        ("1,#N/A,3,dog\n" + PLAIN, "finite number.*line 1"),
        ("?,?,3,dog\n" + PLAIN, "finite number.*line 1"),
        ("1;2;3;cat\n1,234;2;3;dog\n", "finite number.*1,234"),
        ("1,2,0.5\n3,4,0.7\n", "whole number"),
        ("1,9,9,0\n2,8,8,0\n", "may not be the label"),
        ("label,a,b,class\n1,2,3,4\n", "label or class"),
    ],
)
def test_refusals_name_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"(?s){cause}"):
        read(tmp_path, text)


def test_limits_and_damage(tmp_path, monkeypatch):
    (tmp_path / "cut.csv.gz").write_bytes(gzip.compress(PLAIN.encode() * 99)[:-12])
    with pytest.raises(InputError, match="cannot be read"):
        read_dataset(str(tmp_path / "cut.csv.gz"))
    with pytest.raises(InputError, match="5,000,000 characters"):
        read(tmp_path, "1," * 2_600_000, "long.csv.gz")
    monkeypatch.setattr(vector_table, "MAX_VALUES", 10)
    with pytest.raises(InputError, match="limit of 10 values"):
        read(tmp_path, PLAIN)


def test_labels_are_matched_to_a_models_classes(tmp_path):
    assert [r["label"] for r in read(tmp_path, PLAIN, classes=["dog", "ant", "cat"]).records] == [
        2,
        0,
        2,
    ]
    with pytest.raises(InputError, match=r"(?s)not among.*line 2"):
        read(tmp_path, PLAIN, classes=["cat"])


def test_a_list_with_numbers_stays_a_list(tmp_path):
    Image.new("L", (4, 4)).save(tmp_path / "1.png")
    assert read(tmp_path, "width,path,height,label\n4,1.png,4,0\n").kind == "image"
    with pytest.raises(InputError, match="more columns than a path and a label"):
        read(tmp_path, "1.png,30,0\n")


def test_the_fingerprint_follows_the_values(tmp_path):
    assert (
        read(tmp_path, PLAIN).fingerprint() != read(tmp_path, PLAIN.replace("9", "0")).fingerprint()
    )


@pytest.mark.slow
def test_mnist_equals_numpys_reading_and_splits_by_class(real_data):
    expected = np.loadtxt(real_data / "mnist_5k.csv.gz", delimiter=",")
    table = read_dataset(str(real_data / "mnist_5k.csv.gz"))
    assert np.array_equal(table.values(), expected[:, :-1])
    assert [record["label"] for record in table.records] == expected[:, -1].tolist()
    rest, held = table.split(0.2)
    assert np.bincount([record["label"] for record in held.records]).tolist() == [100] * 10
    assert (
        len({record["name"] for record in rest.records + held.records})
        == len(rest.records) + 1000
        == 5000
    )
