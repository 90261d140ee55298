"""Finds out why torch cannot use a GPU that the machine has."""

import os
import shutil
import subprocess
from pathlib import Path

import torch
from torchvision.ops import nms

_REBUILD = "in a clone of gn_plugins, run `make env CUDA=yes`"


def gpu_problem(device: str) -> str | None:
    """The cause and its remedy. None if ``device`` works, or if there is no GPU."""
    if torch.cuda.is_available():
        return _failure_on(device)
    hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden_on_purpose or not _has_nvidia_gpu():
        return None
    if torch.version.cuda is None:
        return (
            f"torch {torch.__version__} was built without CUDA. Install a CUDA build: {_REBUILD}."
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return (
            f"{_first_line(error)} Check that nvidia-smi works and shows CUDA {torch.version.cuda} or later, "
            "and that CUDA_VISIBLE_DEVICES, if it is set, names a GPU."
        )
    return None


def _has_nvidia_gpu() -> bool:
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    if shutil.which("nvidia-smi") is None:
        return False
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    return any(line.startswith("GPU ") for line in listing.stdout.splitlines())


def _failure_on(device: str) -> str | None:
    try:
        boxes = torch.ones(1, 4, device=device)
    except RuntimeError as error:
        return (
            f"{_first_line(error)} Check with nvidia-smi that {device} exists and has free memory, and that "
            f"its compute capability is among this torch's: {', '.join(torch.cuda.get_arch_list())}."
        )
    try:
        nms(boxes, boxes[:, 0], 0.5)
    except RuntimeError:
        return f"torchvision was built without support for it. Install a CUDA build: {_REBUILD}."
    return None


def _first_line(error: Exception) -> str:
    return f"{str(error).strip().splitlines()[0].rstrip('.')}."
