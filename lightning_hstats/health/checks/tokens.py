"""Whether the start and end tokens are where they belong."""

import torch

from lightning_hstats.functional.layout import IGNORED
from lightning_hstats.health.checks.family import CheckedRun, Family, Review
from lightning_hstats.health.checks.trained import TrainedBatch
from lightning_hstats.model.discovery.special_ids import SpecialIds

_LEAST_SHARE = 0.5  # of the rows; a few may begin so by chance, as after an empty document
_TEMPLATE_TOKENS = 2  # a chat template's own end of turn comes at most so far before the end token


class SpecialTokens(Family):
    checks = ("eos_not_trained", "double_bos")
    needs_training = False

    def __init__(self, run: CheckedRun, special: SpecialIds) -> None:
        super().__init__(run, special)
        self._ends_trained = self._ends_left_out = 0
        self._rows = self._doubled_rows = 0

    def review(self, review: Review) -> None:
        self._check_end(review)
        self._check_start(review)

    def _check_end(self, review: Review) -> None:
        eos = self.special.eos
        if eos is None:
            review.skip("the end token is not known: pass `tokenizer=`", "eos_not_trained")
            return
        for batch in review.batches:
            if batch.shift == 1 and (batch.proof is not None or batch.example.has_labels):
                self._ends_trained += int((batch.targets == eos).sum())
                self._ends_left_out += self._count_left_out(batch, eos)
        is_also_padding = eos == self.special.pad
        if self._ends_trained:
            review.passes("eos_not_trained")
        elif self._ends_left_out >= (1 if is_also_padding else 2):
            cause = "It is also the pad token, which the collator leaves out of the labels. " if is_also_padding else ""
            review.find(
                "eos_not_trained",
                "error",
                "Answers end with the end token, but it is never a target, so the model does not learn to stop.",
                evidence=f"id {eos} ends {self._ends_left_out:,} trained texts, and is a target in none",
                advice=f"{cause}Set labels to -100 by the attention mask and not by id, or use another pad token.",
            )
        else:
            review.skip("no examined answer ended with the end token", "eos_not_trained")

    def _count_left_out(self, batch: TrainedBatch, eos: int) -> int:
        """Count the end tokens that close a trained text, and are not trained themselves."""
        ids, count = batch.ids, 0
        special = torch.isin(ids, torch.tensor(sorted(self.special.all)))
        for row, end in ((ids == eos) & batch.follows).nonzero().tolist():
            if end < 2 or batch.targets[row, end - 2] != ids[row, end - 1]:
                continue
            # A model that is quite sure of the end has no gradient there either.
            is_ignored_by_id = batch.targets[row, end - 1] == IGNORED and eos == self.special.pad
            is_left_out = not batch.labelled[row, end - 1] or is_ignored_by_id
            if is_left_out and not special[row, end - _TEMPLATE_TOKENS : end].any():
                count += 1
        return count

    def _check_start(self, review: Review) -> None:
        bos = self.special.bos
        if bos is None:
            review.skip("no start token is known", "double_bos")
            return
        for batch in review.batches:
            if batch.example.is_decoder:
                review.skip("a decoder's own start token may come before the text's", "double_bos")
                continue
            if bos == self.special.pad and batch.padding is None:
                review.skip("the start token is also the pad token, and there is no mask", "double_bos")
                continue
            for ids, token_mask in zip(batch.ids, batch.token_mask, strict=True):
                start = ids[token_mask][:3].tolist()
                self._rows += len(start) == 3
                self._doubled_rows += len(start) == 3 and start[0] == start[1] == bos != start[2]
        least_rows = 2 if bos == self.special.eos else 1
        if self._doubled_rows >= max(least_rows, _LEAST_SHARE * self._rows):
            review.find(
                "double_bos",
                "error",
                "Rows begin with two start tokens, which is not what the model will be given when it is used.",
                evidence=f"{self._doubled_rows:,} of {self._rows:,} examined rows begin with id {bos} twice",
                advice="The chat template adds one already, so tokenize its text with `add_special_tokens=False`.",
            )
        elif self._rows:
            review.passes("double_bos")
