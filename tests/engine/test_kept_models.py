"""--resume never costs a good model."""

import shutil

import pytest
import torch

from gn_plugins.cli import main

from ..classifiers import RESNET
from ..easy_data import write_ramps
from ..support import metrics, results

SCHEDULE = [
    "SOLVER.MAX_ITER=60",
    "TEST.EVAL_PERIOD=20",
    "SOLVER.KEEP_CHECKPOINTS=1",
    "TEST.MEDIAN_EPOCHS=0",
]
# Weights that are spoilt, but finite.
SPOILING = [
    "SOLVER.MAX_ITER=64",
    "TEST.EVAL_PERIOD=2",
    "SOLVER.LR_SCHEDULER_NAME=WarmupMultiStepLR",
    "SOLVER.BASE_LR=5",
]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kept")
    data = [
        "--train",
        str(write_ramps(folder / "train", 4, 0)),
        "--val",
        str(write_ramps(folder / "val", 5, 1)),
    ]
    assert main(["train", *RESNET, *SCHEDULE, *data, "--out", str(folder / "run")]) == 0
    assert results(folder / "run")["classification"]["top1"] == 100
    return folder


def test_a_moved_and_lengthened_run_keeps_its_best_and_its_final_model(cli, original, tmp_path):
    moved = shutil.copytree(original, tmp_path / "moved")
    run, data = moved / "run", ["--train", moved / "train", "--val", moved / "val"]
    before = {path.name: path.read_bytes() for path in (original / "run").iterdir()}
    cli("train", run / "config.yaml", "--resume", *data, *SPOILING)
    assert len(metrics(run)) == 64 and results(run)["classification"]["top1"] < 100
    assert (run / "model_best.pth").read_bytes() == before["model_best.pth"]
    assert (run / "model_final_60_steps.pth").read_bytes() == before["model_final.pth"]
    assert {path.name: path.read_bytes() for path in (original / "run").iterdir()} == before


def test_a_better_model_does_replace_the_best(cli, original, tmp_path):
    run = shutil.copytree(original / "run", tmp_path / "run")
    best = torch.load(run / "model_best.pth")
    best["model"]["linear.weight"].neg_()
    torch.save(best, run / "model_best.pth")
    cli("train", run / "config.yaml", "--resume")
    cli("eval", run, "--weights", run / "model_best.pth", "--out", tmp_path / "scores")
    assert results(tmp_path / "scores")["classification"]["top1"] == 100


def test_a_folder_with_only_its_best_model_is_not_started_over(cli, original, tmp_path):
    (tmp_path / "run").mkdir()
    shutil.copy(original / "run/model_best.pth", tmp_path / "run")
    command = ["train", *RESNET, "SOLVER.MAX_ITER=1", "--train", original / "train", "--resume"]
    remedy = cli(*command, "--out", tmp_path / "run", status=1).partition("also add: ")[2].split()
    assert "Loaded" in cli(*command, "--out", tmp_path / "new", *remedy)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kept", "start"), [(20, "continue from model_0000059.pth"), (1, "start over")]
)
def test_after_diverging_a_lower_rate_and_resume_work(kept, start, cli, original, tmp_path):
    run = shutil.copytree(original / "run", tmp_path / "run")
    command = ["train", run / "config.yaml", "--resume", *SPOILING]
    command += ["SOLVER.MAX_ITER=70", "TEST.EVAL_PERIOD=0"]
    command += ["SOLVER.CHECKPOINT_PERIOD=1", f"SOLVER.KEEP_CHECKPOINTS={kept}"]
    message = cli(*command, "SOLVER.BASE_LR=1e8", status=1)
    assert f"To {start}, lower SOLVER.BASE_LR and add --resume" in message and list(
        run.glob("*.diverged")
    )
    cli(*command, "SOLVER.BASE_LR=0.003")
    assert results(run)["classification"]["top1"] == 100


def test_a_checkpoint_of_a_later_release_is_not_set_aside_as_damaged(cli, original, tmp_path):
    run = shutil.copytree(original / "run", tmp_path / "run")
    torch.save({"gn_plugins": {"version": 99}}, run / "model_final.pth")
    assert "Upgrade" in cli("train", run / "config.yaml", "--resume", status=1)
    assert (run / "model_final.pth").exists()
