"""Slow change: what a smoothed signal has gained since it was lowest, beyond what ordinary training explains."""

import numpy as np

from lightning_hstats.health.alerts.columns import Columns
from lightning_hstats.records.base import Array

POWER = 1.5  # norms may grow or shrink as this power of the step, and twice it during warm-up
SIGMAS = 8.0

_SMOOTHING = {"step": 32, "block": 8}  # values
_EARLY_STEPS = 300  # or the warm-up, if that is longer
_LEAST_GAIN = 0.02  # of the loss, on its scale
_LEAK = 1e-4  # of the change, per step: what takes much longer than a few thousand steps is not drift


class Trend:
    """Per column, the smoothed value and the excess of its rise (row 0) and of its fall (row 1)."""

    ARRAYS = ("smooth", "excess", "since", "start", "start_loss")

    def __init__(self, columns: Columns) -> None:
        width = len(columns.signals)
        self.smooth = np.full(width, np.nan)
        self.excess = np.zeros((2, width))
        self.since = np.zeros((2, width))  # the last step without excess
        self.start = np.zeros((2, width))  # the smoothed value then
        self.start_loss = np.full(width, np.nan)  # the smoothed loss when a fall began, if that was early in the run
        self._loss = columns.of["loss"]
        self._weight = 1 / columns.each(lambda signal: _SMOOTHING[signal.per])
        self._least = columns.least("least_drift")
        self._grows = columns.each(lambda signal: signal.scale == "log")

    def add(self, step: int, row: Array, age: int, *, warming_up: bool) -> None:
        """Take in a row. ``age`` counts the steps that have been judged."""
        smooth = np.where(np.isnan(self.smooth), row, self.smooth)
        change = (row - smooth) * self._weight
        change[np.isnan(change)] = 0
        self.smooth = smooth + change
        power = 2 * POWER if warming_up else POWER
        allowed = self._grows * (power / age) + _LEAK
        self.excess = np.maximum(self.excess + np.array([change, -change]) - allowed, 0)
        calm = self.excess == 0
        self.since, self.start = np.where(calm, step, self.since), np.where(calm, self.smooth, self.start)
        is_early = warming_up or age <= _EARLY_STEPS
        self.start_loss = np.where(calm[1], self.smooth[self._loss] if is_early else np.nan, self.start_loss)

    def has_learnt(self, level: Array) -> Array:
        """Return the columns whose fall began early, if the loss has improved since and ``level`` has not turned."""
        loss = self.smooth[self._loss]
        has_learnt: Array = (loss < self.start_loss - _LEAST_GAIN) & (level[self._loss] < loss + _LEAST_GAIN)
        return has_learnt

    def excuse_fall(self, columns: Array) -> None:
        """Take back half of the marked columns' fall. The rest keeps its start known for as long as it continues."""
        self.excess[1, columns] /= 2

    def limits(self, variance: Array) -> Array:
        """Return the ``[2, columns]`` limits of the excess, given the variance of single steps."""
        limits: Array = np.maximum(self._least, SIGMAS * np.sqrt(variance * self._weight / 2))
        return limits

    def forget(self, step: int, level: Array | None = None) -> None:
        """Drop what has built up so far. After a lasting shift, go on from the new ``level``."""
        if level is not None:
            self.smooth = np.where(np.isnan(self.smooth), np.nan, level)
        self.excess[:], self.since[:], self.start[:] = 0, step, self.smooth
