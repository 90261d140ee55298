"""gn-plugins report, read back with an HTML parser."""

import base64
import io
import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image
from torch import nn

from gn_plugins.analysis.probe import probe
from gn_plugins.analysis.report.comparison import curve_charts
from gn_plugins.analysis.report.runs import read_runs
from gn_plugins.data.synthetic.files import write_scenes

from ..support import results
from .perceptron import Perceptron, labelled

AWKWARD = ["<script>alert(1)</script>", "_under $x^{$", '猫 & "שלום"', "{{ 7 * 7 }}"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.rows, self.text, self.in_cell = set(), [], [], "", False
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self.in_cell = True

    def handle_endtag(self, tag):
        self.in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self.in_cell:
            self.rows[-1][-1] += data

    def pictures(self, kind):
        encoded = [
            link.partition(",")[2] for link in self.links if link.startswith(f"data:image/{kind}")
        ]
        return [Image.open(io.BytesIO(base64.b64decode(picture))) for picture in encoded]


@pytest.fixture
def report(cli, tmp_path):
    def write(*words):
        cli("report", *words, "--out", tmp_path / "report.html")
        page = Page(tmp_path / "report.html")
        assert (
            all(link.startswith(("data:", "#")) for link in page.links)
            and "script" not in page.tags
        )
        return page

    return write


def folder_with(folder, **files):
    """A list of steps is written as JSON lines."""
    folder.mkdir(parents=True)
    for name, content in files.items():
        if name == "config":
            (folder / "config.yaml").write_text(json.dumps(content))
        else:
            lines = content if name in ("metrics", "monitor") else [content]
            (folder / f"{name}.json").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def scores(top1, **more):
    return {"classification": {"top1": top1, "top5": 100.0, "failed": [], "per_class": {}} | more}


def answers(*pairs):
    return [
        {"file_name": f"{label}.jpg", "label": label, "top": [{"class": said}]}
        for label, said in pairs
    ]


def test_a_detector_and_a_video_model_share_a_page(report, detection_run, video_run):
    page = report(detection_run, video_run)
    box, classification = results(detection_run)["bbox"], results(video_run)["classification"]
    starts = [row[:3] for row in page.rows]
    assert ["detection (training score)", f"{box['AP']:.1f}", f"{box['AP50']:.1f}"] in starts
    assert ["video (training score)", f"{classification['top1']:.1f}", "100.0"] in starts
    assert ["triangle", f"{box['AP-triangle']:.1f}"] in page.rows
    assert ["SOLVER.MAX_ITER", "150", "4"] in page.rows
    assert not any(row[0] in ("SEED", "OUTPUT_DIR") for row in page.rows)
    assert len(page.pictures("jpeg")) == 6


def test_pictures_come_only_from_the_data_that_was_scored(report, cli, scenes, tmp_path):
    content = json.loads(scenes.read_text())
    names = {item["id"]: item["name"] for item in content["categories"]}
    files = {item["id"]: item["file_name"] for item in content["images"]}
    perfect = [
        {key: item[key] for key in ("image_id", "bbox")}
        | {
            "file_name": files[item["image_id"]],
            "category_name": names[item["category_id"]],
            "score": 1,
        }
        for item in content["annotations"]
    ]
    run = folder_with(
        tmp_path / "run",
        config={"DATASETS": {"TEST": [str(tmp_path / "moved.json")]}},
        coco_results=perfect,
        results={"bbox": {"AP": 100.0}},
    )
    page = report(run)
    assert (
        not page.pictures("jpeg") and "There is no file, folder or registered dataset" in page.text
    )

    same_names = write_scenes(tmp_path / "other/train.json", 7, 5, [(64, 64), (64, 96), (96, 64)])
    page = report(run, "--val", same_names)
    assert not page.pictures("jpeg") and "were not scored against" in page.text

    page = report(run, "--val", shutil.copy(scenes, tmp_path), "--root", scenes.parent)
    picture = np.asarray(page.pictures("jpeg")[0], int)
    # The scenes are grey, and what is drawn on them is not.
    assert np.ptp(picture, axis=2).max() > 40


def test_names_stay_text(report, tmp_path):
    pairs = [(name, name) for name in AWKWARD] + [(AWKWARD[0], AWKWARD[2])] * 2
    run = folder_with(
        tmp_path / "_<b>$猫$",
        metrics=[{"iteration": 0, "total_loss": 1.0}],
        results=scores(50.0, per_class=dict.fromkeys(AWKWARD, 25.0), failed=["<i>cut\udcff.mp4"]),
        predictions=answers(*pairs),
    )
    page = report(run)
    assert all([name, "25.0"] in page.rows for name in AWKWARD)
    assert [f"0 {AWKWARD[0]}", "1", "", "", "2"] in page.rows
    assert [AWKWARD[0], AWKWARD[2], "2", "3", f"{AWKWARD[0]}.jpg"] in page.rows
    assert ["_<b>$猫$", "50.0", "100.0"] in page.rows and "<i>cut\\udcff.mp4" in page.text


def test_a_thousand_classes_give_a_picture_and_the_worst_mistakes(report, tmp_path):
    pairs = [(str(label), str(label)) for label in range(1000)] + [("2", "998")] * 12
    page = report(folder_with(tmp_path / "run", results=scores(98.0), predictions=answers(*pairs)))
    shades = np.asarray(page.pictures("png")[0].convert("L"))
    assert shades.argmin(axis=1).tolist() == [249, *range(1, 250)]
    assert ["2", "998", "12", "13", "2.jpg"] in page.rows and len(page.rows) < 10


def test_unfinished_and_evaluated_runs_and_several_sets(report, tmp_path):
    steps = [{"iteration": step, "total_loss": 1.0} for step in range(3)]
    older = folder_with(tmp_path / "a/run", config={"SOLVER": {"MAX_ITER": 9}}, metrics=steps)
    with (older / "metrics.json").open("a") as file:
        file.write('{"iteration": 3, "total')
    newer = {
        "SOLVER": {"MAX_ITER": 3},
        "MONITOR": {"PERIOD": 0},
        "MODEL": {"WEIGHT_STANDARDIZATION": True},
    }
    median = {"median": {"steps": [2, 3], "classification": {"top1": 15.0}}}
    sets = {"/data/day/val": scores(10.0) | median, "/data/night/val": scores(None)}
    several = folder_with(tmp_path / "b/run", config=newer, metrics=steps, results=sets)
    (several / "2_predictions.json").write_text(json.dumps(answers(("owl", "bat"))))
    page = report(older, several, folder_with(tmp_path / "b/eval", results=scores(30.0)), older)
    assert [(row[0], row[2]) for row in page.rows[1:4]] == [
        ("a/run", "unfinished: 3 of 9 steps"),
        ("b/run", "3 steps"),
        ("b/eval", "evaluation only"),
    ]
    assert [row[:2] for row in page.rows[5:8]] == [
        ["b/run on day/val", "10.0"],
        ["b/run on night/val", "\N{EN DASH}"],
        ["b/eval", "30.0"],
    ]
    assert ["owl", "bat", "1", "1", "owl.jpg"] in page.rows
    assert page.rows[-3:] == [
        ["setting", "a/run", "b/run"],
        ["MODEL.WEIGHT_STANDARDIZATION", "(not in this version)", "True"],
        ["SOLVER.MAX_ITER", "9", "3"],
    ]


def test_a_run_with_a_further_class_shares_the_table_of_classes(report, tmp_path):
    first = folder_with(tmp_path / "a", results=scores(1.0, per_class={"owl": 70.0, "bat": 20.0}))
    more = {"owl": 80.0, "bat": 30.0, "emu": 10.0}
    page = report(first, folder_with(tmp_path / "b", results=scores(2.0, per_class=more)))
    assert page.rows[-4:] == [
        ["class", "a", "b"],
        ["bat", "20.0", "30.0"],
        ["owl", "70.0", "80.0"],
        ["emu", "\N{EN DASH}", "10.0"],
    ]


def test_training_accuracy_is_drawn_before_that_of_validation(tmp_path):
    step = {"iteration": 0, "total_loss": 1, "classification/top1": 40, "training/top1": 60}
    runs = read_runs([folder_with(tmp_path / "run", metrics=[step])])
    (charts,) = curve_charts(runs, {"run": "black"}).values()
    assert [chart.title for chart in charts] == ["Loss", "Top-1 in training", "Top-1 in validation"]


def test_a_long_curve_is_averaged(tmp_path):
    steps = [
        {"iteration": step, "total_loss": 2 * (step + 1) + (-1) ** step} for step in range(20_000)
    ]
    x, y = read_runs([folder_with(tmp_path / "run", metrics=steps)])[0].curves["total_loss"]
    assert len(x) == 100 and x[0] == 100.5 and (y == 2 * x).all()
    # The last point stands for as many steps as the others, or it would be a spike.
    x, _ = read_runs([folder_with(tmp_path / "odd", metrics=steps[:6240])])[0].curves["total_loss"]
    assert np.diff(x).min() == 62


def test_a_damaged_line_is_named_and_the_others_are_read(tmp_path, caplog):
    run = folder_with(tmp_path / "run")
    lines = [b'\xef\xbb\xbf{"iteration": 0, "lr": 1}', b"\xff\0\0", b'{"iteration": 2, "lr": 3}']
    (run / "metrics.json").write_bytes(b"\n".join(lines))
    assert read_runs([run])[0].curves["lr"].tolist() == [[1, 3], [1, 3]]
    assert "but the damaged lines 2" in caplog.text


def test_findings_say_when_they_began_and_whether_they_last(report, tmp_path):
    model, batches, lines = Perceptron(nn.Sigmoid), [labelled(30, 24)], []
    for step, bias in enumerate([0, -4, -4, float("nan")]):
        nn.init.constant_(model.layers[2][0].bias, bias)
        lines.append({"iteration": 10 * step} | probe(model, batches))
    page = report(folder_with(tmp_path / "run", monitor=lines))
    assert "Saturated, first seen at step 10 and not after step 20: layers.2.0." in page.text
    assert "Not finite, first seen at step 30: layers.2.0, linear." in page.text
    assert page.rows[1][-1] == "not finite" and "Jacobian: mean singular value" in page.text


def test_only_an_earlier_report_is_replaced(report, cli, tmp_path):
    run = folder_with(tmp_path / "run", results=scores(30.0))
    (tmp_path / "mine.html").write_text("<p>Mine")
    (tmp_path / "link.html").symlink_to(run / "results.json")
    for name in ("mine.html", "link.html"):
        assert "is not a report" in cli("report", run, "--out", tmp_path / name, status=1)
    assert ".html file" in cli("report", run, "--out", run / "results.json", status=1)
    assert (tmp_path / "mine.html").read_text() == "<p>Mine" and results(run) == scores(30.0)
    assert report(run).text == report(run).text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no run"),
        ({"results": [1]}, "results.json is not in the format that gn-plugins writes"),
        ({"results": {"accuracy": {}}}, "results.json is not in the format"),
        ({"results": scores("high")}, "results.json is not in the format"),
        ({"results": scores(1.0), "predictions": [3]}, "predictions.json is not in the format"),
        ({"monitor": [{"iteration": 0}]}, "monitor.json is not in the format"),
    ],
)
def test_other_files_are_refused_by_name(files, message, cli, tmp_path):
    run = folder_with(tmp_path / "run", **files)
    assert message in cli("report", run, "--out", tmp_path / "report.html", status=1)
    assert not (tmp_path / "report.html").exists()
