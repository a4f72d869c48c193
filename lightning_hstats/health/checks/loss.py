"""Whether the step's cross-entropy is taken of the softmax of each token's own logits."""

import torch

from lightning_hstats.health.checks.family import Family, Review
from lightning_hstats.health.checks.trained import TrainedBatch
from lightning_hstats.model.capture.losses.used import CORNER, UsedLogProbs

_NORMALIZED = 0.1  # the logarithm of the sum of the probabilities, as far as 16 bits move it
_SAME_LOGITS = 0.15  # of their spread


class WrongLoss(Family):
    """Temperatures, caps, masks and focal weights change the logits on purpose, and are left alone."""

    checks = ("wrong_loss",)

    def review(self, review: Review) -> None:
        for batch in review.batches:
            used = batch.example.used_log_probs
            mistake = (used and _mistake_in(used)) or self._mistake_in_order(batch)
            if mistake:
                summary = (
                    "The loss is not the cross-entropy of the model's predictions, so training optimizes the wrong "
                    "objective."
                )
                review.find("wrong_loss", "error", summary, evidence=mistake[0], advice=mistake[1])
            elif (used is not None and _is_normalized(used)) or batch.proof == "loss":
                review.passes(*self.checks)
            else:
                review.skip("the loss is compiled, fused, or not a plain cross-entropy", *self.checks)

    def _mistake_in_order(self, batch: TrainedBatch) -> tuple[str, str] | None:
        ours = batch.example.tokens.targets
        if (
            ours is None
            or batch.proof != "gradient"
            or batch.shift is not None
            or self.run.description.latest_seen != 0
        ):
            return None
        ours, theirs = ours.cpu(), batch.targets
        is_same_set = torch.equal(ours[ours >= 0].sort().values, theirs[theirs >= 0].sort().values)
        if not self.run.description.causal or not is_same_set or (ours == theirs)[ours >= 0].float().mean() > 0.5:
            return None
        return (
            "the gradient trains the batch's labels, but most of them at the wrong positions",
            "Flatten the logits and the labels in the same order. One of them is time-first, and the other is "
            "batch-first.",
        )


def _is_normalized(used: UsedLogProbs) -> bool:
    return not used.values.float().logsumexp(1).cpu().abs().median() > _NORMALIZED


def _mistake_in(used: UsedLogProbs) -> tuple[str, str] | None:
    """Return the evidence and the advice."""
    values, operators = used.values.float().cpu(), used.operators
    if not _is_normalized(used) and set(operators) <= {"Softmax", "LogSoftmax", "Log"}:
        total = float(values.logsumexp(1).median().exp())
        return (
            f"the probabilities that the loss uses for a token add up to {total:.3g}",
            "Pass the logits to `cross_entropy`, with the vocabulary as their second dimension. `nll_loss` needs "
            "their `log_softmax` over the vocabulary.",
        )
    if operators[:2] in (("LogSoftmax", "Softmax"), ("LogSoftmax", "Sigmoid")):
        return (
            f"`cross_entropy` is given the output of a {operators[1].lower()}, so no token's probability can be more "
            "than 2.7 times another's",
            "Pass the raw logits: `cross_entropy` applies the softmax itself.",
        )
    if operators == ("LogSoftmax",) and values.shape[1] == used.head.width > CORNER and not _are_of_tokens(used):
        return (
            "the values that the loss uses as one token's logits come from different tokens",
            "Use `transpose(1, 2)` or `flatten(0, 1)` on the logits. `view` and `reshape` do not move a dimension.",
        )
    return None


def _are_of_tokens(used: UsedLogProbs) -> bool:
    """A log-softmax subtracts one number from all of a token's logits."""
    values, corner = used.values[:, :CORNER].float().cpu(), used.head.corner.float().cpu()
    rounding = 4 * torch.finfo(torch.bfloat16).eps * values.abs().amax(1) * (used.head.corner.dtype.itemsize < 4)
    values, corner = values - values.mean(1, keepdim=True), corner - corner.mean(1, keepdim=True)
    nearest = torch.cdist(values, corner).amin(1)
    return not (nearest > _SAME_LOGITS * values.norm(dim=1) + rounding + 1e-3).float().mean() > 0.5
