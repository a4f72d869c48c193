"""The facts that a verdict rests on, and gathering them from stored records."""

import time
from dataclasses import dataclass, field

import numpy as np

from lightning_hstats.records.alerts import ARMED_AT, Alert, Incident, Signals
from lightning_hstats.records.base import Array, End, Start
from lightning_hstats.records.findings import Checked, Finding
from lightning_hstats.records.jumps import Jumps
from lightning_hstats.records.loss import LossCurve
from lightning_hstats.records.reading.endings import InferredEndings
from lightning_hstats.records.reading.non_finite import NonFiniteLog
from lightning_hstats.records.reading.runs import History, Run
from lightning_hstats.records.rewinds import RewindEvent
from lightning_hstats.records.storage.fields import fields
from lightning_hstats.records.views.signals import declarations

GROSS_RULES, ALL_RULES = 1, 2  # values of `Signals.judged`

_OVERDUE = 10  # times the longest pause so far, since a validation or a save may be far slower than any step
_LEAST_SILENCE = 120.0  # seconds: clocks disagree, and an object store gets records late
_LISTED_SPANS = 4


@dataclass(kw_only=True)
class RunFacts:
    """What is known of a run, whether it was read back or is just ending."""

    trained: bool = True
    last_step: int = 0
    end: End | None = None
    silent: bool = False
    earlier_failures: list[End] = field(default_factory=list)  # of branches that were resumed
    alerts: list[Alert] = field(default_factory=list)  # with their endings
    abandoned_alerts: int = 0
    labels: dict[str, str] = field(default_factory=dict)  # by signal
    recovery_events: list[RewindEvent] = field(default_factory=list)
    gave_up: RewindEvent | None = None  # unless the run was resumed afterwards
    non_finite: NonFiniteLog = field(default_factory=NonFiniteLog)
    findings: list[Finding] = field(default_factory=list)
    checks: Checked = field(default_factory=lambda: Checked(step=0))
    any_judged: bool = False
    all_rules_applied: bool = False
    judged: str = ""  # which steps, in words
    missed: str = ""  # the steps that were trained and not judged, in words
    ignored: tuple[str, ...] = ()
    unreadable: bool = False  # some records


def facts_of(history: History) -> RunFacts:
    """Gather the facts of a run, or of a branch that it abandoned."""
    steps, rules = _rules_by_step(history)
    judged = steps[rules >= GROSS_RULES]
    ignored = {name for _, names in fields(history.of(Signals), "ignored") for name in names or ()}
    facts = RunFacts(
        trained=history.trained,
        last_step=max((entry.step for entry in history.entries), default=0),
        end=history.end,
        alerts=list(map(InferredEndings(history).fill_in, history.alerts)),
        labels={name: signal.label for name, signal in declarations([history.snapshots(Signals)]).items()},
        recovery_events=history.recovery_events,
        gave_up=history.gave_up,
        non_finite=_non_finite(history, set(steps.tolist())),
        findings=history.findings,
        checks=history.checks,
        any_judged=bool(judged.size),
        all_rules_applied=bool((rules == ALL_RULES).any()),
        judged=_spans(judged),
        ignored=tuple(sorted(ignored)),
    )
    in_part = steps[rules == GROSS_RULES]
    if in_part.size:
        facts.judged += f" ({_spans(in_part)} only in part)" if facts.all_rules_applied else " in part"
    if isinstance(history, Run):
        facts.silent = time.time() > silent_from(history)
        facts.earlier_failures = history.earlier_failures
        facts.abandoned_alerts = sum(len(branch.of(Incident)) for branch in history.abandoned.values())
        facts.unreadable = bool(history.skipped)
        missed = _missed(history, judged)
        facts.missed = _spans(missed) if missed.size else ""
    return facts


def silent_from(run: Run) -> float:
    """Return the time from which an open run's next record is long overdue by its own pace, or else infinity."""
    latest = max(reversed(run.entries), key=lambda entry: entry.time, default=None)
    if latest is None or run.end is not None or not latest.release:  # 0.1.0 did not record that a run had ended
        return np.inf
    times = sorted(entry.time for entry in run.entries if entry.origin.branch == latest.origin.branch)
    longest_pause = float(np.diff(times).max(initial=0))
    if longest_pause == 0:
        return np.inf
    return run.last_time + max(_OVERDUE * longest_pause, _LEAST_SILENCE)


def _rules_by_step(history: History) -> tuple[Array, Array]:
    """Return the steps that have signals, and which rules were applied to each."""
    all_steps, all_rules, count = [np.empty(0, int)], [np.empty(0, int)], 0
    for _, steps, rules in fields(history.of(Signals), "steps", "judged"):
        if rules is None:  # 0.1.0 did not store them
            rules = np.where(count + 1 + np.arange(len(steps)) >= ARMED_AT, ALL_RULES, GROSS_RULES)
        all_steps.append(steps)
        all_rules.append(rules)
        count += len(steps)
    return np.concatenate(all_steps), np.concatenate(all_rules)


def _non_finite(history: History, steps_with_signals: set[int]) -> NonFiniteLog:
    # The windows that signals cover add nothing, and a long run has many.
    curves = [e for e in history.of(LossCurve) if e.series != "train" or e.step not in steps_with_signals]
    jumps = [entry for entry in history.of(Jumps) if entry.step not in steps_with_signals]
    rows = fields(history.of(Signals), "steps", "per_step.loss", "per_layer.norm")
    rows += fields(curves, "split", "non_finite") + fields(jumps, "norm.non_finite")
    log = NonFiniteLog()
    for entry, *values in sorted(rows, key=lambda row: row[0].step):
        if entry.kind == Signals.KIND:
            log.add_signals(*values)
        elif entry.kind == LossCurve.KIND:
            log.add_loss_curve(entry.step, *values)
        else:
            log.add_jumps(entry.step, *values)
    return log


def _missed(run: Run, judged: Array) -> Array:
    """Find the steps that were trained and not judged. A live run's last few are only waiting."""
    fits = {branch: start for branch, start in run.branches.items() if start.stage == "fit"}
    trained = [entry for entry in run.entries if entry.origin.branch in fits and entry.kind != Start.KIND]
    if not trained or not judged.size:
        return np.empty(0)
    last, windows = trained[-1].step, run.of(Signals)
    period = np.diff([judged[0] - 1, *(entry.step for entry in windows)]).max()
    if run.status == "open" and windows[-1].origin == trained[-1].origin and last - judged[-1] <= period:
        last = int(judged[-1])
    return np.setdiff1d(np.arange(min(start.step for start in fits.values()), last + 1), judged)


def _spans(steps: Array) -> str:
    """Put sorted steps into words.

    >>> _spans(np.array([0, 1, 2, 7]))
    'steps 0–2, 7'
    """
    if not steps.size:
        return "no step"
    if steps.size == 1:
        return f"step {steps[0]:,}"
    parts = np.split(steps, np.flatnonzero(np.diff(steps) > 1) + 1)
    spans = [f"{part[0]:,}–{part[-1]:,}" if len(part) > 1 else f"{part[0]:,}" for part in parts]
    listed = f"steps {', '.join(spans[:_LISTED_SPANS])}"
    return f"{listed} and more" if len(spans) > _LISTED_SPANS else listed
