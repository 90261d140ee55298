"""Names the machine that a benchmark ran on."""

import re
from pathlib import Path

import torch


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["CPU"]
    return (
        f"{name[0]} ({torch.backends.cpu.get_cpu_capability()}), threads: {torch.get_num_threads()}"
    )
