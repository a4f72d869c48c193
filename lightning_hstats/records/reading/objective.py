"""Whether a run trains on the loss that its curves show. Under DPO or GRPO it does not."""

from collections.abc import Sequence

import numpy as np

from lightning_hstats.records.storage.events import Entry
from lightning_hstats.records.storage.fields import fields

_WINDOWS = 5  # that are compared, spread over the run
_RELATIVE_GAP, _LEAST_GAP = 0.2, 0.02  # more than extra terms and batches of uneven length explain; the second in nats


def has_other_objective(curves: Sequence[Entry], signals: Sequence[Entry]) -> bool:
    """Compare the means of a few training curves with the steps' own losses in the same windows."""
    train = [entry for entry in curves if entry.series == "train"]
    chosen = np.unique(np.linspace(0, len(train) - 1, _WINDOWS).astype(int)).tolist() if train else []
    gaps, means, lengths = [], [], []
    for index in chosen:
        first, last = train[index - 1].step + 1 if index else 0, train[index].step
        theirs = _mean_loss(signals, first, last)
        for _, ours in fields([train[index]], "mean"):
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
