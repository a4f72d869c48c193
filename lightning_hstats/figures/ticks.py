"""Where an axis has its ticks."""

import math
from collections.abc import Iterator, Sequence
from itertools import count

_LEAST_TICKS = 3  # with fewer, a reader cannot tell a linear scale from a logarithmic one
_ROUND_FACTORS = (1, 2, 5)
_LOG_FACTORS = ((1,), (1, 3), (1, 2, 5), (1, 2, 3, 5, 7))  # within each decade, sparsest first


def named_places(names: Sequence[str], most: int) -> list[int]:
    """Choose at most ``most`` evenly spaced places of an axis that has names.

    >>> named_places(list("abcdefg"), 4)
    [0, 2, 4, 6]
    """
    stride = next(step for step in _round_steps(0) if len(names) <= step * max(most, 1))
    return list(range(0, len(names), int(stride)))


def tick_values(low: float, high: float, most: int, *, log: bool = False, whole: bool = False) -> list[float]:
    """Choose round values from ``low`` to ``high``: about ``most`` of them, and at least three.

    >>> tick_values(2.5, 11, 3), tick_values(3, 18, 3, log=True), tick_values(-0.5, 1.5, 8, whole=True)
    ([4, 6, 8, 10], [3, 5, 7, 10], [0, 1])
    """
    if not (math.isfinite(high - low) and low < high):
        return []
    if log and low > 0:
        decades = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
        for factors in _LOG_FACTORS:
            values = [factor * 10**decade for decade in decades for factor in factors]
            values = [value for value in values if low <= value <= high]
            if len(values) >= _LEAST_TICKS:
                return values[:: max(1, min(math.ceil(len(values) / most), (len(values) - 1) // 2))]
    finest = math.floor(math.log10(high - low)) - 2
    chosen: list[float] = []
    for step in _round_steps(max(finest, 0) if whole else finest):
        values = [step * multiple for multiple in range(math.ceil(low / step), math.floor(high / step) + 1)]
        if chosen and (len(chosen) <= most or len(values) < _LEAST_TICKS):
            break
        chosen = values
        if not chosen:
            break
    return chosen


def _round_steps(first_decade: int) -> Iterator[float]:
    return (factor * 10**decade for decade in count(first_decade) for factor in _ROUND_FACTORS)
