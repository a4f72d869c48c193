"""Follows where a run's values were not finite, and whether they still are."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lightning_hstats.records.base import Array
from lightning_hstats.records.rewinds import RewindEvent

LOSS, STATES = "training loss", "hidden states"


@dataclass
class _Stretch:
    first: int
    last: int


class NonFiniteLog:
    """Takes a run's records in step order, live or read back. Its memory does not grow with the run.

    Attributes:
        first: The earliest step at which a value was seen not to be finite.
    """

    def __init__(self) -> None:
        self.first: int | None = None
        self._ongoing: dict[str, _Stretch] = {}  # by what is not finite, if its latest value is not
        self._signals_until = -1

    def add_signals(self, steps: Array, loss: Array | None, norms: Array | None) -> None:
        """Take the ``[steps]`` loss and the ``[steps, layers]`` norms of a `Signals` record."""
        if loss is not None:
            measured = ~np.isnan(loss)
            self._add(LOSS, steps[measured], np.isinf(loss[measured]))
        if norms is not None:
            measured = np.asarray(~np.isnan(norms).all(1))
            self._add(STATES, steps[measured], np.asarray(np.isinf(norms[measured]).any(1)))
        self._signals_until = int(steps.max(initial=self._signals_until))

    def add_loss_curve(self, step: int, split: str, non_finite: int) -> None:
        if split == "train":
            self._add_window(LOSS, step, non_finite > 0)
        else:
            self._add(f"{split} loss", np.array([step]), np.array([non_finite > 0]))

    def add_jumps(self, step: int, non_finite_norms: Array) -> None:
        self._add_window(STATES, step, bool(non_finite_norms.any()))

    def ongoing(self, rewinds: Sequence[RewindEvent]) -> dict[str, int]:
        """Return what is still not finite, and since which step. Steps that a rewind has undone do not count."""
        return {name: stretch.first for name, stretch in self._ongoing.items() if not is_undone(stretch.last, rewinds)}

    def _add_window(self, name: str, step: int, broken: bool) -> None:
        """A window does not say which of its steps were not finite, so it counts only where no signals do."""
        if step > self._signals_until:
            self._add(name, np.array([step]), np.array([broken]))

    def _add(self, name: str, steps: Array, broken: Array) -> None:
        if broken.any():
            first = int(steps[broken][0])
            self.first = first if self.first is None else min(self.first, first)
        if not broken.all():
            self._ongoing.pop(name, None)
            steps = steps[np.flatnonzero(~broken)[-1] + 1 :]
        if steps.size:
            stretch = self._ongoing.setdefault(name, _Stretch(int(steps[0]), int(steps[-1])))
            stretch.first, stretch.last = min(stretch.first, int(steps[0])), int(steps[-1])


def is_undone(step: int, rewinds: Sequence[RewindEvent]) -> bool:
    """Tell whether a rewind has taken the update of ``step`` out of the weights."""
    return any(event.restored and event.to_step <= step < event.step for event in rewinds)
