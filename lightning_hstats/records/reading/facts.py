"""The facts that a verdict rests on, gathered in one way from a live run's records and from stored ones."""

import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lightning_hstats.records.alerts import ARMED_AT, Alert, Incident, Signals
from lightning_hstats.records.base import Array, End, Record, Start
from lightning_hstats.records.jumps import Jumps
from lightning_hstats.records.loss import LossCurve
from lightning_hstats.records.reading.endings import InferredEndings
from lightning_hstats.records.reading.non_finite import NonFiniteLog
from lightning_hstats.records.reading.outcomes import Outcomes
from lightning_hstats.records.reading.runs import History, Run
from lightning_hstats.records.reading.validation import Validation
from lightning_hstats.records.rewinds import RewindEvent
from lightning_hstats.records.storage.fields import fields

GROSS_RULES, ALL_RULES = 1, 2  # values of `Signals.judged`

_OVERDUE = 10  # times the longest pause so far, since a validation or a save may be far slower than any step
_LEAST_SILENCE = 120.0  # seconds: clocks disagree, and an object store gets records late
_LISTED_SPANS = 4


#: What `StepLog` takes of each kind of record. A long run has too many to keep or to decode them whole.
STEP_FIELDS: dict[type[Record], tuple[str, ...]] = {
    Signals: ("steps", "judged", "ignored", "per_step.loss", "per_layer.norm"),
    LossCurve: ("split", "non_finite"),
    Jumps: ("norm.non_finite",),
}


class StepLog:
    """Which steps were judged, by which rules, and where values were not finite. It keeps 13 bytes for each step."""

    def __init__(self) -> None:
        self.non_finite = NonFiniteLog()
        self.ignored: set[str] = set()  #: the kinds and signals that could raise no alert
        self._steps, self._rules, self._losses = array("q"), array("b"), array("f")

    def add(self, kind: type[Record], step: int, *values: Any) -> None:
        """Take the `STEP_FIELDS` of the next record, in step order."""
        if kind is LossCurve:
            self.non_finite.add_loss_curve(step, *values)
        elif kind is Jumps:
            self.non_finite.add_jumps(step, *values)
        else:
            steps, rules, ignored, loss, norms = values
            if rules is None:  # 0.1.0 did not store them
                rules = np.where(len(self._steps) + 1 + np.arange(len(steps)) >= ARMED_AT, ALL_RULES, GROSS_RULES)
            self._steps.extend(steps.astype(int).tolist())
            self._rules.extend(rules.astype(int).tolist())
            self._losses.extend([np.nan] * len(steps) if loss is None else loss.tolist())
            self.ignored.update(ignored or ())
            self.non_finite.add_signals(steps, loss, norms)

    def judged(self, least_rules: int = GROSS_RULES) -> Array:
        """Return the steps to which at least these rules were applied."""
        return np.array(self._steps)[np.array(self._rules) >= least_rules]

    def mean_loss(self, first: int, last: int) -> float:
        """Return the mean of the steps' own losses from step ``first`` to ``last``, or NaN."""
        steps = np.array(self._steps)
        losses = np.array(self._losses)[(steps >= first) & (steps <= last)]
        return float(losses.mean()) if losses.size else np.nan

    def kept_losses(self, first: int, rewinds: Sequence[RewindEvent]) -> Array:
        """Return the steps' own losses from step ``first`` on, except for the steps that a rewind has undone."""
        steps = np.array(self._steps)
        kept = steps >= first
        for event in rewinds:
            if event.restored:
                kept &= (steps < event.to_step) | (steps >= event.step)
        return np.asarray(np.array(self._losses)[kept])

    def describe_judged(self) -> str:
        judged, in_full = self.judged(), self.judged(ALL_RULES)
        if judged.size == in_full.size:
            return _spans(judged)
        in_part = f"({_spans(np.setdiff1d(judged, in_full))} only in part)" if in_full.size else "in part"
        return f"{_spans(judged)} {in_part}"

    def describe_missed(self, first: int, last: int) -> str:
        """Name the steps from ``first`` to ``last`` that were not judged, if there are any and others were."""
        judged = self.judged()
        if not judged.size:
            return ""
        missed = np.setdiff1d(np.arange(first, last + 1), judged)
        return _spans(missed) if missed.size else ""


@dataclass(kw_only=True)
class RunFacts:
    """What is known of a run, whether it was read back or is just ending."""

    outcomes: Outcomes
    steps: StepLog
    alerts: list[Alert]  # with their endings
    last_step: int
    end: End | None
    validation: dict[str, Validation]
    missed: str = ""  # the steps that were trained and not judged, in words
    # Only the stored run knows these.
    silent: bool = False
    earlier_failures: list[End] = field(default_factory=list)  # of branches that were resumed
    abandoned_alerts: int = 0
    unreadable: bool = False  # some records


def facts_of(history: History) -> RunFacts:
    """Read the facts of a stored run, or of a branch that it abandoned."""
    facts = RunFacts(
        outcomes=history,
        steps=_read_steps(history),
        alerts=list(map(InferredEndings(history).fill_in, history.alerts)),
        last_step=max((entry.step for entry in history.entries), default=0),
        end=history.end,
        validation=history.validation,
    )
    if isinstance(history, Run):
        facts.missed = _missed(history, facts.steps)
        facts.silent = time.time() > silent_from(history)
        facts.earlier_failures = history.earlier_failures
        facts.abandoned_alerts = sum(len(branch.of(Incident)) for branch in history.abandoned.values())
        facts.unreadable = bool(history.skipped)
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


def _read_steps(history: History) -> StepLog:
    signals = fields(history.of(Signals), *STEP_FIELDS[Signals])
    rows: list[tuple[Any, ...]] = [(Signals, *row) for row in signals]
    # The training windows that signals cover add nothing, and a long run has many.
    covered = {step for _, steps, *_ in signals for step in steps.tolist()}
    for kind in (LossCurve, Jumps):
        needed = [entry for entry in history.of(kind) if entry.series not in ("", "train") or entry.step not in covered]
        rows += [(kind, *row) for row in fields(needed, *STEP_FIELDS[kind])]
    log = StepLog()
    for kind, entry, *values in sorted(rows, key=lambda row: row[1].step):
        log.add(kind, entry.step, *values)
    return log


def _missed(run: Run, steps: StepLog) -> str:
    """Name the steps that were trained and not judged. A live run's last few are only waiting."""
    fits = {branch: start for branch, start in run.branches.items() if start.stage == "fit"}
    trained = [entry for entry in run.entries if entry.origin.branch in fits and entry.kind != Start.KIND]
    judged = steps.judged()
    if not trained or not judged.size:
        return ""
    last, windows = trained[-1].step, run.of(Signals)
    period = np.diff([judged[0] - 1, *(entry.step for entry in windows)]).max()
    if run.status == "open" and windows[-1].origin == trained[-1].origin and last - judged[-1] <= period:
        last = int(judged[-1])
    return steps.describe_missed(min(start.step for start in fits.values()), last)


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
