"""`Detector`: takes each step's signals, and gives alerts, and later how they ended.

signals → `Judge` → anomaly → a wait of a few steps → diagnosis and wording → alert → `Follower` → ending
"""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from lightning_hstats.health.alerts.case import Case
from lightning_hstats.health.alerts.diagnosis import diagnose
from lightning_hstats.health.alerts.endings import Departure, Follower
from lightning_hstats.health.alerts.incidents import Anomaly
from lightning_hstats.health.alerts.judge import Judge, JudgedStep
from lightning_hstats.health.alerts.recent import HISTORY, Recent
from lightning_hstats.health.alerts.wording import alert_of
from lightning_hstats.records.alerts import Alert, Ending, Evidence, Incident, Signals

WAIT = 5  # steps after an anomaly that its alert takes into account; the weights are measured within them
_BEFORE_ONSET = 300  # steps that a diagnosis looks at
_DRAWN_BEFORE = 60  # steps that an alert's figure shows
_MOST_ALERTS = 20  # that are remembered of one trouble


@dataclass(frozen=True)
class Place:
    """Where an anomaly came from, which the signals do not tell."""

    fields: dict[str, Any] = field(default_factory=dict)  # of `Alert`
    lone_rank: int | None = None  # the rank that moved while the others did not


@dataclass(frozen=True)
class Persisted:
    """The incident of the latest alert has not passed by itself."""


@dataclass(frozen=True)
class Trouble:
    """Values that are not finite, or an incident that has persisted. It is the same on all ranks."""

    onset: int
    alerts: tuple[Alert, ...]  # raised since the onset, oldest first
    size: float  # of the largest change, as in `Anomaly.size`
    has_passed: bool  # all those alerts have

    @property
    def is_non_finite(self) -> bool:
        return any(alert.kind == "non_finite" for alert in self.alerts)


News = Incident | Persisted | Ending


@dataclass
class _Pending:
    """An anomaly whose alert waits for the next steps."""

    anomaly: Anomaly
    place: Place
    due: int
    steps: list[JudgedStep] = field(default_factory=list)  # since it was raised


