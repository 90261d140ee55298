import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from ..support import DETECTOR, ROOT, finish, needs, results, scores, start

# Makes Python act as if only torch were installed.
TORCH_ONLY = """
import sys
absent = "detectron2 fvcore pytorchvideo av pycocotools torchvision tqdm yaml PIL"
sys.modules.update(dict.fromkeys(absent.split()))
"""


@pytest.mark.slow
def test_layers_and_conversion_need_torch_alone():
    code = """
import torch
from gn_plugins import convert_to_group_norm
from gn_plugins.layers import GroupNorm
print(tuple(GroupNorm(2, 4)(torch.ones(1, 4, 3), relu=True).shape))
"""
    assert finish(start(launcher=["-c", TORCH_ONLY + code]))[0] == "(1, 4, 3)\n"


@pytest.mark.slow
def test_the_command_says_how_to_get_detectron2():
    code = "from gn_plugins.cli import main; sys.exit(main())"
    _, message = finish(start("demo", launcher=["-c", TORCH_ONLY + code]), 1)
    assert "conda install -c conda-forge detectron2" in message
    assert "Traceback" not in message


@pytest.mark.slow
def test_an_installed_wheel_trains_from_its_own_configs_and_prints_no_noise(scenes, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "output", "build", "*.egg-info")
    )
    pip = [sys.executable, "-m", "pip", "install"]
    pip += ["--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", source], check=True, capture_output=True)
    shutil.rmtree(source)
    assert (tmp_path / "site/gn_plugins/configs/coco/base_fpn.yaml").exists()
    done = subprocess.run(
        [
            *(tmp_path / "site/bin/gn-plugins", "train", *DETECTOR),
            *("--train", scenes, "--out", "run", "SOLVER.MAX_ITER", "2"),
        ],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
        check=True,
    )
    assert (tmp_path / "run/model_final.pth").exists()
    assert all(
        line.startswith(("Device", "Training", "Saved"))
        for line in (done.stdout + done.stderr).splitlines()
        if line
    )


@pytest.mark.slow
def test_pip_leaves_an_old_torch_as_it_is(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "output", "build", "*.egg-info")
    )
    for name, version in (("torch", "2.4.0"), ("torchvision", "0.19.0")):
        record = tmp_path / f"site/{name}-{version}.dist-info/METADATA"
        record.parent.mkdir(parents=True)
        record.write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    pip = [sys.executable, "-m", "pip", "install", "--dry-run", "--no-index"]
    printed = subprocess.check_output(
        [*pip, "--no-build-isolation", source],
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        text=True,
    )
    assert re.search(r"already satisfied: torch in .*\(2\.4\.0\)", printed)
    assert re.search(r"Would install gn.plugins-\S+$", printed)


@pytest.mark.slow
def test_train_net_takes_detectron2s_flags(scenes, tmp_path):
    data = ["DATASETS.TRAIN", f"('{scenes}',)"]
    data += ["DATASETS.TEST", f"('{scenes}',)", "OUTPUT_DIR", tmp_path]
    script = [ROOT / "tools/train_net.py", "--num-gpus", "1", "--config-file", *DETECTOR, *data]
    finish(start("SOLVER.MAX_ITER", "2", launcher=script))
    trained = results(tmp_path)
    (tmp_path / "results.json").unlink()
    finish(start(launcher=[script[0], "--eval-only", "--resume", *script[1:]]))
    assert results(tmp_path) == trained


def test_make_says_what_to_install_without_a_conda_client(tmp_path):
    for name in ("Makefile", "environment.yml", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    done = subprocess.run(
        [shutil.which("make"), "demo"],
        cwd=tmp_path,
        env={"PATH": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode != 0
    assert "Install Miniforge" in done.stderr


@pytest.mark.parametrize(
    ("banner", "version"),
    [
        ("| NVIDIA-SMI 552.22   Driver Version: 552.22   CUDA Version: 12.6 |", "12.6"),
        ("| NVIDIA-SMI 610.43.02   KMD Version: 610.43.02   CUDA UMD Version: 13.3 |", "13.3"),
        ("NVIDIA-SMI has failed", ""),
    ],
)
def test_make_asks_for_cuda_builds_and_tritons_tools_if_there_is_a_driver(
    banner, version, tmp_path
):
    for name in ("Makefile", "environment.yml", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    mocks = {
        "nvidia-smi": f"echo '{banner}'",
        "micromamba": 'printf "$CONDA_OVERRIDE_CUDA" > asked; exit 1',
    }
    for name, script in mocks.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    subprocess.run(["make", "env"], cwd=tmp_path, env={"PATH": path}, capture_output=True)
    assert (tmp_path / "asked").read_text() == version
    wanted = yaml.safe_load((tmp_path / "build/environment.yml").read_text())["dependencies"]
    for package in ("pytorch=2.10.*=*cuda*", "detectron2=0.6.*=*cuda*", "gcc", "cuda-cudart-dev"):
        assert (package in wanted) == bool(version)


@needs("triton")
def test_triton_is_given_the_environments_tools_whatever_the_path(tmp_path):
    shutil.copy(ROOT / "tools/triton_tools.pth", tmp_path)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/ptxas").write_text("#!/bin/sh\necho release 12.9\n")
    (tmp_path / "bin/ptxas").chmod(0o755)
    code = f"""
import site, sys
sys.base_prefix = {str(tmp_path)!r}
site.addsitedir(sys.base_prefix)
from triton import knobs
print(knobs.build.cc, knobs.nvidia.ptxas.path, knobs.nvidia.ptxas_blackwell.path)
"""
    # -S leaves out the copy that a CUDA environment already has.
    settings = {"PATH": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-S", "-c", code], env=settings, text=True)
    assert printed.split() == [str(tmp_path / "bin" / name) for name in ("gcc", "ptxas", "ptxas")]


@pytest.mark.slow
@needs("triton")
def test_makes_check_compiles_a_kernel_for_each_gpu_and_fails_without_a_compiler(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    from check_cuda_builds import compile_with_triton

    assert compile_with_triton() == ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90"]
    monkeypatch.setenv("CC", "false")
    with pytest.raises(subprocess.CalledProcessError):
        compile_with_triton()


@pytest.mark.slow
def test_the_demo_writes_both_runs_and_removes_only_its_own_files(cli, tmp_path):
    (tmp_path / "data").mkdir()
    assert "not from a demo" in cli("demo", "--out", tmp_path, status=1)
    short = ["SOLVER.MAX_ITER", "1", "TEST.DETECTIONS_PER_IMAGE", "2"]
    short += ["MODEL.RPN.POST_NMS_TOPK_TEST", "2", "TEST.NUM_CLIPS", "1"]
    printed = cli("demo", "--out", tmp_path / "demo", *short)
    assert set(scores(tmp_path / "demo/detection")) == {"bbox", "segm"}
    assert results(tmp_path / "demo/video")["classification"]["scored"] == 100
    page = (tmp_path / "demo/report.html").read_text()
    assert str(tmp_path / "demo/report.html") in printed
    assert page.count("data:image/jpeg") == 6 and page.count("Monitored steps: 2,") == 2
    assert len(list(tmp_path.glob("demo/*/predictions/*_pred.png"))) == 10
