"""Comparing the step's own loss with the curve's mean, which shows up targets that we cannot see."""

from torch import Tensor

from lightning_hstats.model.capture.passes import Pass
from lightning_hstats.outputs.console import say


class LossCheck:
    """Says one line at most. Once is not enough to compare: untrained, all tokens cost the same."""

    def __init__(self) -> None:
        self._passes: list[Pass] | None = None
        self._told = False

    @property
    def pending(self) -> bool:
        return self._passes is not None

    def begin(self, *, wanted: bool) -> None:
        self._passes = [] if wanted and not self._told else None

    def add(self, seen: Pass) -> None:
        if self._passes is not None:
            self._passes.append(seen)

    def compare(self, step: int, loss: Tensor | None) -> None:
        """Waits for the device."""
        passes, self._passes = self._passes or [], None
        if len(passes) != 1 or loss is None or passes[0].losses is None or passes[0].tokens.targets is None:
            return
        ours, theirs = float(passes[0].losses[passes[0].tokens.targets >= 0].mean()), float(loss)
        if abs(ours - theirs) > max(0.02 * abs(theirs), 0.01):
            self._told = True
            say(
                f"HStats: at step {step}, a batch's mean cross-entropy is {ours:.3f}, and the step's own loss "
                f"{theirs:.3f}. Weights or extra terms explain that; if the step uses other targets, pass `batch_fn`."
            )
