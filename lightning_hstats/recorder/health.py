"""The one owner of a run's health: its signals, alerts, checks and recovery."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch.optim import Optimizer

from lightning_hstats.distributed import Ranks
from lightning_hstats.health.alerts.detector import Detector, News
from lightning_hstats.health.checks.reviewer import Reviewer
from lightning_hstats.health.recovery.checkpoints import CheckpointPolicy
from lightning_hstats.health.recovery.rewinder import Rewinder, Verdict
from lightning_hstats.health.recovery.settings import Rewind
from lightning_hstats.health.signals.collector import StepSummary
from lightning_hstats.health.signals.sources import with_sources
from lightning_hstats.health.signals.store import SignalStore
from lightning_hstats.metrics.mergeable import Mergeable, merge
from lightning_hstats.model.capture.example import Example
from lightning_hstats.model.capture.passes import Pass, Step
from lightning_hstats.monitors.base import Monitor, name_of
from lightning_hstats.monitors.checks import Checks
from lightning_hstats.monitors.data_loss import DataLoss
from lightning_hstats.monitors.spike_alerts import SignalLog, SpikeAlerts
from lightning_hstats.recorder.alerting import Alerting, elect_culprits
from lightning_hstats.recorder.monitor_group import MonitorGroup
from lightning_hstats.recorder.run_info import RunInfo
from lightning_hstats.recorder.settings import first_of
from lightning_hstats.recorder.stop import Stop
from lightning_hstats.records.alerts import Incident, Signals
from lightning_hstats.records.base import Record
from lightning_hstats.records.findings import CAN_END, Checked, Finding, Found
from lightning_hstats.records.rewinds import RewindEvent, Rewound


@dataclass
class Decision:
    """What a run's health calls for."""

    records: list[Record] = field(default_factory=list)
    stop: Stop | None = None
    has_rewound: bool = False


