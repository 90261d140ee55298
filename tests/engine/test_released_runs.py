"""Run folders as the releases wrote them, six steps each: two detectors and a classifier."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import gn_plugins
from gn_plugins.data.sources import read_dataset
from gn_plugins.data.training_files import TrainingFiles

from ..classifiers import write_tinted_noise
from ..easy_data import COLOURS, write_tiles
from ..support import final_weights, metrics, results

RUNS = {
    1: ("coco_results.json", "tiles/val.json", "tiles/val_1.png"),
    2: ("predictions.json", "photos/val", "photos/val/red/0.png"),
    3: ("coco_results.json", "tiles/val.json", "tiles/val_1.png"),
}


@pytest.fixture(params=RUNS)
def version(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(Path(__file__).with_name("released_runs") / f"format_{request.param}", "run")
    assert torch.load("run/model_final.pth")["gn_plugins"]["version"] == request.param
    for seed, (split, tiles, photos) in enumerate([("train", 8, 4), ("val", 2, 2)]):
        write_tiles(tmp_path / f"tiles/{split}.json", tiles, seed, COLOURS)
        write_tinted_noise(tmp_path / "photos" / split, photos, seed)
    return request.param


def numbers(path):
    entries = json.loads(Path(path).read_text())
    return [
        n
        for e in entries
        for n in ([e["score"], *e["bbox"]] if "bbox" in e else [top["score"] for top in e["top"]])
    ]


@pytest.mark.slow
def test_it_evaluates_and_predicts_as_it_did(version, cli):
    name, val, photo = RUNS[version]
    expected = numbers(f"run/{name}")
    assert len(set(expected)) > 10
    cli("eval", "run", "--out", "again")
    cli("predict", "run", val, "--out", "new")
    for folder in ("again", "new"):
        assert numbers(f"{folder}/{name}") == pytest.approx(expected, abs=1e-3)
    assert "seen_in_training" not in results(Path("again"))
    assert len(gn_plugins.load("run/model_final.pth")(photo)) > 0


def test_it_resumes_with_its_weights_and_momentum(version, cli):
    before, lines = torch.load("run/model_final.pth"), metrics(Path("run"))
    # With the gradients clipped to nothing, what is left of the momentum is the saved one's.
    cli(
        *("train", "run/config.yaml", "--resume"),
        *("SOLVER.MAX_ITER=7", "SOLVER.BASE_LR=0", "SOLVER.WEIGHT_DECAY=0"),
        *("SOLVER.CLIP_GRADIENTS.ENABLED=True", "SOLVER.CLIP_GRADIENTS.CLIP_VALUE=0"),
    )
    assert metrics(Path("run"))[:6] == lines and len(metrics(Path("run"))) == 7
    torch.testing.assert_close(final_weights(Path("run")), before["model"], rtol=0, atol=0)
    after = torch.load("run/model_final.pth")["trainer"]["optimizer"]
    saved = {
        index: {"momentum_buffer": 0.9 * own["momentum_buffer"]}
        for index, own in before["trainer"]["optimizer"].items()
    }
    assert any(own["momentum_buffer"].any() for own in saved.values())
    torch.testing.assert_close(after, saved)


@pytest.mark.parametrize("version", [3], indirect=True)
def test_it_knows_its_files_by_the_digests_of_its_release(version, cli):
    cli("export", "run", "--format", "hub", "--out", "hub", "--threshold", 0)
    for model in ("run", "hub"):
        cli("eval", model, "--val", "tiles/train.json", "--out", f"of_{model}")
        assert results(Path(f"of_{model}"))["seen_in_training"] == 8
    shutil.copy("tiles/val_1.png", "tiles/train_2.png")
    resume = ["train", "run/config.yaml", "--resume", "SOLVER.MAX_ITER=7"]
    assert "replaced (train_2.png)" in cli(*resume, status=1)


def test_a_large_file_has_the_digest_that_release_0_4_0_gave_it(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/photo.jpg").write_bytes(bytes(range(251)) * 200)
    dataset = read_dataset(str(tmp_path))
    TrainingFiles(contents={~6341970359794471132}).mark([dataset])
    assert dataset.records[0]["seen"]
