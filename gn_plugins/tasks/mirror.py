"""What a flip does to classes such as left and right."""

import logging
import re
from collections.abc import Sequence

from detectron2.config import CfgNode

from ..config import Proposal, Rule
from ..errors import capped

logger = logging.getLogger(__name__)

_SIDES = [
    *(("left", "right"), ("leftward", "rightward"), ("leftwards", "rightwards")),
    *(("counterclockwise", "clockwise"), ("anticlockwise", "clockwise"), ("ccw", "cw")),
    *(
        ("links", "rechts"),
        ("linke", "rechte"),
        ("linker", "rechter"),
        ("gauche", "droite"),
        ("gauche", "droit"),
    ),
    *(
        ("izquierda", "derecha"),
        ("izquierdo", "derecho"),
        ("esquerda", "direita"),
        ("esquerdo", "direito"),
    ),
    *(("sinistra", "destra"), ("sinistro", "destro"), ("левый", "правый"), ("левая", "правая")),
    *(("左", "右"), ("왼", "오른"), ("좌측", "우측")),
]
# These may be sides, or letters of an alphabet. So a pair of them is neither swapped nor flipped.
_ABBREVIATIONS = [("l", "r"), ("lh", "rh"), ("lt", "rt"), ("fl", "fr"), ("rl", "rr"), ("lf", "rf")]
_ENDS = [("up", "down"), ("top", "bottom"), ("upper", "lower"), ("above", "below"), ("上", "下")]
# What only separates words. Any other hyphen is a sign, as in "left-" or "left -1".
_SEPARATORS = re.compile(r" - |[\s_]|(?<=[^\W_])-(?=[^\W_])")
_WITHOUT_SPACES = re.compile(r"[\u3000-\ud7ff]")


def mirrored_labels(classes: Sequence[str]) -> list[int]:
    """Each class's label in a mirror: its partner's if it names a side, or else its own."""
    return [
        label if partner is None else partner
        for label, partner in enumerate(_partners(classes, _SIDES))
    ]


def obstacles_to_flipping(classes: Sequence[str], direction: str) -> list[str]:
    """The classes whose mirror image has no sure label."""
    partners, doubtful = _partners(classes, _SIDES), _partners(classes, _ABBREVIATIONS)
    # Upside down, a left hand is a right one, but an arrow to the left stays what it is.
    vertical = direction == "vertical"
    return [
        name
        for name, partner, doubt in zip(classes, partners, doubtful, strict=True)
        if doubt is not None
        or (vertical and (partner is not None or _names_any(name, _ENDS)))
        or (partner is None and _names_any(name, _SIDES))
    ]


def propose_flip(cfg: CfgNode, name_lists: Sequence[Sequence[str]]) -> Proposal:
    """Proposes not to flip if that would mislabel one of these names of classes or keypoints."""
    direction = cfg.INPUT.RANDOM_FLIP
    obstacles = [name for names in name_lists for name in obstacles_to_flipping(names, direction)]
    if obstacles:
        note = (
            "Not flipping, since these seem to name a side and have no clear opposite: "
            f"{capped(obstacles)}. If they name none, add INPUT.RANDOM_FLIP {direction} in place of"
        )
        return Proposal(Rule.ADAPTED, {"INPUT.RANDOM_FLIP": "none"}, note=note)
    pairs = []
    for names in name_lists:
        for label, partner in enumerate(mirrored_labels(names)):
            if label < partner:
                pairs.append(f"{names[label]}/{names[partner]}")
    if pairs and direction == "horizontal":
        logger.info(f"A flip swaps these labels: {capped(pairs)}.")
    return Proposal(Rule.ADAPTED, {})


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).casefold())


def _names_any(name: str, pairs: Sequence[tuple[str, str]]) -> bool:
    words = _words(name)
    return any(
        side in (name if _WITHOUT_SPACES.match(side) else words) for pair in pairs for side in pair
    )


def _partners(classes: Sequence[str], pairs: Sequence[tuple[str, str]]) -> list[int | None]:
    # A side may be part of a word, as in "swipeleft". An abbreviation may not.
    whole = pairs is _ABBREVIATIONS
    if whole:
        keys = [" ".join(_words(name)) for name in classes]
    else:
        keys = [_SEPARATORS.sub("", str(name)).casefold() for name in classes]
    labels = {key: label for label, key in enumerate(keys)}
    partners: list[int | None] = [None] * len(keys)
    for first, second in pairs:
        pattern = re.compile(rf"\b({first}|{second})\b" if whole else f"({first}|{second})")
        for label, key in enumerate(keys):
            parts = pattern.split(key)
            parts[1::2] = [second if side == first else first for side in parts[1::2]]
            if len(parts) > 1 and partners[label] is None:
                partners[label] = labels.get("".join(parts))
    # Two flips must give a label back, which fails where several names have one key.
    for label, partner in enumerate(partners):
        if partner is not None and partners[partner] != label:
            partners[label] = None
    return partners
