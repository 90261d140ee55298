import os
import resource
import shutil
import signal
import sys

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gn_plugins.cli import main
from gn_plugins.tasks import image_mapper

from ..support import DETECTOR, VIDEO_MODEL, final_weights, finish, metrics, start, wait_for_steps

SCHEDULE = ["SOLVER.MAX_ITER", "16", "SOLVER.CHECKPOINT_PERIOD", "3", "SOLVER.OPTIMIZER", "SGD"]


def require_same_run(run, unbroken):
    torch.testing.assert_close(final_weights(run), final_weights(unbroken), rtol=0, atol=0)
    steps = [
        [(m["iteration"], m["total_loss"], m["lr"]) for m in metrics(folder)]
        for folder in (run, unbroken)
    ]
    assert steps[0] == steps[1]
    assert [step for step, _, _ in steps[0]] == list(range(16))


@pytest.fixture
def command(scenes):
    return ["train", *DETECTOR, *SCHEDULE, "--train", scenes]


@pytest.fixture(scope="module")
def unbroken(scenes, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    assert main(["train", *DETECTOR, *SCHEDULE, "--train", str(scenes), "--out", str(run)]) == 0
    return run


@pytest.fixture
def unfinished(unbroken, tmp_path):
    """As a kill after the last step would leave it: checkpoints of steps 8, 11 and 14."""
    run = shutil.copytree(unbroken, tmp_path / "run")
    (run / "model_final.pth").unlink()
    return run


@pytest.mark.slow
@pytest.mark.parametrize("task", ["detection", "video"])
def test_kill_and_resume_equals_unbroken(task, cli, command, motions, tmp_path):
    if task == "video":  # With AdamW, dropout and BN's statistics.
        batch_norm = ["MODEL.RESNETS.NORM", "BN", "MODEL.GN.NUM_GROUPS", "32"]
        command = ["train", *VIDEO_MODEL, *SCHEDULE[:4], *batch_norm, "--train", motions]
    process = start(*command, "--out", tmp_path / "killed", "DATALOADER.NUM_WORKERS", "2")
    wait_for_steps(process, tmp_path / "killed", 5)
    process.kill()
    process.wait()
    assert "Resuming from" in cli(*command, "--out", tmp_path / "killed", "--resume")
    cli(*command, "--out", tmp_path / "unbroken")
    require_same_run(tmp_path / "killed", tmp_path / "unbroken")
    process.communicate(timeout=60)  # Returns only once the orphaned workers have gone too.


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops_and_a_live_run_keeps_its_folder(
    number, cli, command, unbroken, tmp_path
):
    process = start(
        *command, "--out", tmp_path, "DATALOADER.NUM_WORKERS", "1", "SOLVER.CHECKPOINT_PERIOD", "99"
    )
    wait_for_steps(process, tmp_path, 1)
    process.send_signal(signal.SIGSTOP)
    assert "Another run is training" in cli(*command, "--out", tmp_path, "--resume", status=1)
    assert psutil.Process(process.pid).children()
    os.killpg(process.pid, number)  # The loader's worker gets it too.
    process.send_signal(signal.SIGCONT)
    _, message = finish(process, 128 + number)
    done = len(metrics(tmp_path))
    assert f"Stopped and saved after {done} steps" in message
    assert "Traceback" not in message
    assert f"with {done} of 16 steps done" in cli(*command, "--out", tmp_path, "--resume")
    require_same_run(tmp_path, unbroken)


@pytest.mark.slow
def test_a_kill_during_validation_costs_no_step_and_no_score(
    cli, command, scenes, tmp_path, monkeypatch
):
    command = [*command, "--val", scenes, "TEST.EVAL_PERIOD=10", "SOLVER.CHECKPOINT_PERIOD=99"]
    cli(*command, "--out", tmp_path / "unbroken")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("gn_plugins.engine.inference.Evaluator.evaluate", lambda *_: sys.exit())
        cli(*command, "--out", tmp_path / "killed")
    assert "with 10 of 16 steps done" in cli(*command, "--out", tmp_path / "killed", "--resume")
    require_same_run(tmp_path / "killed", tmp_path / "unbroken")
    assert (
        metrics(tmp_path / "killed")[9]["bbox/AP50"]
        == metrics(tmp_path / "unbroken")[9]["bbox/AP50"]
    )
    board = EventAccumulator(str(tmp_path / "unbroken")).Reload()
    assert [event.step for event in board.Scalars("bbox/AP50")] == [9, 16]


def test_a_damaged_newest_checkpoint_and_a_lost_pointer_cost_nothing(
    cli, command, unbroken, unfinished
):
    assert sorted(path.stem[-2:] for path in unfinished.glob("model_0*.pth")) == ["08", "11", "14"]
    newest = unfinished / "model_0000014.pth"
    newest.write_bytes(newest.read_bytes()[:-999])
    (unfinished / "last_checkpoint").unlink()
    with (unfinished / "metrics.json").open("a") as file:
        file.write('{"iteration": 1')
    assert "model_0000014.pth is damaged" in cli(*command, "--out", unfinished, "--resume")
    require_same_run(unfinished, unbroken)


def test_a_run_with_only_damaged_checkpoints_is_not_started_over(cli, command, unfinished):
    for path in unfinished.glob("model_*.pth"):
        path.write_bytes(b"")
    assert "Every checkpoint" in cli(*command, "--out", unfinished, "--resume", status=1)
    assert len(metrics(unfinished)) == 16


def test_resuming_decodes_only_the_remaining_samples(cli, command, unfinished, monkeypatch):
    decoded, read = [], image_mapper.read_resized
    monkeypatch.setattr(image_mapper, "read_resized", lambda *a: decoded.append(a) or read(*a))
    cli(*command, "--out", unfinished, "--resume")
    assert len(decoded) == 2


def test_a_full_disk_leaves_earlier_checkpoints_whole(cli, command, unbroken, unfinished):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, ((unfinished / "model_0000014.pth").stat().st_size // 2, limits[1])
    )
    try:
        message = cli(*command, "--out", unfinished, "--resume", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "could not be written" in message
    assert not [*unfinished.glob("*final*")]
    cli(*command, "--out", unfinished, "--resume")
    require_same_run(unfinished, unbroken)


def test_a_used_folder_is_refused(cli, command, unbroken):
    assert "--resume" in cli(*command, "--out", unbroken, status=1)


def test_a_longer_schedule_and_a_new_rate_are_applied(cli, command, unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    changes = ["SOLVER.MAX_ITER", "18", "SOLVER.BASE_LR", "0.005"]
    changes += ["SOLVER.LR_SCHEDULER_NAME", "WarmupMultiStepLR"]
    assert "SOLVER.BASE_LR" in cli(*command, "--out", run, "--resume", *changes)
    assert [(m["iteration"], m["lr"]) for m in metrics(run)[16:]] == [(16, 0.005), (17, 0.005)]
    assert torch.load(run / "model_final.pth")["trainer"]["steps_done"] == 18


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("SOLVER.IMS_PER_BATCH", "4"),
        ("MODEL.GN.NUM_GROUPS", "4"),
        ("SEED", "2"),
        ("SOLVER.MAX_ITER", "5"),
    ],
)
def test_other_changes_are_refused_by_name(key, value, cli, command, unfinished):
    before = (unfinished / "config.yaml").read_text()
    assert key in cli(*command, "--out", unfinished, "--resume", key, value, status=1)
    assert (unfinished / "config.yaml").read_text() == before


def test_data_may_move_but_not_change(cli, command, scenes, unbroken, unfinished, tmp_path):
    moved = shutil.copytree(scenes.parent, tmp_path / "moved") / scenes.name
    changed = moved.with_name("changed.json")
    changed.write_text(moved.read_text().replace('"category_id": 1', '"category_id": 2', 1))
    assert "DATASETS.TRAIN" in cli(
        *command[:-1], changed, "--out", unfinished, "--resume", status=1
    )
    cli(*command[:-1], moved, "--out", unfinished, "--resume")
    require_same_run(unfinished, unbroken)


def test_a_runs_own_config_resumes_it(cli, unbroken, unfinished):
    cli("train", unfinished / "config.yaml", "--out", unfinished, "--resume")
    require_same_run(unfinished, unbroken)


def test_a_diverging_run_names_step_and_samples_and_keeps_its_checkpoint(cli, command, unfinished):
    kept = (unfinished / "model_0000014.pth").read_bytes()
    wild = ["SOLVER.BASE_LR", "1e30", "SOLVER.MAX_ITER", "30", "SOLVER.CHECKPOINT_PERIOD", "99"]
    message = cli(*command, "--out", unfinished, "--resume", *wild, status=1)
    assert "not finite at step 16" in message
    assert "train/0000" in message
    assert (unfinished / "model_0000014.pth").read_bytes() == kept


@pytest.mark.slow
def test_the_loss_scaler_resumes_too(cli, command, tmp_path):
    half = ["SOLVER.AMP.ENABLED", "True", "SOLVER.AMP.DTYPE", "float16", "SOLVER.MAX_ITER", "5"]
    cli(*command, "--out", tmp_path / "a", *half)
    resumed = shutil.copytree(tmp_path / "a", tmp_path / "b")
    (resumed / "model_final.pth").unlink()
    cli(*command, "--out", resumed, *half, "--resume")
    first, second = (torch.load(run / "model_final.pth") for run in (tmp_path / "a", resumed))
    assert first["trainer"]["scaler"] == second["trainer"]["scaler"] != {}
    torch.testing.assert_close(first["model"], second["model"], rtol=0, atol=0)
