"""Whether an output depends on tokens that it must not see: change them, repeat the pass, and compare."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_hstats.health.checks.changes import Changes, TokenChange
from lightning_hstats.health.checks.family import Family, Review
from lightning_hstats.health.checks.repeats import NotRepeatable, PassOutputs, Repeats
from lightning_hstats.health.checks.trained import TrainedBatch
from lightning_hstats.model.discovery.nested import tensors_in
from lightning_hstats.model.discovery.tokens import could_be_ids
from lightning_hstats.model.discovery.tree import unwrapped
from lightning_hstats.records.base import Array

# Movements are relative to the state's norm. In float32, experts that batch their tokens round differently by up to
# 1e-6, and the smallest real leaks are near 1e-3. In 16 bits any movement at all may grow, so the first one decides.
_ROUNDING, _PROOF_IN_16_BITS = 2e-5, 2**-6
_OVER_FLOOR = 8  # times the movement between two equal passes, which a GPU's kernels may show
_FIRST_LENGTH, _LENGTH = 128, 32  # tokens of a row, at the first review and at later ones
_WITNESSES = 64  # positions of another row
_QUESTIONS = ("future_leak", "future_leak", "document_leak", "padding_leak")  # a pass each

_NOTHING_TO_CHANGE = {
    "future_leak": "no examined batch had two ordinary tokens to swap",
    "document_leak": "the model was not told of a second document in any examined row",
    "padding_leak": "no examined row had padding before real tokens",
}
_SUMMARIES = {
    "future_leak": "The model sees the tokens that it is to predict, so its loss says nothing about how it generates.",
    "document_leak": "The model is told where packed documents start, but one still sees another.",
    "padding_leak": "Real tokens see the padding, so the model's output depends on how a row was padded.",
}
_CHANGED = {"future_leak": "later tokens", "document_leak": "an earlier document", "padding_leak": "the padding"}
_ADVICE = {
    "future_leak": "Hide all later tokens there: pass `is_causal=True`, or a mask that ends at the diagonal.",
    "document_leak": "Give attention a mask by document. A Hugging Face model makes one from `position_ids`, but only "
    "with `use_cache=False` and no `attention_mask`.",
    "padding_leak": "Pass the attention mask down to every block, or pad on the right.",
}
_ACROSS_ROWS = (
    "It also crosses rows, as batch norm, a limit on an expert's tokens or one scale for a whole tensor do. If that is "
    "not meant, use a layer that treats each token by itself."
)


class _Leak(NamedTuple):
    layer: int | None  # the block whose output moves first
    place: str  # that, in words
    size: float
    is_proof: bool  # too large for rounding


@dataclass
class _Experiment:
    """One batch's questions, cut to the rows and the length that they need."""

    batch: TrainedBatch
    repeats: Repeats
    changes: list[TokenChange | None]  # for each of `_QUESTIONS`
    of_other_row: TokenChange | None
    witnesses: Tensor  # bool: positions of that other row
    kept: Tensor  # bool: all positions whose outputs are compared


