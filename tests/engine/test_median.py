import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import pytest
import torch

from gn_plugins.cli import main
from gn_plugins.engine.distributed import launch
from gn_plugins.engine.hooks.validation import last_epoch_ends
from gn_plugins.workflows.request import Request
from gn_plugins.workflows.train import train

from ..classifiers import with_norm, write_tinted_noise
from ..support import DETECTOR, final_weights, metrics, results, scores


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tints")
    return write_tinted_noise(folder / "train", 4), write_tinted_noise(folder / "val", 7, seed=1)


@pytest.fixture(scope="module")
def command(data):
    """Batch Renorm, whose running statistics steer training. An epoch is three steps."""
    options = ["TEST.MEDIAN_EPOCHS", "3", "SOLVER.CHECKPOINT_PERIOD", "1"]
    options += ["SOLVER.KEEP_CHECKPOINTS", "20"]
    return [
        *("train", *with_norm("BR"), *options),
        *("--train", str(data[0]), "--val", str(data[1]), "--epochs", "4"),
    ]


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    run = tmp_path_factory.mktemp("median")
    assert main([*command, "--out", str(run)]) == 0
    return run


def killed(run, copy, steps_done):
    shutil.copytree(run, copy)
    for path in [copy / "results.json", *copy.glob("model_*.pth")]:
        if path.name != f"model_{steps_done - 1:07}.pth":
            path.unlink()
    return copy


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ((5, 1_281_167, 256, 500_500), [480_438, 485_443, 490_447, 495_452, 500_500]),
        ((3, 10, 4, 13), [8, 10, 13]),
        ((5, 10, 4, 5), [3, 5]),
        ((5, 1000, 4, 5), [5]),
        ((5, 3, 8, 4), [3, 4]),
        ((0, 10, 4, 13), []),
    ],
)
def test_where_the_last_epochs_end(settings, steps):
    assert last_epoch_ends(*settings) == steps


def test_the_median_is_that_of_the_epochs_checkpoints(cli, command, data, unbroken, tmp_path):
    epochs = []
    for name in ("0000005", "0000008", "final"):
        cli(
            *("eval", unbroken, "--weights", unbroken / f"model_{name}.pth"),
            *("--val", data[1], "--out", tmp_path / name),
        )
        epochs.append(results(tmp_path / name)["classification"])
    top1 = [score["top1"] for score in epochs]
    assert len(set(top1)) > 1
    expected = {"steps": [6, 9, 12], "classification": {"top1": median(top1), "top5": 100}}
    assert scores(unbroken) == {"classification": epochs[-1], "median": expected}
    assert [
        m["classification/top1"] for m in metrics(unbroken) if "classification/top1" in m
    ] == top1
    assert not (unbroken / "model_best.pth").exists()
    assert f"last 3 epochs: top-1 {median(top1):.1f}" in cli(
        *command, "--out", unbroken, "--resume"
    )


@pytest.mark.parametrize("steps_done", [6, 8])
def test_it_survives_a_kill(cli, command, unbroken, tmp_path, steps_done):
    run = killed(unbroken, tmp_path / "run", steps_done)
    cli(*command, "--out", run, "--resume")
    assert scores(run) == scores(unbroken)
    torch.testing.assert_close(final_weights(run), final_weights(unbroken), rtol=0, atol=0)


def test_a_lengthened_run_counts_its_former_end(cli, command, unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    cli(*command[:-2], "--out", run, "--resume", "--epochs", "5")
    assert results(run)["median"]["steps"] == [9, 12, 15]


def test_scores_on_other_data_are_dropped_and_each_set_gets_a_median(
    cli, command, data, unbroken, tmp_path
):
    run, sets = killed(unbroken, tmp_path / "run", 8), [str(folder) for folder in data]
    without_val = [*command[:-4], *command[-2:]]
    assert "over 2 of the last 3" in cli(
        *without_val, "DATASETS.TEST", sets, "--out", run, "--resume"
    )
    assert [results(run)[name]["median"]["steps"] for name in sets] == [[9, 12]] * 2


@pytest.mark.slow
def test_evaluating_with_precise_bn_leaves_training_alone(cli, command, unbroken, tmp_path):
    cli(
        *(*command, "--out", tmp_path),
        *("TEST.PRECISE_BN.ENABLED", "True", "TEST.PRECISE_BN.NUM_ITER", "2"),
    )
    assert [m["total_loss"] for m in metrics(tmp_path)] == [
        m["total_loss"] for m in metrics(unbroken)
    ]
    name = "backbone.stem.conv1.norm.running_var"
    assert not torch.equal(final_weights(tmp_path)[name], final_weights(unbroken)[name])


def train_and_resume(request, resumed, comm):
    """In one launch, because starting processes is what takes time."""
    train(request, comm)
    comm.run_on_main(lambda: killed(Path(request.out), resumed, 7))
    train(replace(request, out=str(resumed), resume=True), comm)


@pytest.mark.slow
def test_two_processes_score_what_they_save_and_resume_exactly(cli, command, data, tmp_path):
    run, resumed = tmp_path / "two", tmp_path / "resumed"
    options = [*command[2 : command.index("--train")], "SOLVER.MICRO_BATCH", "2"]
    request = Request(
        command[1], options, train=str(data[0]), val=str(data[1]), out=str(run), epochs=4
    )
    launch(partial(train_and_resume, request, resumed), 2)
    cli("eval", run, "--val", data[1], "--out", tmp_path)
    assert results(tmp_path)["classification"] == results(run)["classification"]
    assert scores(resumed) == scores(run)
    assert results(run)["median"]["steps"] == [6, 9, 12]
    torch.testing.assert_close(final_weights(resumed), final_weights(run), rtol=0, atol=0)


@pytest.mark.slow
def test_a_detector_gets_medians_too(cli, scenes, tmp_path):
    options = ["TEST.MEDIAN_EPOCHS", "2", "SOLVER.IMS_PER_BATCH", "4", "--epochs", "2"]
    assert "last 2 epochs: box AP" in cli(
        "train", *DETECTOR, *options, "--train", scenes, "--val", scenes, "--out", tmp_path
    )
    assert results(tmp_path)["median"].keys() == {"steps", "bbox", "segm"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["MODEL.BN.BATCH", "3"], "IMS_PER_BATCH 4 must be a multiple of MODEL.BN.BATCH 3"),
        (["MODEL.BN.BATCH", "2", "SOLVER.MICRO_BATCH", "3"], "does not divide the 3 samples"),
    ],
)
def test_sub_batches_must_be_whole(cli, command, tmp_path, options, message):
    assert message in cli(*command, *options, "--out", tmp_path / "run", status=1)
    assert not (tmp_path / "run").exists()


def test_a_key_that_the_run_began_without_cannot_change_either(cli, command, unbroken, tmp_path):
    run = killed(unbroken, tmp_path / "run", 11)
    checkpoint = torch.load(run / "model_0000010.pth")
    del checkpoint["trainer"]["settings"]["MODEL.BN.BATCH"], checkpoint["trainer"]["epoch_scores"]
    torch.save(checkpoint, run / "model_0000010.pth")
    assert "MODEL.BN.BATCH (0 -> 2)" in cli(
        *command, "MODEL.BN.BATCH", "2", "--out", run, "--resume", status=1
    )
    cli(*command, "--out", run, "--resume")
    torch.testing.assert_close(final_weights(run), final_weights(unbroken), rtol=0, atol=0)
