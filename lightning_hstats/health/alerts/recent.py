"""The signals of the last few hundred steps, for an alert's diagnosis and figure."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lightning_hstats.health.alerts.builtin import FACTS
from lightning_hstats.records.alerts import Signals
from lightning_hstats.records.base import Array

_KEPT, _SAVED, _BEFORE, _AFTER = 400, 25, 60, 25  # steps
_FACTS = {signal.name for signal in FACTS}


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
        per_step = [name for name in latest.per_step if name not in _FACTS]
        names = {*latest.per_layer, *per_step}  # a run may be resumed with other monitors
        windows = [window for window in self._windows if names <= {*window.per_layer, *window.per_step}]
        steps = np.concatenate([window.steps for window in windows])
        shown = (steps >= onset - before) & (steps <= raised_at + _AFTER)
        return replace(
            latest,
            step=int(steps[shown][-1]),
            steps=steps[shown],
            per_layer={n: _joined([w.per_layer[n] for w in windows])[shown] for n in latest.per_layer},
            per_step={n: np.concatenate([w.per_step[n] for w in windows])[shown] for n in per_step},
            largest_ids=None,
            judged=None,
            depths=None,
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the latest steps, so that an alert just after a resume has something to be compared with."""
        if not self._windows:
            return {}
        last = self._windows[-1].step
        signals = self.around(last, last, _SAVED - 1)
        # One small tensor, of the same size at every step.
        table = np.column_stack([*signals.per_step.values(), *signals.per_layer.values()]).astype(np.float32)
        return {
            "steps": signals.steps.tolist(),
            "per_step": list(signals.per_step),
            "per_layer": list(signals.per_layer),
            "table": torch.from_numpy(np.pad(table, ((0, max(0, _SAVED - len(table))), (0, 0)))),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Undo `state_dict`."""
        self._windows.clear()
        if state:
            steps, count = np.array(state["steps"]), len(state["per_step"])
            table = state["table"].cpu().numpy()[: len(steps)]
            per_step = dict(zip(state["per_step"], table[:, :count].T, strict=True))
            per_layer = dict(zip(state["per_layer"], np.hsplit(table[:, count:], len(state["per_layer"])), strict=True))
            self.add(Signals(step=int(steps[-1]), steps=steps, per_layer=per_layer, per_step=per_step))


def _joined(parts: Sequence[Array]) -> Array:
    layers = max(part.shape[1] for part in parts)
    return np.concatenate([np.pad(p, ((0, 0), (0, layers - p.shape[1])), constant_values=np.nan) for p in parts])
