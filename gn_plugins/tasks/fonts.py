"""Finds a font that can draw users' text. A class name that no font here can draw gets a number."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache

from matplotlib import font_manager, ft2font

_USUAL = "DejaVu Sans"  # It comes with matplotlib.


@dataclass(frozen=True)
class Lettering:
    family: str
    path: str
    # What to draw for each of the texts.
    shown: list[str]


@lru_cache(64)
def lettering(texts: tuple[str, ...]) -> Lettering:
    """The installed font that draws most of ``texts``. The others are shown as #1, #2 and so on, by place."""
    needs = [set(map(ord, "".join(text.split()))) for text in texts]
    family, path = _USUAL, str(font_manager.findfont(_USUAL))
    drawn = [need <= _characters(path) for need in needs]
    for font in () if all(drawn) else _plain_fonts():
        own = [need | set(b"#%0123456789") <= _characters(font.fname) for need in needs]
        if sum(own) > sum(drawn):
            family, path, drawn = font.name, font.fname, own
    return Lettering(
        family, path, [text if drawn[i] else f"#{i + 1}" for i, text in enumerate(texts)]
    )


def keyed(classes: Sequence[str]) -> list[str]:
    """The names for running text, each with the number that stands for it in pictures, if one does."""
    pairs = zip(classes, lettering(tuple(classes)).shown, strict=True)
    return [name if shown == name else f"{name} [{shown}]" for name, shown in pairs]


def drawable(text: str) -> tuple[str, str]:
    """A font's path, and the text with a question mark for each character that the font lacks."""
    path = lettering((text,)).path
    return path, "".join(
        character if ord(character) in _characters(path) else "?" for character in text
    )


def _plain_fonts() -> list[font_manager.FontEntry]:
    # Last Resort has a placeholder for every character.
    fonts = (
        f
        for f in font_manager.fontManager.ttflist
        if f.style == "normal" and "Last Resort" not in f.name
    )
    return sorted(
        fonts, key=lambda font: (font.weight not in (400, "normal", "regular"), font.name)
    )


@cache
def _characters(path: str) -> frozenset[int]:
    with suppress(
        OSError, RuntimeError
    ):  # matplotlib's list may name a font that has been removed.
        return frozenset(ft2font.FT2Font(path).get_charmap())
    return frozenset()
