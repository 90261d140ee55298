"""The GPU benchmark, and the notebook that installs the plugin and runs it. Both run on a CPU."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from argparse import Namespace

import pytest
import torch

from ..easy_data import COLOURS, write_tiles
from ..support import ROOT, needs

SHORT = ["--weights", "", "SOLVER.MAX_ITER=2", "INPUT.MIN_SIZE_TRAIN=64,64"]
SHORT += ["INPUT.MIN_SIZE_TEST=64", "MODEL.RPN.POST_NMS_TOPK_TEST=10", "SEED=1"]


def rows_of(report):
    lines = [line for line in report.splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line.split("|")] for line in lines[1:]]


def code_cells():
    notebook = json.loads((ROOT / "notebooks/train_on_a_gpu.ipynb").read_text())
    return ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]


def test_the_notebook_stops_before_it_installs_on_a_gpu_that_torch_cannot_use(tmp_path):
    (tmp_path / "torch.py").write_text("""
class cuda:
    is_available = lambda: True
    get_device_name = lambda: "Tesla P100"
def ones(*_, device):
    raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
""")
    command = [sys.executable, "-c", "\n".join(code_cells())]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "cannot use the Tesla P100. Pick a T4." in done.stdout
    assert done.stderr.endswith("The command failed. Its message is above.\n")


def test_the_notebook_shows_a_progress_bar_while_its_command_runs():
    definitions = code_cells()[1].partition('python("-c", TRY_THE_GPU)')[0]
    # It ends well only if it is answered, which the test does once it has seen the bar.
    bar = r"""
import select, sys
sys.stderr.buffer.write("\rTraining: 50%|\u2588".encode())
sys.exit(not select.select([sys.stdin], [], [], 20)[0])
"""
    command = [sys.executable, "-X", "utf8", "-c", f"{definitions}python('-c', {bar!r})"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as notebook:
        expected = "\rTraining: 50%|\u2588".encode()
        assert notebook.stdout.read(len(expected)) == expected
    assert notebook.returncode == 0


@pytest.mark.slow
@needs("onnxruntime")
def test_the_notebook_installs_measures_and_trains(tmp_path):
    """pip has no index here, so the dependencies are those of this environment."""
    write_tiles(tmp_path / "data/annotations.json", 6, 0, COLOURS)
    shutil.make_archive(tmp_path / "my_export", "zip", tmp_path, "data")
    venv = [sys.executable, "-m", "venv", "--system-site-packages", "--without-pip"]
    subprocess.run([*venv, tmp_path / "env"], check=True)
    cells = code_cells()
    cells.insert(1, f"PLUGIN = {str(ROOT)!r}; TRAINING = {SHORT}")
    settings = {
        "PIP_NO_INDEX": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "GN_TEST_DATA": "",
        "PYTHONPATH": "",
    }
    done = subprocess.run(
        [tmp_path / "env/bin/python", "-c", "\n".join(cells)],
        cwd=tmp_path,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    installed = [path.name for path in tmp_path.glob("env/lib/*/site-packages/*")]
    assert "gn_plugins" in installed and "torch" not in installed
    with zipfile.ZipFile(tmp_path / "results.zip") as archive:
        assert {"mine/model_final.pth", "report.html", "onnx/model.onnx"} < set(archive.namelist())

    report = (tmp_path / "gpu.md").read_text()
    assert all(part in report for part in ("Kernels: ", "box AP", "top-1")), report
    assert "failed" not in report
    rows = rows_of(report)
    models = ("stock GN", "stock BN\\*", "ours")
    assert [row[2:4] for row in rows] == [
        [kind, name] for kind in ("fp32", "bf16") for name in models
    ]
    assert all(float(row[column].split()[0]) > 0 for row in rows for column in (4, 6))


@pytest.mark.parametrize(("has_bf16", "half"), [(True, torch.bfloat16), (False, torch.float16)])
def test_the_benchmark_times_the_precision_that_training_uses(has_bf16, half, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import benchmark_gpu

    timed = []

    def measure(variant, setting):
        timed.append(setting.half)
        return benchmark_gpu.Figures(3, None, 5, None)

    monkeypatch.setattr(benchmark_gpu, "measure", measure)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    arguments = Namespace(options=[], compile=False, batches=[2], precisions=None)
    list(benchmark_gpu.time_models("photos.json", arguments, on_gpu=True))
    assert timed == [None] * 3 + [half] * 3


def test_the_benchmark_writes_what_it_has_when_parts_fail(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import benchmark_gpu

    outcomes = [torch.OutOfMemoryError("CUDA out of memory."), None, ValueError("a planted bug")]

    def measure(variant, setting):
        if error := outcomes.pop(0):
            raise error
        return benchmark_gpu.Figures(3, None, 5, None)

    monkeypatch.setattr(benchmark_gpu, "measure", measure)
    monkeypatch.setattr(benchmark_gpu, "check_kernels", lambda _: benchmark_gpu.run("-c", "1 / 0"))
    monkeypatch.setenv("GN_TEST_DATA", "")
    monkeypatch.setattr(sys, "argv", ["", "--skip", "quick", "--out", str(tmp_path / "gpu.md")])
    with pytest.raises(SystemExit, match="1"):
        benchmark_gpu.main()
    report = (tmp_path / "gpu.md").read_text()
    assert "ZeroDivisionError" in report and "a planted bug" in report
    assert [row[4] for row in rows_of(report)] == ["out of memory", "3.0"]
