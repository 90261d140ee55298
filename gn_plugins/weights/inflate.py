"""From image kernels to video kernels."""

from torch import Tensor


def inflate(kernel: Tensor, frames: int) -> Tensor:
    """A 3D kernel that gives a still clip the result that the 2D ``kernel`` gives its frame."""
    return (kernel.float() / frames).unsqueeze(2).expand(-1, -1, frames, -1, -1)
