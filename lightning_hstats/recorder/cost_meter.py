"""The share of wall time that monitoring takes."""

from time import perf_counter


class CostMeter:
    """Compares our own seconds with those on the clock, from ``step`` on."""

    def __init__(self, step: int) -> None:
        self._step = step
        self._mark = (perf_counter(), 0.0)

    def steps_since(self, step: int) -> int:
        """Return how many steps have passed since `share` was last taken."""
        return step - self._step

    def share(self, step: int, seconds: float) -> float:
        """Return the share since the last call, given all our ``seconds`` so far on all threads."""
        self._step = step
        (then, spent), self._mark = self._mark, (perf_counter(), seconds)
        return min(1.0, (seconds - spent) / (self._mark[0] - then))
