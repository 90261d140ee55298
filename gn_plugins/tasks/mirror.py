"""What a flip does to classes such as left and right."""

import logging
import re
from collections.abc import Sequence
from itertools import chain

from detectron2.config import CfgNode

from ..config import Proposal, Rule
from ..errors import capped

logger = logging.getLogger(__name__)

_SIDES = [
    ("left", "right"),
    ("leftward", "rightward"),
    ("leftwards", "rightwards"),
    ("counterclockwise", "clockwise"),
    ("anticlockwise", "clockwise"),
    ("ccw", "cw"),
    ("links", "rechts"),
    ("linke", "rechte"),
    ("linker", "rechter"),
    ("gauche", "droite"),
    ("gauche", "droit"),
    ("izquierda", "derecha"),
    ("izquierdo", "derecho"),
    ("esquerda", "direita"),
    ("esquerdo", "direito"),
    ("sinistra", "destra"),
    ("sinistro", "destro"),
    ("левый", "правый"),
    ("левая", "правая"),
    ("左", "右"),
    ("왼", "오른"),
    ("좌측", "우측"),
]
# These may be sides, or letters of an alphabet. So a pair of them is neither swapped nor flipped.
_ABBREVIATIONS = [("l", "r"), ("lh", "rh"), ("lt", "rt"), ("fl", "fr"), ("rl", "rr"), ("lf", "rf")]
_ENDS = [("up", "down"), ("top", "bottom"), ("upper", "lower"), ("above", "below"), ("上", "下")]
# What only separates words. Any other hyphen is a sign, as in "left-" or "left -1".
_SEPARATORS = re.compile(r" - |[\s_]|(?<=[^\W_])-(?=[^\W_])")
_WITHOUT_SPACES = re.compile(r"[\u3000-\ud7ff]")


def mirrored_labels(classes: Sequence[str]) -> list[int]:
    """Returns each class's label after a flip: its partner's if it names a side, else its own."""
    partners = _partners(classes, _SIDES)
    return [partners.get(label, label) for label in range(len(classes))]


def obstacles_to_flipping(classes: Sequence[str], direction: str) -> list[str]:
    """Returns the classes that have no sure label after a "horizontal" or "vertical" flip."""
    partners = _partners(classes, _SIDES)
    doubtful = _partners(classes, _ABBREVIATIONS)
    obstacles = []
    for label, name in enumerate(classes):
        has_partner = label in partners
        lacks_partner = not has_partner and _names_any(name, _SIDES)
        # Upside down, a left hand is a right one, but an arrow to the left stays what it is.
        may_change = direction == "vertical" and (has_partner or _names_any(name, _ENDS))
        if label in doubtful or may_change or lacks_partner:
            obstacles.append(name)
    return obstacles


def propose_flip(cfg: CfgNode, name_lists: Sequence[Sequence[str]]) -> Proposal:
    """Proposes not to flip if that would mislabel one of these names of classes or keypoints."""
    direction = cfg.INPUT.RANDOM_FLIP
    obstacles = [name for names in name_lists for name in obstacles_to_flipping(names, direction)]
    if obstacles:
        note = (
            "Not flipping, since these seem to name a side and have no clear opposite: "
            f"{capped(obstacles)}. If they name none, "
            f"add INPUT.RANDOM_FLIP {direction} to flip. This run has"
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
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name))
    return re.findall(r"[^\W\d_]+|\d+", spaced.casefold())


def _names_any(name: str, pairs: Sequence[tuple[str, str]]) -> bool:
    words = _words(name)
    return any(side in (name if _WITHOUT_SPACES.match(side) else words) for side in chain(*pairs))


def _partners(classes: Sequence[str], pairs: Sequence[tuple[str, str]]) -> dict[int, int]:
    """Maps a label to the one whose name differs from its own by swapping one of ``pairs``."""
    # A side may be part of a word, as in "swipeleft". An abbreviation may not.
    if pairs is _ABBREVIATIONS:
        keys = [" ".join(_words(name)) for name in classes]
        boundary = r"\b"
    else:
        keys = [_SEPARATORS.sub("", str(name)).casefold() for name in classes]
        boundary = ""
    labels = {key: label for label, key in enumerate(keys)}
    partners: dict[int, int] = {}
    for first, second in pairs:
        pattern = re.compile(f"{boundary}({first}|{second}){boundary}")
        opposite = {first: second, second: first}
        for label, key in enumerate(keys):
            parts = pattern.split(key)
            parts[1::2] = [opposite[side] for side in parts[1::2]]
            swapped = "".join(parts)
            if len(parts) > 1 and swapped in labels:
                partners.setdefault(label, labels[swapped])
    # Two flips must give a label back, which fails where several names have one key.
    return {label: other for label, other in partners.items() if partners.get(other) == label}
