"""The Triton kernels without a GPU. tools/benchmark_kernels.py checks them on one."""

import os
import subprocess
import sys

import pytest
import torch

from ..support import ROOT

triton = pytest.importorskip("triton")

MAPS = {"X", "Y", "DX", "DY", "Residual", "DResidual"}
INTERPRET = """
from kernel_checks import cases, check_against_float64
for case in cases():
    check_against_float64(case, "cpu")
    print(case)
"""


def test_interpreted_kernels_equal_the_formula():
    # Triton reads the variable when it is imported, hence a process of its own.
    settings = {"TRITON_INTERPRET": "1", "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tools'}"}
    done = subprocess.run(
        [sys.executable, "-c", INTERPRET], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Case(") > 60


def compiled(start, dtype, architecture):
    from triton.backends.compiler import GPUTarget

    names = start.kernel.arg_names
    tensors = len(names) - len(start.settings)
    signature = {name: f"*{dtype if name in MAPS else 'fp32'}" for name in names[:tensors]}
    constants = {}
    for parameter, value in zip(start.kernel.params[tensors:], start.settings, strict=True):
        signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
        if parameter.is_constexpr:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
    aligned = {(index,): [["tt.divisibility", 16]] for index, name in enumerate(names) if name in MAPS}
    source = triton.compiler.ASTSource(start.kernel, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_warps": start.warps})


def launches(shape, last):
    from gn_plugins.ops.launch import _Launch, _Plan

    plan = _Plan(torch.Size(shape), last, 32, 1e-5, True, True, -1)
    return {name: start for name, start in vars(plan).items() if isinstance(start, _Launch)}


@pytest.mark.parametrize(
    ("architecture", "dtype", "last"),
    [(80, "fp32", True), (80, "fp16", False), (90, "bf16", True), (90, "fp32", False)],
)
def test_kernels_compile_with_wide_loads_and_no_atomics(architecture, dtype, last, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    starts = launches((512, 256, 8, 8), last) | launches((2, 256, 200, 336), last)
    assert len(starts) == 8
    for name, start in starts.items():
        kernel = compiled(start, dtype, architecture)
        assert kernel.asm["cubin"] and "atom." not in kernel.asm["ptx"]
        assert "merge" in name or "ld.global.v4" in kernel.asm["ptx"], name
