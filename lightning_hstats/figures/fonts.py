"""Finds installed fonts for the characters that matplotlib's own lacks, such as Chinese ones."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

_USUAL_FAMILY = "DejaVu Sans"
_UNUSABLE = ("last resort", "color emoji")  # boxes that stand for any character, and bitmaps


@dataclass(frozen=True)
class Fonts:
    """The fonts for some text."""

    families: list[str]  # to be tried in this order
    drawable: frozenset[int]  # the text's code points that one of them has
    all_truetype: bool


def fonts_for(text: str) -> Fonts:
    """Choose few fonts that together draw as much of ``text`` as any installed ones can."""
    from matplotlib import font_manager

    wanted = {ord(char) for char in text if char.isprintable()}
    missing = wanted - _code_points(font_manager.findfont(_USUAL_FAMILY))
    chosen = []
    while missing:
        font = _font_with(min(missing))
        if font is None:
            wanted.remove(min(missing))
            missing.remove(min(missing))
        else:
            chosen.append(font)
            missing -= _code_points(font.fname)
    return Fonts(
        families=[_USUAL_FAMILY, *(font.name for font in chosen), "sans-serif"],
        drawable=frozenset(wanted),
        all_truetype=all(font.fname.lower().endswith(".ttf") for font in chosen),
    )


@cache
def _font_with(code_point: int) -> Any:
    from matplotlib import ft2font

    return next((font for font in _installed() if ft2font.FT2Font(font.fname).get_char_index(code_point)), None)


@cache
def _installed() -> list[Any]:
    """List one upright font of each family, those without serifs first."""
    by_family: dict[str, Any] = {}
    for font in sorted(_all_fonts(), key=lambda font: (font.weight != 400, "Sans" not in font.name, font.name)):
        if font.style == "normal" and not any(word in font.name.lower() for word in _UNUSABLE):
            by_family.setdefault(font.name, font)
    return list(by_family.values())


def _all_fonts() -> Iterator[Any]:
    from matplotlib import font_manager

    manager = font_manager.fontManager
    # matplotlib lists the system's fonts once, and keeps that list on disk. One that was installed later is not in it.
    for path in set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}:
        try:
            manager.addfont(path)
        except (OSError, RuntimeError, NotImplementedError):  # a bitmap font, or a damaged file
            continue
    return (font for font in manager.ttflist if os.path.isfile(font.fname))


@cache
def _code_points(path: str) -> frozenset[int]:
    from matplotlib import font_manager

    return frozenset(font_manager.get_font(path).get_charmap())
