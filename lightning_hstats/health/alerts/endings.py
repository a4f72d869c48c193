"""Follows an alert until it is known how it ended: whether what moved has come back."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np

from lightning_hstats.health.alerts.case import LEVEL_STEPS, Case
from lightning_hstats.health.alerts.diagnosis import Diagnosis
from lightning_hstats.health.alerts.incidents import OVER_AFTER, PERSISTS_AFTER
from lightning_hstats.health.alerts.judge import JudgedStep
from lightning_hstats.health.alerts.loss_rise import step_noise
from lightning_hstats.health.signals.builtin import LOSS, OF_TOKENS, names
from lightning_hstats.records.alerts import Ending, Evidence
from lightning_hstats.records.base import Array

_LASTS_AFTER = 25  # steps without coming back
_FOLLOWED_STEPS = 1000  # in which what has lasted may still pass
_OVER_AT_THE_END = 5  # usual steps that must do where the run ends
_LOSS_SIGMAS, _MEDIAN_SIGMAS = 4, 1  # up to which one loss is at its earlier level, and the median of several
_LEAST_LOSS_RISE = math.log(1.025)
_SMOOTHING = 4  # values
_LEFT_CHANGED = ("norm", "weight_norm")  # where a passing cause may leave its mark
# Causes whose first evidence is a state that stays as it is, though its effect may come and go.
_STATE_CAUSES = ("weights", "learning_rate", "attention", "router", "data")


@dataclass
class Departure:
    """A signal that has left its level. It is away while it is beyond ``bound``, or not finite."""

    signal: str
    layer: int | None  # a column of `Signals.per_layer`
    bound: float
    upward: bool
    is_away: bool = True  # at its latest value
    was_back: bool = False  # at any value
    share_away: float = 1.0  # of its latest few values

    @classmethod
    def of(cls, case: Case, change: Evidence) -> "Departure":
        """A signal is back once it has come half of the way, and to within its least change."""
        if change.before is None or change.after is None:
            return cls(change.signal, change.layer, math.inf, upward=True)
        signal = case.declaration(change.signal)
        before, after = signal.scaled(np.array([change.before, change.after]))
        distance = min(abs(after - before) / 2, signal.distance(signal.least_change))
        upward = bool(after > before)
        return cls(
            change.signal, change.layer, signal.unscaled(before + distance if upward else before - distance), upward
        )

    def lies_away(self, value: float) -> bool:
        return value == math.inf or (value > self.bound if self.upward else value < self.bound)

    def add(self, values: Mapping[str, Array], index: int) -> None:
        """Take in the row ``index`` of some `Signals.by_name`."""
        row = values[self.signal][index] if self.signal in values else ()
        column = self.layer or 0
        if column < len(row) and not math.isnan(row[column]):
            self.is_away = self.lies_away(float(row[column]))
            self.was_back |= not self.is_away
            self.share_away += (self.is_away - self.share_away) / _SMOOTHING


@dataclass
class Follower:
    """Follows one alert.

    An incident that does not persist has passed when its signal has been back, and its steps are usual. In one that
    persists, the baselines move to the new level, so its signal and the loss must stay at their levels from before.
    Either way, what caused it must be back too.
    """

    onset: int
    raised_at: int
    kind: str
    causes: list[Departure]
    effects: list[Departure]  # the first is the alert's own signal
    usual_loss: float = math.inf  # up to which the median of several losses is at its earlier level
    losses: list[float] = field(default_factory=list)  # the latest since `back_since`
    persists: bool = False
    back_since: int | None = None  # the step from which all has been as before
    ended: str | None = None  # as last told

    @classmethod
    def of(cls, case: Case, diagnosis: Diagnosis) -> "Follower":
        anomaly, lead = case.anomaly, diagnosis.evidence[0]
        causes, effects = [], [Departure.of(case, case.own_evidence())]
        if anomaly.kind == "resume" or (
            diagnosis.cause in _STATE_CAUSES and lead.signal not in (anomaly.signal, "loss") and lead.before
        ):
            causes = [Departure.of(case, lead)]
        losses = LOSS.scaled(case.series("loss", case.onset - LEVEL_STEPS, case.onset - 1).values).ravel().tolist()
        usual_loss = math.inf
        if len(losses) > 1:
            level, noise = median(losses), step_noise(losses)
            bound = LOSS.unscaled(level + max(_LOSS_SIGMAS * noise, _LEAST_LOSS_RISE))
            effects.append(Departure("loss", None, bound, upward=True))
            usual_loss = LOSS.unscaled(level + max(_MEDIAN_SIGMAS * noise, _LEAST_LOSS_RISE))
        for name in _LEFT_CHANGED:
            effects += [Departure.of(case, change) for change in _lasting_growth(case, name)]
        return cls(anomaly.step, anomaly.raised_at, anomaly.kind, causes, effects, usual_loss)

    @classmethod
    def restored(cls, state: dict[str, Any]) -> "Follower":
        """Undo `dataclasses.asdict`."""
        departures: dict[str, Any] = {
            name: [Departure(**each) for each in state[name]] for name in ("causes", "effects")
        }
        return cls(**state | departures)

    @property
    def has_token_evidence(self) -> bool:
        return any(each.signal in names(OF_TOKENS) for each in self.causes)

    def add(self, judged: JudgedStep, values: Mapping[str, Array], index: int) -> None:
        """Take in a step, whose signals are the row ``index`` of some `Signals.by_name`."""
        self.persists |= judged.persists
        for departure in (*self.causes, *self.effects):
            departure.add(values, index)
        if self.persists:
            is_away = any(each.is_away for each in (*self.causes, *self.effects))
        else:
            is_away = judged.is_unusual or not self.effects[0].was_back or any(each.is_away for each in self.causes)
        if is_away or judged.step == self.raised_at:
            self.back_since, self.losses = None, []
            return
        if self.back_since is None:
            self.back_since = judged.step
        loss = float(values["loss"][index, 0])
        if math.isfinite(loss):
            self.losses = [*self.losses, loss][-OVER_AFTER:]
        if self._has_high_loss and len(self.losses) == OVER_AFTER:
            self.back_since = judged.step - OVER_AFTER + 2  # it may be back from the second of these steps on

    @property
    def _has_high_loss(self) -> bool:
        return self.persists and bool(self.losses) and median(self.losses) > self.usual_loss

    def ending(self, step: int, *, run_ends: bool = False) -> Ending | None:
        """Return how the alert has ended, if there is news of that after ``step``."""
        if self.back_since is not None and not self._has_high_loss:
            if step - self.back_since + 1 < (_OVER_AT_THE_END if run_ends else OVER_AFTER):
                return None
            return self.end("passed", step, self.back_since)
        if run_ends:
            is_sure = self.persists or self.kind == "non_finite" or bool(self.causes)
            is_known = step - self.onset >= (1 if is_sure else PERSISTS_AFTER)
        else:
            is_known = step - self.raised_at >= _LASTS_AFTER
        other_tokens = self.has_token_evidence and self.causes[0].share_away > 0.5
        ended = "data" if other_tokens else "lasted"
        is_last_word = ended == "lasted" and (run_ends or self.is_over(step))
        if is_known and (ended != self.ended or is_last_word):
            return self.end(ended, step, step + 1)
        return None

    def end(self, ended: str, step: int, until: int) -> Ending:
        """Note at ``step`` how the alert has ended, counting its steps up to the one before ``until``."""
        self.ended = ended
        return Ending(
            step=step,
            onset=self.onset,
            raised_at=self.raised_at,
            kind=self.kind,
            ended=ended,
            ended_after=until - self.onset,
        )

    def is_over(self, step: int) -> bool:
        """Whether it need not be followed past ``step``."""
        return self.ended == "passed" or step - self.raised_at >= _FOLLOWED_STEPS


def _lasting_growth(case: Case, name: str) -> list[Evidence]:
    """Return the largest growth of a signal from before the onset to its latest value, if that is a clear change."""
    usual, later = case.usual(name, case.onset), case.series(name, case.onset).values
    if usual is None or not len(later):
        return []
    with np.errstate(all="ignore"):
        factors = later[-1] / usual
    if not (factors > (case.declaration(name).least_change or math.inf)).any():
        return []
    return [case.evidence(name, usual, later[-1], factors)]
