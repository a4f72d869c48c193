"""`SpikeAlerts`: judges every step, and says when and where something went wrong, and what likely caused it."""

import math
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, replace
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np
from fsspec.core import url_to_fs

from lightning_hstats.errors import SetupError, warn
from lightning_hstats.health.alerts.curves import from_table
from lightning_hstats.health.alerts.diagnosis import HISTORY
from lightning_hstats.health.alerts.incidents import Finding, Incidents, Persists
from lightning_hstats.health.alerts.judge import KINDS, Judge
from lightning_hstats.health.alerts.migration import from_version_1
from lightning_hstats.health.alerts.recent import Recent
from lightning_hstats.health.alerts.resume import RESUME_SIGNALS
from lightning_hstats.health.alerts.wording import alert_of
from lightning_hstats.health.signals import culprit
from lightning_hstats.monitors.base import Context
from lightning_hstats.monitors.signal_log import SignalLog
from lightning_hstats.outputs.notifier import Notifier
from lightning_hstats.records.alerts import ARMED_AT, Alert, Evidence, Incident, Signals, describe, headline
from lightning_hstats.records.base import Record
from lightning_hstats.records.reading import History

STATE_VERSION = 2
PERSISTENT = "persistent"


class OpenIncident(NamedTuple):
    """An incident that has not ended. It is the same on all ranks."""

    onset: int  # its first unusual step
    alert: Alert | None  # the latest that it raised, without its files; None if it began under release 0.1.0
    persists: bool  # it has not passed by itself


