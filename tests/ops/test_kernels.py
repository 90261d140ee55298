"""The Triton kernels, in the interpreter and on a GPU if there is one.

benchmarks/benchmark_gpu.py checks more.
"""

import json
import os
import subprocess
import sys

import pytest
import torch

from gn_plugins.ops.backends import obstacle_to_kernels

from ..support import ROOT, needs

MAPS = {"X", "Y", "DX", "DY", "Residual", "DResidual"}


def printed_by(device, *words):
    # Triton reads the variable when it is imported, hence a process of its own.
    settings = {"TRITON_INTERPRET": str(int(device == "cpu")), "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, *words], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


@pytest.mark.slow
@needs("triton")
def test_interpreted_kernels_equal_the_formula():
    assert printed_by("cpu", ROOT / "benchmarks/common/kernel_checks.py", "cpu", "0", "1")[0] > 80


@pytest.mark.slow
@needs("triton")
@pytest.mark.parametrize("fault", ["none", "forward", "backward", "extents", "error"])
def test_a_wrong_kernel_gives_way_to_torch_with_one_message(fault, device):
    found, messages = printed_by(device, ROOT / "tests/ops/wrong_kernels.py", device, fault)
    assert found["error"] < 1e-5
    assert found["given_up"] == messages.count("MESSAGE GN uses torch's") == (fault != "none")
    assert found["passed"] == {"none": 6, "backward": 2}.get(fault, 0)


@needs("triton")
def test_the_kernels_are_the_default_on_a_gpu_and_can_be_turned_off(monkeypatch):
    monkeypatch.delenv("GN_PLUGINS_KERNELS", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    assert "capability 7.5 or later" in obstacle_to_kernels.__wrapped__(0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert obstacle_to_kernels.__wrapped__(0) is None
    monkeypatch.setenv("GN_PLUGINS_KERNELS", "0")
    assert obstacle_to_kernels.__wrapped__(0) == "GN_PLUGINS_KERNELS is 0"


def compiled(start, dtype, architecture):
    import triton
    from triton.backends.compiler import GPUTarget

    names = start.kernel.arg_names
    tensors = len(names) - len(start.settings)
    signature = {name: f"*{dtype if name in MAPS else 'fp32'}" for name in names[:tensors]}
    signature |= {"Extents": "*i64"} if "Extents" in names else {}
    constants = {}
    for parameter, value in zip(start.kernel.params[tensors:], start.settings, strict=True):
        signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
        if parameter.is_constexpr:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
    aligned = {
        (index,): [["tt.divisibility", 16]] for index, name in enumerate(names) if name in MAPS
    }
    source = triton.compiler.ASTSource(start.kernel, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_warps": start.warps})


def launches(shape, last, padded):
    from gn_plugins.ops.launch import _Launch, _Plan

    plan = _Plan(torch.Size(shape), last, 32, 1e-5, True, True, -1, padded)
    return {name: start for name, start in vars(plan).items() if isinstance(start, _Launch)}


@pytest.mark.slow
@needs("triton")
@pytest.mark.parametrize(
    ("architecture", "dtype", "last"),
    [
        (75, "fp16", True),
        (80, "fp32", True),
        (80, "fp16", False),
        (90, "bf16", True),
        (90, "fp32", False),
    ],
)
def test_kernels_compile_with_wide_loads_and_no_atomics(
    architecture, dtype, last, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    starts = launches((512, 256, 8, 8), last, last) | launches((2, 256, 200, 336), last, last)
    assert len(starts) == 8
    for name, start in starts.items():
        kernel = compiled(start, dtype, architecture)
        assert kernel.asm["cubin"] and "atom." not in kernel.asm["ptx"]
        assert "merge" in name or "ld.global.v4" in kernel.asm["ptx"], name
