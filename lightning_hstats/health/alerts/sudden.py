"""Sudden change: a value that lies far from the last few, by the measure of how much values usually differ."""

import math

import numpy as np

from lightning_hstats.health.alerts.columns import Columns
from lightning_hstats.health.signals.builtin import LARGEST, names
from lightning_hstats.records.base import Array
from lightning_hstats.records.signals import Signal, source_of

SIGMAS, LOSS_SIGMAS, LASTING_SIGMAS = 7.0, 10.0, 4.5  # hard batches give the loss a long tail
LASTING = 4  # values
MARGIN = 1.5  # over the highest one-step excursion so far
ARMED_AFTER = 12  # values of a column; until then only a gross change counts
GROSS, GROSS_LINEAR = math.log(4), 5  # a gross change; the same on a linear scale, in least changes

_SOURCE_SIGMAS = 5.0  # few rows make a source's loss so noisy that random tokens may lie only 7 away
_LOSS_FALL = math.log(4)  # a loss is meant to fall, but not as much within a few steps
_LEVEL_VALUES, _NOISE_VALUES, _EXCURSION_VALUES = 4, 128, 2000  # how long each is remembered
_SETTLING = 16  # the first values of a run teach no excursion
_UNSTEADY_STEPS, _UNSTEADY_GROSS = 200, 1.7  # after a block's place in the pass has changed
_ROUNDING = 1 - 1e-9  # keeps `may_be_lasting` from ruling out a value that lies just at its limit
_NEAR = 0.4  # of a limit
_EARLY_VALUES = 4  # the first values, in which a gross change must be at least twice as large


def _sigmas(signal: Signal) -> float:
    if source_of(signal.name):
        return _SOURCE_SIGMAS
    return LOSS_SIGMAS if signal.name == "loss" else SIGMAS


