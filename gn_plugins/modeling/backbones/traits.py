"""Registers backbones, with what the rest of the package must know before one is built."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import nn

BackboneBuilder = Callable[..., Backbone]


@dataclass(frozen=True)
class Traits:
    """The defaults describe a backbone that was registered with detectron2 alone."""

    # "image", "video" or "vector".
    input: str = "image"
    # The key that sets its norm, if one does.
    norm_key: str | None = "MODEL.RESNETS.NORM"
    # Whether it gives feature maps, which a detector needs.
    gives_maps: bool = True
    # The keys that say which network this is, where its tensors' names do not.
    shape_keys: tuple[str, ...] = ()
    # Whether MODEL.WEIGHT_STANDARDIZATION applies to it.
    standardizes: bool = True
    # The key that says whether it brings weights of its own, if it can.
    pretrained_key: str | None = None


def register_backbone(**traits: Any) -> Callable[[BackboneBuilder], BackboneBuilder]:
    """Returns a decorator that registers a backbone's builder with detectron2.

    Args:
        **traits: How the backbone differs from a ResNet for images. ``input`` is ``"image"``,
            ``"video"`` or ``"vector"``. ``norm_key`` is the config key that sets its norm, or None.
            ``gives_maps`` says whether it returns feature maps, and ``standardizes`` whether it
            supports weight standardization. ``pretrained_key`` is the key that says whether it
            loads weights of its own.
    """

    def register(build: BackboneBuilder) -> BackboneBuilder:
        @wraps(build)
        def guarded(cfg: CfgNode, *args: Any, **kwargs: Any) -> Backbone:
            backbone = build(cfg, *args, **kwargs)
            guard(cfg, backbone)
            return backbone

        guarded.traits = Traits(**traits)  # type: ignore[attr-defined]
        BACKBONE_REGISTRY.register(guarded)
        return guarded

    return register


def traits_of(cfg: CfgNode) -> Traits:
    """Returns the traits of the backbone that the config names."""
    name = cfg.MODEL.BACKBONE.NAME
    if name not in BACKBONE_REGISTRY:
        return Traits()
    return getattr(BACKBONE_REGISTRY.get(name), "traits", Traits())


def guard(cfg: CfgNode, backbone: nn.Module) -> None:
    """Has a backbone check its weights and its config's keys, if it is built in a user's code."""
    if attach := vars(cfg).get("guard"):
        attach(cfg, backbone)
