"""The signals of the last few hundred steps, for an alert's diagnosis and figure."""

from collections import deque
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_hstats.health.alerts.case import Series
from lightning_hstats.health.signals.builtin import FACTS, names
from lightning_hstats.records.alerts import Signals
from lightning_hstats.records.base import Array

HISTORY = 400  # steps before an alert that its diagnosis may look at
_KEPT = HISTORY + 50  # steps, since an alert is worded a little later
_SAVED = 30  # steps in a checkpoint or a snapshot: those that give the usual values, and an alert's wait


class Recent:
    """Keeps the latest `Signals` records."""

    def __init__(self) -> None:
        self._windows: deque[Signals] = deque()
        self.rewound_at: int | None = None  # the first step after the latest rewind

    def add(self, signals: Signals) -> None:
        """Append the record that follows the others."""
        self._windows.append(signals)
        while self._windows[0].step < signals.steps[0] - _KEPT:
            self._windows.popleft()

    def forget(self, signals: Collection[str]) -> None:
        """Blank the values so far of the signals with these names."""

        def blanked(by_name: dict[str, Array]) -> dict[str, Array]:
            return {name: np.full_like(each, np.nan) if name in signals else each for name, each in by_name.items()}

        self._windows = deque(
            replace(old, per_layer=blanked(old.per_layer), per_step=blanked(old.per_step)) for old in self._windows
        )

    def between(self, first: int, last: int) -> Signals:
        """Return the steps from ``first`` to ``last``, as far as they are known. There must be one."""
        latest, windows = self._windows[-1], self._windows
        steps = np.concatenate([window.steps for window in windows])
        shown = (steps >= first) & (steps <= last)
        per_step = [name for name in latest.per_step if name not in names(FACTS)]
        return replace(
            latest,
            step=int(steps[shown][-1]),
            steps=steps[shown],
            per_layer={name: self._joined(name)[shown] for name in latest.per_layer},
            per_step={name: self._joined(name)[shown, 0] for name in per_step},
            largest_ids=None,
            judged=None,
            depths=None,
        )

    def without_gap(self, first: int, last: int) -> Signals:
        """As `between`, but the steps that a rewind went back to are numbered as if they had just run."""
        signals = self.between(first, last)
        if self.rewound_at is None or signals.steps[0] >= self.rewound_at:
            return signals
        before = signals.steps < self.rewound_at
        undone = self.rewound_at - 1 - signals.steps[before][-1]
        return replace(signals, steps=np.where(before, signals.steps + undone, signals.steps))

    def series(self, name: str) -> Series:
        """Return a signal on the steps on which it is finite, and of its layers the highest."""
        if not self._windows:
            return Series(np.zeros(0, int), np.zeros(0))
        steps = np.concatenate([window.steps for window in self._windows])
        values = np.fmax.reduce(self._joined(name), axis=1)
        return Series(steps[np.isfinite(values)], values[np.isfinite(values)])

    def latest(self, name: str, count: int, first: int = 0, last: float = np.inf) -> list[float]:
        """Return up to ``count`` of the latest values of `series`, from step ``first`` to ``last``."""
        steps, values = self.series(name)
        return [float(each) for each in values[(steps >= first) & (steps <= last)][-count:]]

    def state_dict(self) -> dict[str, Any]:
        """Return the latest steps, so that an alert just after a resume has something to be compared with."""
        if not self._windows:
            return {}
        steps = np.concatenate([window.steps for window in self._windows])[-_SAVED:]
        signals = self.between(steps[0], steps[-1])
        # One small array, of the same size at every step.
        table = np.column_stack([*signals.per_step.values(), *signals.per_layer.values()]).astype(np.float32)
        return {
            "steps": signals.steps.tolist(),
            "per_step": list(signals.per_step),
            "per_layer": list(signals.per_layer),
            "table": np.pad(table, ((0, max(0, _SAVED - len(table))), (0, 0))),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Undo `state_dict`."""
        self._windows.clear()
        if state:
            steps, count = np.array(state["steps"]), len(state["per_step"])
            table = state["table"][: len(steps)]
            per_step = dict(zip(state["per_step"], table[:, :count].T, strict=True))
            per_layer = dict(zip(state["per_layer"], np.hsplit(table[:, count:], len(state["per_layer"])), strict=True))
            self.add(Signals(step=int(steps[-1]), steps=steps, per_layer=per_layer, per_step=per_step))

    def _joined(self, name: str) -> Array:
        """Return a signal as ``[steps, columns]``. It is NaN in windows that lack it, or some of its layers."""
        parts = []
        for window in self._windows:
            values = window.per_layer.get(name, window.per_step.get(name))
            values = np.full(len(window.steps), np.nan, np.float32) if values is None else values
            parts.append(values.reshape(len(window.steps), -1))
        joined = np.full((sum(map(len, parts)), max(part.shape[1] for part in parts)), np.nan, parts[-1].dtype)
        start = 0
        for part in parts:
            joined[start : start + len(part), : part.shape[1]] = part
            start += len(part)
        return joined
