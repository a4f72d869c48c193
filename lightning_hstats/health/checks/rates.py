"""The course of the learning rate, as far as the checks need it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

_NEAR = 0.9  # of the schedule's own starting rate: a warm-up has ended there
_MOST_SKIPPED = 32  # updates: each halves the scale, which starts at 2**16 or 2**32


class Rates:
    """Follows the highest rate of each step. A rate may be a tensor, so only `read` looks at the values."""

    def __init__(self, *, resumed: bool) -> None:
        self._resumed, self._loss_scaled = resumed, False
        self._of_step: list[float | Tensor] = []
        self._waiting: list[list[float | Tensor]] = []
        self._planned: float | Tensor | None = None  # the rate that a scheduler multiplies
        self.steps = 0  #: that had a rate
        self.latest = self.peak = 0.0
        self.zero_steps = 0  #: the latest ones in a row
        self.steps_since_rise = 0

    def note(self, groups: Sequence[dict[str, Any]], *, loss_scaled: bool = False) -> None:
        """Take in an optimizer's parameter groups, before its update."""
        self._loss_scaled |= loss_scaled
        for group in groups:
            rate = group.get("lr")
            if rate is not None:
                self._of_step.append(rate.clone() if isinstance(rate, Tensor) else rate)
        if self._planned is None and groups:
            self._planned = groups[0].get("initial_lr", 0.0)

    def end_step(self) -> None:
        if self._of_step:
            self._waiting.append(self._of_step)
            self._of_step = []

    def read(self) -> None:
        """Bring the attributes up to date."""
        for rates in self._waiting:
            self.latest = max(map(float, rates))
            self.zero_steps = self.zero_steps + 1 if self.latest == 0 else 0
            self.steps_since_rise = 0 if self.latest > self.peak else self.steps_since_rise + 1
            self.steps, self.peak = self.steps + 1, max(self.peak, self.latest)
        self._waiting = []

    @property
    def may_wait_for_scaler(self) -> bool:
        """A loss scaler skips its first updates, and trainers do not step the schedule on those."""
        return self._loss_scaled and bool(self._planned) and self.steps <= _MOST_SKIPPED

    @property
    def has_been_at_full_rate(self) -> bool:
        """Whether these steps include the top of the schedule, and not only its warm-up or its tail."""
        if not self.steps_since_rise or not self.peak:
            return False
        is_falling, planned = self.latest < self.peak, float(self._planned or 0.0)
        if planned:
            return self.peak >= _NEAR * planned or (is_falling and not self._resumed)
        return not (is_falling and self._resumed)
