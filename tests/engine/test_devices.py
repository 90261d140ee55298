"""A run uses the GPU that is there, or says why it cannot."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from ..support import DETECTOR, ROOT

ANY_DEVICE = [*DETECTOR, "MODEL.DEVICE", "auto", "SOLVER.MAX_ITER", "1"]


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """An nvidia-smi that reports one GPU."""
    program = tmp_path / "bin/nvidia-smi"
    program.parent.mkdir()
    program.write_text(
        "#!/bin/sh\necho 'GPU 0: NVIDIA A10'\n"
        "echo '| Driver Version: 570.1   CUDA Version: 12.8  |'\n"
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.slow
def test_training_stops_beside_a_gpu_that_torch_cannot_use(
    driver, cli, scenes, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.version, "cuda", None)
    command = ["train", *ANY_DEVICE, "--train", scenes, "--val", scenes]
    message = cli(*command, "--out", tmp_path / "run", status=1)
    assert "built without CUDA" in message and "make env CUDA=yes" in message
    assert not (tmp_path / "run").exists()
    assert "add MODEL.DEVICE cpu" in message
    assert cli(*command, "--out", tmp_path / "run", "MODEL.DEVICE", "cpu").startswith("Device: CPU")
    assert "built without CUDA" in cli("eval", tmp_path / "run")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    cli(*command, "--out", tmp_path / "hidden")


def test_a_driver_that_is_too_old_is_named(driver, cli, scenes, tmp_path, monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    monkeypatch.setattr(torch.version, "cuda", "12.9")
    monkeypatch.setattr(torch.cuda, "init", init)
    message = cli("train", *ANY_DEVICE, "--train", scenes, "--out", tmp_path / "run", status=1)
    assert "too old" in message and "CUDA 12.9 or later" in message


@pytest.mark.parametrize(
    ("words", "asked"), [([], "12.8"), (["CUDA=13.0"], "13.0"), (["CUDA=no"], "")]
)
def test_make_asks_for_cuda_builds_and_checks_what_it_got(words, asked, driver, tmp_path):
    for name in ("Makefile", "environment.yml", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    # A conda client whose environment has a Python that fails the check of its builds.
    client = tmp_path / "bin/micromamba"
    client.write_text(
        '#!/bin/sh\necho "asked for [$CONDA_OVERRIDE_CUDA]"\n'
        "cat build/environment.yml; mkdir -p .conda/bin\n"
        "echo '#!/bin/sh\n[ \"$1\" != tools/check_cuda_builds.py ]' > .conda/bin/python\n"
        "chmod +x .conda/bin/python\n"
    )
    client.chmod(0o755)
    clean = {"PATH": os.environ["PATH"]}
    done = subprocess.run(
        ["make", "env", *words], cwd=tmp_path, env=clean, capture_output=True, text=True
    )
    assert f"asked for [{asked}]" in done.stdout
    assert done.stdout.count(".*=*cuda*") == (2 if asked else 0)
    assert (done.returncode == 0) == (tmp_path / ".conda/.ready").exists() == (not asked)


@pytest.mark.slow
@pytest.mark.skipif(torch.version.cuda is not None, reason="needs CPU builds")
def test_cpu_builds_fail_the_check():
    done = subprocess.run(
        [sys.executable, ROOT / "tools/check_cuda_builds.py"], capture_output=True, text=True
    )
    assert done.returncode == 1 and "torch, torchvision, detectron2" in done.stderr
