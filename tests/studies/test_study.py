import csv
import json
import signal
import time

import numpy as np
import pytest
import torch
from PIL import Image

from gn_plugins.data.synthetic.shapes import moving_shapes
from gn_plugins.data.video.clips import write_video
from gn_plugins.studies.catalog import STUDIES

from ..easy_data import COLOURS, shapeset_example, write_ramps
from ..support import config, final_weights, finish, metrics, results, start, validate

TINY_MLP = ["MODEL.MLP.WIDTH", "8", "MODEL.MLP.DEPTH", "2", "MODEL.DEVICE", "cpu"]


@pytest.fixture
def table(tmp_path):
    """Two classes that are easily told apart, sorted by class and far from the range of pixels."""
    labels = np.arange(40) // 20
    values = 1000 + np.random.default_rng(0).normal(size=(40, 6)) + 8 * labels[:, None]
    np.savetxt(tmp_path / "table.csv", np.column_stack([values, labels]), delimiter=",")
    return tmp_path / "table.csv"


@pytest.mark.parametrize("name", STUDIES)
def test_every_arm_is_a_valid_config(name):
    study = STUDIES[name]
    arms = study.arms(config(study.config))
    assert len({arm.name for arm in arms}) == len(arms) > 2
    for arm in arms:
        validate(config(study.config, *(f"{key}={value}" for key, value in arm.settings.items())))


@pytest.mark.slow
def test_the_batch_size_study_changes_only_the_statistics_and_trains_gn_once(cli, tmp_path):
    data, out = write_ramps(tmp_path / "data", 20, 0, classes=COLOURS), tmp_path / "study"
    short = ["SOLVER.MAX_ITER", 2, "SOLVER.IMS_PER_BATCH", 32, "MODEL.DEVICE", "cpu"]
    cli("study", "batch-size", "--train", data, "--out", out, "--seeds=1", "--jobs=1", *short)
    rows = {row["arm"]: row for row in results(out)["rows"]}
    assert len(rows) == 16 and len(list((out / "runs").iterdir())) == 10
    assert rows["GN 2"]["runs"] == rows["GN 32"]["runs"]
    first_losses = [
        metrics(out / f"runs/{name}_seed0")[0]["total_loss"] for name in ("GN", "GN+WS")
    ]
    assert first_losses[0] != first_losses[1]
    steps = [metrics(out / f"runs/BN_{size}_seed0") for size in (32, 2)]
    assert [line["lr"] for line in steps[0]] == [line["lr"] for line in steps[1]]
    assert steps[0][0]["total_loss"] != steps[1][0]["total_loss"]


@pytest.mark.slow
def test_the_clips_study_varies_bns_statistics_at_one_rate(cli, tmp_path):
    for index, motion in enumerate(["left", "right"] * 5):
        (tmp_path / "data" / motion).mkdir(parents=True, exist_ok=True)
        frames = moving_shapes(np.random.default_rng(index), motion, 8, 56)
        write_video(tmp_path / "data" / motion / f"{index}.mp4", frames)
    out = tmp_path / "study"
    short = ["SOLVER.MAX_ITER", 1, "SOLVER.IMS_PER_BATCH", 8, "MODEL.DEVICE", "cpu"]
    cli(
        "study",
        "clips",
        "--train",
        tmp_path / "data",
        "--out",
        out,
        "--seeds=1",
        "--jobs=1",
        *short,
    )
    rows = {row["arm"]: row for row in results(out)["rows"]}
    assert list(rows) == ["BN 8", "BN 4", "BN 2", "GN 8", "GN 4", "GN 2"]
    assert rows["BN 8"]["published"] == 26.7
    steps = [metrics(run)[0] for run in sorted((out / "runs").iterdir())]
    assert [step["lr"] / steps[-1]["lr"] for step in steps] == pytest.approx([3, 3, 3, 1])
    assert len({step["total_loss"] for step in steps}) == 4


@pytest.mark.slow
def test_the_sigmoid_net_learns_mnist(cli, real_data, tmp_path):
    cfg = config("study/mlp.yaml")
    (arm,) = [arm for arm in STUDIES["init"].arms(cfg) if arm.name == "Sigmoid"]
    settings = [f"{key}={value}" for key, value in arm.settings.items()]
    # Four layers leave the plateau sooner than the study's five.
    # At the other nets' rate they stay at 10%.
    short = ["MODEL.MLP.DEPTH=4", "SOLVER.MAX_ITER=4000"]
    short += ["MONITOR.PERIOD=0", "DATASETS.HOLD_OUT=0.2", "SEED=0"]
    cli(
        *("train", "study/mlp.yaml"),
        *("--train", real_data / "mnist_5k.csv.gz", "--out", tmp_path, *settings, *short),
    )
    assert results(tmp_path)["classification"]["top1"] > 70


