"""`SpikeAlerts`: judges every step, and says when and where something went wrong, and what likely caused it."""

import math
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_hstats.errors import SetupError, choices, warn
from lightning_hstats.health.alerts import migration
from lightning_hstats.health.alerts.detector import Detector, News, Place
from lightning_hstats.health.alerts.incidents import Anomaly
from lightning_hstats.health.alerts.judge import KINDS
from lightning_hstats.health.alerts.replay import replay
from lightning_hstats.health.alerts.resume import RESUME_SIGNALS
from lightning_hstats.health.alerts.tables import from_table
from lightning_hstats.health.recovery.checkpoints import last_before
from lightning_hstats.health.signals import culprit
from lightning_hstats.health.signals.culprit import Change, Culprit
from lightning_hstats.monitors.base import Context
from lightning_hstats.monitors.signal_log import SignalLog
from lightning_hstats.outputs.console import insist
from lightning_hstats.outputs.notifier import Notifier
from lightning_hstats.records.alerts import (
    ARMED_AT,
    Alert,
    Ending,
    Incident,
    Signals,
    describe,
    ending_in_words,
    headline,
)
from lightning_hstats.records.base import Record
from lightning_hstats.records.reading import History

AlertKey = tuple[int, str]
_NEAR_MISS = 0.88  # how like a kind a name in `ignore` must be to count as a misspelling of it
PERSISTENT = "persistent"


class OpenIncident(NamedTuple):
    """An incident that has not ended. It is the same on all ranks."""

    onset: int  # its first unusual step
    alert: Alert | None  # the latest that it raised, without its files; None while that waits for the next steps
    persists: bool  # it has not passed by itself


