"""Comparing our losses with the step's own, which shows up targets that we cannot see and a readout that is wrong."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from lightning_hstats.errors import warn
from lightning_hstats.model.capture.passes import Pass
from lightning_hstats.monitors.base import Context

_RELATIVE_GAP, _LEAST_GAP = 0.02, 0.01  # beyond what 16-bit logits explain; the second in nats
_READOUT_GAP = 0.005  # relative; a usual z-loss stays below it


class _Means(NamedTuple):
    ours: float
    step: float | None  # the step's own loss, if it is this pass's alone
    model: list[float]  # what the loss that the model returned may stand for


class LossCheck:
    """Once is not enough to compare: untrained, all tokens cost the same. Every method may wait for the device."""

    def __init__(self, context: Context, *, head_is_given: bool) -> None:
        self._context, self._head_is_given = context, head_is_given
        self._has_matched = self._has_told = False
        self._gap: _Means | None = None

    def compare(self, passes: list[Pass], loss: Tensor | None) -> None:
        """Take in a batch's passes and its loss, unless that is weighted. Every rank must call it."""
        context = self._context
        if context.probe.readout_lost:
            return
        wanted = not context.probe.is_readout_verified or (context.ranks.rank == 0 and not self._has_told)
        means = _means(passes, loss) if wanted else None
        if not context.probe.is_readout_verified:
            self._verify_readout(means)
        if means is None or means.step is None or context.description.no_losses is not None:
            return
        if abs(means.ours - means.step) > max(_RELATIVE_GAP * abs(means.step), _LEAST_GAP):
            self._gap = means

    def tell_of_gap(self, step: int, *, is_explained: bool) -> None:
        """Say one line in a run at most, and none where a finding explains the gap."""
        gap, self._gap = self._gap, None
        if gap is None or self._has_told or self._context.ranks.rank > 0:
            return
        self._has_told = True
        if not is_explained:
            self._context.say(
                f"HStats: at step {step}, a batch's mean cross-entropy is {gap.ours:.3f}, and the step's own loss "
                f"{gap.step:.3f}. Under DPO or RL they should differ; if the step uses other targets, pass `batch_fn`."
            )

    def _verify_readout(self, means: _Means | None) -> None:
        context, theirs = self._context, []
        if means is not None and abs(means.ours) < float("inf"):
            theirs = means.model if means.step is None else [*means.model, means.step]
        matches = means is not None and any(abs(means.ours - each) <= _READOUT_GAP * abs(each) for each in theirs)
        some_match, some_differ = context.ranks.any(matches, bool(theirs) and not matches)
        self._has_matched |= some_match
        if some_match or (not some_differ and (self._has_matched or self._head_is_given)):
            return
        if means is not None and theirs:
            why = f"give a loss of {means.ours:.3f} where its own is {theirs[-1]:.3f}. Let it return its logits"
        else:
            why = "could not be verified against its loss. Let it return its logits, or vouch for them with `head=`"
        reason = f"the model makes no logits, and its final norm and head {why}."
        context.description = replace(context.description, no_losses=reason)
        context.probe.readout_lost = True
        if context.ranks.rank == 0:
            warn(f"No loss curve and no JSD are logged: {reason} Training goes on.")


def _means(passes: list[Pass], loss: Tensor | None) -> _Means | None:
    if not passes or passes[0].losses is None or passes[0].tokens.targets is None:
        return None
    first = passes[0]
    losses = passes[0].losses[passes[0].tokens.targets >= 0]
    step = float(loss) if loss is not None and len(passes) == 1 else None
    return _Means(float(losses.mean()), step, first.model_loss.means(len(losses)) if first.model_loss else [])
