"""Whether a run trains on the loss that its curves show. Under DPO or GRPO it does not."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from lightning_hstats.records.storage.events import Entry
from lightning_hstats.records.storage.fields import field, fields

_WINDOWS = 5  # that are compared, spread over the run
_RELATIVE_GAP, _LEAST_GAP = 0.2, 0.02  # more than extra terms and batches of uneven length explain; the second in nats


def has_other_objective(curves: Sequence[Entry], signals: Sequence[Entry]) -> bool:
    """Apply `losses_differ` to a stored run."""
    train = [entry for entry in curves if entry.series == "train"]

    def window_mean(index: int) -> float:
        return next(iter(field([train[index]], "mean")), np.nan)

    return losses_differ([entry.step for entry in train], window_mean, partial(_mean_loss, signals))


def losses_differ(
    ends: Sequence[int], window_mean: Callable[[int], float], mean_loss: Callable[[int, int], float]
) -> bool:
    """Compare the means of a few training curves with the steps' own losses in the same windows.

    Args:
        ends: The last step of each window.
        window_mean: Gives the mean of the curve with an index.
        mean_loss: Gives the mean of the steps' own losses, from one step to another.
    """
    chosen = np.unique(np.linspace(0, len(ends) - 1, _WINDOWS).astype(int)).tolist() if ends else []
    gaps, means, lengths = [], [], []
    for index in chosen:
        first, last = ends[index - 1] + 1 if index else 0, ends[index]
        ours, theirs = window_mean(index), mean_loss(first, last)
        if np.isfinite([ours, theirs]).all():
            gaps.append(abs(ours - theirs))
            means.append(ours)
            lengths.append(max(1, last - first + 1))
    if not gaps:
        return False
    # Taken together, since both losses are near 0 once a policy has collapsed.
    gap, mean = np.average([gaps, means], axis=1, weights=lengths)
    return bool(gap > max(_RELATIVE_GAP * mean, _LEAST_GAP))


def _mean_loss(signals: Sequence[Entry], first: int, last: int) -> float:
    ends_inside = [entry for entry in signals if first <= entry.step < last]
    ends_later = [entry for entry in signals if entry.step >= last][:1]
    rows = fields([*ends_inside, *ends_later], "steps", "per_step.loss")
    parts = [loss[(steps >= first) & (steps <= last)] for _, steps, loss in rows if loss is not None]
    values = np.concatenate(parts) if parts else np.zeros(0)
    return float(values.mean()) if values.size else np.nan
