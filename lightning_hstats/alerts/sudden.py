"""Sudden change: a step that lies far from the last few, by the measure of how much steps usually differ."""

import math

import numpy as np

from lightning_hstats.alerts import features
from lightning_hstats.records.base import Array

SIGMAS = 7.0
MARGIN = 1.5  # over the highest one-step excursion so far
ARMED_AFTER = 64  # values of a feature

# The least change that counts, however steady a signal is. What has no entry is not judged in that direction.
_EITHER_WAY = {"norm": 1.2, "jump": 1.3, "gain": 1.08}
_RISE = _EITHER_WAY | {"loss": 1.25, "grad_norm": 20, "norm_max": 2.5, "jump_max": 2.5, "first_norm": 2.5}
_FALL = _EITHER_WAY | {"loss": 3}
_LEVEL_STEPS, _NOISE_STEPS, _EXCURSION_STEPS = 4, 128, 2000  # how long each is remembered
_SETTLING = 16  # the first values of a run teach no excursion


class Baseline:
    """Per feature, a level, its noise, and its largest excursions. Row 0 of a pair is upwards and row 1 downwards."""

    ARRAYS = ("count", "level", "variance", "excursion", "previous")

    def __init__(self, layers: int) -> None:
        width = features.first_of(layers)
        self.count, self.level, self.variance = np.zeros((3, width))
        self.excursion = np.zeros((2, width))
        self.previous = np.full((2, width), np.nan)  # the last two rows, oldest first
        logs = ({name: math.log(factor) for name, factor in each.items()} for each in (_RISE, _FALL))
        self._least = np.stack([features.by_signal(each, layers) for each in logs])

    def limits(self) -> Array:
        """``[2, features]``: how far above and below its level a value may lie."""
        usual = np.maximum(SIGMAS * np.sqrt(self.variance), MARGIN * self.excursion)
        return np.where(self.count >= ARMED_AFTER, np.maximum(usual, self._least), np.inf)

    def learn(self, row: Array, limits: Array, *, follow: bool) -> None:
        """Take in a row, in which NaN is not measured. Its level and noise count only if ``follow``."""
        before, middle = self.previous
        # A trend has no excursion. One that alerted counts as just at the limit, so only one that recurs is learnt.
        into, out_of = middle - before, middle - row
        height = np.minimum([np.minimum(into, out_of), -np.maximum(into, out_of)], limits)
        self.excursion = np.fmax(self.excursion * (1 - 1 / _EXCURSION_STEPS), height * (self.count > _SETTLING))
        self.previous = np.stack([middle, row])
        if follow:
            measured = ~np.isnan(row)
            change = np.where(measured, row - self.level, 0.0)
            self.count += measured
            share = measured / np.maximum(self.count, 1)
            self.level += np.maximum(share, 1 / _LEVEL_STEPS) * change
            # The first steps of training move fast, and are soon forgotten.
            weight = np.minimum(np.maximum(4 * share, measured / _NOISE_STEPS), 1)
            square = np.where(self.count > 1, np.minimum(np.abs(change), limits[0]) ** 2, 0.0)
            self.variance += weight * (square - self.variance)
