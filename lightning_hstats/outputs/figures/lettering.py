"""Any text, in the one font that matplotlib always has, and in the room that a figure has for it."""

from functools import cache
from pathlib import Path

import matplotlib
from matplotlib.ft2font import FT2Font

from lightning_hstats.outputs.text import visible

FONT = Path(matplotlib.get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf"
TOKEN_SIZE = 7.5  # points


def drawable(text: str) -> str:
    """With control characters, and those that the font lacks, spelled out."""
    return visible(text, _glyphs())


def width(text: str, size: float) -> float:
    """Inches, of drawable text at ``size`` points."""
    return sum(map(_advance, text)) * size / 72


def shortened(text: str, room: float, size: float) -> str:
    """Drawable text that fits into ``room`` inches."""
    text = drawable(text[:200])
    if width(text, size) <= room:
        return text
    while text and width(text + "…", size) > room:
        text = text[:-1]
    return text + "…"


def token_label(text: str) -> str:
    r"""A token's text, without the space before a word, and with other white space made visible.

    >>> print(*map(token_label, [" the", "  ", "\n", ""]))
    the ␣␣ \n ∅
    """
    word = text.removeprefix(" ") if text.strip(" ") else text
    return shortened(word.replace(" ", "␣") or "∅", 0.85, TOKEN_SIZE)


@cache
def _glyphs() -> frozenset[int]:
    return frozenset(FT2Font(str(FONT)).get_charmap())


@cache
def _advance(character: str) -> float:
    """As a share of the font size."""
    font = FT2Font(str(FONT))
    font.set_size(100, 72)
    return float(font.load_char(ord(character)).linearHoriAdvance) / 65536 / 100
