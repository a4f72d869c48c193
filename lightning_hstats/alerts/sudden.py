"""Sudden change: a step that lies far from the last few, by the measure of how much steps usually differ."""

import math

import numpy as np

from lightning_hstats.alerts.columns import Columns
from lightning_hstats.records.base import Array

SIGMAS, LASTING_SIGMAS = 7.0, 4.5
LASTING = 4  # steps
MARGIN = 1.5  # over the highest one-step excursion so far
ARMED_AFTER = 64  # values of a column

_LOSS_FALL = 4  # a loss is meant to fall, but not by this factor within a few steps
_LEVEL_STEPS, _NOISE_STEPS, _EXCURSION_STEPS = 4, 128, 2000  # how long each is remembered
_SETTLING = 16  # the first values of a run teach no excursion


class Baseline:
    """Per column, a level, its noise, and its largest excursions. Row 0 of a pair is upwards and row 1 downwards."""

    ARRAYS = ("count", "level", "variance", "excursion", "previous", "before", "near_limit")

    def __init__(self, columns: Columns) -> None:
        width, self._of = len(columns.signals), columns.of
        self.count, self.level, self.variance = np.zeros((3, width))
        self.near_limit = np.zeros(width)  # the latest steps in a row that came near a limit
        self.excursion = np.zeros((2, width))
        self.previous = np.full((LASTING - 1, width), np.nan)  # the last rows, oldest first
        self.before = np.full((LASTING - 1, 2, width), np.nan)  # the level and the variance that each of them met
        self._least, self._least_lasting = columns.least("least_change"), columns.least("least_lasting")
        self._least_lasting[1, self._of["loss"]] = math.log(_LOSS_FALL)

    def limits(self) -> Array:
        """``[2, columns]``: how far above and below its level a value may lie."""
        usual = np.maximum(SIGMAS * np.sqrt(self.variance), MARGIN * self.excursion)
        limits = np.where(self.count >= ARMED_AFTER, np.maximum(usual, self._least), np.inf)
        # A first token may be as large as the others' largest, since any of them can come first.
        first, largest = self._of["first_norm"], self._of["norm_max"]
        limits[0, first] = np.maximum(limits[0, first], (self.level + self._least[0])[largest] - self.level[first])
        return limits

    def lasting(self, row: Array) -> tuple[Array, Array]:
        """The level from before the last `LASTING` rows, and ``[2, columns]``: how many limits all lie beyond it."""
        (level, variance), rows = self.before[0], np.concatenate([self.previous, row[None]])
        limits = np.maximum(LASTING_SIGMAS * np.sqrt(variance), self._least_lasting)
        scores = np.array([rows.min(0) - level, level - rows.max(0)]) / limits
        return level, np.where(self.count >= ARMED_AFTER, np.fmax(scores, 0), 0.0)

    def note(self, row: Array, limits: Array) -> None:
        """Take in every row, in which NaN is not measured."""
        before, middle = self.previous[-2:]
        # A trend has no excursion. One that alerted counts as just at the limit, so only one that recurs is learnt.
        into, out_of = middle - before, middle - row
        height = np.minimum([np.minimum(into, out_of), -np.maximum(into, out_of)], limits)
        self.excursion = np.fmax(self.excursion * (1 - 1 / _EXCURSION_STEPS), height * (self.count > _SETTLING))
        self.previous[:-1], self.before[:-1] = self.previous[1:], self.before[1:]
        self.previous[-1], self.before[-1] = row, (self.level, self.variance)

    def follow(self, row: Array, limits: Array, *, at_once: bool) -> None:
        """Move level and noise towards a row. One odd row moves them little, unless ``at_once``."""
        measured = ~np.isnan(row)
        change = np.where(measured, row - self.level, 0.0)
        bounded = np.minimum(np.maximum(change, -limits), limits)
        self.count += measured
        share = measured / np.maximum(self.count, 1)
        step = change if at_once else np.minimum(np.maximum(change, -limits / 2), limits / 2)
        self.level += np.maximum(share, 1 / _LEVEL_STEPS) * step
        # The first steps of training move fast, and are soon forgotten.
        weight = np.minimum(np.maximum(4 * share, measured / _NOISE_STEPS), 1)
        self.variance += weight * (np.where(self.count > 1, bounded**2, 0.0) - self.variance)