class Health:
    """Takes each step's signals, and returns records and a `Decision`. Every rank makes the same calls.

    `SpikeAlerts` and `Checks` are its settings. Work that raises switches its part off, as a monitor's would.

    Args:
        observers: The monitors that take part in the run.
    """

    def __init__(self, monitors: MonitorGroup, observers: Sequence[Monitor], recovery: Rewind | None, info: RunInfo):
        self._monitors, self._context = monitors, (context := monitors.context)
        self._log, self._alerts = first_of(observers, SignalLog), first_of(observers, SpikeAlerts)
        self._checks, self._recovery = first_of(observers, Checks), recovery
        period = self._log.every_n_steps if self._log else 1
        self._store = SignalStore(context.signals, context.model, context.weights, period, context.device)
        self._data = first_of(observers, DataLoss) if self._log else None
        self._sources = [] if self._data is None else [self._data.signal_window(period)]
        self.checkpoints = CheckpointPolicy(context.checkpoints, context.ranks, info.saved.get("replaced", []))
        self.rewinder: Rewinder | None = None
        if self._alerts is not None:
            self._alerting = Alerting(self._alerts, self._alerts.detector, context)
        if self._alerts is not None and recovery is not None:
            detector, saved = self._alerts.detector, info.saved.get("recovery", {})
            self.rewinder = Rewinder(
                recovery, context.model, context.ranks, detector, self.checkpoints, info.callbacks, saved
            )
        if self._checks is not None:
            self._reviewer = Reviewer(context, self._checks.ignore, deep=self._checks.deep)
        self.found: set[str] = set()  #: the checks that have a finding, since this start
        self._told_before: set[str] = set()
        self._can_review = False
        self.wants_example = False  #: of the batches of the step in progress

    def start(self) -> None:
        """Call it when start-up is done."""
        self._can_review = True
        if self._context.description.has_new_probe:
            self._store.facts["new_probe"] = 1.0
        self._for(self._checks, lambda: self._reviewer.keep_supported())

    def add_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        """Raises `SetupError` for one that recovery cannot restore."""
        if self.rewinder is not None:
            for optimizer in optimizers:
                self.rewinder.add_optimizer(optimizer)

    def _is_on(self, settings: Monitor | None) -> bool:
        return settings in self._monitors.active

    def _for(self, settings: Monitor | None, work: Callable[[], Any]) -> Any:
        """Return the result of ``work`` for the part that has these settings, or None if that part is off."""
        return None if settings is None else self._monitors.call(settings, work)

    # What a step shows.

    def start_step(self, step: int, *, ends_run: bool) -> None:
        self.wants_example = self._is_on(self._checks) and self._reviewer.start_step(step, ends_run=ends_run)
        if not self._context.inspecting:
            self._for(self._checks, lambda: self._reviewer.before_step())
        if self.rewinder is not None:
            self.rewinder.start_step(step)
            if self.rewinder.in_trial:
                self._store.facts["trial"] = 1.0

    def observe(self, seen: Pass, *, is_of_step: bool) -> None:
        if is_of_step:
            self._for(self._log, lambda: self._store.collector.add_pass(seen))
        self._for(self._checks, lambda: self._reviewer.observe(seen))

    def before_backward(self) -> None:
        self._for(self._checks, lambda: self._reviewer.before_backward())

    def before_update(self, optimizer: Optimizer, scaler: Any) -> None:
        if self.rewinder is not None:
            self.rewinder.before_update(optimizer, scaler)
        rate_scale = 1.0 if self.rewinder is None else self.rewinder.rate.present_scale()
        is_late = self._context.updates_in_backward
        self._for(self._log, lambda: self._store.before_update(optimizer, rate_scale, is_late=is_late))
        self._for(self._checks, lambda: self._reviewer.before_update(optimizer, scaler))

    def add_example(self, example: Example) -> None:
        self._for(self._checks, lambda: self._reviewer.add_example(example))

    def with_applied_rate(self, step: Step) -> Step:
        """Recovery cuts the learning rate only inside the optimizer's step, so the host does not know of that."""
        if self.rewinder is None or step.learning_rate is None:
            return step
        return replace(step, learning_rate=step.learning_rate * self.rewinder.rate.scale(step.learning_rate))

    def add_step(self, step: Step) -> None:
        self._for(self._log, lambda: self._store.add_step(step))
        if self._is_on(self._checks):
            self._for(self._checks, lambda: self._reviewer.end_step(step))
            self._reviewer.count_step()

    def end_step(self) -> None:
        if self.rewinder is not None:
            self.rewinder.end_step()

    # Judging the signals.

    def is_urgent(self, step: int) -> bool:
        """Whether an alert or recovery waits for ``step``, so that it is judged before its window ends."""
        due = self._alerting.detector.due if self._is_on(self._alerts) else None
        if due is not None and due <= step:
            return True
        return self.rewinder is not None and self.rewinder.wants_verdict(step)

    @property
    def healthy_until(self) -> int | None:
        """Nothing is in doubt about the steps before this one. None if no step is judged."""
        return self._alerting.detector.healthy_until if self._is_on(self._alerts) else None

    def flush(self, due: Sequence[Monitor]) -> Sequence[Mergeable]:
        """If the signals are among what is ``due``, return their windows, to be merged before `judge`."""
        if self._log not in due or not self._is_on(self._log):
            return []
        self._flush()
        return [*self._store.windows, *self._sources]

    def _flush(self) -> None:
        self._for(self._log, lambda: self._store.flush(self._context.layers))
        if self._data is not None:
            self._for(self._data, self._data.flush_sources)

    def _take_signals(self) -> tuple[Signals | None, list[StepSummary]]:
        signals, own_steps = self._store.take(self._context.layers)
        for window in self._sources:
            signals = signals and with_sources(signals, window)
            window.reset()
        return signals, own_steps

    def judge(self) -> Decision:
        signals, own_steps = self._for(self._log, self._take_signals) or (None, [])
        if not self._is_on(self._alerts):
            return Decision([signals] if signals else [])
        candidates = self._for(self._alerts, lambda: self._alerting.judge(signals, own_steps))
        culprits = elect_culprits(candidates or {}, self._context.ranks)
        holds_trouble = self.rewinder is not None and self.rewinder.is_on
        return self._of_alerts(lambda: self._alerting.conclude(culprits, holds_trouble=holds_trouble))

    def finish_alerts(self) -> Decision:
        """At the end of training, tell the alerts that still wait."""
        return self._tell(Detector.finish)

    def judge_alone(self) -> Decision:
        """After an exception, return what this rank's own signals say. No other rank is waited for."""
        self._flush()
        self._for(self._log, lambda: merge(self._sources, Ranks(self._context.device, alone=True)))
        signals, own_steps = self._for(self._log, self._take_signals) or (None, [])
        if self._alerts is None:
            return Decision([signals] if signals and self._context.ranks.size == 1 else [])
        return self._of_alerts(lambda: self._alerting.judge_alone(signals, own_steps))

    def _tell(self, news: Callable[[Detector], Sequence[News]]) -> Decision:
        return self._of_alerts(lambda: self._alerting.tell(news(self._alerting.detector)))

    def _of_alerts(self, work: Callable[[], list[Record]]) -> Decision:
        records = self._for(self._alerts, work) or []
        kinds = {record.alert.kind for record in records if isinstance(record, Incident)}
        return Decision(records, Stop.ALERT if self._alerts and kinds & set(self._alerts.stop_on) else None)

    # Checks.

    def is_review_due(self, step: int) -> bool:
        return self._can_review and self._is_on(self._checks) and self._reviewer.is_due(step)

    def review(self, step: int, *, is_last: bool) -> Decision:
        if not self._can_review or not self._is_on(self._checks):
            return Decision()
        return self._of_checks(self._reviewer.review(step, is_last=is_last))

    def review_deeply(self, step: int) -> Decision:
        """Call it when no more training can follow."""
        if not self._can_review or not self._is_on(self._checks) or not (self._checks and self._checks.deep):
            return Decision()
        return self._of_checks(self._reviewer.review_deeply(step))

    def _of_checks(self, outcomes: list[Finding | Checked]) -> Decision:
        assert self._checks is not None
        decision = Decision()
        for outcome in outcomes:
            if isinstance(outcome, Checked):
                decision.records.append(outcome)
                for check in sorted(CAN_END.intersection(outcome.passed) & (self.found | self._told_before)):
                    self.found.discard(check)
                    self._told_before.discard(check)
                    if self._context.ranks.rank == 0:
                        self._context.say(f"HStats: the finding `{check}` no longer applies at step {outcome.step}.")
                continue
            self.found.add(outcome.check)
            if self._checks.stops_on(outcome):
                decision.stop = Stop.FINDING
            elif outcome.check in self._told_before:
                continue
            if self._context.ranks.rank == 0:
                self._context.teller.announce("finding", outcome, self._checks.on_finding)
            decision.records.append(Found(step=outcome.step, finding=outcome))
        return decision

    # Recovery.

    def recover(self, step: int) -> Decision:
        """Rewind if the judged steps call for it. Call it between steps: ``step`` is the next."""
        if self.rewinder is None:
            return Decision()
        if not self._is_on(self._alerts):
            self.rewinder.switch_off("`SpikeAlerts` is off.")
        must_stop = self._monitors.stop not in (None, Stop.FINDING)
        decision = self._tell(Detector.release_pending) if must_stop else Decision()
        verdict = self.rewinder.act(step, must_stop=must_stop)
        return decision if verdict is None else self._follow(verdict, decision)

    def _follow(self, verdict: Verdict, decision: Decision) -> Decision:
        detector = self._alerting.detector
        if verdict.rewind is not None:
            detector.go_back(verdict.baselines, verdict.onset, verdict.rewind.step)
            return self._of_rewind(verdict.rewind, decision.records)
        if verdict.blames_data:
            return Decision([*decision.records, *detector.blame_data(verdict.onset)])
        detector.accept()
        return decision

    def _of_rewind(self, event: RewindEvent, records: list[Record]) -> Decision:
        assert self._recovery is not None
        if self._context.ranks.rank == 0:
            self._context.teller.announce("rewind", event, self._recovery.on_rewind)
        stop = None
        if event.stop_reason is not None:
            stop = Stop.RESTORED if self.checkpoints.has_good_weights else Stop.GAVE_UP
        return Decision([*records, Rewound(step=event.step - 1, event=event)], stop, has_rewound=True)

    # Checkpoints, and the end.

    def note_checkpoint(self, path: str, steps: int) -> None:
        self.checkpoints.note_saved(path, steps)
        if self.rewinder is not None:
            self.rewinder.note_checkpoint(steps)

    def state_dict(self) -> dict[str, Any]:
        known = [list(entry) for entry in self._context.checkpoints]
        state = {"checkpoints": known, "replaced": self.checkpoints.state_dict()}
        return state if self.rewinder is None else state | {"recovery": self.rewinder.state_dict()}

    def monitor_states(self) -> dict[str, dict[str, Any]]:
        """Return the state of each part, under the name of its settings."""

        def of_signals() -> dict[str, Any]:
            return self._store.state_dict() | (self._alerting.state_dict() if self._alerts else {})

        states = {
            self._log: self._for(self._log, of_signals),
            self._checks: self._for(self._checks, lambda: {"told": sorted(self._told_before | self.found)}),
        }
        return {name_of(settings): state for settings, state in states.items() if settings and state is not None}

    def load_monitor_states(self, states: dict[str, Any]) -> None:
        def load_signals(state: dict[str, Any]) -> None:
            readable = self._alerting.load_state_dict(state) if self._alerts else state
            if readable is not None:
                self._store.load_state_dict(readable)

        if self._log is not None and (saved := states.get(name_of(self._log))):
            self._for(self._log, lambda: load_signals(saved))
        if self._checks is not None:
            self._told_before = set(states.get(name_of(self._checks), {}).get("told", ()))

    def close(self) -> None:
        """Release the batches and snapshots. The state can still be saved."""
        self._store.close()
        if self._checks is not None:
            self._reviewer.close()
        if self.rewinder is not None:
            self.rewinder.close()
