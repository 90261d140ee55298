"""Monitors within real runs."""

import shutil

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gn_plugins.analysis.monitor_file import read_monitor
from gn_plugins.cli import main
from gn_plugins.engine.distributed import Comm
from gn_plugins.engine.hooks import monitor as monitoring
from gn_plugins.workflows.request import Request
from gn_plugins.workflows.train import train

from ..support import DETECTOR, VIDEO_MODEL, final_weights, metrics

SHORT = ["SOLVER.MAX_ITER", "5", "SOLVER.CHECKPOINT_PERIOD", "2"]
ON = ["MONITOR.PERIOD", "2", "MONITOR.PROBE_SIZE", "2"]


def require_same_result(first, second):
    torch.testing.assert_close(final_weights(first), final_weights(second), rtol=0, atol=0)
    assert [line["total_loss"] for line in metrics(first)] == [
        line["total_loss"] for line in metrics(second)
    ]


def steps(run):
    return [line["iteration"] for line in read_monitor(run)]


@pytest.fixture(scope="module")
def command(scenes):
    return ["train", *DETECTOR, *SHORT, "--train", str(scenes)]


@pytest.fixture(scope="module")
def watched(command, tmp_path_factory):
    run = tmp_path_factory.mktemp("watched")
    assert main([*command, *ON, "--out", str(run)]) == 0
    return run


def test_a_detector_ends_the_same_with_monitors(cli, command, watched, tmp_path):
    cli(*command, "--out", tmp_path)
    require_same_result(tmp_path, watched)
    assert steps(watched) == [0, 2, 4, 5] and not list(tmp_path.glob("monitor*"))
    assert [line["findings"] for line in read_monitor(watched)] == [{}] * 4


@pytest.mark.slow
def test_a_video_model_with_bn_and_dropout_ends_the_same_with_monitors(cli, motions, tmp_path):
    command = ["train", *VIDEO_MODEL, "SOLVER.MAX_ITER", "2", "--train", motions]
    command += ["MODEL.RESNETS.NORM", "BN", "MODEL.GN.NUM_GROUPS", "32"]
    command += ["TEST.PRECISE_BN.ENABLED", "False"]
    cli(*command, "--out", tmp_path / "off")
    cli(*command, *ON, "--out", tmp_path / "on")
    require_same_result(tmp_path / "on", tmp_path / "off")
    # One whole micro-batch.
    assert [line["examples"] for line in read_monitor(tmp_path / "on")] == [4, 4]


def train_on_and_off(rank, scenes, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder / 'meeting'}", rank=rank, world_size=2)
    options = [*DETECTOR[1:], "SOLVER.MAX_ITER", "3", "MODEL.RESNETS.NORM", "naiveSyncBN"]
    for name, switch in (("on", ON), ("off", [])):
        train(
            Request(DETECTOR[0], options + switch, train=str(scenes), out=str(folder / name)),
            Comm(rank, 2),
        )
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_processes_with_sync_bn_end_the_same_with_monitors(scenes, tmp_path):
    mp.spawn(train_on_and_off, (scenes, tmp_path), nprocs=2)
    require_same_result(tmp_path / "on", tmp_path / "off")
    assert steps(tmp_path / "on") == [0, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(("checkpoint", "whole_lines"), [(3, 2), (1, 3)])
def test_no_line_is_lost_or_doubled_by_a_kill(
    checkpoint, whole_lines, cli, command, watched, tmp_path
):
    """Killed while writing the line of the checkpoint's own step, or well after the checkpoint."""
    run = shutil.copytree(watched, tmp_path / "run")
    for path in set(run.glob("model_*.pth")) - {run / f"model_{checkpoint:07}.pth"}:
        path.unlink()
    lines = (run / "monitor.json").read_bytes().splitlines(keepends=True)
    (run / "monitor.json").write_bytes(b"".join(lines[:whole_lines]) + lines[whole_lines][:500])
    assert steps(run) == [0, 2, 4][:whole_lines]
    cli(*command, *ON, "--out", run, "--resume")
    assert (run / "monitor.json").read_bytes() == b"".join(lines)


def test_a_resume_without_monitors_drops_the_lines_of_steps_taken_again(
    cli, command, watched, tmp_path
):
    run = shutil.copytree(watched, tmp_path / "run")
    (run / "model_final.pth").unlink()
    cli(*command, "--out", run, "--resume")
    assert steps(run) == [0, 2]


def test_tensorboard_shows_the_same_figures(watched):
    events = EventAccumulator(str(watched / "monitor"), {"histograms": 0, "scalars": 0}).Reload()
    name = "roi_heads.box_head.fc1"
    layers = [line["layers"][name] for line in read_monitor(watched)]
    shown = events.Scalars(f"gradient_std/{name}")
    assert [event.step for event in shown] == [0, 2, 4, 5]
    assert [event.value for event in shown] == pytest.approx(
        [layer["gradient"]["std"] for layer in layers]
    )
    histogram = events.Histograms(f"activation/{name}")[-1].histogram_value
    assert histogram.bucket == layers[-1]["activation"]["histogram"]["counts"]


@pytest.mark.slow
def test_a_run_that_diverges_says_where_once(cli, command, tmp_path):
    wild = ["SOLVER.OPTIMIZER", "SGD", "SOLVER.BASE_LR", "1e30", "MONITOR.PERIOD", "100"]
    printed = cli(*command, *wild, "--out", tmp_path, status=1)
    first, last = read_monitor(tmp_path)
    assert (first["iteration"], first["findings"]) == (0, {})
    assert f"The loss is not finite at step {last['iteration']}" in printed
    warning = f"Step {last['iteration']}, not finite: {last['findings']['not finite'][0]}"
    assert (tmp_path / "log.txt").read_text().count(warning) == 1


@pytest.mark.slow
def test_a_probe_that_runs_out_of_memory_does_not_end_the_run(
    cli, command, watched, tmp_path, monkeypatch
):
    monkeypatch.setattr(monitoring, "probe", lambda *_: torch.empty(2**60))
    assert "Training continues" in cli(*command, *ON, "--out", tmp_path)
    require_same_result(tmp_path, watched)
