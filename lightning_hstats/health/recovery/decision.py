"""Whether trouble calls for a rewind. Going back costs the steps that it undoes, so it must gain more."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import pairwise
from statistics import mean, median

from lightning_hstats.health.alerts.detector import Detector, Trouble
from lightning_hstats.health.alerts.diagnosis import LARGE_UPDATE
from lightning_hstats.health.alerts.incidents import LARGE
from lightning_hstats.health.alerts.loss_rise import step_noise
from lightning_hstats.health.alerts.recent import HISTORY
from lightning_hstats.health.signals.builtin import OF_TOKENS, names

_GOOD_VALUES, _PRESENT_VALUES = 16, 5  # losses that give the level of a snapshot, and the present one
_HURT_SIGMAS, _LEAST_HURT = 2.0, 0.02  # by which the loss must lie above the snapshot's: of its noise; of itself
_BACK_VALUES = 8  # batches in a row that show the earlier data to be back
_DIVERGED = 2  # times the snapshot's loss
_SHIFT_VALUES, _SHIFT_SIGMAS, _SHIFT_SHARE = 3, 4, 1 / 3  # an abrupt shift: on each side; of the noise; of the rise
_RISEN = 1.5  # a rate that has grown by this factor may be behind growing attention logits
_JUMPED, _NEAR_PEAK = 2, 1.1  # a schedule that restarts jumps by at least that, to at most this times its peak
_FAR_TOO_HIGH = 4  # times the last healthy rate
_IN_THE_MODEL = {"block", "weights", "rank", "attention", "router"}  # causes that may lie in its code or its device


class Action(Enum):
    WATCH = auto()  # train on, and keep the snapshot at hand
    TRY = auto()  # run one step on the snapshot, to see whether it does better on the present batches
    REWIND = auto()


@dataclass(frozen=True)
class Level:
    """How a run was doing when a snapshot was taken."""

    loss: float | None  # None if too few were known
    noise: float
    peak_rate: float

    @classmethod
    def of(cls, detector: Detector, last: float = math.inf) -> "Level":
        """Return the level of the steps up to ``last``, by default of the latest."""
        losses = detector.recent.latest("loss", _GOOD_VALUES, last=last)
        if len(losses) < 2:
            return cls(None, 0.0, detector.rules.peak_rate)
        return cls(median(losses), step_noise(losses), detector.rules.peak_rate)


class Situation:
    """Finite trouble, against the snapshot from before it.

    Args:
        good_step: The last step that is known to have been healthy with that snapshot.
    """

    def __init__(self, detector: Detector, trouble: Trouble, good: Level, good_step: int) -> None:
        if good.loss is None:  # the snapshot is of the run's start
            good = replace(Level.of(detector, trouble.onset - 1), peak_rate=good.peak_rate)
        self._recent, self._trouble, self._good = detector.recent, trouble, good
        self._is_warming_up = detector.rules.is_warming_up
        self.causes = {alert.cause for alert in trouble.alerts}
        losses = self._recent.latest("loss", _PRESENT_VALUES, first=trouble.onset)
        self.loss = median(losses) if losses else None
        self.rate = next(iter(self._recent.latest("learning_rate", 1)), None)
        self.healthy_rate = self._last_healthy_rate(good_step)
        self._rate_growth = self.rate / self.healthy_rate if self.rate and self.healthy_rate else 1.0

    def action(self, *, came_straight_back: bool, tried_at: int | None) -> Action:
        """Return what to do.

        Args:
            came_straight_back: The trouble began with the first step after a rewind, so the weights may be innocent.
            tried_at: The step of the latest trial in this trouble, in which the snapshot did no better.
        """
        if not came_straight_back and self._bad_data_left_damage():
            return Action.REWIND
        if self._trouble.has_passed:
            return Action.WATCH
        if self._is_schedule_restart():
            return Action.REWIND if self.has_diverged else Action.WATCH
        if self._rate_is_far_too_high():
            return Action.REWIND
        if self.loss is None:  # the loop gives none, so nothing speaks against the alert
            return Action.WATCH if came_straight_back or "data" in self.causes else Action.REWIND
        if "weights" in self.causes and not came_straight_back and (self._trouble.size > LARGE or self.is_hurt):
            return Action.REWIND
        if self.is_hurt and (tried_at is None or self._has_shifted(tried_at)):
            return Action.TRY
        return Action.WATCH

    def lower_rate(self, lr_factor: float) -> float | None:
        """Return the rate that a rewind is to hold the run to, if the rate is to blame."""
        drives_attention = "attention" in self.causes and self._rate_growth >= _RISEN
        if not self.rate or self._is_schedule_restart() or not ("learning_rate" in self.causes or drives_attention):
            return None
        return min(self.healthy_rate or self.rate, self.rate * lr_factor)

    @property
    def is_hurt(self) -> bool:
        """Whether the loss is clearly worse than that of the snapshot."""
        good = self._good
        if self.loss is None or good.loss is None:
            return False
        return self.loss - good.loss > max(_HURT_SIGMAS * good.noise, _LEAST_HURT * abs(good.loss))

    @property
    def has_diverged(self) -> bool:
        return self.is_hurt and (self.loss or 0) > _DIVERGED * abs(self._good.loss or 0)

    @property
    def may_be_data(self) -> bool:
        """Whether other data is what explains a snapshot that does no better."""
        return "data" in self.causes or not self.causes & _IN_THE_MODEL

    def snapshot_does_better(self, trial_loss: float | None) -> bool:
        """Whether the loss of a trial is nearer to the snapshot's earlier one than to the present one."""
        if trial_loss is None or self.loss is None or self._good.loss is None or not math.isfinite(trial_loss):
            return False
        return trial_loss < (self.loss + self._good.loss) / 2

    def _is_schedule_restart(self) -> bool:
        """The rate has jumped, but only to where it has been healthy before."""
        has_jumped = "learning_rate" in self.causes and self._rate_growth >= _JUMPED and not self._is_warming_up
        return has_jumped and (self.rate or 0) <= _NEAR_PEAK * self._good.peak_rate

    def _rate_is_far_too_high(self) -> bool:
        """Whether it will do harm, even if the loss shows none yet. Any warm-up multiplies the rate many times."""
        if self._rate_growth < _FAR_TOO_HIGH:
            return False
        if "attention" in self.causes:
            return self._has_large_updates()
        return "learning_rate" in self.causes and not self._is_warming_up

    def _has_large_updates(self) -> bool:
        updates = self._recent.latest("update_ratio", _PRESENT_VALUES)
        return bool(updates) and median(updates) >= LARGE_UPDATE

    def _last_healthy_rate(self, good_step: int) -> float | None:
        for before, after in pairwise(self._recent.latest("learning_rate", HISTORY, first=good_step)):
            if after >= _JUMPED * before > 0:
                return before
        if self._is_warming_up and self._has_large_updates():
            # A warm-up may pass the rates that the model can bear long before an alert.
            steps, updates = self._recent.series("update_ratio")
            small = steps[(updates < LARGE_UPDATE) & (steps <= good_step)]
            good_step = small[-1] if len(small) else good_step
        rates = self._recent.latest("learning_rate", HISTORY, last=good_step)
        if not rates:
            return self._good.peak_rate
        # A climb does its harm late, so of a rate that was already climbing, only what was reached before is proven.
        start = len(rates) - 1
        while start > 0 and rates[start - 1] < rates[start]:
            start -= 1
        return min(rates[-1], max(rates[: start + 1])) if start > 0 else rates[-1]

    def _bad_data_left_damage(self) -> bool:
        """Whether the batches hold the earlier kind of tokens again, and the loss on them is higher than it was."""
        evidence = [
            each for alert in self._trouble.alerts for each in alert.evidence if each.signal in names(OF_TOKENS)
        ]
        if not evidence or evidence[0].before is None or evidence[0].after is None:
            return False
        steps, values = self._recent.series(evidence[0].signal)
        other = steps[abs(values - evidence[0].after) < abs(values - evidence[0].before)]
        before = self._recent.latest("loss", _GOOD_VALUES, last=self._trouble.onset - 1)
        after = self._recent.latest("loss", _GOOD_VALUES, first=other.max(initial=self._trouble.onset) + 1)
        if min(len(before), len(after)) < _BACK_VALUES:
            return False
        error = step_noise(before) * math.sqrt(1 / len(before) + 1 / len(after))
        return mean(after) - mean(before) > max(_HURT_SIGMAS * error, _LEAST_HURT * abs(mean(before)))

    def _has_shifted(self, since: int) -> bool:
        """Whether the loss has changed abruptly, as when a stretch of other data ends."""
        losses = self._recent.latest("loss", HISTORY, first=since - _SHIFT_VALUES)
        rise = max(losses, default=0) - (self._good.loss or 0)
        least = max(_SHIFT_SIGMAS * self._good.noise, _SHIFT_SHARE * rise)
        for at in range(_SHIFT_VALUES, len(losses) - _SHIFT_VALUES + 1):
            if abs(median(losses[at : at + _SHIFT_VALUES]) - median(losses[at - _SHIFT_VALUES : at])) > least:
                return True
        return False
