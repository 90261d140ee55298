"""Training, resuming, evaluating and predicting on each device, in one batch as on a GPU."""

import json
import shutil

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from ..support import DETECTOR, VIDEO_MODEL, final_weights, metrics, results

TOGETHER = [*DETECTOR, "MODEL.GN.BATCHING", "together"]
PRECISIONS = {
    "fp32": ["SOLVER.AMP.ENABLED", "False"],
    "bf16": ["SOLVER.AMP.ENABLED", "True", "SOLVER.AMP.DTYPE", "bfloat16"],
    "fp16": ["SOLVER.AMP.ENABLED", "True", "SOLVER.AMP.DTYPE", "float16"],
}


@pytest.mark.slow
def test_a_detector_learns_and_finds_what_it_finds_on_a_cpu_image_by_image(
    device, cli, scenes, tmp_path
):
    run, data = tmp_path / "run", ["--train", scenes, "--val", scenes]
    cli("train", *TOGETHER, "MODEL.DEVICE", device, "SOLVER.MAX_ITER", "30", *data, "--out", run)
    losses = [step["total_loss"] for step in metrics(run) if "total_loss" in step]
    assert len(losses) == 30 and sum(losses[-5:]) < 0.9 * sum(losses[:5])
    scores = []
    for name, mode in ((device, "together"), ("cpu", "apart")):
        out, where = tmp_path / mode, ["MODEL.DEVICE", name, "MODEL.GN.BATCHING", mode]
        cli("eval", run, "--out", out, *where)
        assert results(out)["bbox"]["AP"] == pytest.approx(results(run)["bbox"]["AP"], abs=0.1)
        cli(
            *("predict", run, scenes.with_suffix("")),
            *("--out", out / "new", "--threshold", "0.1", *where),
        )
        scores.append(
            sorted(
                found["score"] for found in json.loads((out / "new/coco_results.json").read_text())
            )
        )
    assert len(scores[1]) > 20 and scores[0] == pytest.approx(scores[1], abs=1e-3)


@pytest.mark.slow
def test_a_video_model_scores_as_on_a_cpu(device, cli, motions, tmp_path):
    run, data = tmp_path / "run", ["--train", motions, "--val", motions]
    cli("train", *VIDEO_MODEL, "MODEL.DEVICE", device, "SOLVER.MAX_ITER", "4", *data, "--out", run)
    scores = []
    for name in (device, "cpu"):
        cli(
            *("predict", run, next(motions.glob("*/*"))),
            *("--out", tmp_path / name, "MODEL.DEVICE", name),
        )
        top = json.loads((tmp_path / name / "predictions.json").read_text())[0]["top"]
        scores.append({entry["class"]: entry["score"] for entry in top})
    assert len(set(scores[1].values())) > 1 and scores[0] == pytest.approx(scores[1], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "precision"),
    [*(("detection", precision) for precision in PRECISIONS), ("video", "fp32")],
)
def test_a_resumed_run_takes_the_same_step(task, precision, device, cli, scenes, motions, tmp_path):
    """To within 2% of the step on a GPU, whose sums come in no fixed order."""
    model, data = (TOGETHER, scenes) if task == "detection" else (VIDEO_MODEL, motions)
    schedule = ["SOLVER.MAX_ITER", "13", "SOLVER.CHECKPOINT_PERIOD", "12"]
    schedule += ["SOLVER.OPTIMIZER", "SGD"]
    command = ["train", *model, *schedule, *PRECISIONS[precision]]
    command += ["MODEL.DEVICE", device, "--train", data]
    first = cli(*command, "--out", tmp_path / "unbroken", "DATALOADER.NUM_WORKERS", 1).splitlines()[
        0
    ]
    assert ("CPU" in first) == (device == "cpu") and precision in first and "GN kernels" in first
    resumed = shutil.copytree(tmp_path / "unbroken", tmp_path / "resumed")
    (resumed / "model_final.pth").unlink()
    assert "with 12 of 13 steps done" in cli(*command, "--out", resumed, "--resume")
    before, expected, actual = (
        parameters_to_vector(value.cpu().flatten() for value in weights.values())
        for weights in (
            torch.load(resumed / "model_0000011.pth")["model"],
            final_weights(tmp_path / "unbroken"),
            final_weights(resumed),
        )
    )
    step = (expected - before).norm()
    assert step > 0 and (actual - expected).norm() <= (0.02 if device == "cuda" else 0) * step
