import os
import subprocess
import sys

import pytest

from ..support import ROOT


@pytest.mark.slow
def test_the_gpu_benchmark_runs_through_on_a_cpu(tmp_path):
    settings = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "GN_TEST_DATA": ""}
    command = [sys.executable, ROOT / "benchmarks/benchmark_gpu.py", "--out", tmp_path / "table.md"]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = (tmp_path / "table.md").read_text()
    assert all(part in report for part in ("Kernels: ", "box AP", "top-1"))
    rows = [
        [cell.strip() for cell in line.split("|")] for line in report.splitlines() if "| " in line
    ][1:]
    models = ("stock GN", "stock BN\\*", "ours")
    assert [row[2:4] for row in rows] == [
        [kind, name] for kind in ("fp32", "bf16") for name in models
    ]
    assert all(float(row[column].split()[0]) > 0 for row in rows for column in (4, 6))
