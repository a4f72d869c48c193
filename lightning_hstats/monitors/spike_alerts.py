"""`SpikeAlerts`: judges every step, and says when, where and on which token something went wrong."""

import math
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_hstats.alerts import culprit, features
from lightning_hstats.alerts.delivery import PERSISTENT, Delivery, last_checkpoint
from lightning_hstats.alerts.judge import KINDS, Finding, Judge
from lightning_hstats.alerts.notifier import Notifier
from lightning_hstats.alerts.readings import Readings, StepReading
from lightning_hstats.alerts.recent import Recent
from lightning_hstats.alerts.window import SignalWindow
from lightning_hstats.errors import SetupError
from lightning_hstats.metrics.mergeable import Mergeable
from lightning_hstats.model.seen import Pass, Step
from lightning_hstats.monitors.base import Context, Monitor
from lightning_hstats.records.alerts import Alert, Incident, Signals, describe
from lightning_hstats.records.base import Record
from lightning_hstats.records.reading import History


class SpikeAlerts(Monitor):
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

    wants = frozenset({"norms", "gradients"})
    reports_before_saving = True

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
        self.ignore = _choices("ignore", ignore, KINDS + features.SIGNALS)
        self.stop_on = _choices("stop_on", stop_on, KINDS)
        self.notify_on = _choices("notify_on", notify_on, (*KINDS, PERSISTENT))
        if both := set(self.stop_on) & set(self.ignore):
            raise SetupError(f"{min(both)!r} is in both `stop_on` and `ignore`, so it would never stop the run.")
        self._notifier = Notifier(notify or ())

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in super().__getstate__().items() if k == "_notifier" or not k.startswith("_")}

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
        self._readings, self._recent, self._judge = Readings(), Recent(), self._new_judge()
        self._window = SignalWindow(self.every_n_steps).to(context.device)
        self._count = 0
        context.may_stop |= bool(self.stop_on)
        self._delivery = Delivery(
            context.directory, context.origin, context.say, self.on_alert, self._notifier, self.notify_on
        )

    def check(self) -> None:
        if self._notifier and self.context.ranks.rank == 0 and (problem := self._notifier.problem()):
            raise SetupError(problem)

    def observe(self, seen: Pass) -> None:
        self._readings.add_pass(seen)

    def end_step(self, step: Step) -> None:
        self._readings.add_step(step)

    def flush(self) -> None:
        self._window.update(self._readings.collect(self.context.device))

    def windows(self) -> Mapping[str, Mergeable]:
        return {"signals": self._window}

    def report(self, step: int) -> Iterable[Record]:
        context = self.context
        return self._judged(
            self._judge, lambda found: culprit.gather(found, self._at(found), context.ranks, context.vocabulary)
        )

    def report_alone(self, step: int) -> Iterable[Record]:
        ranks, judge = self.context.ranks, self._judge
        self.flush()
        if ranks.size > 1:  # one rank's share is noisier than the baseline, and its gradient norm is only a part
            judge = deepcopy(judge)
            judge.sensitivity /= math.sqrt(ranks.size)
        records = self._judged(
            judge,
            lambda found: culprit.own_evidence(found, self._at(found), ranks.rank, self.context.vocabulary),
            alone=True,
        )
        self._window.reset()
        return [record for record in records if ranks.size == 1 or isinstance(record, Incident)]

    def state_dict(self) -> dict[str, Any]:
        return {"judge": self._judge.state_dict(), "count": self._count, "held": self._delivery.held}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._judge.load_state_dict(state["judge"])
        self._count, self._delivery.held = state["count"], state["held"]

    def close(self) -> None:
        self._notifier.close()
        self._readings, self._recent = Readings(), Recent()

    def _new_judge(self) -> Judge:
        return Judge(self.sensitivity, self.ignore, always=self.stop_on)

    def _at(self, finding: Finding) -> StepReading | None:
        """The step to look for a culprit in. At an earlier onset, little had moved."""
        return self._readings.at(finding.raised_at)

    def _judged(
        self, judge: Judge, locate: Callable[[Finding], culprit.Evidence | None], *, alone: bool = False
    ) -> list[Record]:
        signals = self._window.signals()
        if signals is None:
            return []
        self._recent.add(signals)
        # All collectives come first, so that no rank waits for rank 0's disk or handler.
        found = [(each, locate(each) if isinstance(each, Finding) else None) for each in judge.judge(signals)]
        self._readings.forget()
        first_rank = self.context.ranks.rank == 0
        records: list[Record] = []
        for finding, evidence in found:
            if not isinstance(finding, Finding):
                self._delivery.persists()
                continue
            self._count += 1
            self.context.stop |= finding.kind in self.stop_on
            if first_rank:
                around = self._recent.around(finding.step, finding.raised_at)
                alert = self._placed(finding, evidence, around)
                alert = self._delivery.tell(alert, evidence.batches if evidence and alert.kind != "drift" else [])
                records.append(Incident(step=finding.raised_at, alert=alert, signals=around))
            elif alone:
                alert = self._placed(finding, evidence, signals)
                self.context.say(f"HStats alert: {describe(alert)}")
        return [*records, replace(signals, alerts=self._count)]

    def _placed(self, finding: Finding, evidence: culprit.Evidence | None, around: Signals) -> Alert:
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
