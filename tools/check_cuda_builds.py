"""Fails unless torch, torchvision and detectron2 were built for CUDA, and Triton can compile.

Needs no GPU and no driver.
"""

import re
import sys
import tempfile

import torch
import torchvision
from detectron2 import _C

# From the T4 to the H100.
ARCHITECTURES = (75, 80, 86, 89, 90)
# Triton's own launchers have these headers too, but they cannot be linked without a driver.
_LAUNCHER = """
#include "cuda.h"
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher"};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }
"""


def cpu_builds() -> list[str]:
    has_cuda = {
        "torch": torch.version.cuda is not None,
        "torchvision": torchvision.extension._check_cuda_version() != -1,
        "detectron2": _C.has_cuda(),
    }
    return [name for name, built in has_cuda.items() if not built]


def compile_with_triton() -> list[str]:
    """Builds a launcher, and one of GN's kernels for each architecture. Returns their targets."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.driver import include_dirs
    from triton.runtime.build import compile_module_from_src

    from gn_plugins.ops.kernels import merge_moments

    signature = dict.fromkeys(merge_moments.arg_names, "i32")
    signature |= {"Partials": "*fp32", "Stats": "*fp32", "eps": "fp32", "BLOCK": "constexpr"}
    source = triton.compiler.ASTSource(merge_moments, signature, {"BLOCK": 1024})
    targets = []
    # What Triton has cached would hide a missing tool.
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        compile_module_from_src(_LAUNCHER, "launcher", include_dirs=include_dirs)
        for architecture in ARCHITECTURES:
            kernel = triton.compile(source, GPUTarget("cuda", architecture, 32))
            targets += re.findall(r"\.target (sm_\d+)", kernel.asm["ptx"])
    return targets


if __name__ == "__main__":
    if names := cpu_builds():
        sys.exit(
            f"CUDA builds were asked for, but these have no CUDA: {', '.join(names)}. "
            "Name the version that your driver supports, as in `make env CUDA=12.9`, "
            "or ask for CPU builds with `make env CUDA=no`."
        )
    print(f"torch, torchvision and detectron2 are built for CUDA {torch.version.cuda}.")
    print(f"Triton compiles for {', '.join(compile_with_triton())}.")