class Leaks(Family):
    checks = ("future_leak", "document_leak", "padding_leak")
    needs_training = False
    is_collective = True

    def review(self, review: Review) -> None:
        due = [c for c in self.checks if c in review.open and (review.is_thorough or c not in review.passed_before)]
        if not due:
            return
        experiment = None
        with review.guard(*self.checks):
            experiment = self._prepare(review, due)
        # A pass may wait for the other ranks, so all make the same ones: without a change of its own, a rank repeats.
        asked = [experiment is not None and experiment.changes[index] is not None for index in range(len(_QUESTIONS))]
        some_cannot, *asked = self.run.ranks.any(experiment is None, *asked)
        if experiment is None or some_cannot or not any(asked):
            return
        base = self._run(review, experiment, None, self.checks)
        changed = {
            index: self._run(review, experiment, experiment.changes[index], [check])
            for index, check in enumerate(_QUESTIONS)
            if asked[index]
        }
        (has_moved,) = self.run.ranks.any(self._has_moved(review, experiment, base, changed))
        same = other = base
        if has_moved:
            same, other = (
                self._run(review, experiment, change, self.checks) for change in (None, experiment.of_other_row)
            )
        for index, outputs in changed.items():
            change = experiment.changes[index]
            if change is not None and base and same and other and outputs:
                with review.guard(_QUESTIONS[index]):
                    self._conclude(review, _QUESTIONS[index], experiment, change, _Passes(base, same, other, outputs))

    def _prepare(self, review: Review, due: list[str]) -> _Experiment | None:
        runner = self.run.probe.runner
        if runner is None:
            review.skip("it needs extra passes, and there is no probe", *self.checks)
        if runner is None or not review.batches:
            return None
        batch = review.batches[-1]  # what the step has left on the model belongs to this one
        maker = Changes(batch, self.special, _LENGTH if review.passed_before else _FIRST_LENGTH)
        found: dict[str, list[TokenChange]] = {}
        if batch.shift != 1:
            review.skip("the model is not trained on the next token", *self.checks)
        elif _encoder_has_same_ids(batch):
            review.skip("the encoder is given the decoder's own tokens", *self.checks)
        elif maker.has_ids:
            found = {
                "future_leak": maker.of_later_tokens(),
                "document_leak": maker.of_earlier_document(),
                "padding_leak": maker.of_padding(),
            }
        for check in self.checks:
            if not found.get(check):
                review.skip(_NOTHING_TO_CHANGE[check], check)
        changes = [found[check].pop() if check in due and found.get(check) else None for check in _QUESTIONS]
        rows = sorted({change.row for change in changes if change is not None})
        other_row = next((row for row in range(len(batch.ids)) if row not in rows), None)
        length = max((change.length for change in changes if change is not None), default=batch.ids.shape[1])
        try:
            repeats = Repeats(runner, batch.example, rows if other_row is None else [*rows, other_row], length)
        except NotRepeatable as error:
            review.reasons |= dict.fromkeys(self.checks, str(error))
            return None
        if not repeats.uses_own_call:
            changes = [
                change if check == "future_leak" else None for check, change in zip(_QUESTIONS, changes, strict=True)
            ]
            review.skip("the step's own call cannot be repeated", "document_leak", "padding_leak")
        changes = [None if change is None else change.cut(repeats.rows, repeats.length) for change in changes]
        real = batch.token_mask[repeats.rows, : repeats.length]
        witnesses, of_other_row = torch.zeros_like(real), None
        if other_row is not None and maker.has_ids:
            of_other_row = maker.of_other_row(other_row).cut(repeats.rows, repeats.length)
            witnesses[of_other_row.row] = real[of_other_row.row] & (real[of_other_row.row].cumsum(0) <= _WITNESSES)
        kept = witnesses.clone()
        for change in changes:
            if change is not None:
                kept |= change.watched
        return _Experiment(batch, repeats, changes, of_other_row, witnesses, kept)

    def _run(
        self, review: Review, experiment: _Experiment, change: TokenChange | None, checks: Sequence[str]
    ) -> PassOutputs | None:
        with review.guard(*checks):
            try:
                return experiment.repeats.run(experiment.kept, change)
            except NotRepeatable as error:
                review.skip(str(error), *checks)
        return None

    def _has_moved(
        self, review: Review, experiment: _Experiment, base: PassOutputs | None, changed: dict[int, PassOutputs | None]
    ) -> bool:
        with review.guard(*self.checks):
            for index, outputs in changed.items():
                change = experiment.changes[index]
                if base and outputs and change and _first_leak(base, base, outputs, change.watched[experiment.kept]):
                    return True
        return False

    def _conclude(
        self, review: Review, check: str, experiment: _Experiment, change: TokenChange, passes: "_Passes"
    ) -> None:
        watched = change.watched[experiment.kept]
        leak = _first_leak(passes.base, passes.same, passes.changed, watched)
        if leak is None:
            if check not in review.reasons:
                review.passes(check)
            return
        review.passed.discard(check)
        if not leak.is_proof:
            review.skip("outputs are not finite, or moved too little to tell a leak from rounding", check)
            return
        if check == "future_leak" and not leak.layer and not self._is_meant_to_be_causal(experiment.batch):
            review.skip("the model sees later tokens, and nothing shows that it is trained on the next one", check)
            return
        crosses_rows = _first_leak(passes.base, passes.same, passes.other_row, watched) is not None
        crosses_rows |= (
            _first_leak(passes.base, passes.same, passes.changed, experiment.witnesses[experiment.kept]) is not None
        )
        review.find(
            check,
            "warning" if crosses_rows or check == "document_leak" else "error",
            _SUMMARIES[check],
            evidence=f"changing {_CHANGED[check]} moved a state by {leak.size:.2g} of its norm, first {leak.place}",
            advice=_ACROSS_ROWS if crosses_rows else _ADVICE[check],
            layer=leak.layer,
        )

    def _is_meant_to_be_causal(self, batch: TrainedBatch) -> bool:
        """With bare ids and no loss to go by, a model that sees all tokens may be a masked or a prefix model."""
        if batch.proof is not None or batch.example.has_labels:
            return True
        if not self.run.inspecting:
            return False
        if batch.labelled[:, -1].any():  # the data hold targets of their own
            return True
        parts = self.run.model
        names = [type(unwrapped(parts.modules[path])).__name__ for path in parts.callers]
        flags = [getattr(module, name, None) for module in parts.root.modules() for name in ("is_causal", "causal")]
        says_so = any(name.endswith("ForCausalLM") for name in names) or any(flag is True for flag in flags)
        return says_so and self.special.mask is None