class Baseline:
    """Per column, a level, its noise, and its largest excursions. Row 0 of a pair is upwards and row 1 downwards."""

    ARRAYS = (
        *("count", "level", "variance", "excursion", "best", "previous", "before", "when"),
        *("near_limit", "beyond", "past_limit", "depth", "unsteady"),
    )

    def __init__(self, columns: Columns) -> None:
        width, self._of = len(columns.signals), columns.of
        self.count, self.level, self.variance = np.zeros((3, width))
        self.excursion = np.zeros((2, width))
        self.best = np.full(width, np.nan)  # the run's lowest value, or its highest where low is bad
        self.previous = np.full((LASTING - 1, width), np.nan)  # the last values, oldest first
        self.before = np.full((LASTING - 1, 2, width), np.nan)  # the level and the variance that each of them met
        self.when = np.full((LASTING - 1, width), np.nan)  # their steps
        self.near_limit = np.zeros(width)  # how many of the latest steps in a row came near a limit
        self.beyond = np.zeros(width, bool)  # the last value was a sudden change
        self.past_limit = np.zeros(width, bool)  # `Signal.limit` was passed, and the signal has not come back
        self.depth = np.full(width, np.nan)  # how many blocks ran before this one, the last time
        self.unsteady = np.zeros(width)  # the step until which only gross changes count, since that depth has changed

        self.least, self._least_lasting = columns.least("least_change"), columns.least("least_lasting")
        self._least_lasting[1, self._of["loss"]] = _LOSS_FALL
        self._least_lasting_either = self._least_lasting.min(0) * _ROUNDING
        self._least_known: tuple[bytes | None, Array] = None, self.least
        self._least_at_limit = np.nan_to_num(self.least.min(0), posinf=0)
        self._sigmas = columns.each(_sigmas)
        linear = columns.each(lambda signal: signal.scale == "linear")
        self._gross = np.where(linear, GROSS_LINEAR * self.least, np.maximum(self.least, GROSS))
        # Tokens with huge states are healthy if they recur, and the first steps are needed to meet them.
        largest = columns.each(lambda signal: signal.name in names(LARGEST))
        self._gross_early = np.where(largest, np.inf, np.maximum(self._gross, 2 * self.least))
        self._columns, self._sign = columns, columns.sign
        self._per_step = columns.layer < 0

    def move(self, step: int, depth: Array) -> None:
        """Note each column's depth. After a skipped or repeated block, a healthy state may be of another size."""
        if depth.tobytes() == self.depth.tobytes():  # as on nearly every step
            return
        changed = np.abs(depth - self.depth) > 0
        self.unsteady[changed | (self._per_step & changed.any())] = step + _UNSTEADY_STEPS
        self.depth = np.where(np.isnan(depth), self.depth, depth)

    def forget(self, columns: Array) -> None:
        """Let the next values of some columns set their level and noise."""
        self.count[columns], self.beyond[columns] = 0, False

    def settled(self, step: int) -> Array:
        """Return which columns are known well enough for more than gross changes."""
        settled: Array = (self.count >= ARMED_AFTER) & (self.unsteady <= step)
        return settled

    def limits(self, step: int, *, armed: bool) -> Array:
        """Return ``[2, columns]``: how far above and below its level a value may lie."""
        least = self._least_now(step, armed=armed)
        limits: Array = np.maximum(np.maximum(self._sigmas * np.sqrt(self.variance), MARGIN * self.excursion), least)
        # A first token may be as large as the others' largest, since any of them can come first.
        first, largest = self._of["first_norm"], self._of["norm_max"]
        if self._columns.layers:
            limits[0, first] = np.maximum(limits[0, first], (self.level + least[0])[largest] - self.level[first])
        return limits

    def _least_now(self, step: int, *, armed: bool) -> Array:
        """Return the smallest limits. Once the first steps are over, they change only with a young column's count."""
        state = np.minimum(self.count, ARMED_AFTER).tobytes() if armed and self.unsteady.max() <= step else None
        if state is None or state != self._least_known[0]:
            least = np.where(self.unsteady > step, _UNSTEADY_GROSS * self._gross, self.least)
            # Weights grow fastest, relative to their size, in the first steps.
            early = self._gross_early * (1 + _EARLY_VALUES / np.maximum(self.count, 1))
            young = np.maximum(least, np.where(self.count > 0, early, np.inf))
            self._least_known = state, np.where(armed & (self.count >= ARMED_AFTER), least, young)
        return self._least_known[1]

    def may_be_lasting(self, row: Array, sensitivity: float) -> bool:
        """A quick test that comes before `lasting`: whether the latest value has moved far enough by itself."""
        return bool((np.abs(row - self.before[0, 0]) * sensitivity > self._least_lasting_either).any())

    def lasting(self, row: Array) -> tuple[Array, Array]:
        """Return the level from before the last `LASTING` values, and by how many limits all of them lie beyond it."""
        (level, variance), rows = self.before[0], np.concatenate([self.previous, row[None]])
        up, down = np.maximum(LASTING_SIGMAS * np.sqrt(variance), self._least_lasting)
        return level, np.maximum((rows.min(0) - level) / up, (level - rows.max(0)) / down)

    def passed_limit(self, row: Array, watched: Array) -> int | None:
        """Return the column that has just passed its `Signal.limit`. A signal must come well back to pass again."""
        columns = self._columns
        if not columns.has_limits:
            return None
        excess, least = columns.sign * (row - columns.limit), self._least_at_limit
        if not (excess > 0).any() and not self.past_limit.any():
            return None
        # A pretrained model may start beyond the limit, and be healthy there.
        past = (excess > 0) & (columns.sign * (row - self.best) > least) & watched
        new = past & ~self.past_limit
        for name in {columns.signals[column].name for column in np.flatnonzero(new)}:
            new[self._of[name]] &= not self.past_limit[self._of[name]].any()
        self.past_limit = past | (self.past_limit & ~(-excess > least))
        return int(np.where(new, excess, -1).argmax()) if new.any() else None

    def note(self, step: int, row: Array, limits: Array, scores: Array) -> None:
        """Take in every row, in which NaN is not measured. ``scores`` are its changes over their limits."""
        measured = ~np.isnan(row)
        before, middle = self.previous[-2:]
        # A trend has no excursion. One that alerted counts as just at the limit, so only one that recurs is learnt.
        into, out_of = middle - before, middle - row
        height = np.empty_like(limits)
        np.minimum(into, out_of, out=height[0])
        np.minimum(-into, -out_of, out=height[1])
        faded = self.excursion * (1 - measured / _EXCURSION_VALUES)
        self.excursion = np.fmax(faded, np.where(self.count > _SETTLING, np.minimum(height, limits), 0))
        self.near_limit = (self.near_limit + 1) * (scores > _NEAR)
        np.copyto(self.beyond, scores > 1, where=measured)
        self.best = self._sign * np.fmin(self._sign * self.best, self._sign * row)
        for latest, new in ((self.previous, row), (self.before, (self.level, self.variance)), (self.when, step)):
            np.copyto(latest[:-1], latest[1:], where=measured)
            np.copyto(latest[-1], new, where=measured)

    def follow(self, row: Array, limits: Array, *, at_once: bool) -> None:
        """Move level and noise towards a row. One odd row moves them little, unless ``at_once``."""
        measured = ~np.isnan(row)
        change = np.where(measured, row - self.level, 0.0)
        bounded, half = np.minimum(np.abs(change), limits), limits / 2
        self.count += measured
        share = measured / np.maximum(self.count, 1)
        step = change if at_once else np.minimum(np.maximum(change, -half), half)
        # A signal that is measured seldom may never get the steps that a slow level needs to catch up.
        pace = np.maximum(share, 1 / _LEVEL_VALUES)
        self.level += (np.where(self.beyond, 1, pace) if at_once else pace) * step
        # The first steps of training move fast, and are soon forgotten.
        weight = np.minimum(np.maximum(4 * share, measured / _NOISE_VALUES), 1)
        self.variance += weight * (np.where(self.count > 1, bounded**2, 0.0) - self.variance)
