"""The signals of the last few hundred steps, for an alert's figure."""

from collections import deque

import numpy as np

from lightning_hstats.records.alerts import Signals
from lightning_hstats.records.base import Array

_KEPT, _BEFORE, _AFTER = 400, 60, 25  # steps


class Recent:
    def __init__(self) -> None:
        self._windows: deque[Signals] = deque()

    def add(self, signals: Signals) -> None:
        self._windows.append(signals)
        while self._windows[0].step < signals.steps[0] - _KEPT:
            self._windows.popleft()

    def around(self, onset: int, raised_at: int) -> Signals:
        """From a little before the onset to a little after the alert, as far as those steps are known."""
        steps = np.concatenate([window.steps for window in self._windows])
        shown = (steps >= onset - _BEFORE) & (steps <= raised_at + _AFTER)
        latest = self._windows[-1]
        return Signals(
            step=int(steps[shown][-1]),
            steps=steps[shown],
            per_layer={n: _joined([w.per_layer[n] for w in self._windows])[shown] for n in latest.per_layer},
            per_step={n: np.concatenate([w.per_step[n] for w in self._windows])[shown] for n in latest.per_step},
        )


def _joined(parts: list[Array]) -> Array:
    layers = max(part.shape[1] for part in parts)
    return np.concatenate([np.pad(p, ((0, 0), (0, layers - p.shape[1])), constant_values=np.nan) for p in parts])
