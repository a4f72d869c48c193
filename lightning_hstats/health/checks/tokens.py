"""Whether the start and end tokens are where they belong."""

import re
from collections import Counter, deque

import torch
from torch.nn.functional import pad

from lightning_hstats.functional.layout import IGNORED
from lightning_hstats.health.checks.family import CheckedRun, Family, Review
from lightning_hstats.health.checks.row_ends import RowEnds, count_row_ends
from lightning_hstats.health.checks.trained import TrainedBatch
from lightning_hstats.model.capture.passes import Pass
from lightning_hstats.model.discovery.special_ids import SpecialIds
from lightning_hstats.model.discovery.tokens import TokenLayout

_LEAST_SHARE = 0.5  # of the rows; a few may begin so by chance, as after an empty document
_TEMPLATE_TOKENS = 2  # a chat template's own end of turn comes at most so far before the end token
_RECENT_PASSES = 32
_LEAST_ROWS = 16  # to speak of a share of them
_CUT_SHARE, _EMPTY_SHARE = 0.5, 0.2
_PUNCTUATION = re.compile(r"""\s*[.!?…。！？,;:"'”’)\]}]*\s*""")


class SpecialTokens(Family):
    checks = ("eos_not_trained", "double_bos", "nothing_supervised")
    needs_training = False

    def __init__(self, run: CheckedRun, special: SpecialIds) -> None:
        super().__init__(run, special)
        self._ends_trained = self._ends_left_out = 0
        self._closings: Counter[int] = Counter()  # the last trained tokens before an end token that is left out
        self._inside_answers: set[int] = set()  # those of them that also come elsewhere in a trained text
        self._rows = self._doubled_rows = 0
        self._recent: deque[TokenLayout] = deque(maxlen=_RECENT_PASSES)
        self._ends = RowEnds()

    def observe(self, seen: Pass) -> None:
        if (seen.split == "train" or self.run.inspecting) and seen.tokens.has_targets:
            self._recent.append(seen.tokens)

    def review(self, review: Review) -> None:
        if review.batches and self._recent:
            self._ends += count_row_ends(list(self._recent), self.special)
            self._recent.clear()
        self._check_end(review)
        self._check_start(review)
        self._check_supervision(review)

    def _check_end(self, review: Review) -> None:
        eos = self.special.eos
        if eos is None:
            review.skip("the EOS token is not known: pass `tokenizer=`", "eos_not_trained")
            return
        for batch in review.batches:
            if batch.shift == 1 and (batch.proof is not None or batch.example.has_labels):
                self._ends_trained += int((batch.targets == eos).sum())
                self._note_left_out(batch, eos)
        is_also_padding, ends = eos == self.special.pad, self._ends
        if not self._ends_trained and self._ends_left_out >= (1 if is_also_padding else 2):
            if self._may_end_otherwise():
                review.skip("all answers end with the same token, which may be an end-of-turn token", "eos_not_trained")
                return
            cause = "EOS is also the pad token, which the collator removes from the labels. " if is_also_padding else ""
            review.find(
                "eos_not_trained",
                "error",
                "Answers end with the EOS token, but it is never a target, so the model does not learn to stop.",
                evidence=f"id {eos} ends {self._ends_left_out:,} trained texts, and is a target in none",
                advice=(
                    f"{cause}Set labels to -100 by the attention mask instead of by token id, or use another pad token."
                ),
            )
        elif ends.are_answers and ends.ended and ends.cut_off >= max(_LEAST_ROWS, _CUT_SHARE * ends.rows):
            review.find(
                "eos_not_trained",
                "warning",
                "Most answers are truncated before their EOS token, so the model rarely learns to stop.",
                evidence=f"{ends.cut_off:,} of {ends.rows:,} sequences reach the length limit without id {eos}",
                advice="Raise the length limit, or drop the samples that exceed it.",
            )
        elif self._ends_trained and not (ends.are_answers and ends.cut_off >= _CUT_SHARE * ends.rows):
            review.passes("eos_not_trained")
        else:
            review.skip("too few examined answers ended with the EOS token", "eos_not_trained")

    def _note_left_out(self, batch: TrainedBatch, eos: int) -> None:
        """Count the end tokens that close a trained text, and are not trained themselves."""
        ids = batch.ids
        special = torch.isin(ids, torch.tensor(sorted(self.special.all)))
        is_trained = pad(batch.targets[:, :-1] == ids[:, 1:], (1, 0))
        for row, end in ((ids == eos) & batch.follows).nonzero().tolist():
            if end < 2 or not is_trained[row, end - 1]:
                continue
            # A model that is quite sure of the end has no gradient there either.
            is_ignored_by_id = batch.targets[row, end - 1] == IGNORED and eos == self.special.pad
            is_left_out = not batch.labelled[row, end - 1] or is_ignored_by_id
            if is_left_out and not special[row, end - _TEMPLATE_TOKENS : end].any():
                self._ends_left_out += 1
                self._closings.update(set(ids[row, end - _TEMPLATE_TOKENS : end].tolist()))
        has_more_after = pad(is_trained[:, _TEMPLATE_TOKENS:] & is_trained[:, 1:-1], (0, _TEMPLATE_TOKENS))
        is_last_turn = (~is_trained & pad(is_trained[:, 1:], (0, 1)))[:, 1:].sum(1, keepdim=True) <= 1
        self._inside_answers |= self._closings.keys() & set(ids[is_trained & has_more_after & is_last_turn].tolist())

    def _may_end_otherwise(self) -> bool:
        """Whether all answers close with a token that serves nothing else, though no tokenizer calls it special."""
        for token, count in self._closings.items():
            is_text = token in self._inside_answers or _PUNCTUATION.fullmatch(self.run.vocabulary.decode([token]))
            if count == self._ends_left_out and not is_text:
                return True
        return False

    def _check_start(self, review: Review) -> None:
        bos = self.special.bos
        if bos is None:
            review.skip("the BOS token is not known", "double_bos")
            return
        for batch in review.batches:
            if batch.example.is_decoder:
                review.skip("a decoder's own start token may come before the BOS token", "double_bos")
                continue
            if bos == self.special.pad and batch.padding is None:
                review.skip("the BOS token is also the pad token, and there is no mask", "double_bos")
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
                "Sequences begin with two BOS tokens, which does not match the model's input at inference.",
                evidence=f"{self._doubled_rows:,} of {self._rows:,} examined sequences begin with id {bos} twice",
                advice="The chat template already adds one, so tokenize its text with `add_special_tokens=False`.",
            )
        elif self._rows:
            review.passes("double_bos")

    def _check_supervision(self, review: Review) -> None:
        ends = self._ends
        if not self.run.description.causal or self.run.description.no_losses:
            review.skip("the labels are not known to be next tokens", "nothing_supervised")
        elif ends.without_target >= max(_LEAST_ROWS // 4, _EMPTY_SHARE * ends.rows):
            review.find(
                "nothing_supervised",
                "error" if ends.without_target == ends.rows else "warning",
                "Many sequences have no target, so they cost compute and teach the model nothing.",
                evidence=f"all labels are ignored in {ends.without_target:,} of {ends.rows:,} sequences",
                advice=(
                    "Raise the length limit if it truncates the answers, and check that the collator finds where "
                    "they start. If sequences are masked on purpose, ignore this check."
                ),
            )
        elif ends.rows >= _LEAST_ROWS or (review.is_last and ends.rows and not ends.without_target):
            review.passes("nothing_supervised")
        else:
            review.skip("too few sequences with labels have been seen", "nothing_supervised")
