import atexit
import json
import os
import signal
import socket

import psutil
import pytest
import torch

from gn_plugins.engine.distributed import launch
from gn_plugins.errors import InputError

from ..support import (
    DETECTOR,
    VIDEO_MODEL,
    final_weights,
    finish,
    metrics,
    results,
    start,
    wait_for_steps,
)

SGD = ["SOLVER.OPTIMIZER", "SGD", "SOLVER.IMS_PER_BATCH", "4"]
SGD += ["SOLVER.BASE_LR", "0.01", "SOLVER.MAX_ITER", "4"]


def torchrun():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = ["--master-addr", "127.0.0.1", "--master-port", str(port)]
    return ["-m", "torch.distributed.run", "--nproc-per-node", "2", *address, "-m", "gn_plugins"]


def require_close(first, second):
    torch.testing.assert_close(final_weights(first), final_weights(second), rtol=1e-4, atol=1e-5)
    losses = [[line["total_loss"] for line in metrics(run)] for run in (first, second)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "batching", [["apart", "SOLVER.MICRO_BATCH=1"], ["together", "SOLVER.MICRO_BATCH=4"]]
)
def test_two_processes_equal_one_and_resume_on_one(batching, cli, scenes, tmp_path):
    command = ["train", *DETECTOR, *SGD]
    command += ["MODEL.GN.BATCHING", *batching, "SOLVER.CHECKPOINT_PERIOD", "2"]
    command += ["--train", scenes, "--val", scenes]
    out, _ = finish(start(*command, "--out", tmp_path / "two", "--num-gpus", "2"))
    cli(*command, "--out", tmp_path / "one")
    require_close(tmp_path / "one", tmp_path / "two")
    assert out.count("Training on") == 1
    found = [
        json.loads((tmp_path / run / "coco_results.json").read_text()) for run in ("one", "two")
    ]
    assert [entry["image_id"] for entry in found[0]] == [entry["image_id"] for entry in found[1]]

    (tmp_path / "two/model_final.pth").unlink()
    assert "with 2 of 4 steps done" in cli(*command, "--out", tmp_path / "two", "--resume")
    require_close(tmp_path / "one", tmp_path / "two")


@pytest.mark.slow
def test_torchrun_equals_one_process_and_scores_five_videos_five_times(cli, motions, tmp_path):
    videos = sorted(motions.rglob("*.mp4"))[:5]
    (tmp_path / "five.txt").write_text("".join(f"{path} {path.parent.name}\n" for path in videos))
    command = ["train", *VIDEO_MODEL, *SGD, "--train", motions, "--val", tmp_path / "five.txt"]
    finish(start(*command, "--out", tmp_path / "two", launcher=torchrun()))
    cli(*command, "--out", tmp_path / "one")
    require_close(tmp_path / "one", tmp_path / "two")
    scores = results(tmp_path / "two")["classification"]
    assert (scores["listed"], scores["scored"], scores["failed"]) == (5, 5, [])
    scored = json.loads((tmp_path / "two/predictions.json").read_text())
    assert [entry["file_name"] for entry in scored] == [str(path) for path in videos]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["apart", "together", "video"])
def test_the_micro_batch_does_not_change_a_gn_run(task, cli, scenes, motions, tmp_path):
    model, data = (
        (VIDEO_MODEL, motions)
        if task == "video"
        else ([*DETECTOR, "MODEL.GN.BATCHING", task], scenes)
    )
    for size in ("3", "4"):
        cli(
            *("train", *model, *SGD, "--train", data, "--out", tmp_path / size),
            *("SOLVER.MICRO_BATCH", size),
        )
    require_close(tmp_path / "3", tmp_path / "4")


@pytest.mark.slow
def test_a_mistake_is_reported_once(tmp_path):
    process = start(
        *("train", *DETECTOR),
        *("--train", tmp_path / "absent.json", "--out", tmp_path, "--num-gpus", "2"),
    )
    _, message = finish(process, 1)
    assert len(message.splitlines()) == 1
    assert "absent.json" in message


@pytest.mark.slow
def test_gloos_threads_end_before_a_failed_process_does(tmp_path):
    def fail(comm):
        def note_threads():
            with (tmp_path / str(comm.rank)).open("a") as notes:
                print(psutil.Process().num_threads(), file=notes)

        def refuse():
            raise InputError("refused")

        comm.all_gather(None)
        note_threads()
        atexit.register(note_threads)
        comm.run_on_main(refuse)

    with pytest.raises(InputError, match="refused"):
        launch(fail, 2)
    notes = [path.read_text().split() for path in tmp_path.iterdir()]
    # One of the two may be ended before it exits by itself.
    ended = [int(counts[0]) - int(counts[1]) for counts in notes if len(counts) == 2]
    assert min(ended) >= 2  # Gloo's two workers.


@pytest.mark.slow
def test_one_process_dying_ends_the_others(scenes, tmp_path):
    process = start("train", *DETECTOR, "--train", scenes, "--out", tmp_path, "--num-gpus", "2")
    wait_for_steps(process, tmp_path, 2)
    os.kill(max(child.pid for child in psutil.Process(process.pid).children()), signal.SIGKILL)
    _, message = finish(process, 1)  # Returns only once every process has closed its output.
    assert "Traceback" not in message
    assert len(metrics(tmp_path)) < 100


@pytest.mark.slow
def test_sigterm_saves_a_run_of_two_processes(scenes, tmp_path):
    workers = "DATALOADER.NUM_WORKERS=1"
    process = start(
        "train", *DETECTOR, "--train", scenes, "--out", tmp_path, "--num-gpus", "2", workers
    )
    wait_for_steps(process, tmp_path, 2)
    # As a scheduler does, so the loaders' workers get it too.
    os.killpg(process.pid, signal.SIGTERM)
    assert "Stopped and saved" in finish(process, 128 + signal.SIGTERM)[1]
    assert (tmp_path / f"model_{len(metrics(tmp_path)) - 1:07}.pth").exists()
