"""The range and the ticks of an axis or a colour bar."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import ceil, floor, log10

import numpy as np
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from lightning_hstats.records.base import Array

_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


@dataclass(frozen=True)
class Scale:
    """Runs from ``low`` to ``high``, which may be the smaller one."""

    low: float
    high: float
    ticks: Sequence[tuple[float, str]] = ()
    label: str = ""
    log: bool = False

    def __call__(self, values: ArrayLike) -> Array:
        """0 at ``low`` and 1 at ``high``; NaN for what has no place."""
        x, low, high = np.asarray(values, dtype=float), self.low, self.high
        with np.errstate(all="ignore"):
            if self.log:
                x, low, high = np.log10(x), log10(low), log10(high)
            share = (x - low) / (high - low)
        return np.where(np.isfinite(share), np.clip(share, -100, 100), np.nan)


def linear(values: Iterable[ArrayLike], label: str = "", *, margin: float = 0.05, most: int = 6) -> Scale:
    """A scale that holds all finite values."""
    low, high = _span(_finite(values))
    low, high = low - margin * (high - low), high + margin * (high - low)
    return Scale(low, high, _round_ticks(low, high, most), label)


def whole(low: float, high: float, label: str = "", *, most: int = 8) -> Scale:
    """A scale of steps, blocks or positions."""
    places = MaxNLocator(most, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1).tick_values(*sorted((low, high)))
    ticks = [(x, f"{round(x):,}") for x in places if x % 1 == 0 and x >= 0 and _within(x, low, high)]
    return Scale(low, high, ticks, label)


def logarithmic(values: Iterable[ArrayLike], label: str = "", *, margin: float = 0.03, most: int = 8) -> Scale:
    """A scale that holds all finite, positive values."""
    finite = _finite(values)
    low, high = _span(np.log10(finite[finite > 0]))
    low, high = max(low - margin * (high - low), -300), min(high + margin * (high - low), 300)
    decades = range(floor(low), ceil(high) + 1)
    places = [m * 10.0**d for d in decades for m in (1, 2, 5) if low <= d + log10(m) <= high]
    if len(places) < 3:
        return Scale(10**low, 10**high, _round_ticks(10**low, 10**high, min(most, 5)), label, log=True)
    if len(places) <= most:
        return Scale(10**low, 10**high, [(x, number(x)) for x in places], label, log=True)
    powers = [d for d in decades if low <= d <= high]
    plain = powers[0] >= -3 and powers[-1] <= 4
    ticks = [(10.0**d, number(10.0**d) if plain else "10" + str(d).translate(_RAISED)) for d in powers]
    return Scale(10**low, 10**high, ticks[:: -(-len(ticks) // most)], label, log=True)


def number(value: float, digits: int = 3) -> str:
    """A number as it is printed.

    >>> [number(x) for x in (-0.25, 12345.6, 2e-7)]
    ['−0.25', '12,346', '2e−7']
    """
    text = f"{value:,.0f}" if 10**digits <= abs(value) < 1e7 or abs(value) == 1000 else f"{value:.{digits}g}"
    return text.replace("e-0", "e-").replace("e+0", "e").replace("e+", "e").replace("-", "−")


def _finite(values: Iterable[ArrayLike]) -> Array:
    joined: Array = np.concatenate([np.empty(0), *(np.asarray(part, dtype=float).ravel() for part in values)])
    return np.extract(np.abs(joined) < 1e300, joined)


def _span(values: Array) -> tuple[float, float]:
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 1.0)
    if high - low > 1e-5 * max(abs(low), abs(high), 1e-30):
        return low, high
    room = abs(low) / 10 or 0.5
    return low - room, high + room


def _within(x: float, low: float, high: float) -> bool:
    slack = 1e-9 * abs(high - low)
    return min(low, high) - slack <= x <= max(low, high) + slack


def _round_ticks(low: float, high: float, most: int) -> list[tuple[float, str]]:
    places = [float(x) for x in MaxNLocator(most, steps=[1, 2, 5, 10]).tick_values(low, high) if _within(x, low, high)]
    return [(x, number(0 if abs(x) < 1e-9 * (high - low) else x, 6)) for x in places]
