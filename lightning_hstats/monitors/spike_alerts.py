"""`SpikeAlerts`: judges every step, and says when, where and on which token something went wrong."""

import math
import socket
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_hstats.alerts import culprit
from lightning_hstats.alerts.builtin import BUILT_IN
from lightning_hstats.alerts.delivery import PERSISTENT, Delivery, last_checkpoint
from lightning_hstats.alerts.judge import KINDS, Finding, Judge, Persists
from lightning_hstats.alerts.migration import from_version_1
from lightning_hstats.alerts.notifier import Notifier
from lightning_hstats.alerts.recent import Recent
from lightning_hstats.errors import SetupError
from lightning_hstats.monitors.base import Context
from lightning_hstats.monitors.signal_log import SignalLog
from lightning_hstats.records.alerts import Alert, Incident, Signals, describe
from lightning_hstats.records.base import Record
from lightning_hstats.records.reading import History

STATE_VERSION = 2


class SpikeAlerts(SignalLog):
    """Watches each block's norms and jumps, the loss and the gradient norm, on every step.

    Args:
        every_n_steps: how often the host judges the steps recorded since.
        on_alert: called on rank 0 with each `Alert`.
        sensitivity: divides all limits, so 2 alerts on changes half as large.
        ignore: kinds and signals that raise no alert.
        stop_on: the kinds that end training: "spike", "drop", "drift", "non_finite".
        notify: Apprise URLs. "env:NAME" stands for the URL in that environment variable.
        notify_on: the kinds that are sent at once, and "persistent" for any incident that does not pass by itself.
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
        self.ignore = _choices("ignore", ignore, KINDS + tuple(signal.name for signal in BUILT_IN))
        self.stop_on = _choices("stop_on", stop_on, KINDS)
        self.notify_on = _choices("notify_on", notify_on, (*KINDS, PERSISTENT))
        if both := set(self.stop_on) & set(self.ignore):
            raise SetupError(f"{min(both)!r} is in both `stop_on` and `ignore`, so it would never stop the run.")
        self._notifier = Notifier(notify or ())

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_notifier": self._notifier}

    def replay(self, run: History) -> list[Alert]:
        """The alerts that these settings would have raised on a run from `read_run`, without their places."""
        judge = self._new_judge()
        found = (finding for signals in run.signals for finding in judge.judge(signals))
        return [_alert(finding) for finding in found if isinstance(finding, Finding)]

    def send_test_message(self) -> None:
        """Send a message to each URL in `notify`, and wait. Raises `SetupError` if one is not delivered."""
        message = {"title": "HStats: test message", "body": f"Alerts from {socket.gethostname()} will arrive here."}
        if problem := self._notifier.problem(message) if self._notifier else "`notify` lists no URL.":
            raise SetupError(problem)

    def start(self, context: Context) -> None:
        super().start(context)
        self._recent, self._judge = Recent(), self._new_judge()
        self._found: list[Finding | Persists] = []
        self._count = 0
        context.may_stop |= bool(self.stop_on)
        self._delivery = Delivery(
            context.directory, context.origin, context.say, self.on_alert, self._notifier, self.notify_on
        )

    def check(self) -> None:
        if self._notifier and self.context.ranks.rank == 0 and (problem := self._notifier.problem()):
            raise SetupError(problem)

    def exchange(self) -> dict[int, tuple[float, culprit.Culprit]]:
        """Judge the merged steps, and return this rank's candidate for the culprit of each finding."""
        self._latest = self._signals()
        self._found = self._judge.judge(self._latest) if self._latest else []
        steps, declared = {step.index: step for step in self._collected}, {s.name: s for s in self._declared}
        self._collected, candidates = [], {}
        for key, finding in enumerate(self._found):
            # At an earlier onset, little had moved.
            if isinstance(finding, Finding) and (step := steps.get(finding.raised_at)):
                rank, vocabulary = self.context.ranks.rank, self.context.vocabulary
                with suppress(Exception):  # an alert without a place is still an alert
                    if own := culprit.find(finding, declared[finding.signal], step, rank, vocabulary):
                        candidates[key] = own.moved, own
        return candidates

    def report(self, step: int) -> Iterable[Record]:
        own, ranks, elected = self.exchange(), self.context.ranks, {}
        for key in range(len(self._found)):
            score, mine = own.get(key, (0.0, None))
            if (worst := ranks.elect(mine, score)) is not None:
                other = score if mine and mine.rank != worst.rank else None
                second = ranks.elect(other, score)
                elected[key] = replace(worst, alone=second is not None and second < worst.moved / 3)
        return self._tell(elected)

    def report_alone(self, step: int) -> Iterable[Record]:
        size, judge = self.context.ranks.size, self._judge
        self.flush()
        if size > 1:  # one rank's share is noisier than the baseline, and its gradient norm is only a part
            self._judge = deepcopy(judge)
            self._judge.sensitivity /= math.sqrt(size)
        records = self._tell({key: own for key, (_, own) in self.exchange().items()}, alone=True)
        self._judge = judge
        for window in self._windows.values():
            window.reset()
        return [record for record in records if size == 1 or isinstance(record, Incident)]

    def state_dict(self) -> dict[str, Any]:
        judge = self._judge.state_dict()
        return {"version": STATE_VERSION, "judge": judge, "count": self._count, "held": self._delivery.held}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = state if "version" in state else from_version_1(state)
        self._judge.load_state_dict(state["judge"])
        self._count, self._delivery.held = state["count"], state["held"]

    def close(self) -> None:
        super().close()
        self._notifier.close()
        self._recent = Recent()

    def _new_judge(self) -> Judge:
        return Judge(self.sensitivity, self.ignore, always=self.stop_on)

    def _tell(self, culprits: dict[int, culprit.Culprit], *, alone: bool = False) -> list[Record]:
        """Deliver what `exchange` found, and return the records."""
        if (signals := self._latest) is None:
            return []
        self._recent.add(signals)
        records: list[Record] = []
        for key, finding in enumerate(self._found):
            if not isinstance(finding, Finding):
                self._delivery.persists()
                continue
            self._count += 1
            self.context.stop |= finding.kind in self.stop_on
            blamed, around = culprits.get(key), self._recent.around(finding.step, finding.raised_at)
            if self.context.ranks.rank == 0:
                alert = self._placed(finding, blamed, around)
                alert = self._delivery.tell(alert, blamed.batches if blamed and alert.kind != "drift" else [])
                records.append(Incident(step=finding.raised_at, alert=alert, signals=around))
            elif alone:
                self.context.say(f"HStats alert: {describe(self._placed(finding, blamed, around))}")
        return [*records, replace(signals, alerts=self._count, judged=None, ignored=self.ignore)]

    def _placed(self, finding: Finding, evidence: culprit.Culprit | None, around: Signals) -> Alert:
        rates = around.per_step["learning_rate"][: np.searchsorted(around.steps, finding.step) + 1][-6:].tolist()
        rate = rates[-1] if rates and math.isfinite(rates[-1]) else None
        place = {**evidence.place, "rank": evidence.rank} if evidence else {}
        if finding.kind == "drift":  # no batch is to blame
            place = {name: place[name] for name in ("rank", "host") if name in place}
        if finding.signal == "grad_norm" and self.context.ranks.size > 1:  # gradients are already merged over ranks
            place = {name: place[name] for name in ("epoch", "batch_idx") if name in place}
        summary = culprit.summary(finding, evidence, rate / rates[0] if rate and rates[0] > 0 else 1.0)
        checkpoint = last_checkpoint(self.context.checkpoints, finding.step)
        if finding.lasts is not False and (finding.step - 1, checkpoint) in self.context.checkpoints:
            summary += " The last checkpoint holds the weights that this step ran on, so an older one is safer."
        return replace(_alert(finding), **place, learning_rate=rate, checkpoint=checkpoint, summary=summary)


def _alert(finding: Finding) -> Alert:
    names = ("step", "kind", "signal", "layer", "value", "baseline", "raised_at")
    return Alert(**{name: getattr(finding, name) for name in names})


def _choices(argument: str, value: str | Sequence[str] | None, allowed: Sequence[str]) -> tuple[str, ...]:
    chosen = tuple(value) if isinstance(value, list | tuple | set | frozenset) else () if value is None else (value,)
    if not all(isinstance(item, str) and item in allowed for item in chosen):
        raise SetupError(f"`{argument}` takes one or several of {', '.join(map(repr, allowed))}, but is {value!r:.80}.")
    return chosen
