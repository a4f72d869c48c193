"""Whether a run is healthy, as far as its records can tell."""

import math
from dataclasses import dataclass

import numpy as np

from lightning_hstats.records.alerts import ARMED_AT, Alert, Incident, Signals, headline, plain
from lightning_hstats.records.base import Array, Start
from lightning_hstats.records.jumps import Jumps
from lightning_hstats.records.loss import LossCurve
from lightning_hstats.records.reading import History, Run
from lightning_hstats.records.rewinds import outcome
from lightning_hstats.records.storage.events import Entry
from lightning_hstats.records.storage.fields import fields


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What can be said of a run. Only "good" means that its steps were judged and were healthy."""

    level: str  # "bad", "unsure" or "good"
    status: str  # as in the report's JSON: "alerts", "healthy", "warming_up", "incomplete" or "unwatched"
    text: str
    order: tuple[float, ...]  # sorts the worst run first
    worst: Alert | None
    judged: str  # which steps, in words
    non_finite_since: int | None  # the step from which the training loss has stayed non-finite


def severity(alert: Alert) -> tuple[bool, float, int]:
    """Rank an alert: a non-finite value is worst, then the largest factor, then the earliest."""
    ratio = abs(alert.value / alert.baseline) if alert.value and alert.baseline else 1.0
    broken = alert.kind == "non_finite"
    return broken, 0.0 if broken or not 0 < ratio < math.inf else abs(math.log(ratio)), -alert.step


def judge(history: History) -> Verdict:
    """Give the verdict on a run, or on a branch that it abandoned."""
    run = history if isinstance(history, Run) else None
    alerts = [alert for _, alert in fields(history.of(Incident), "alert")]
    rows = fields(history.of(Signals), "steps", "judged", "ignored", "per_step.loss", "per_layer.norm")
    steps = np.concatenate([np.empty(0, int), *(row[1] for row in rows)])
    # Records of 0.1.0 do not say how far a step was judged.
    levels = np.concatenate([np.empty(0), *(np.full(len(r[1]), np.nan) if r[2] is None else r[2] for r in rows)])
    levels = np.where(np.isnan(levels), 1 + (np.arange(len(steps)) + 1 >= ARMED_AT), levels)
    judged, ignored = steps[levels > 0], sorted({name for row in rows for name in row[3] or ()})
    missed = _missed(run, judged) if run and judged.size else np.empty(0)

    losses = {entry.step: bool(count) for entry, count in fields(_unjudged(history, LossCurve, judged), "non_finite")}
    broken = {step for step, bad in losses.items() if bad}
    broken |= {e.step for e, counts in fields(_unjudged(history, Jumps, judged), "norm.non_finite") if counts.any()}
    training = {e.step: losses[e.step] for e in history.of(LossCurve) if e.series == "train" and e.step in losses}
    for _, at, _, _, loss, norm in rows:
        broken.update(at[np.isinf(norm).any(1)].tolist() if norm is not None else ())
        if loss is not None:
            broken.update(at[np.isinf(loss)].tolist())
            training |= zip(at[~np.isnan(loss)].tolist(), np.isinf(loss[~np.isnan(loss)]).tolist(), strict=True)
    last_finite = max((step for step, bad in training.items() if not bad), default=-1)

    worst = max(alerts, key=severity, default=None)
    ended, last = run.status if run else "open", max((entry.step for entry in history.entries), default=0)
    bad = [f"Failed with {run.error or 'an exception'} after step {last:,}."] if run and ended == "failed" else []
    if worst:
        bad += [f"{'1 alert' if len(alerts) == 1 else f'{len(alerts):,} alerts. The worst'}: {headline(worst)}."]
    if broken and not (worst and worst.kind == "non_finite"):
        bad.insert(0, f"Values were not finite by step {min(broken):,}.")
    if recovered := outcome(history.recovery_events):
        bad.append(f"{recovered[0].upper()}{recovered[1:]}.")
    doubts = {
        "Not judged: SpikeAlerts has logged nothing.": not judged.size and history.trained,
        "Inspected, not trained: there are no steps to judge.": not history.trained,
        f"Not judged: {_spans(missed)}.": missed.size,
        "Some records could not be read.": run and run.skipped,
        f"Ignored: {', '.join(ignored)}.": ignored,
    }
    unsure = [text for text, holds in doubts.items() if holds]
    short = bool(judged.size) and not (levels == 2).any()
    if short and not bad:
        unsure.insert(0, f"No non-finite values. Spikes, drops and drift are judged from the {ARMED_AT}th step on.")
    left = sum(len(each.of(Incident)) for each in run.abandoned.values()) if run else 0
    stopped = [f"Stopped after step {last:,}."] if ended == "stopped" else []
    said = [*(bad + unsure or ["No alerts."]), *stopped, *([f"{left:,} abandoned by a rollback."] if left else [])]
    statuses = {
        "alerts": alerts,
        "incomplete": (run and run.skipped) or (judged.size and (bad or missed.size)),
        "unwatched": not judged.size,
        "warming_up": short,
        "healthy": True,
    }
    size = severity(worst) if worst else (False, -1.0)
    order = bool(broken) or size[0], ended == "failed", bool(bad), size[1], bool(unsure)
    partly = (
        f" ({_spans(steps[levels == 1])} only in part)" if (levels == 1).any() and not short else " in part" * short
    )
    return Verdict(
        level="bad" if bad else "unsure" if unsure else "good",
        status=next(status for status, holds in statuses.items() if holds),
        text=plain(" ".join(said)),
        order=tuple(-float(part) for part in order),
        worst=worst,
        judged=_spans(judged) + partly,
        non_finite_since=min((step for step in training if step > last_finite), default=None),
    )


def _unjudged(history: History, kind: type[LossCurve | Jumps], judged: Array) -> list[Entry]:
    """List the records that could show a non-finite value which the signals do not."""
    covered = set(judged.tolist())
    return [entry for entry in history.of(kind) if entry.step not in covered or entry.series not in ("", "train")]


def _missed(run: Run, judged: Array) -> Array:
    """Find the steps that were trained and not judged. A live run's last few are only waiting."""
    fits = {branch: start for branch, start in run.branches.items() if start.stage == "fit"}
    trained = [entry for entry in run.entries if entry.origin.branch in fits and entry.kind != Start.KIND]
    if not trained:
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
    parts = np.split(steps, np.flatnonzero(np.diff(steps) > 1) + 1) if steps.size else []
    spans = [f"{part[0]:,}–{part[-1]:,}" if len(part) > 1 else f"{part[0]:,}" for part in parts]
    return (
        f"step{'s' * (steps.size > 1)} {', '.join(spans[:4])}{' and more' * (len(spans) > 4)}" if spans else "no step"
    )
