"""Whether a trained output depends on tokens that it must not see: change them, repeat the pass, and compare."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hstats.health.checks.changes import Changes, TokenChange
from lightning_hstats.health.checks.comparison import Answer, Difference, Watched, compare, have_moved
from lightning_hstats.health.checks.family import Family, Review
from lightning_hstats.health.checks.repeats import Cut, NotRepeatable, PassOutputs, Repeats, can_be_cut
from lightning_hstats.health.checks.trained import TrainedBatch
from lightning_hstats.model.discovery.tokens import could_be_ids
from lightning_hstats.model.discovery.tree import unwrapped
from lightning_hstats.model.probe.operations import Operations
from lightning_hstats.model.probe.runner import Runner

_FIRST_LENGTH, _LENGTH = 128, 32  # tokens of a row, at the first review and at later ones
_QUESTIONS = ("future_leak", "future_leak", "document_leak", "padding_leak")  # a pass each

_NOTHING_TO_CHANGE = {
    "future_leak": "no examined batch had two ordinary tokens to swap",
    "document_leak": "no examined sequence marked the start of a second document",
    "padding_leak": "no examined sequence had padding before real tokens",
}
_LONGEST_PAUSE = 1600  # steps
_TOO_NOISY = "the outputs are not finite, or changed too little to rule out rounding"
_SUMMARIES = {
    "future_leak": "The model can attend to future tokens, so its loss says nothing about how well it generates.",
    "document_leak": "The model receives the boundaries of packed documents, but can still attend across them.",
    "padding_leak": "Real tokens can attend to padding, so the model's output depends on how a sequence was padded.",
}
_CHANGED = {"future_leak": "later tokens", "document_leak": "an earlier document", "padding_leak": "the padding"}
_ADVICE = {
    "future_leak": "Make attention causal: pass `is_causal=True`, or a lower-triangular mask.",
    "document_leak": (
        "Use a block-diagonal attention mask. A Hugging Face model builds one from `position_ids`, but only with "
        "`use_cache=False` and no `attention_mask`."
    ),
    "padding_leak": "Pass the attention mask down to every block, or pad on the right.",
}
_COMPETING = (
    "Tokens compete for slots in this block, as in expert choice, mixture of depths or an expert capacity limit. "
    "Such designs look ahead on purpose, and need a causal router to generate. If this is not intended, check the "
    "block's mask."
)
_WHOLE_BATCH = (
    "The leak comes from a statistic of the whole batch, as in batch norm or an expert capacity limit. If this is "
    "not intended, use a layer that treats each token independently."
)


class _Questions(NamedTuple):
    """What this rank would ask of one batch."""

    runner: Runner
    batch: TrainedBatch
    changes: list[TokenChange | None]  # for each of `_QUESTIONS`
    can_be_cut: bool


class Leaks(Family):
    """A pass may wait for the other ranks, so all make the same ones: without a change of its own, a rank repeats."""

    checks = ("future_leak", "document_leak", "padding_leak")
    needs_training = False
    is_collective = True
    is_deep = True

    _repeated_at = 0  # `Review.steps_seen`, when the checks that had passed last ran

    def review(self, review: Review) -> None:
        pause = min(3 * self._repeated_at, _LONGEST_PAUSE)  # so each interval is four times the last
        is_repeat = review.is_thorough and (review.is_last or review.steps_seen >= self._repeated_at + pause)
        if is_repeat:
            self._repeated_at = review.steps_seen
        due = [c for c in self.checks if c in review.open and (is_repeat or c not in review.passed_before)]
        if not due:
            return
        questions, repeats = None, None
        with review.guard(*self.checks):
            questions = self._ask(review, due)
        cut = self._agree_on_cut(questions)
        changes: list[TokenChange | None] = [None] * len(_QUESTIONS)
        if questions is not None:
            with review.guard(*self.checks):
                repeats = Repeats(questions.runner, questions.batch.example, cut, in_training_mode=review.is_deep)
                changes = _that_fit(review, questions.changes, repeats)
        some_cannot, *asked = self.run.ranks.any(repeats is None, *(change is not None for change in changes))
        if questions is None or repeats is None or some_cannot or not any(asked):
            return

        moved = self._first_look(review, questions.batch, repeats, changes, asked)
        for check, change, has_moved in zip(_QUESTIONS, changes, self.run.ranks.any(*moved), strict=True):
            if has_moved:
                self._confirm(review, check, questions, repeats, change, is_cut=cut is not None)
        answered = {check for check, change in zip(_QUESTIONS, changes, strict=True) if change is not None}
        review.passes(*answered - review.reasons.keys() - review.findings.keys())

    def _ask(self, review: Review, due: list[str]) -> _Questions | None:
        runner = self.run.probe.runner
        if runner is None:
            review.skip("it needs extra passes, and there is no probe", *self.checks)
        if runner is None or not review.batches:
            return None
        batch = review.batches[-1]  # what the step has left on the model belongs to this one
        found: dict[str, list[TokenChange]] = {}
        if batch.shift is None or (batch.shift == 0 and self.run.description.latest_seen != -1):
            review.skip("the model is not trained on the next token", *self.checks)
        elif _encoder_has_same_ids(batch):
            review.skip("the encoder receives the decoder's own tokens", *self.checks)
        elif (maker := Changes(batch, self.special, _LENGTH if review.passed_before else _FIRST_LENGTH)).has_ids:
            found["future_leak"] = maker.of_later_tokens()
            if batch.shift == 1:
                found |= {"document_leak": maker.of_earlier_document(), "padding_leak": maker.of_padding()}
            else:
                review.skip("the outputs do not line up with the next tokens", "document_leak", "padding_leak")
        for check in self.checks:
            if not found.get(check):
                review.skip(_NOTHING_TO_CHANGE[check], check)
        changes = [found[check].pop() if check in due and found.get(check) else None for check in _QUESTIONS]
        try:
            return _Questions(runner, batch, changes, can_be_cut(runner, batch.example))
        except NotRepeatable as error:
            review.reasons |= dict.fromkeys(self.checks, str(error))
            return None

    def _agree_on_cut(self, own: _Questions | None) -> Cut | None:
        """Return this rank's rows and their length, in a shape that all ranks share; None for the step's own shape.

        A model may gather tensors from other ranks, and a collective on unequal shapes ends the process.
        """
        if own is None:
            self.run.ranks.maxima(True, 0, 0, 0)
            return None
        changes = [change for change in own.changes if change is not None]
        own_rows = sorted({change.row for change in changes}) or [0]
        some_cannot, rows, length, negated_time = self.run.ranks.maxima(
            not own.can_be_cut, len(own_rows), max((c.length for c in changes), default=1), -own.batch.ids.shape[1]
        )
        if some_cannot:
            return None
        unit = self.run.model.sharding.tensor_ranks
        return own_rows + own_rows[-1:] * (rows - len(own_rows)), min(-negated_time, -(-length // unit) * unit)

    def _first_look(
        self,
        review: Review,
        batch: TrainedBatch,
        repeats: Repeats,
        changes: list[TokenChange | None],
        asked: list[bool],
    ) -> list[bool]:
        """Make one pass for each question that some rank has ``asked``, and return which have moved an output."""
        watched = [_watched(check, batch, repeats, change) for check, change in zip(_QUESTIONS, changes, strict=True)]
        kept = torch.stack([each.kept for each in watched]).any(0)
        base, moved = None, [False] * len(changes)
        with review.guard(*self.checks):
            base = _run(repeats, kept)
        for index, (check, change) in enumerate(zip(_QUESTIONS, changes, strict=True)):
            with review.guard(check):
                changed = _run(repeats, kept, change) if asked[index] else None
                if change is not None and base and changed:
                    has_moved = have_moved(base, changed, watched[index]._replace(kept=kept))
                    if has_moved is None:
                        review.skip(_TOO_NOISY, check)
                    moved[index] = bool(has_moved)
        return moved

    def _confirm(
        self,
        review: Review,
        check: str,
        questions: _Questions,
        repeats: Repeats,
        change: TokenChange | None,
        *,
        is_cut: bool,
    ) -> None:
        """Repeat a question without randomness, and find out by which way the change reaches the output."""
        batch, operations = questions.batch, Operations(len(repeats.rows), repeats.length)
        watched = _watched(check, batch, repeats, change)
        run = partial(_run, repeats, watched.kept, operations=operations)
        in_batch = compare(review, check, self.run.ranks, run, partial(run, change), watched)
        is_real, has_finding = self.run.ranks.any(in_batch.difference is not None, check in review.findings)
        twins, in_row = None, None
        if is_real and is_cut and not has_finding:
            with review.guard(check):
                cut = ([change.row if change else 0] * 2, repeats.length)
                twins = Repeats(questions.runner, batch.example, cut, in_training_mode=review.is_deep)
            (some_cannot,) = self.run.ranks.any(twins is None)
            if twins is not None and not some_cannot:
                # Changing one of two equal rows, and then the other, leaves the batch's statistics equal.
                watched = _watched(check, batch, twins, change)
                run = partial(_run, twins, watched.kept, change, operations=Operations(2, repeats.length))
                in_row = compare(review, check, self.run.ranks, partial(run, 1), partial(run, 0), watched)
        if has_finding:
            return
        if in_batch.difference is not None:
            with review.guard(check):
                self._conclude(review, check, batch, in_batch.difference, in_row, operations)
        elif in_batch.has_moved:
            review.skip(_TOO_NOISY, check)

    def _conclude(
        self,
        review: Review,
        check: str,
        batch: TrainedBatch,
        in_batch: Difference,
        in_row: Answer | None,
        operations: Operations,
    ) -> None:
        leak = in_row.difference if in_row and in_row.difference else in_batch
        is_of_whole_batch = in_row is not None and in_row.difference is None
        if operations.quantizes and leak is in_batch:  # one scale for a tensor only changes how its values round
            if in_row is None or in_row.has_moved:
                review.skip(_TOO_NOISY, check)
            return
        if not leak.is_proof or (leak is in_batch and leak.may_be_chance):
            review.skip(_TOO_NOISY, check)
            return
        if check == "future_leak" and not leak.layer and not self._is_meant_to_be_causal(batch):
            review.skip(
                "the model attends to later tokens, but nothing shows that it is trained on the next token", check
            )
            return
        severity, advice = "warning" if check == "document_leak" else "error", _ADVICE[check]
        if operations.competes_after is not None and operations.competes_after < leak.depth:
            severity, advice = "warning", _COMPETING
        elif is_of_whole_batch:
            severity, advice = "warning", _WHOLE_BATCH
        review.find(
            check,
            severity,
            _SUMMARIES[check],
            evidence=(
                f"in {'training' if review.is_deep else 'eval'} mode, changing {_CHANGED[check]} changed a trained "
                f"output by {leak.size:.2g} of its norm, starting {leak.place}"
            ),
            advice=advice,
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


def _that_fit(review: Review, changes: list[TokenChange | None], repeats: Repeats) -> list[TokenChange | None]:
    fitting: list[TokenChange | None] = []
    for check, change in zip(_QUESTIONS, changes, strict=True):
        if check != "future_leak" and not repeats.uses_own_call:
            review.skip("the step's own call cannot be repeated", check)
            change = None
        elif change is not None and not change.fits(repeats.length):
            review.skip("another rank's batch was too short for the same pass", check)
            change = None
        fitting.append(change)
    return fitting


def _watched(check: str, batch: TrainedBatch, repeats: Repeats, change: TokenChange | None) -> Watched:
    """Judge each call of the head by its own targets: one that predicts two ahead may see the next token."""

    def positions(shift: int) -> Tensor:
        marks = torch.zeros(len(repeats.rows), repeats.length, dtype=torch.bool)
        if change is not None:
            places = change.watched[: repeats.length].nonzero()[:, 0] + 1 - shift
            marks[repeats.rows.index(change.row), places[(places >= 0) & (places < repeats.length)]] = True
        return marks

    heads = {call: positions(shift) for call, shift in batch.heads.items() if check == "future_leak" or shift == 1}
    last = positions(1 if batch.shift is None else batch.shift)
    return Watched(torch.stack([last, *heads.values()]).any(0), heads, last)


def _run(
    repeats: Repeats,
    kept: Tensor,
    change: TokenChange | None = None,
    place: int | None = None,
    operations: Operations | None = None,
) -> PassOutputs:
    """Make one pass, with ``change`` made in its own row, or in the row at ``place``."""
    if change is None:
        return repeats.run(kept, operations=operations)
    ids = repeats.tokens.ids.to("cpu", copy=True)
    ids[repeats.rows.index(change.row) if place is None else place] = change.ids[: repeats.length]
    return repeats.run(kept, ids, at_embedding=change.at_embedding, operations=operations)


def _encoder_has_same_ids(batch: TrainedBatch) -> bool:
    """As in an autoencoder. A change could then reach the encoder, which rightly sees all tokens."""
    call = batch.example.call
    if call is None or not batch.example.is_decoder:
        return False
    given = [each.cpu() for each in call.tensors.values() if could_be_ids(each)]
    return sum(torch.equal(each, batch.ids) or torch.equal(each.T, batch.ids) for each in given) > 1
