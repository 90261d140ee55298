"""The GPU's defaults, under a simulation of CUDA's rules. Nothing here runs on a GPU."""

import json
from pathlib import Path

import pytest
import torch

from gn_plugins.data.synthetic.files import write_motions

from ..classifiers import with_norm, write_tinted_noise
from ..support import DETECTOR, config, final_weights, finish, metrics, needs, results, start

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.version.cuda is not None, reason="needs a CPU build of torch"),
]

SIMULATOR = str(Path(__file__).with_name("simulated_gpu.py"))
# Runs several commands in one process, since starting one takes longer than they do.
COMMANDS = """
import json, sys
from gn_plugins.cli import main
from gn_plugins.workflows import timing
timing._MOST_STEPS = 23
for words in json.loads(sys.argv[1]):
    assert main(words) == 0, words
"""
NARROW = ["MODEL.RESNETS.STEM_OUT_CHANNELS", 8, "MODEL.GN.NUM_GROUPS", 2, "SOLVER.IMS_PER_BATCH", 2]
SMALL = {
    "detection": [
        *DETECTOR[DETECTOR.index("MODEL.RESNETS.RES2_OUT_CHANNELS") :],
        *("MODEL.RESNETS.DEPTH", 18, "MODEL.RPN.POST_NMS_TOPK_TRAIN", 20),
    ],
    "images": [
        *("MODEL.RESNETS.DEPTH", 18, "MODEL.RESNETS.RES2_OUT_CHANNELS", 8),
        *("INPUT.CROP_SIZE", 40, "INPUT.MIN_SIZE_TEST", 40),
    ],
    "videos": ["INPUT.VIDEO.NUM_FRAMES", 8, "TEST.NUM_CLIPS", 1],
}


def on_gpu(*commands, flags=()):
    """Returns what the commands print."""
    words = json.dumps([list(map(str, command)) for command in commands])
    return "".join(finish(start(*flags, "-c", COMMANDS, words, launcher=[SIMULATOR])))


def without_device(model):
    place = model.index("MODEL.DEVICE")
    return model[:place] + model[place + 2 :]


def test_the_simulation_catches_planted_bugs():
    assert "Caught all 13" in finish(start("--self-test", launcher=[SIMULATOR]))[0]


@needs("onnxruntime")
@pytest.mark.parametrize(
    ("task", "capability", "precision"),
    [("detection", 8.0, "bf16"), ("images", 7.5, "fp16"), ("videos", 8.0, "bf16")],
)
def test_a_recipe_trains_resumes_predicts_and_exports(
    task, capability, precision, scenes, tmp_path
):
    data = files = tmp_path / "data"
    if task == "detection":
        data, files = scenes, scenes.with_suffix("")
    elif task == "images":
        write_tinted_noise(data, 2)
    else:
        write_motions(data, 1, 0, frames=12, side=48)
    run = tmp_path / "run"
    train = ["train", "--train", data, "--val", data, "--out", run, "--weights", ""]
    options = [*NARROW, *SMALL[task], "SEED", 1, "DATALOADER.NUM_WORKERS", 1]
    said = on_gpu(
        [*train, *options, "SOLVER.MAX_ITER", 2],
        ["train", run / "config.yaml", "--resume", "SOLVER.MAX_ITER", 3],
        ["predict", run, files, "--out", tmp_path / "new"],
        ["export", run, "--format", "onnx", "--out", tmp_path / "onnx"],
        flags=["--capability", capability, "--report", tmp_path / "report.json"],
    )
    assert f"auto/{task}_gpu.yaml" in said and f"(cuda:0). Precision: mixed, {precision}" in said
    assert len({line["total_loss"] for line in metrics(run)}) == 3 and results(run)
    assert list((tmp_path / "new").rglob("*.json")) and (tmp_path / "onnx/model.onnx").exists()
    report = json.loads((tmp_path / "report.json").read_text().splitlines()[-1])
    assert not report["pickled_gpu_tensors"]
    # A video model's zero gammas once kept the kernels under their check in every timed step.
    assert sum(count for place, count in report["waits"].items() if "guard.py" in place) < 1500


@pytest.mark.parametrize("norm", ["GN", "naiveSyncBN"])
def test_two_processes_take_a_gpu_each(norm, tmp_path):
    data = write_tinted_noise(tmp_path / "data", 2)
    train = ["-m", "gn_plugins", "train", *without_device(with_norm(norm)), "--num-gpus", 2]
    train += ["--train", data, "--val", data, "--out", tmp_path / "run", "SOLVER.MAX_ITER", 3]
    flags = ["--gpus", 2, "--report", tmp_path / "report.json"]
    if norm == "GN":
        train += ["MODEL.GN.NUM_GROUPS", 2]
        refused = start(*flags, *train, "MODEL.DEVICE", "cuda:0", launcher=[SIMULATOR])
        assert "every process on one GPU" in finish(refused, status=1)[1]
    assert "on 2 x cuda" in finish(start(*flags, *train, launcher=[SIMULATOR]))[0]
    assert len(metrics(tmp_path / "run")) == 3 and "classification" in results(tmp_path / "run")
    assert "distributed" not in " ".join(
        place
        for line in (tmp_path / "report.json").read_text().splitlines()
        for place in json.loads(line)["waits"]
    )


def test_a_bn_model_is_converted_both_ways(tmp_path):
    data = write_tinted_noise(tmp_path / "data", 4)
    bn = tmp_path / "bn"
    convert = ["convert", bn, "--calibrate", data, "--min-agreement", 0, "--out"]
    train = ["train", *without_device(with_norm("BN")), "--train", data, "--out", bn]
    said = on_gpu(
        [*train, "SOLVER.MAX_ITER", 20],
        [*convert, tmp_path / "gn"],
        ["convert", bn / "model_final.pth", *convert[2:], tmp_path / "gn.pth", *NARROW[2:4]],
    )
    assert said.count("Agreement with the BN model") == 2
    assert config(tmp_path / "gn/config.yaml").MODEL.RESNETS.NORM == "WideGN"
    assert all(tensor.is_cpu for tensor in final_weights(tmp_path / "gn").values())


@needs("triton")
def test_dense_models_run_in_channels_last():
    check = """
import torch
from detectron2.modeling import build_model
from tests.support import config
for name in ("retinanet", "semantic_fpn", "panoptic_fpn"):
    model = build_model(config(f"quick/{name}_gn.yaml", "MODEL.DEVICE", "cuda")).eval()
    stem = model.backbone.bottom_up.stem
    stem.register_forward_pre_hook(lambda _, x: print(x[0].stride(1) == 1))
    with torch.no_grad():
        model([{"image": torch.zeros(3, 64, 64)}])
"""
    assert finish(start("-c", check, launcher=[SIMULATOR]))[0].split() == ["True"] * 3