class Trouble(NamedTuple):
    """A non-finite value, or an incident that has persisted. Its onset is the same on all ranks."""

    onset: int
    alert: Alert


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
        self.ignore = _choices("ignore", ignore, None)  # checked in full once the run's signals are known
        _choices("ignore", [each for each in self.ignore if get_close_matches(each.lower(), KINDS, cutoff=0.88)], KINDS)
        self.stop_on = _choices("stop_on", stop_on, KINDS)
        self.notify_on = _choices("notify_on", notify_on, (*KINDS, PERSISTENT))
        if both := set(self.stop_on) & set(self.ignore):
            raise SetupError(f"{min(both)!r} is in both `stop_on` and `ignore`, so it would never stop the run.")
        self._notifier = Notifier(notify or ())

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_notifier": self._notifier}

    def replay(self, run: History | Mapping[str, Any] | Any) -> list[Alert]:
        """Return the alerts that these settings would have raised on a finished run. They name no batch or token.

        Args:
            run: A run from `read_run`, or a mapping or DataFrame with the columns ``step``, ``loss``, and optionally
                ``grad_norm`` and ``lr``. It may hold only every n-th step. NaN and None are missing values.
        """
        stored = run.alerts if isinstance(run, History) else []
        judge, recent, alerts = self._new_judge(), Recent(), []
        for signals in run.signals if isinstance(run, History) else [from_table(run)]:
            recent.add(signals)
            for finding in judge.judge(signals):
                if isinstance(finding, Finding):
                    # Stored signals are merged over ranks, so only the run's own alerts know of a single rank.
                    ranks = [a.rank for a in stored if a.cause == "rank" and abs(a.step - finding.step) <= 4]
                    alerts.append(
                        alert_of(finding, recent.around(finding.step, finding.raised_at, HISTORY), *ranks[:1])
                    )
        return alerts

    @property
    def last_healthy_step(self) -> int | None:
        """The latest judged step that came before any open incident; the same on all ranks.

        It may move back, since a lasting change or a drift is found some steps after its onset.
        """
        return self.judge.incidents.last_healthy

    @property
    def incident(self) -> OpenIncident | None:
        """The incident that is open after the latest judged step, if there is one."""
        incidents = self.judge.incidents
        return OpenIncident(incidents.onset, self._alert, incidents.persists) if incidents.kinds else None

    @property
    def trouble(self) -> Trouble | None:
        """What calls for a rewind, if anything has since the start or since `go_back`."""
        return self._trouble

    def send_test_message(self) -> None:
        """Send a message to each URL in `notify`, and wait. Raises `SetupError` if one is not delivered."""
        message = {"title": "HStats: test message", "body": f"Alerts from {socket.gethostname()} will arrive here."}
        if problem := self._notifier.problem(message) if self._notifier else "`notify` lists no URL.":
            raise SetupError(problem)

    def start(self, context: Context) -> None:
        super().start(context)
        self._recent, self.judge = Recent(), self._new_judge()
        self._alert: Alert | None = None
        self._told: Alert | None = None  # the latest alert of this fit, with its text and its files
        self._trouble: Trouble | None = None
        self._found: list[Finding | Persists] = []
        self._count = 0
        _choices("ignore", self.ignore, (*KINDS, *RESUME_SIGNALS, *(signal.name for signal in self._declared)))
        context.may_stop |= bool(self.stop_on)
        context.teller.notifier = self._notifier
        self._held: list[str] | None = None  # the title and body that go out if the latest incident persists
        self._latest: Signals | None = None  # judged, and not yet reported

    def check(self) -> None:
        if self._notifier and self.context.ranks.rank == 0 and (problem := self._notifier.problem()):
            raise SetupError(problem)

    def judge_steps(self) -> dict[int, culprit.Culprit]:
        """Judge the merged steps, and return this rank's candidate for the culprit of each finding."""
        self._latest, self._found = self._signals(), []
        if (signals := self._latest) is not None:
            judged = 1 + (self.judge.age + 1 + np.arange(len(signals.steps)) >= ARMED_AT).astype(np.int8)
            self._latest, self._found = replace(signals, judged=judged, ignored=self.ignore), self.judge.judge(signals)
        steps, declared = {step.index: step for step in self._collected}, {s.name: s for s in self._declared}
        self._collected, candidates = [], {}
        for key, finding in enumerate(self._found):
            # At an earlier onset, little had moved.
            if isinstance(finding, Finding) and finding.kind != "resume" and (step := steps.get(finding.raised_at)):
                rank, vocabulary = self.context.ranks.rank, self.context.vocabulary
                with suppress(Exception):  # an alert without a place is still an alert
                    if own := culprit.find(finding, declared[finding.signal], step, rank, vocabulary):
                        candidates[key] = own
        return candidates

    def report(self, step: int) -> Iterable[Record]:
        signals, self._latest = self._latest, None
        return [] if signals is None else [replace(signals, alerts=self._count)]

    def report_after_error(self, step: int) -> list[Record]:
        size, judge = self.context.ranks.size, self.judge
        self.flush()
        if size > 1:  # one rank's share is noisier than the baseline, and its gradient norm is only a part
            self.judge = deepcopy(judge)
            self.judge.sensitivity /= math.sqrt(size)
        incidents = self.raise_alerts(self.judge_steps(), alone=True)
        self.judge = judge
        for window in self._windows.values():
            window.reset()
        return [*incidents, *self.report(step)] if size == 1 else incidents

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "version": STATE_VERSION,
            "judge": self.judge.state_dict(),
            "recent": self._recent.state_dict(),
            "count": self._count,
            "held": self._held,
            "alert": asdict(self._alert) if self._alert and self.incident else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = state if "version" in state else from_version_1(state)
        if state["version"] > STATE_VERSION:
            warn("The checkpoint's alert baselines are from a newer release, so they start afresh.")
            return
        super().load_state_dict(state)
        self.judge.load_state_dict(state["judge"])
        self._recent.load_state_dict(state["recent"])
        self._count, self._held = state["count"], state["held"]
        if alert := state["alert"]:
            self._alert = Alert(**alert | {"evidence": tuple(Evidence(**each) for each in alert["evidence"])})

    def baselines(self) -> dict[str, Any]:
        """Return what `go_back` needs to judge as after the latest judged step."""
        return {"judge": self.judge.state_dict(), "recent": self._recent.state_dict()}

    def go_back(self, baselines: dict[str, Any], step: int, rate_factor: float) -> None:
        """Take up earlier `baselines` at ``step``, with no incident open. The rate has just changed by a factor."""
        earlier, resume = baselines["judge"], self.judge.state_dict()["resume"]
        # The data and the schedule go on, and the steps that were undone do not age the run.
        going_on = {
            "resume": resume | {"rate": resume["rate"] * rate_factor},
            "course": earlier["course"] | {"step": step - 1},
            "incidents": asdict(Incidents(last_healthy=step - 1)),
        }
        self.judge.load_state_dict(deepcopy(earlier) | going_on)
        self._recent.load_state_dict(baselines["recent"])
        self._trouble, self._alert, self._told, self._held = None, None, None, None

    def _new_judge(self) -> Judge:
        return Judge(self.sensitivity, self.ignore, always=self.stop_on)

    def _tell(self, alert: Alert, batches: list[dict[str, Any]]) -> Alert:
        """Return the alert as it was told, with the path of its saved batch."""
        teller = self.context.teller
        alert = teller.with_saved_batches(alert, batches)
        self._held = [f"{teller.title}: {headline(alert)}", teller.signed(describe(alert, text=False))]
        if alert.kind in self.notify_on:
            self._send_held("")
        teller.tell("alert", alert, self.on_alert)
        return alert

    def _send_held(self, addition: str) -> None:
        if self._held is not None:
            (title, body), self._held = self._held, None
            self.context.teller.notify(title + addition, body)

    def raise_alerts(self, culprits: dict[int, culprit.Culprit], *, alone: bool = False) -> list[Record]:
        """Tell of what `judge_steps` found, with the culprits that the ranks have elected, and return the incidents."""
        if (signals := self._latest) is None:
            return []
        self._recent.add(signals)
        records: list[Record] = []
        for key, finding in enumerate(self._found):
            if not isinstance(finding, Finding):
                if PERSISTENT in self.notify_on:
                    self._send_held(", and it persists")
                self._note_trouble()
                continue
            self._count += 1
            self.context.stop |= finding.kind in self.stop_on
            blamed = culprits.get(key)
            alert = self._placed(finding, blamed)
            if finding.kind != "resume":
                self._alert = replace(alert, text=None)  # it goes into checkpoints
            if self.context.ranks.rank == 0:
                batches = blamed.batches if blamed and alert.batch_idx is not None else []
                alert = self._tell(self._with_checkpoint(alert, finding), batches)
                around = self._recent.around(finding.step, finding.raised_at)
                records.append(Incident(step=finding.raised_at, alert=alert, signals=around))
            elif alone:
                self.context.say(f"HStats alert: {describe(self._with_checkpoint(alert, finding))}")
            self._told = alert
            if finding.kind == "non_finite":
                self._note_trouble()
        return records

    def _note_trouble(self) -> None:
        incidents = self.judge.incidents
        alert = self._told or self._alert or Alert(step=incidents.onset, kind="spike", signal="unknown")
        # The judge has seen the whole window, so its incident may be a later one.
        self._trouble = self._trouble or Trouble(min(alert.step, incidents.onset), alert)

    def _placed(self, finding: Finding, blamed: culprit.Culprit | None) -> Alert:
        around = self._recent.around(finding.step, finding.raised_at, HISTORY)
        alert = alert_of(finding, around, blamed.rank if blamed and blamed.alone else None)
        place = {**blamed.place, "rank": blamed.rank} if blamed else {}
        if finding.kind == "drift" or (blamed and not blamed.in_batch):  # no batch is to blame
            place = {name: place[name] for name in ("rank", "host") if name in place}
        if blamed and blamed.shared and self.context.ranks.size > 1:
            place = {name: place[name] for name in ("epoch", "batch_idx") if name in place}
        return replace(alert, **place)

    def _with_checkpoint(self, alert: Alert, finding: Finding) -> Alert:
        checkpoint, summary = last_checkpoint(self.context.checkpoints, finding.step), alert.summary
        lasting = finding.lasts is not False and alert.cause != "resume"
        if lasting and (finding.step - 1, checkpoint) in self.context.checkpoints:
            summary += " The last checkpoint holds the weights that this step ran on, so an older one is safer."
        return replace(alert, checkpoint=checkpoint, summary=summary)


def last_checkpoint(checkpoints: Sequence[tuple[int, str]], onset: int) -> str | None:
    """The newest one that holds no step from the onset on, and still exists."""
    for step, path in sorted(checkpoints, key=lambda entry: entry[0])[::-1]:
        with suppress(Exception):  # a store that cannot be reached
            files, inner = url_to_fs(path)
            if step < onset and files.exists(inner):
                return path
    return None


def _choices(argument: str, value: str | Sequence[str] | None, allowed: Sequence[str] | None) -> tuple[str, ...]:
    chosen = tuple(value) if isinstance(value, list | tuple | set | frozenset) else () if value is None else (value,)
    if not all(isinstance(item, str) and (allowed is None or item in allowed) for item in chosen):
        listed = ", ".join(map(repr, allowed)) if allowed else "the kinds and the signals"
        raise SetupError(f"`{argument}` takes one or several of {listed}, but is {value!r:.80}.")
    return chosen
