"""The share of wall time that monitoring takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import torch


class CostMeter:
    """Adds up the seconds that our own work takes on the training thread."""

    def __init__(self, device: torch.device, step: int) -> None:
        self._device = device
        self._step = step
        self.spent = 0.0
        self._mark = (perf_counter(), 0.0)

    @contextmanager
    def running(self, *, waits: bool = False) -> Iterator[None]:
        """Count a stretch of our work. One that ``waits`` for the device is not charged what is queued there."""
        if waits and self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        began = perf_counter()
        try:
            with torch.no_grad():
                yield
        finally:
            self.spent += perf_counter() - began

    def steps_since(self, step: int) -> int:
        """Return how many steps have passed since `share` was last taken."""
        return step - self._step

    def share(self, step: int, elsewhere: float) -> float:
        """Return the share since the last call. ``elsewhere`` is all seconds so far in hooks and other threads."""
        self._step = step
        (then, spent), self._mark = self._mark, (perf_counter(), self.spent + elsewhere)
        return min(1.0, (self._mark[1] - spent) / (self._mark[0] - then))
