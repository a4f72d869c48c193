"""A run's latest loss on each split, of weights that it still has."""

from dataclasses import dataclass, replace

import numpy as np

from lightning_hstats.dashboard.runs import Shown
from lightning_hstats.records.alerts import Signals
from lightning_hstats.records.loss import LossCurve, PowerLaw
from lightning_hstats.records.reading.non_finite import is_undone
from lightning_hstats.records.signals import Signal
from lightning_hstats.records.storage.fields import fields
from lightning_hstats.records.views.signals import signal_history

_MEAN_STEPS = 50  # of a loss that is taken from the signals


@dataclass(frozen=True, kw_only=True)
class LatestLoss:
    """The fields are the keys of the report's JSON."""

    step: int
    over: str  # which steps, in words
    non_finite: int  # predictions
    mean: float | None
    fit: PowerLaw | None
    no_fit: str | None
    is_cross_entropy: bool = True  # False for the step's own loss where that is another, as under DPO
    next_token: "LatestLoss | None" = None  # then, the cross-entropy of the same data


def latest_losses(run: Shown) -> dict[str, LatestLoss]:
    """Give each split's latest loss. A mean from before the loss broke, or of its finite part, is withheld."""
    curves, events = run.snapshots(LossCurve), run.history.recovery_events
    latest = {entry.series: entry for entry in curves.items if not is_undone(entry.step, events)}
    losses = {}
    for entry, mean, fit, no_fit, non_finite in fields(latest.values(), "mean", "fit", "no_fit", "non_finite"):
        over = curves.only("train").window(entry.step) if entry.series == "train" else curves.moment(entry.step)
        losses[entry.series] = LatestLoss(
            step=entry.step, over=over, non_finite=non_finite, mean=mean, fit=fit, no_fit=no_fit
        )
    # A curve's window does not tell its steps apart, so it cannot leave out those that a rewind has undone.
    window_start = curves.only("train").window_start(losses["train"].step) if "train" in losses else 0
    is_usable = "train" in losses and not any(event.restored and event.step > window_start for event in events)
    from_signals = _from_signals(run) if run.history.has_other_objective or not is_usable else None
    if from_signals is not None and run.history.has_other_objective:
        next_token = losses["train"] if is_usable and not losses["train"].non_finite else None
        losses["train"] = replace(from_signals, is_cross_entropy=False, next_token=next_token)
    elif from_signals is not None:
        losses["train"] = from_signals
    for split, loss in losses.items():
        if loss.non_finite or run.verdict.non_finite_since is not None:
            losses[split] = replace(loss, mean=None, fit=None, no_fit="the loss is not finite", next_token=None)
    return losses


def _from_signals(run: Shown) -> LatestLoss | None:
    """Average the loss of the latest steps in a row that no rewind has undone."""
    history = signal_history(run.snapshots(Signals), Signal("loss"))
    kept = np.ones(len(history.steps), bool)
    for event in run.history.recovery_events:
        if event.restored:
            kept &= (history.steps < event.to_step) | (history.steps >= event.step)
    if not kept.any():
        return None
    stop = np.flatnonzero(kept)[-1] + 1
    start = max(np.flatnonzero(~kept[:stop]).max(initial=-1) + 1, stop - _MEAN_STEPS)
    steps, values = history.steps[start:stop], history.values[start:stop, 0]
    return LatestLoss(
        step=int(steps[-1]),
        over=f"steps {steps[0]:,}–{steps[-1]:,}" if len(steps) > 1 else f"step {steps[0]:,}",
        non_finite=0,
        mean=float(values.mean()) if np.isfinite(values).all() else None,
        fit=None,
        no_fit="it is the mean of the steps' losses",
    )
