"""A rise of the loss that lasts: the median of the latest steps against the level before them.

A median ignores single hard batches, so the limit can be a few percent where the run is smooth enough.
"""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple


class _Span(NamedTuple):
    steps: int  # that the median covers
    values: int  # that it covers at least, in a log of every n-th step
    sigmas: float  # of the noise from one step to the next
    least: float


_SPANS = (_Span(8, 2, 6.0, math.log(1.04)), _Span(20, 3, 4.25, math.log(1.025)))  # a smaller rise must last longer
_LEVEL_STEPS, _LEVEL_VALUES, _GAP_STEPS = 40, 6, 4  # the level's span, and its distance from the latest steps
_NOISE_VALUES, _LEAST_VALUES = 128, 12
_WANDER_SIGMAS, _WANDER_VALUES = 6.0, 1000  # medians of a loss that moves in waves differ more than its noise explains
_NEIGHBOUR_DISTANCE = 0.954  # standard deviations: the median distance between two values of normal noise
_NOISE_EVERY = 8  # values between two estimates of the noise
_KEPT = _NOISE_VALUES + _SPANS[-1].steps


def step_noise(values: Sequence[float]) -> float:
    """Estimate the standard deviation of two or more values from their neighbours, so that a trend does not count."""
    return median(abs(b - a) for a, b in pairwise(values)) / _NEIGHBOUR_DISTANCE


class Rise(NamedTuple):
    """A lasting rise, on the loss's scale."""

    onset: int
    value: float
    level: float


@dataclass
class LossRise:
    """Holds the latest losses, on their scale."""

    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    noise: float = math.inf
    wander: list[float] = field(default_factory=lambda: [0.0] * len(_SPANS))  # mean square of the rises, by span
    count: int = 0

    def state_dict(self) -> dict[str, Any]:
        """Return the state, which has the same size at every step."""
        spare = [math.nan] * (_KEPT - len(self.values))
        return asdict(self) | {"steps": [*map(float, self.steps), *spare], "values": self.values + spare}

    @classmethod
    def restored(cls, state: dict[str, Any]) -> "LossRise":
        """Undo `state_dict`. An empty state starts afresh."""
        made = cls(**deepcopy(state))
        made.steps = [int(step) for step in made.steps if not math.isnan(step)]
        made.values = made.values[: len(made.steps)]
        return made

    def add(self, step: int, value: float, tolerance: float) -> Rise | None:
        """Take in a finite loss, and return the rise that it completes. ``tolerance`` multiplies the limits."""
        steps, values = self.steps, self.values
        steps.append(step)
        values.append(value)
        del steps[:-_KEPT], values[:-_KEPT]
        self.count += 1
        spacing = max(1.0, (step - steps[0]) / max(1, len(steps) - 1))
        lengths = [max(span.values, round(span.steps / spacing)) for span in _SPANS]
        if len(values) < _LEAST_VALUES + lengths[0]:
            return None
        if self.count % _NOISE_EVERY == 0 or self.noise == math.inf:
            earlier = values[: max(_LEAST_VALUES, len(values) - lengths[-1])]
            self.noise = step_noise(earlier)
        gap, level_length = round(_GAP_STEPS / spacing), max(_LEVEL_VALUES, round(_LEVEL_STEPS / spacing))
        found = None
        for index, (span, length) in enumerate(zip(_SPANS, lengths, strict=True)):
            before = values[-length - gap - level_length : -length - gap]
            if len(before) < _LEVEL_VALUES:
                continue
            level, latest = median(before), sorted(values[-length:])[(length - 1) // 2]
            limit = max(span.least, span.sigmas * self.noise, _WANDER_SIGMAS * math.sqrt(self.wander[index]))
            # Only rises count, since a loss that falls lies below its level. They are half of all values.
            square = 2 * min(max(latest - level, 0.0), limit / 2) ** 2
            self.wander[index] += (square - self.wander[index]) / min(self.count + _NOISE_VALUES, _WANDER_VALUES)
            if found is None and latest - level > limit * tolerance:
                found = Rise(self._onset(length, (level + latest) / 2), latest, level)
        return found

    def _onset(self, length: int, halfway: float) -> int:
        """Return the first of the latest ``length`` steps from which two values in a row lie above ``halfway``."""
        for index in range(-length, -2):
            if min(self.values[index], self.values[index + 1]) > halfway:
                return self.steps[index]
        return self.steps[-2]
