"""Colours that read on light and dark, and numbers and users' text as figures show them."""

import colorsys
from collections.abc import Container

import numpy as np

BLUE, ORANGE, GREEN, RED, GREY, MAGENTA = "#2f7ed8", "#e8710a", "#12a37f", "#e5383b", "#8a8f98", "#ff2fd0"
RAMP = ("#7b52d6", BLUE, GREEN, "#c4aa14", ORANGE)
TOKEN_LETTERS = 12  # in a label
_MORE = "#b55fd6 #d94f70 #a08c00 #17b8d8 #a1724e #7bc043 #f49ac2 #5c6b8a #f2c500 #4b4bf0 #0b7a3b #a3125a"
_DISTINCT = (BLUE, ORANGE, GREEN, *_MORE.split())


def distinct_colour(index: int) -> str:
    """Give each index a colour of its own."""
    if index < len(_DISTINCT):
        return _DISTINCT[index]
    parts = colorsys.hls_to_rgb(index * 0.618034 % 1, 0.38 + 0.12 * (index % 3), 0.7)  # golden steps never repeat
    return "#" + "".join(f"{round(255 * part):02x}" for part in parts)


def ramp(index: int, count: int) -> str:
    """Colour one of ``count`` ordered things, from violet to orange."""
    place = index / max(count - 1, 1) * (len(RAMP) - 1)
    parts = np.array([list(bytes.fromhex(colour[1:])) for colour in RAMP]).T
    return "#" + "".join(f"{round(np.interp(place, range(len(RAMP)), part)):02x}" for part in parts)


def visible(text: str, drawable: Container[int] | None = None) -> str:
    r"""Put text on one line, with control characters and the code points outside ``drawable`` spelled out.

    >>> print(visible("a\n\x1b[0m"))
    a\n\x1b[0m
    """
    return "".join(c if c.isprintable() and (drawable is None or ord(c) in drawable) else ascii(c)[1:-1] for c in text)


def token_label(text: str, most: int = TOKEN_LETTERS) -> str:
    """Show a token with its spaces, so that two tokens never look alike. One that ends inside a character has no text.

    >>> print(*map(token_label, ["the", " the", ""]))
    the ␣the …
    """
    if len(text) > most:
        text = text[:most] + "…"
    return text.replace(" ", "␣") or "…"


def number(value: float | None, digits: int = 3) -> str:
    """Round a number for reading.

    >>> number(0.012345), number(12345.6), number(None)
    ('0.0123', '12,346', '–')
    """
    if value is None:
        return "–"
    return f"{value:,.0f}" if 999 < abs(value) < 1e7 else f"{value:.{digits}g}"


def counted(count: int, noun: str) -> str:
    """Put a count before a noun.

    >>> counted(1, "step"), counted(1200, "step")
    ('1 step', '1,200 steps')
    """
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
