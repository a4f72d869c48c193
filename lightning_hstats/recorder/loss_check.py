"""Comparing our losses with the step's own, which shows up targets that we cannot see and a readout that is wrong."""

from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor

from lightning_hstats.model.capture.passes import Pass
from lightning_hstats.model.discovery.description import FirstPass
from lightning_hstats.model.probe.readout import READOUT_FN
from lightning_hstats.monitors.base import Context

_RELATIVE_GAP, _LEAST_GAP = 0.005, 0.005  # beyond what 16-bit logits or a usual z-loss explain; the second in nats
# A float32 loss that once was ours up to rounding has no other terms, so it must stay close.
_ROUNDING, _GAP_OF_EXACT = 1e-5, 1e-4
_EXPLAIN_A_GAP = {"labels_not_shifted", "labels_shifted_twice", "padding_in_loss", "future_leak"}


class _Means(NamedTuple):
    ours: float
    step: float | None  # the step's own loss, if it is this pass's alone
    model: list[float]  # what the loss that the model returned may stand for


class LossCheck:
    """Once is not enough to compare: untrained, all tokens cost the same. Every method may wait for the device."""

    def __init__(self, context: Context, *, head_is_given: bool) -> None:
        self._context, self._head_is_given = context, head_is_given
        self._has_matched = self._has_told = False
        self._allowed = _RELATIVE_GAP
        self._gap: _Means | None = None

    @property
    def needs_proof(self) -> bool:
        """Whether only the training loss can show that the readout gives the model's logits."""
        return not self._context.probe.is_readout_verified or self._context.description.has_unproven_logits

    def compare(self, passes: list[Pass], loss: Tensor | None, first: FirstPass | None) -> str | None:
        """Take in a batch's passes and its loss, unless that is weighted. Every rank must call it.

        Returns:
            Why the readout cannot be relied on, if this batch has shown that.
        """
        context = self._context
        wanted = self.needs_proof or (context.ranks.rank == 0 and not self._has_told)
        means = _means(passes, loss) if wanted else None
        if self.needs_proof and (problem := self._problem_with_readout(means, first)):
            return problem
        if means is None or means.step is None or context.description.no_losses is not None:
            return None
        if abs(means.ours - means.step) > max(_RELATIVE_GAP * abs(means.step), _LEAST_GAP):
            self._gap = means
        return None

    def tell_of_gap(self, step: int, found: Collection[str]) -> None:
        """Say one line in a run at most, and none where a check in ``found`` explains the gap."""
        gap, self._gap = self._gap, None
        if gap is None or self._has_told or self._context.ranks.rank > 0:
            return
        self._has_told = True
        if not _EXPLAIN_A_GAP.intersection(found):
            self._context.say(
                f"HStats: at step {step}, a batch's mean cross-entropy is {gap.ours:.3f}, but the step's own loss is "
                f"{gap.step:.3f}. This is expected with extra loss terms, DPO or RL. If the step uses other targets, "
                "pass `batch_fn`."
            )

    def _problem_with_readout(self, means: _Means | None, first: FirstPass | None) -> str | None:
        context, theirs = self._context, []
        if means is not None and abs(means.ours) < float("inf"):
            theirs = means.model if means.step is None else [*means.model, means.step]
        gaps = [abs(means.ours - each) / (abs(each) or 1) for each in theirs] if means is not None else []
        matches = any(gap <= self._allowed for gap in gaps)
        if any(gap <= _ROUNDING for gap in gaps) and first is not None and first.autocast is None:
            is_wide = all(each.dtype.itemsize >= 4 for each in context.model.root.parameters())
            self._allowed = _GAP_OF_EXACT if is_wide else _RELATIVE_GAP
        some_match, some_differ = context.ranks.any(matches, bool(theirs) and not matches)
        self._has_matched |= some_match
        if some_match or (not some_differ and (self._has_matched or self._head_is_given)):
            return None
        if means is not None and theirs:
            why = (
                f"give a loss of {means.ours:.4f}, but the model's own is {theirs[-1]:.4f}. Return the logits from "
                "the model"
            )
        else:
            why = (
                "could not be verified against its loss. Return the logits from the model, confirm the head with "
                "`head=`"
            )
        if context.model.readout_fn is not None:
            return f"the model returns no logits, and those of `readout_fn` {why}."
        return f"the model returns no logits, and its final norm and head {why}, or pass {READOUT_FN}."


def _means(passes: list[Pass], loss: Tensor | None) -> _Means | None:
    if not passes or passes[0].losses is None or passes[0].tokens.targets is None:
        return None
    first = passes[0]
    losses = passes[0].losses[passes[0].tokens.targets >= 0]
    step = float(loss) if loss is not None and len(passes) == 1 else None
    return _Means(float(losses.mean()), step, first.model_loss.means(len(losses)) if first.model_loss else [])
