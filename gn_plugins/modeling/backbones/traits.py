"""What the rest of the package needs to know of a backbone, before it is built."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import BACKBONE_REGISTRY

from ..optimizer_guard import guard_optimizer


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


def register_backbone(**traits: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Returns a decorator that registers a backbone's builder with detectron2.

    Args:
        **traits: How the backbone differs from a ResNet for images. ``input`` is ``"image"``, ``"video"`` or
            ``"vector"``. ``norm_key`` is the config key that sets its norm, or None. ``gives_maps`` says
            whether it returns feature maps, and ``standardizes`` whether it supports weight standardization.
    """

    def register(build: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(build)
        def guarded(cfg: CfgNode, *args: Any, **kwargs: Any) -> Any:
            backbone = build(cfg, *args, **kwargs)
            guard_optimizer(cfg, backbone)
            return backbone

        guarded.traits = Traits(**traits)  # type: ignore[attr-defined]
        BACKBONE_REGISTRY.register(guarded)
        return guarded

    return register


def traits_of(cfg: CfgNode) -> Traits:
    name = cfg.MODEL.BACKBONE.NAME
    return getattr(
        BACKBONE_REGISTRY.get(name) if name in BACKBONE_REGISTRY else None, "traits", Traits()
    )
