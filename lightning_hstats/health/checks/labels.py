"""Whether each position is trained on the right token."""

import torch

from lightning_hstats.health.checks.family import Family, Review
from lightning_hstats.health.checks.trained import TrainedBatch
from lightning_hstats.model.discovery.module_kinds import output_width
from lightning_hstats.model.discovery.tree import unwrapped, within

_SHIFTS = ("labels_not_shifted", "labels_shifted_twice")
_SHOWN_BY = {"gradient": "the loss's gradient trains", "loss": "the loss matches, up to rounding, that of training"}


class LabelChecks(Family):
    checks = (*_SHIFTS, "padding_in_loss")
    needs_training = False

    def review(self, review: Review) -> None:
        for batch in review.batches:
            if batch.proof is None:
                review.skip("neither the gradient nor the loss shows which tokens are trained", *self.checks)
            elif batch.shift is None or (batch.shift != 1 and not self.run.description.causal):
                review.skip("the model is not trained on the next token", *self.checks)
            else:
                self._check_shift(review, batch, _SHOWN_BY[batch.proof])
                self._check_padding(review, batch, _SHOWN_BY[batch.proof])

    def _check_shift(self, review: Review, batch: TrainedBatch, shown_by: str) -> None:
        """Compare the token that an output is trained on with the latest one that it depends on."""
        assert batch.shift is not None
        latest, count = self._latest_seen(), int((batch.targets >= 0).sum())
        severity, doubt = "error", ""
        if latest is None and _is_given_shifted_labels(batch):
            latest = 0
        elif latest is None:
            severity, latest = "warning", 0
            doubt = " If the model shifts its own input, this is not a mistake. That could not be tested."
        if latest + 1 in batch.shifts or batch.shift == 1 <= latest:  # the last is a leak
            review.passes(*_SHIFTS)
        elif batch.shift <= latest:
            review.passes("labels_shifted_twice")
            review.find(
                "labels_not_shifted",
                severity,
                "Each position is trained to output its own input token, so the model learns to copy instead of "
                "predict.",
                evidence=f"{shown_by} {count:,} positions of a batch on their own input token",
                advice=_advice_on_copying(batch) + doubt,
            )
        elif self._has_several_heads():
            review.skip("the model has several heads, and another may predict the next token", *_SHIFTS)
        else:
            review.passes("labels_not_shifted")
            cause = "A Hugging Face model shifts them itself, so pass `labels=input_ids`."
            if latest < 0:
                cause = "This model shifts its own input, so compare its logits with the unshifted ids."
            review.find(
                "labels_shifted_twice",
                severity,
                "Each position is trained on the token after the next, so the model will skip every other token.",
                evidence=f"{shown_by} {count:,} positions of a batch on the token two positions after their last input",
                advice=f"Shift the labels only once. {cause}{doubt}",
            )

    def _latest_seen(self) -> int | None:
        if self.run.description.latest_seen is not None:
            return self.run.description.latest_seen
        parts = self.run.model
        callers = (type(unwrapped(parts.modules[path])).__module__ for path in parts.callers[-1:])
        return 0 if any(name.startswith("transformers.") for name in callers) else None

    def _has_several_heads(self) -> bool:
        parts = self.run.model
        for path, module in parts.modules.items():
            is_other = not any(
                within(path, known) or within(known, path) for known in (parts.head or "", *parts.blocks)
            )
            if is_other and output_width(module) == parts.vocab_size:
                return True
        return False

    def _check_padding(self, review: Review, batch: TrainedBatch, shown_by: str) -> None:
        padding = batch.padding
        if padding is None or not padding.any():
            review.skip("no examined batch had a mask that marks padding", "padding_in_loss")
            return
        # The last pad on the left rightly predicts the first token, and a pad on the right may stand for the end.
        inside = padding[:, :-1] & padding[:, 1:]
        trained = int((inside & (batch.targets[:, :-1] >= 0)).sum())
        if trained:
            name, total = batch.example.mask_name, int(padding.sum())
            review.find(
                "padding_in_loss",
                "warning",
                "The model is trained to predict padding, which wastes compute and makes the loss look too low.",
                evidence=f"{shown_by} {trained:,} of {total:,} positions that `{name}` marks as padding",
                advice="Set the labels to -100 at the padding: `labels = ids.masked_fill(attention_mask == 0, -100)`.",
            )
        else:
            review.passes("padding_in_loss")


def _is_given_shifted_labels(batch: TrainedBatch) -> bool:
    """Whether the ids that the blocks get are another tensor of the batch, from its second token on."""
    ids, call = batch.ids, batch.example.call
    given = [each.cpu() for each in call.tensors.values()] if call else []
    from_second_token = [each[:, 1:] for each in given if each.shape == ids.shape]
    from_second_token += batch.example.other_targets.cpu()[:, :-1, 1::3].unbind(2)
    return any(torch.equal(each.long(), ids[:, :-1]) for each in from_second_token)


def _advice_on_copying(batch: TrainedBatch) -> str:
    if _is_given_shifted_labels(batch):
        return (
            "The labels are already shifted, but the model receives them as its input. Pass it the input ids instead."
        )
    if batch.example.is_decoder:
        return "Give the decoder the labels shifted to the right, with a start token in front."
    return "Shift the labels once: compare `logits[:, :-1]` with `ids[:, 1:]`."