def _encoder_has_same_ids(batch: TrainedBatch) -> bool:
    """As in an autoencoder. A change could then reach the encoder, which rightly sees all tokens."""
    call = batch.example.call
    if call is None or not batch.example.is_decoder:
        return False
    given = [each.cpu() for each in tensors_in(call.arguments).values() if could_be_ids(each)]
    return sum(torch.equal(each, batch.ids) or torch.equal(each.T, batch.ids) for each in given) > 1


class _Passes(NamedTuple):
    base: PassOutputs
    same: PassOutputs  # unchanged again
    other_row: PassOutputs  # with another row changed
    changed: PassOutputs


def _first_leak(base: PassOutputs, same: PassOutputs, changed: PassOutputs, watched: Tensor) -> _Leak | None:
    """Return the first layer at which the ``watched`` outputs move by more than in an unchanged pass."""
    if not watched.any():
        return None
    rounding = 0.0 if base.is_narrow else _ROUNDING
    # A model whose depth follows its input may run other blocks after some layer.
    layers = zip(base.blocks, changed.blocks, base.values, same.values, changed.values, strict=False)
    for index, (block, changed_block, values, same_values, changed_values) in enumerate(layers):
        if block != changed_block:
            break
        size, floor = _movement(values, changed_values, watched), _movement(values, same_values, watched)
        if not size <= max(rounding, _OVER_FLOOR * floor):
            place = f"in block {block}" if block is not None else "after the blocks" if index else "before the blocks"
            is_proof = math.isfinite(size) and (not base.is_narrow or size > _PROOF_IN_16_BITS)
            return _Leak(block, place, size, is_proof)
    return None


def _movement(before: Array, after: Array, watched: Tensor) -> float:
    before, after = before[watched.numpy()], after[watched.numpy()]
    with np.errstate(all="ignore"):
        return float((np.linalg.norm(after - before, axis=1) / np.linalg.norm(before, axis=1).clip(1e-30)).max())
