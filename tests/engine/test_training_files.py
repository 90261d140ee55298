"""No score takes a file that was trained on for unseen."""

import shutil

import pytest
import torch

from ..classifiers import RESNET, write_tinted_noise
from ..support import DETECTOR, final_weights, results, scores

SHORT = [*RESNET, "SOLVER.MAX_ITER=3", "TEST.MEDIAN_EPOCHS=0"]


@pytest.fixture
def data(tmp_path):
    return write_tinted_noise(tmp_path / "train", 4), write_tinted_noise(
        tmp_path / "val", 2, seed=1
    )


def test_copies_of_validation_files_are_left_out_of_training(cli, data, tmp_path):
    train, val = data
    cli("train", *SHORT, "--train", train, "--val", val, "--out", tmp_path / "clean")
    shutil.copy(val / "red/0.png", train / "red/another name.png")
    (train / "blue/link.png").symlink_to(val / "blue/1.png")
    printed = cli("train", *SHORT, "--train", train, "--val", val, "--out", tmp_path / "run")
    assert "Leaving out 2 training files" in printed and "training score" not in printed
    torch.testing.assert_close(
        final_weights(tmp_path / "run"), final_weights(tmp_path / "clean"), rtol=0, atol=0
    )
    assert "seen_in_training" not in results(tmp_path / "run")


def test_the_training_set_as_validation_gives_a_training_score(cli, scenes, tmp_path):
    command = ["train", *DETECTOR, "SOLVER.MAX_ITER=1"]
    command += ["--train", scenes, "--val", scenes, "--out", tmp_path]
    assert "This is a training score" in cli(*command)
    assert results(tmp_path)["seen_in_training"] == 7


def test_a_later_eval_counts_what_the_weights_and_their_forebears_have_seen(cli, data, tmp_path):
    train, val = data
    cli("train", *SHORT, "--train", train, "--out", tmp_path / "first")
    other = write_tinted_noise(tmp_path / "other", 1, seed=2)
    cli(
        *("train", *SHORT),
        *("--train", other, "--weights", tmp_path / "first", "--out", tmp_path / "tuned"),
    )
    shutil.copy(train / "red/0.png", val / "red/old.png")
    shutil.copy(other / "red/0.png", val / "red/new.png")
    shutil.rmtree(train)
    for name, seen in (("first", 1), ("tuned", 2)):
        weights = shutil.copy(tmp_path / name / "model_final.pth", tmp_path / f"{name}.pth")
        printed = cli(
            "eval", *RESNET, "--weights", weights, "--val", val, "--out", tmp_path / f"of_{name}"
        )
        assert f"training score: {seen} of these files" in printed
        assert results(tmp_path / f"of_{name}")["seen_in_training"] == seen


def test_the_held_out_part_stays_when_the_folder_changes(cli, data, tmp_path):
    run = tmp_path / "run"
    cli("train", *SHORT, "--train", data[0], "--out", run, "DATASETS.HOLD_OUT=0.5")
    shutil.copy(data[1] / "blue/0.png", data[0] / "blue/00.png")
    cli("eval", run, "--out", tmp_path / "again")
    before, after = (
        (folder / "predictions.json").read_text() for folder in (run, tmp_path / "again")
    )
    assert before == after and scores(run)["classification"]["scored"] == 6
    assert "seen_in_training" not in results(tmp_path / "again")
    gone = next(iter(torch.load(run / "model_final.pth")["files"]["held_out"].values()))
    (data[0] / gone).unlink()
    assert gone in cli("eval", run, "--out", tmp_path / "fewer", status=1)
    cli("eval", run, "--out", tmp_path / "fewer", "--skip-bad")
    assert scores(tmp_path / "fewer")["classification"]["failed"] == [gone]


@pytest.mark.parametrize("hold_out", [0, 0.25])
def test_a_run_goes_on_without_a_lost_file_and_takes_it_back(hold_out, cli, data, tmp_path):
    command = ["train", *SHORT, f"DATASETS.HOLD_OUT={hold_out}"]
    command += ["--train", data[0], "--out", tmp_path / "run"]
    cli(*command)
    files = torch.load(tmp_path / "run/model_final.pth")["files"]
    lost = next(
        path
        for path in sorted(data[0].glob("*/*"))
        if f"{path.parent.name}/{path.name}" not in files["held_out"].values()
    )
    lost.rename(tmp_path / "aside")
    assert "or add --skip-bad" in cli(*command, "--resume", "SOLVER.MAX_ITER=4", status=1)
    count = len(files["trained"])
    assert f"Training on {count - 1} files" in cli(
        *command, "--resume", "SOLVER.MAX_ITER=4", "--skip-bad"
    )
    (tmp_path / "aside").rename(lost)
    assert f"Training on {count} files" in cli(*command, "--resume", "SOLVER.MAX_ITER=5")
    assert not hold_out or "seen_in_training" not in results(tmp_path / "run")


def test_a_table_that_is_validated_on_too_is_known_by_its_rows(cli, tmp_path):
    (tmp_path / "a.csv").write_text("".join(f"{row},{row % 3}.5,c{row % 2}\n" for row in range(20)))
    model = ["glorot/tanh.yaml", "MODEL.DEVICE=cpu", "MODEL.MLP.WIDTH=4", "SOLVER.MAX_ITER=1"]
    data = [
        "--train",
        tmp_path / "a.csv",
        "--val",
        shutil.copy(tmp_path / "a.csv", tmp_path / "b.csv"),
    ]
    cli("train", *model, *data, "--out", tmp_path / "run")
    assert results(tmp_path / "run")["seen_in_training"] == 20
