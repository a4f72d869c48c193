"""The signals of the last few hundred steps, for an alert's diagnosis and figure."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lightning_hstats.records.alerts import Signals
from lightning_hstats.records.base import Array

_KEPT, _SAVED, _BEFORE, _AFTER = 400, 100, 60, 25  # steps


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
        names = latest.per_layer.keys(), latest.per_step.keys()
        windows = [window for window in self._windows if (window.per_layer.keys(), window.per_step.keys()) == names]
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

    def state_dict(self) -> dict[str, Any]:
        """Return the latest steps, so that an alert just after a resume has something to be compared with."""
        if not self._windows:
            return {}
        last = self._windows[-1].step
        signals = self.around(last, last, _SAVED)
        parts = {"per_layer": signals.per_layer, "per_step": signals.per_step}
        saved = {part: {name: torch.tensor(array) for name, array in arrays.items()} for part, arrays in parts.items()}
        return {"steps": signals.steps.tolist(), **saved}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Undo `state_dict`."""
        self._windows.clear()
        if state:
            per_layer, per_step = ({n: t.cpu().numpy() for n, t in state[p].items()} for p in ("per_layer", "per_step"))
            steps = np.array(state["steps"])
            self.add(Signals(step=int(steps[-1]), steps=steps, per_layer=per_layer, per_step=per_step))


def _joined(parts: Sequence[Array]) -> Array:
    layers = max(part.shape[1] for part in parts)
    return np.concatenate([np.pad(p, ((0, 0), (0, layers - p.shape[1])), constant_values=np.nan) for p in parts])
