"""Where a run's training loss ends, against the lowest level that it had reached."""

from dataclasses import dataclass

import numpy as np

from lightning_hstats.records.base import Array

_STEPS = 20  # whose median is a level
_NOTABLE_FACTOR, _NOTABLE_GAP = 1.25, 0.3  # the gaps keep losses near zero, as under RL, from counting
_DIVERGED_FACTOR, _DIVERGED_GAP = 1.5, 1.0
_ABSURD_FACTOR, _ABSURD_LOSS = 3.0, 15.0  # a uniform guess among 3 million tokens has that loss


@dataclass(frozen=True)
class LossLevel:
    """The median loss of the latest steps, and the lowest such median before."""

    latest: float
    lowest: float

    @property
    def has_risen(self) -> bool:
        return self._exceeds(_NOTABLE_FACTOR, _NOTABLE_GAP)

    def has_diverged(self, *, is_unstable: bool) -> bool:
        """Harder data can raise the loss too. So without an alert that lasts, it must be worse than any guess."""
        if is_unstable:
            return self._exceeds(_DIVERGED_FACTOR, _DIVERGED_GAP)
        return self.latest > _ABSURD_LOSS and self._exceeds(_ABSURD_FACTOR, _DIVERGED_GAP)

    def _exceeds(self, factor: float, gap: float) -> bool:
        return self.latest > max(factor * abs(self.lowest), self.lowest + gap)


def loss_level(losses: Array) -> LossLevel | None:
    """Summarise the losses of consecutive steps. Those that are not finite are left out.

    >>> loss_level(np.array([5.0] * 20 + [3.0] * 20 + [900.0] * 20))
    LossLevel(latest=900.0, lowest=3.0)
    """
    losses = losses[np.isfinite(losses)]
    if not losses.size:
        return None
    width = min(_STEPS, max(losses.size // 2, 1))
    levels = np.median(losses[losses.size % width :].reshape(-1, width), axis=1)
    # A run that blows up in its first steps never has a low level. A single step is noisy, so it counts only then,
    # and only if it could be a mean: a sum over tokens varies with the length of the batch.
    blew_up_at_once = 0 < losses[0] < _ABSURD_LOSS < levels.min()
    return LossLevel(float(levels[-1]), float(losses[0] if blew_up_at_once else levels.min()))
