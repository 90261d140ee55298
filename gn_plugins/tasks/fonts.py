"""Finds a font that can draw users' text. A class name that no font can draw gets a number."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

from matplotlib import font_manager, ft2font
from PIL import ImageFont

_DEFAULT_FAMILY = "DejaVu Sans"  # It comes with matplotlib.

load_font = lru_cache(64)(ImageFont.truetype)


@dataclass(frozen=True)
class Lettering:
    """A font, and what to draw with it for each of some texts."""

    family: str
    path: str
    shown: list[str]


@lru_cache(64)
def lettering(texts: tuple[str, ...]) -> Lettering:
    """Chooses the installed font that can draw most of ``texts``.

    Args:
        texts: usually the class names.

    Returns:
        The font and the texts. One that it cannot draw is replaced by its number: #1, #2 and so on.
    """
    needs = [set(map(ord, "".join(text.split()))) for text in texts]
    default_path = str(font_manager.findfont(_DEFAULT_FAMILY))
    best = font_manager.FontEntry(fname=default_path, name=_DEFAULT_FAMILY)
    covered = [need <= _characters(best.fname) for need in needs]
    if not all(covered):
        for font in _upright_fonts():
            candidate = [need.union(b"#%0123456789") <= _characters(font.fname) for need in needs]
            if sum(candidate) > sum(covered):
                best = font
                covered = candidate
    shown = [text if covered[i] else f"#{i + 1}" for i, text in enumerate(texts)]
    return Lettering(best.name, best.fname, shown)


def keyed(classes: Sequence[str]) -> list[str]:
    """Returns the names for running text, each with any number that stands for it in pictures."""
    names = list(classes)
    for label, shown in enumerate(lettering(tuple(classes)).shown):
        if shown != names[label]:
            names[label] += f" [{shown}]"
    return names


def _upright_fonts() -> list[font_manager.FontEntry]:
    """Those of regular weight come first. Last Resort has only placeholders, so it is left out."""
    fonts = font_manager.fontManager.ttflist
    fonts = [font for font in fonts if font.style == "normal" and "Last Resort" not in font.name]
    return sorted(fonts, key=lambda f: (f.weight not in (400, "normal", "regular"), f.name))


@cache
def _characters(path: str) -> set[int]:
    try:
        return set(ft2font.FT2Font(path).get_charmap())
    except (OSError, RuntimeError):  # matplotlib's list may name a font that has been removed.
        return set()
