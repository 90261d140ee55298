"""A program that takes a device and a fault, and runs GN through the guard with a wrong kernel."""

import json
import logging
import sys

import torch
import triton
import triton.language as tl

from gn_plugins.ops import guard, kernels, masked


@triton.jit
def misread(Values, at, within, mask):
    return tl.load(Values + at + within, mask, 0.0).to(tl.float32) + 0.1 * (within % 2)


@triton.jit
def ignore_the_relu(
    DY, Y, at, within, mask, xhat, gamma, beta, ADD: tl.constexpr, RELU: tl.constexpr
):
    return tl.load(DY + at + within, mask, 0.0).to(tl.float32)


@triton.jit
def ignore_the_extent(Extent, size):
    return size


@triton.jit
def fail_to_compile(Values, c, C):
    return tl.load(Values + tl.arange(0, 3))


FAULTS = {
    "forward": ("_read", misread),
    "backward": ("_through_relu", ignore_the_relu),
    "extents": ("_limit", ignore_the_extent),
    "error": ("_of_channel", fail_to_compile),
}


def results(backend, x, dy, extents):
    gamma = torch.linspace(0.5, 2, x.shape[1], device=x.device)
    y, stats = backend.forward(x, gamma, gamma - 1, None, 2, 1e-5, True, extents)
    return [y, *backend.backward(dy, x, None, gamma, gamma - 1, stats, True, extents)]


if __name__ == "__main__":
    device, fault = sys.argv[1:]
    logging.basicConfig(format="MESSAGE %(message)s")
    if fault in FAULTS:
        setattr(kernels, *FAULTS[fault])
    torch.manual_seed(0)
    extents, errors = torch.tensor([[5, 7], [7, 4]], device=device), []
    for side in (7, 7, 20):
        x, dy = torch.randn(2, 2, 8, side, side, device=device)
        if fault == "none":  # Results that cancel to nothing are no mismatch.
            results(guard, torch.full_like(x, 0.3), torch.ones_like(x), extents)
        pairs = zip(results(guard, x, dy, extents), results(masked, x, dy, extents), strict=True)
        errors += [float((ours - wanted).norm() / wanted.norm()) for ours, wanted in pairs]
    print(
        json.dumps({"error": max(errors), "given_up": guard.given_up, "passed": len(guard.passed)})
    )