class Detector:
    """What it says depends on the steps alone, and not on how they are cut into windows or on the rank.

    Give each window to `judge`, find out where the anomalies came from if you can, and then call `conclude`.

    Args:
        sensitivity: Divides all limits on changes.
        ignore: Kinds and signals that raise no alert.
        urgent: Kinds whose alerts do not wait, beside "non_finite".
    """

    def __init__(self, sensitivity: float = 1.0, ignore: Collection[str] = (), urgent: Collection[str] = ()) -> None:
        self.rules = Judge(sensitivity, ignore, always=urgent)
        self.recent = Recent()
        self.step: int | None = None  #: the latest that was judged
        self.is_finite = True  #: that step was
        self.trial_loss: float | None = None  #: of a step that ran on earlier weights, among those last judged
        self.latest_alert: Alert | None = None  #: of the open incident
        self._finished_at: int | None = None
        self._new_probe_at: int | None = None  # the first step of a resume that has another probe
        self._urgent = {"non_finite", *urgent}
        self._window: Signals | None = None
        self._judged: list[JudgedStep] = []
        self._pending: list[_Pending] = []
        self._followers: list[Follower] = []
        # Since the run was last healthy, or was taken to be:
        self._suspect_since: int | None = None
        self._alerts: list[Alert] = []
        self._passed: set[Any] = set()  # their keys
        self._size = 0.0
        self._is_trouble = False
        self._owes_persisted = False  # the latest alert was not yet said to persist

    # Judging.

    def judge(self, signals: Signals) -> list[Anomaly]:
        """Take in the steps that follow those already judged, and return the anomalies that will become alerts."""
        is_trial = signals.per_step.get("trial", np.zeros(len(signals.steps))) == 1
        self.trial_loss = None
        if is_trial.any():  # it says nothing about the weights that training goes on with
            self.trial_loss = float(signals.per_step["loss"][is_trial][-1])
            signals = signals.part(~is_trial)
        self._window, self._judged = signals, []
        if np.any(signals.per_step.get("new_probe", np.zeros(0)) == 1):
            self._new_probe_at = int(signals.steps[0])
            self._forget_probe(signals)
        if len(signals.steps):
            self.recent.add(signals)
            self._judged = self.rules.judge(signals)
        return [anomaly for judged in self._judged for anomaly in judged.raised]

    def _forget_probe(self, signals: Signals) -> None:
        on_probe = [signal.name for signal in signals.declared if signal.on_probe]
        self.recent.forget(on_probe)
        self.rules.forget(on_probe)

    def conclude(
        self, places: Mapping[tuple[int, str], Place] | None = None, *, holds_trouble: bool = False
    ) -> list[News]:
        """Return the news of the steps last judged, in order.

        Args:
            places: By `Anomaly.key`.
            holds_trouble: Whether `trouble` outlasts its incident, until `accept` or `go_back` is called.
        """
        news: list[News] = []
        steps, self._judged = self._judged, []
        values = self._window.by_name() if self._window else {}
        for index, judged in enumerate(steps):
            self.step, self.is_finite = judged.step, judged.is_finite
            for anomaly in judged.raised:
                self._add(anomaly, (places or {}).get(anomaly.key, Place()))
            for pending in self._pending:
                pending.steps.append(judged)
            for follower in self._followers:
                follower.add(judged, values, index)
            if any(pending.due <= judged.step for pending in self._pending):
                news += self._release(judged.step, everything=any(each.kind in self._urgent for each in judged.raised))
            news += self._follow_incident(judged, holds_trouble=holds_trouble)
            news += self._endings(judged.step)
        return news

    def finish(self) -> list[News]:
        """At the end of a run, return the alerts that still wait, and what is known of how each has ended."""
        if self.step is None or self.step == self._finished_at:
            return []
        self._finished_at = self.step
        news: list[News] = [*self._release(self.step, everything=True)]
        if self.rules.incidents.is_open and self.rules.incidents.persists:
            news += self._persisted()
        return news + self._endings(self.step, run_ends=True)

    @property
    def due(self) -> int | None:
        """The step after which the next alert that waits can be told."""
        return min((pending.due for pending in self._pending), default=None)

    def _add(self, anomaly: Anomaly, place: Place) -> None:
        wait = 0 if anomaly.kind in self._urgent or anomaly.kind == "resume" else WAIT
        self._pending.append(_Pending(anomaly, place, anomaly.raised_at + wait))
        if anomaly.signal != "data_position":  # which harms no weights
            self._suspect_since = (
                anomaly.step if self._suspect_since is None else min(self._suspect_since, anomaly.step)
            )
            self._size = max(self._size, anomaly.size)

    def _release(self, step: int, *, everything: bool) -> list[Incident]:
        """Word the alerts that are due. An urgent one takes those before it along, so that they stay in order."""
        due = [pending for pending in self._pending if everything or pending.due <= step]
        self._pending = [pending for pending in self._pending if not everything and pending.due > step]
        return [self._word(pending, step) for pending in due]

    def _word(self, pending: _Pending, step: int) -> Incident:
        anomaly = pending.anomaly
        first = max(anomaly.step - _BEFORE_ONSET, anomaly.raised_at - HISTORY)
        case = Case(anomaly, self.recent.without_gap(first, step), pending.place.lone_rank)
        following = next((each for each in pending.steps if each.step == anomaly.raised_at + 1), None)
        if following is not None and not anomaly.lasts and len(case.afterwards()):
            is_still_away = Departure.of(case, case.own_evidence()).lies_away(case.afterwards()[0])
            case.anomaly = replace(anomaly, lasts=following.is_unusual or bool(is_still_away))
        diagnosis = diagnose(case)
        alert = replace(alert_of(case, diagnosis), **pending.place.fields)

        follower, values = Follower.of(case, diagnosis), case.signals.by_name()
        for judged in pending.steps:
            follower.add(judged, values, int(np.searchsorted(case.signals.steps, judged.step)))
        self._followers.append(follower)
        if anomaly.signal != "data_position":
            self._alerts = [*self._alerts[-_MOST_ALERTS:], alert]
            self._owes_persisted = True
        if anomaly.kind != "resume":
            self.latest_alert = alert
        self._is_trouble |= anomaly.kind == "non_finite"
        drawn = self.recent.between(max(anomaly.step - _DRAWN_BEFORE, first), step)
        return Incident(step=step, alert=alert, signals=drawn)

    def _follow_incident(self, judged: JudgedStep, *, holds_trouble: bool) -> list[News]:
        if self._pending:
            return []
        if judged.persists:
            return self._persisted()
        if not judged.in_incident and not (self._is_trouble and holds_trouble):
            self.accept()
        return []

    def _persisted(self) -> list[News]:
        if not self._owes_persisted:
            return []
        self._owes_persisted, self._is_trouble = False, True
        return [Persisted()]

    def _endings(self, step: int, *, run_ends: bool = False) -> list[News]:
        endings = [follower.ending(step, run_ends=run_ends) for follower in self._followers]
        passed = {(each.raised_at, each.kind) for each in self._followers if each.ended == "passed"}
        self._passed |= passed & {alert.key for alert in self._alerts}
        self._followers = [follower for follower in self._followers if not follower.is_over(step)]
        return [ending for ending in endings if ending is not None]

    # For recovery.

    @property
    def trouble(self) -> Trouble | None:
        """What may call for a rewind, until `go_back` or `accept` is called."""
        if not self._is_trouble or self._suspect_since is None or not self._alerts:
            return None
        has_passed = all(alert.key in self._passed for alert in self._alerts)
        return Trouble(self._suspect_since, tuple(self._alerts), self._size, has_passed)

    @property
    def healthy_until(self) -> int:
        """The steps before this one were judged, and nothing about them is in doubt."""
        if self._suspect_since is not None:
            return self._suspect_since
        return 0 if self.step is None else self.step + 1

    def amend(self, alert: Alert) -> None:
        """Take note of an alert as it was told, with its files."""
        self._alerts = [alert if each.key == alert.key else each for each in self._alerts]

    def accept(self) -> None:
        """Take the run as it is now for healthy."""
        self._suspect_since = min((pending.anomaly.step for pending in self._pending), default=None)
        self._alerts, self._passed, self._size = [], set(), 0.0
        self._is_trouble = self._owes_persisted = False

    def blame_data(self, onset: int) -> list[Ending]:
        """End the alerts from ``onset`` on as a change of data, which recovery has shown them to be."""
        step = self.step or 0
        followers = [each for each in self._followers if each.raised_at >= onset and each.ended != "data"]
        # Where the tokens show it, they will also show if the earlier data comes back.
        self._followers = [each for each in self._followers if each not in followers or each.has_token_evidence]
        return [follower.end("data", step, step + 1) for follower in followers]

    def baselines(self) -> dict[str, Any]:
        """Return what `go_back` needs to judge as after the latest judged step."""
        return {"judge": self.rules.state_dict(), "recent": self.recent.state_dict()}

    def release_pending(self) -> list[Incident]:
        """Return the alerts that still wait, since the steps that they wait for will not come."""
        return [] if self.step is None else self._release(self.step, everything=True)

    def go_back(self, baselines: dict[str, Any], onset: int, step: int) -> None:
        """Take up earlier `baselines` at ``step``. The alerts from ``onset`` on are undone."""
        self.rules.go_back(baselines["judge"], step)
        self.recent.load_state_dict(baselines["recent"])
        last_judged = baselines["judge"]["course"]["step"] or 0
        if self._window is not None and self._new_probe_at is not None and last_judged < self._new_probe_at:
            self._forget_probe(self._window)
        self.recent.rewound_at, self.step, self.is_finite = step, step - 1, True
        self._followers = [follower for follower in self._followers if follower.raised_at < onset]
        self._pending, self.latest_alert = [], None
        self.accept()

    # Checkpoints.

    def state_dict(self) -> dict[str, Any]:
        """Return the state as plain containers and one array. Of token ids it holds only the judge's "loud"."""
        pending = [asdict(each) for each in self._pending]
        for each in pending:
            for name in ("text", "token_id"):
                each["place"]["fields"].pop(name, None)
        alert = self.latest_alert if self.rules.incidents.is_open else None
        return self.baselines() | {
            "pending": pending,
            "followed": [asdict(follower) for follower in self._followers],
            "suspect_since": self._suspect_since,
            "alert": asdict(replace(alert, text=None, token_id=None)) if alert else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Undo `state_dict`."""
        self.rules.load_state_dict(state["judge"])
        self.recent.load_state_dict(state["recent"])
        self.step = self.rules.step
        self._pending = [_restored(each) for each in state["pending"]]
        self._followers = [Follower.restored(each) for each in state["followed"]]
        self._suspect_since = state["suspect_since"]
        if state["alert"]:
            self.latest_alert = Alert(**_with_evidence(state["alert"]))
            self._alerts = [self.latest_alert] if self._suspect_since is not None else []
            self._owes_persisted = bool(self._alerts)


def _restored(state: dict[str, Any]) -> _Pending:
    steps = [JudgedStep(**each | {"raised": ()}) for each in state["steps"]]
    return _Pending(Anomaly(**_with_evidence(state["anomaly"])), Place(**state["place"]), state["due"], steps)


def _with_evidence(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"evidence": tuple(Evidence(**each) for each in fields["evidence"])}