@pytest.mark.slow
def test_a_stopped_study_resumes_and_repeats_nothing(cli, table, tmp_path):
    out, steps = tmp_path / "study", ["SOLVER.MAX_ITER", "60", "SOLVER.BASE_LR", "0.3"]
    command = ["study", "init", "--train", table, "--out", out]
    command += ["--seeds", 1, "--jobs", 1, *TINY_MLP, *steps]
    process = start(*command)
    while not (out / "runs/Softsign_N_seed0/metrics.json").exists() and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(signal.SIGTERM)
    assert "Repeat the command" in finish(process, 143)[1]
    first = out / "runs/Softsign_seed0/log.txt"
    written = first.stat().st_mtime_ns

    printed, complaints = finish(start(*command))
    assert "Holding out a fifth" in printed + complaints and "Warning" not in complaints
    assert "Training:" not in complaints  # The runs' own progress bars.
    assert first.stat().st_mtime_ns == written
    assert [line["iteration"] for line in metrics(out / "runs/Softsign_N_seed0")] == list(range(60))
    rows = list(csv.DictReader((out / "results.csv").read_text().splitlines()))
    assert [row["arm"] for row in rows] == ["Softsign", "Softsign N", "Tanh", "Tanh N", "Sigmoid"]
    assert (rows[3]["error"], rows[3]["published"]) == ("0.0", "15.6")
    assert Image.open(out / "plot.png").width == 900 < Image.open(out / "monitors.png").width

    cli("eval", out / "runs/Tanh_N_seed0", "--out", tmp_path / "scores")
    assert results(tmp_path / "scores")["classification"]["scored"] == 8
    assert "MODEL.MLP.WIDTH (8 -> 9)" in cli(*command, "MODEL.MLP.WIDTH", 9, status=1)
    table.write_text(table.read_text().replace("e+03", "e+02", 1))
    assert "other data" in cli(*command, status=1)


@pytest.mark.slow
def test_divergence_is_a_result(cli, tmp_path):
    for index in range(10):
        (tmp_path / f"data/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(shapeset_example(0, index)[0]).save(
            tmp_path / f"data/{index % 2}/{index}.png"
        )
    wild = ["SOLVER.MAX_ITER", 4, "SOLVER.BASE_LR", 1e30, "MONITOR.PROBE_SIZE", 4]
    cli(
        *("study", "features", "--train", tmp_path / "data"),
        *("--out", tmp_path / "s", "--seeds=1", "--jobs=1", *wild),
    )
    row = results(tmp_path / "s")["rows"][0]
    assert (row["arm"], row["error"], row["diverged"]) == ("none", None, 1)
    assert "not finite" in row["runs"][0]["message"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["sizes"], "use one of batch-size"),
        (["norms", "MODEL.RESNETS.NORM", "BN"], "itself sets MODEL.RESNETS.NORM"),
        (["norms", "--seeds", "0"], "--seeds"),
        (["init", "MONITOR.PERIOD", "0"], "MONITOR.PERIOD"),
        (["batch-size"], "needs real images"),
        (["clips"], "or videos"),
        (["clips", "--train", "shapeset"], "video"),
        (["batch-size", "--train", "shapeset", "SOLVER.IMS_PER_BATCH", "48"], "multiple of 32"),
    ],
)
def test_mistakes_are_refused_before_any_run(cli, tmp_path, words, cause):
    assert cause in cli("study", *words, "--out", tmp_path / "study", status=1)
    assert not (tmp_path / "study").exists()


@pytest.mark.slow
def test_a_run_on_the_stream_resumes_exactly(cli, tmp_path):
    def train(name, steps, *more):
        settings = [*TINY_MLP, "SEED", 1, "SOLVER.MAX_ITER", steps]
        settings += ["SOLVER.STEPS", "()", "MONITOR.PERIOD", 0]
        cli(
            *("train", "study/mlp.yaml", "--out", tmp_path / name),
            *(*settings, "MODEL.CLASSIFIER.DROPOUT", 0.2, *more),
        )

    train("whole", 12)
    train("parts", 7)
    train("parts", 12, "--resume")
    torch.testing.assert_close(
        final_weights(tmp_path / "parts"), final_weights(tmp_path / "whole"), rtol=0, atol=0
    )

    Image.fromarray(shapeset_example(0, 0)[0]).save(tmp_path / "shape.png")
    cli("predict", tmp_path / "whole", tmp_path / "shape.png", "--out", tmp_path / "pictures")
    assert len(json.loads((tmp_path / "pictures/predictions.json").read_text())[0]["top"]) == 5


def test_tables_must_have_the_same_columns(cli, tmp_path):
    (tmp_path / "train.csv").write_text("label,width,height\ncat,1,2\ndog,3,4\n")
    (tmp_path / "val.csv").write_text("height,width,label\n2,1,cat\n")
    data = ["--train", tmp_path / "train.csv"]
    data += ["--val", tmp_path / "val.csv", "--out", tmp_path / "run"]
    assert "'height' where the training table has 'width'" in cli(
        "train", "study/mlp.yaml", *data, status=1
    )


def test_a_conv_net_takes_a_table_only_of_pixels(cli, table, tmp_path):
    command = ["train", "study/resnet.yaml", "--out", tmp_path / "run"]
    command += ["SOLVER.MAX_ITER", 1, "--train", table]
    assert "holds a table of vectors" in cli(*command, status=1)
    rows = [[*shapeset_example(0, index)[0][:28, :28].flat, index % 2] for index in range(6)]
    np.savetxt(table, rows, "%d", ",")
    cli(*command, "--val", table)
    assert results(tmp_path / "run")["classification"]["scored"] == 6
