"""Comparing the step's own loss with the curve's mean, which shows up targets that we cannot see."""

from torch import Tensor

from lightning_hstats.model.capture.passes import Pass
from lightning_hstats.outputs.console import say

_RELATIVE_GAP, _LEAST_GAP = 0.02, 0.01  # beyond what 16-bit logits explain; the second in nats


class LossCheck:
    """Says one line at most. Once is not enough to compare: untrained, all tokens cost the same."""

    def __init__(self) -> None:
        self._told = False

    def compare(self, step: int, passes: list[Pass], loss: Tensor | None) -> None:
        """Waits for the device."""
        if self._told or loss is None or len(passes) != 1:
            return
        losses, targets = passes[0].losses, passes[0].tokens.targets
        if losses is None or targets is None:
            return
        ours, theirs = float(losses[targets >= 0].mean()), float(loss)
        if abs(ours - theirs) > max(_RELATIVE_GAP * abs(theirs), _LEAST_GAP):
            self._told = True
            say(
                f"HStats: at step {step}, a batch's mean cross-entropy is {ours:.3f}, and the step's own loss "
                f"{theirs:.3f}. Weights or extra terms explain that; if the step uses other targets, pass `batch_fn`."
            )
