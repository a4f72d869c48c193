"""The signals of the last few hundred steps, for an alert's figure."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lightning_hstats.records.alerts import Signals
from lightning_hstats.records.base import Array

_KEPT, _BEFORE, _AFTER = 400, 60, 25  # steps


class Recent:
    """Keeps the latest `Signals` records."""

    def __init__(self) -> None:
        self._windows: deque[Signals] = deque()

    def add(self, signals: Signals) -> None:
        """Append the record that follows the others."""
        self._windows.append(signals)
        while self._windows[0].step < signals.steps[0] - _KEPT:
            self._windows.popleft()

    def around(self, onset: int, raised_at: int, before: int = _BEFORE) -> Signals:
        """Return the steps from ``before`` the onset to a little after the alert, as far as they are known."""
        latest = self._windows[-1]
        windows = [window for window in self._windows if window.declared == latest.declared]
        steps = np.concatenate([window.steps for window in windows])
        shown = (steps >= onset - before) & (steps <= raised_at + _AFTER)
        return replace(
            latest,
            step=int(steps[shown][-1]),
            steps=steps[shown],
            per_layer={n: _joined([w.per_layer[n] for w in windows])[shown] for n in latest.per_layer},
            per_step={n: np.concatenate([w.per_step[n] for w in windows])[shown] for n in latest.per_step},
            largest_ids=None,
            judged=None,
            depths=None,
        )


def _joined(parts: Sequence[Array]) -> Array:
    layers = max(part.shape[1] for part in parts)
    return np.concatenate([np.pad(p, ((0, 0), (0, layers - p.shape[1])), constant_values=np.nan) for p in parts])
