"""Muon (Jordan et al., 2024), made cheap enough for a step of two images.

Muon moves a layer's weights along their momentum with its singular values evened out, so that rare
directions learn as fast as common ones. Whole matrices would cost more than such a step's backward
pass. Here each block of 32 filters is treated by itself, through its 32x32 Gram matrix.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_BLOCK = 32
# Jordan's polynomial. Five rounds take singular values from 0.003 or more to between 0.7 and 1.2.
_LINEAR = 3.4445
_CUBIC = -4.775
_QUINTIC = 2.0315
_ROUNDS = 5
# That of AdamW's updates, so that the two can share a learning rate (Liu et al., 2025).
_UPDATE_RMS = 0.2
_OUTPUT_LAYERS = re.compile(r"predictor|cls_score|bbox_pred|rpn_head\.(?!conv)|^linear\.")


def hidden_weights(model: nn.Module) -> set[Tensor]:
    """Returns the weights that suit Muon: those of hidden layers with whole blocks of filters."""
    hidden = set[Tensor]()
    for name, weight in model.named_parameters():
        has_blocks = weight.dim() > 1 and len(weight) % _BLOCK == 0 and weight.is_contiguous()
        if has_blocks and not _OUTPUT_LAYERS.search(name):
            hidden.add(weight)
    return hidden


class Muon(torch.optim.AdamW):
    """Takes Muon's step in parameter groups with ``"muon": True``, and AdamW's elsewhere."""

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        groups = self.param_groups
        # AdamW's fused kernel keeps Muon's momenta too: it unscales the gradients and skips an
        # overflow without waiting for the device. At a rate of 0 it moves nothing.
        self.param_groups = [
            group | {"lr": 0.0} if group.get("muon") else group for group in groups
        ]
        try:
            loss = super().step(closure)
        finally:
            self.param_groups = groups
        is_taken = 1 - getattr(self, "found_inf", 0)
        for group in groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if group.get("muon") and weights:
                rate = group["lr"] * is_taken
                torch._foreach_mul_(weights, 1 - rate * group["weight_decay"])
                self._move(weights, rate)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but a saved group that does not say whether it is Muon's stays what it is."""
        pairs = zip(self.param_groups, state_dict["param_groups"], strict=True)
        groups = [own | saved for own, saved in pairs]
        super().load_state_dict(state_dict | {"param_groups": groups})

    def _move(self, weights: list[Tensor], rate: float | Tensor) -> None:
        momenta = [_as_blocks(self.state[weight]["exp_avg"]) for weight in weights]
        grams = torch.cat([blocks @ blocks.mT for blocks in momenta])
        mixers = (rate * _inverse_root(grams)).split([len(blocks) for blocks in momenta])
        for weight, mixer, blocks in zip(weights, mixers, momenta, strict=True):
            scale = _UPDATE_RMS * math.sqrt(max(blocks.shape[1:]))
            _as_blocks(weight).baddbmm_(mixer, blocks, alpha=-scale)


def _as_blocks(weight: Tensor) -> Tensor:
    return weight.view(len(weight) // _BLOCK, _BLOCK, -1)


def _inverse_root(grams: Tensor) -> Tensor:
    """From each block's M Mᵀ, of shape (B, 32, 32), to a Q for which Q M is nearly orthogonal."""
    # In TF32, which users may turn on for float32, this iteration would diverge.
    gram = grams.double()
    trace = torch.einsum("bii->b", gram)[:, None, None] + 1e-30
    gram = gram / trace
    identity = torch.eye(_BLOCK, dtype=gram.dtype, device=gram.device)
    root = identity / trace.sqrt()
    for _ in range(_ROUNDS):
        factor = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC) + _LINEAR * identity
        root = factor @ root
        gram = factor @ gram @ factor
    return root.to(grams.dtype)
