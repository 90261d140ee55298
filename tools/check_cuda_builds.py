"""Fails unless torch, torchvision and detectron2 were built for CUDA. Needs no GPU."""

import sys

import torch
import torchvision
from detectron2 import _C


def cpu_builds() -> list[str]:
    has_cuda = {
        "torch": torch.version.cuda is not None,
        "torchvision": torchvision.extension._check_cuda_version() != -1,
        "detectron2": _C.has_cuda(),
    }
    return [name for name, built in has_cuda.items() if not built]


if __name__ == "__main__":
    if names := cpu_builds():
        sys.exit(
            f"CUDA builds were asked for, but these have no CUDA: {', '.join(names)}. "
            "Name the version that your driver supports, as in `make env CUDA=12.9`, "
            "or ask for CPU builds with `make env CUDA=no`."
        )
    print(f"torch, torchvision and detectron2 are built for CUDA {torch.version.cuda}.")