class SpikeAlerts(SignalLog):
    """Judges each block's norms and jumps, the loss, the gradient norm and the signals of other monitors on every step.

    Args:
        every_n_steps: How often the host judges the steps recorded since; at most 10,000.
        on_alert: Called on rank 0 with each `Alert`.
        sensitivity: Divides all limits on changes, so 2 alerts on changes half as large.
        ignore: Kinds and signals that raise no alert.
        stop_on: The kinds that end training: "spike", "drop", "drift", "non_finite", "resume".
        notify: Apprise URLs. "env:NAME" stands for the URL in that environment variable.
        notify_on: The kinds that are sent at once, and "persistent" for any incident that does not pass by itself.

    >>> losses = [3.0] * 200 + [3.3] * 50
    >>> [(alert.step, alert.signal) for alert in SpikeAlerts().replay({"step": range(250), "loss": losses})]
    [(200, 'loss')]
    """

    def __init__(
        self,
        *,
        every_n_steps: int = 25,
        on_alert: Callable[[Alert], Any] | None = None,
        sensitivity: float = 1.0,
        ignore: str | Sequence[str] = (),
        stop_on: str | Sequence[str] | None = None,
        notify: str | Sequence[str] | None = None,
        notify_on: str | Sequence[str] = ("non_finite", PERSISTENT),
    ) -> None:
        super().__init__(every_n_steps=every_n_steps)
        if on_alert is not None and not callable(on_alert):
            raise SetupError(f"`on_alert` must be a function that takes an Alert, but is {on_alert!r:.60}.")
        if isinstance(sensitivity, bool) or not isinstance(sensitivity, int | float) or not 0 < sensitivity < math.inf:
            raise SetupError(f"`sensitivity` must be a number above 0, but is {sensitivity!r:.60}.")
        self.on_alert, self.sensitivity = on_alert, float(sensitivity)
        self.ignore = choices("ignore", ignore, None)  # checked in full once the run's signals are known
        like_kinds = [each for each in self.ignore if get_close_matches(each.lower(), KINDS, cutoff=_NEAR_MISS)]
        choices("ignore", like_kinds, KINDS)
        self.stop_on = choices("stop_on", stop_on, KINDS)
        self.notify_on = choices("notify_on", notify_on, (*KINDS, PERSISTENT))
        if both := set(self.stop_on) & set(self.ignore):
            raise SetupError(f"{min(both)!r} is in both `stop_on` and `ignore`, so it would never stop the run.")
        self._notifier = Notifier(notify or ())

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"_notifier": self._notifier}
        state.pop("detector", None)  # it belongs to the run
        return state

    def replay(self, run: History | Mapping[str, Any] | Sequence[Mapping[str, Any]] | Any) -> list[Alert]:
        """Return the alerts that these settings would have raised on a finished run, and how they ended.

        They name no batch, token or checkpoint.

        Args:
            run: A run from `read_run`; or a table with ``step``, ``loss``, and optionally ``grad_norm`` and ``lr``, as
                a mapping, a DataFrame, or a list of rows such as ``trainer.state.log_history``. Rows may come in any
                order, and may hold only every n-th step; of a step's values the last counts. NaN, None and "" are
                missing values, except where the log ends in them while a loss was due, or a row of a list holds NaN.
        """
        if isinstance(run, History):
            return replay(self._new_detector(), run.signals, run.alerts, run.recovery_events)
        return replay(self._new_detector(), [from_table(run)])

    @property
    def last_healthy_step(self) -> int | None:
        """The latest judged step that came before any open incident; the same on all ranks.

        It may move back, since a lasting change or a drift is found some steps after its onset.
        """
        return self.detector.rules.incidents.last_healthy

    @property
    def incident(self) -> OpenIncident | None:
        """The incident that is open after the latest judged step, if there is one."""
        incidents = self.detector.rules.incidents
        if not incidents.is_open:
            return None
        return OpenIncident(incidents.onset, self.detector.latest_alert, incidents.persists)

    def send_test_message(self) -> None:
        """Send a message to each URL in `notify`, and wait. Raises `SetupError` if one is not delivered."""
        message = {"title": "HStats: test message", "body": f"Alerts from {socket.gethostname()} will arrive here."}
        if not self._notifier:
            raise SetupError("`notify` lists no URL.")
        if problem := self._notifier.problem(message):
            raise SetupError(problem)

    def start(self, context: Context) -> None:
        super().start(context)
        choices("ignore", self.ignore, (*KINDS, *RESUME_SIGNALS, *(signal.name for signal in self._declared)))
        context.may_stop |= bool(self.stop_on)
        context.teller.notifier = self._notifier
        self.detector = self._new_detector()
        self._count = 0
        self._latest: Signals | None = None  # judged, and not yet reported
        self._batches: dict[Any, list[dict[str, Any]]] = {}  # that are blamed by the alerts still to be told, by key
        self._held: list[str] | None = None  # the title and body that go out if the latest incident persists
        self._is_alone = False  # after an exception, each rank judges its own share

    def check(self) -> None:
        if self._notifier and self.context.ranks.rank == 0 and (problem := self._notifier.problem()):
            raise SetupError(problem)

    # Judging, which `recorder.judging` drives.

    def judge_steps(self) -> dict[AlertKey, Culprit]:
        """Judge the merged steps, and return this rank's candidate for the culprit of each anomaly."""
        signals, steps = self._signals(), {step.index: step for step in self._collected}
        self._latest, self._collected = None, []
        if signals is None:
            return {}
        ages = self.detector.rules.age + 1 + np.arange(len(signals.steps))
        self._latest = replace(signals, judged=np.where(ages >= ARMED_AT, 2, 1).astype(np.int8), ignored=self.ignore)
        candidates = {}
        for anomaly in self.detector.judge(signals):
            if anomaly.kind != "resume" and anomaly.raised_at in steps:  # at an earlier onset, little had moved
                with suppress(Exception):  # an alert without a place is still an alert
                    step, context = steps[anomaly.raised_at], self.context
                    if own := culprit.find(self._change(anomaly), step, context.ranks.rank, context.vocabulary):
                        candidates[anomaly.key] = own
        return candidates

    def raise_alerts(self, culprits: dict[AlertKey, Culprit]) -> list[Record]:
        """Tell what follows from `judge_steps`, with the culprits that the ranks have elected; return its records."""
        places = {key: self._place(blamed, is_drift=key[1] == "drift") for key, blamed in culprits.items()}
        if self.context.ranks.rank == 0:
            self._batches |= {key: culprits[key].batches for key in places if "batch_idx" in places[key].fields}
        return self.tell(self.detector.conclude(places))

    def tell(self, news: Iterable[News]) -> list[Record]:
        """Tell people of the detector's news, and return its records."""
        records: list[Record] = []
        for each in news:
            if isinstance(each, Incident):
                self._count += 1
                self.context.stop |= each.alert.kind in self.stop_on
                records.append(replace(each, alert=self._tell_alert(each.alert)))
            elif isinstance(each, Ending):
                self._tell_ending(each)
                records.append(each)
            elif PERSISTENT in self.notify_on:
                self._send_held(", and it persists")
        return records

    def report(self, step: int) -> Iterable[Record]:
        signals, self._latest = self._latest, None
        return [] if signals is None else [replace(signals, alerts=self._count)]

    def report_after_error(self, step: int) -> list[Record]:
        size, detector = self.context.ranks.size, self.detector
        self.flush()
        if size > 1:  # one rank's share is noisier than the baseline, and its gradient norm is only a part
            self.detector, self._is_alone = deepcopy(detector), True
            self.detector.rules.sensitivity /= math.sqrt(size)
        records = self.raise_alerts(self.judge_steps()) + self.tell(self.detector.finish())
        self.detector = detector
        for window in self._windows.values():
            window.reset()
        return [*records, *self.report(step)] if size == 1 else records

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | self.detector.state_dict()
        if state["recent"]:  # an array would not load with `weights_only=True`
            state["recent"]["table"] = torch.from_numpy(state["recent"]["table"])
        return state | {"version": migration.VERSION, "count": self._count, "held": self._held}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = migration.migrated(state)
        if state["version"] > migration.VERSION:
            warn("The checkpoint's alert baselines are from a newer release, so they start afresh.")
            return
        super().load_state_dict(state)
        if recent := state["recent"]:
            state = state | {"recent": recent | {"table": recent["table"].cpu().numpy()}}
        self.detector.load_state_dict(state)
        self._count, self._held = state["count"], state["held"]

    def _new_detector(self) -> Detector:
        return Detector(self.sensitivity, self.ignore, urgent=self.stop_on)

    def _change(self, anomaly: Anomaly) -> Change:
        signal = next(signal for signal in self._declared if signal.name == anomaly.signal)
        return Change(signal, anomaly.layer, anomaly.value, anomaly.baseline)

    def _place(self, blamed: Culprit, *, is_drift: bool) -> Place:
        """Return as much of a culprit's place as the signal can tell."""
        fields = blamed.place | {"rank": blamed.rank}
        if is_drift or not blamed.in_batch:  # no batch is to blame
            fields = {name: fields[name] for name in ("rank", "host")}
        if blamed.shared and self.context.ranks.size > 1:
            fields = {name: fields[name] for name in ("epoch", "batch_idx") if name in fields}
        return Place(fields, blamed.rank if blamed.alone else None)

    def _tell_alert(self, alert: Alert) -> Alert:
        """Return the alert as it was told, with its checkpoint and the path of its saved batch."""
        context, teller = self.context, self.context.teller
        if context.ranks.rank > 0:
            if self._is_alone:
                insist(f"HStats alert: {describe(self._with_checkpoint(alert))}")
            return alert
        batches = self._batches.pop(alert.key, [])
        alert = teller.with_saved_batches(self._with_checkpoint(alert), batches if alert.batch_idx is not None else [])
        self.detector.amend(alert)
        self._held = [f"{teller.title}: {headline(alert)}", teller.signed(describe(alert, text=False))]
        if alert.kind in self.notify_on:
            self._send_held("")
        teller.tell("alert", alert, self.on_alert)
        return alert

    def _tell_ending(self, ending: Ending) -> None:
        if self.context.ranks.rank == 0 and ending.ended == "passed":  # an alert reads as if it lasts
            words = ending_in_words(ending.ended, ending.ended_after)
            insist(f"{self.context.teller.title}: the alert of step {ending.onset} {words}.")

    def _send_held(self, addition: str) -> None:
        if self._held is not None:
            (title, body), self._held = self._held, None
            self.context.teller.notify(title + addition, body)

    def _with_checkpoint(self, alert: Alert) -> Alert:
        known = self.context.checkpoints
        checkpoint, summary = last_before(known, alert.step), alert.summary
        if alert.cause not in ("resume", "data") and (alert.step - 1, checkpoint) in known:
            summary += " The last checkpoint holds the weights that this step ran on, so an older one is safer."
        return replace(alert, checkpoint=checkpoint, summary=summary)
