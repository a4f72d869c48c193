"""Whether a row's output in eval mode depends on anything except the row: on the other rows, or on chance."""

from functools import partial

import torch

from lightning_hstats.health.checks.changes import Changes
from lightning_hstats.health.checks.comparison import Difference, Watched, compare
from lightning_hstats.health.checks.family import Family, Review
from lightning_hstats.health.checks.repeats import Repeats, can_be_cut
from lightning_hstats.health.checks.trained import shift_of
from lightning_hstats.model.probe.operations import Operations

_LENGTH = 16  # tokens of a row, after any padding
_TOO_NOISY = "the outputs are not finite, or changed too little to rule out rounding"
_GAUSSIAN = {"randn", "randn_like", "normal_"}
_ROWS_MIX = "A sequence's output depends on the rest of the batch, so the model behaves differently at inference."
_DIMENSIONS = (
    "Check whether the batch and time dimensions are swapped. PyTorch's attention and transformer layers need "
    "`batch_first=True`. Position embeddings must be indexed by time."
)


class Invariance(Family):
    checks = ("rows_mix", "random_in_eval")
    needs_training = False
    is_collective = True

    def review(self, review: Review) -> None:
        if not review.is_early or not set(self.checks).intersection(review.open):
            return
        ranks, runner = self.run.ranks, self.run.probe.runner
        if self.run.model.time_first:
            with review.guard("rows_mix"):
                self._check_dimensions(review)
        is_cut, length, time, rows = False, 0, 0, [0, 0]
        with review.guard(*self.checks):
            if runner is None:
                review.skip("it needs extra passes, and there is no probe", *self.checks)
            elif review.batches:
                batch = review.batches[-1]
                is_cut, time = can_be_cut(runner, batch.example), batch.ids.shape[1]
                rows = (batch.token_mask.sum(1).argsort(descending=True, stable=True).tolist() * 2)[:2]
                length = int(batch.token_mask[rows[0]].int().argmax()) + _LENGTH
        some_lack, some_whole, length, negated_time = ranks.maxima(not time, not is_cut, length, -time)
        if some_lack or runner is None:
            return
        unit, batch = self.run.model.sharding.tensor_ranks, review.batches[-1]
        length = min(-negated_time, -(-length // unit) * unit)
        pair = swapped = None
        with review.guard(*self.checks):
            pair = Repeats(runner, batch.example, None if some_whole else (rows, length), in_training_mode=False)
            swapped = (
                None if some_whole else Repeats(runner, batch.example, (rows[::-1], length), in_training_mode=False)
            )
        some_failed, some_have_one_row = ranks.any(
            pair is None or (swapped is None and not some_whole), pair is not None and len(pair.rows) < 2
        )
        if pair is None or some_failed:
            return
        kept = torch.zeros(len(pair.rows), pair.length, dtype=torch.bool)
        real = batch.token_mask[pair.rows[0], : pair.length]
        kept[0] = real & (real.cumsum(0) <= _LENGTH)
        watched, operations = Watched(kept, {}, kept), Operations(*kept.shape)
        steady = partial(pair.run, kept, operations=operations)

        if "random_in_eval" in review.open:
            answer = compare(review, "random_in_eval", ranks, steady, partial(pair.run, kept), watched)
            self._judge_chance(review, answer.difference, operations)
        if "rows_mix" not in review.open:
            return
        if some_have_one_row:
            review.skip("the batch has one sequence, and a second one cannot be added", "rows_mix")
            return
        ids = None
        with review.guard("rows_mix"):
            ids = pair.tokens.ids.to("cpu", copy=True)
            ids[1] = Changes(batch, self.special, _LENGTH).of_whole_row(pair.rows[1])[: pair.length]
            if torch.equal(ids, pair.tokens.ids.cpu()):
                review.skip("no examined batch had two ordinary tokens to swap", "rows_mix")
        variants = {"changing another sequence": partial(steady, ids)}
        if swapped is not None:
            variants["swapping two sequences"] = partial(swapped.run, kept.flip(0), operations=operations)
        for what, variant in variants.items():
            answer = compare(review, "rows_mix", ranks, steady, variant, watched)
            if answer.has_moved:
                self._judge_rows(review, what, answer.difference, operations)
        if "rows_mix" not in review.reasons:
            review.passes("rows_mix")

    def _check_dimensions(self, review: Review) -> None:
        """We read the tokens as torch's own layers do, so the targets show if they were meant the other way."""
        for batch in review.batches:
            if batch.proof == "gradient" and batch.shift is None and shift_of(batch.ids.T, batch.targets.T) == 1:
                evidence = (
                    "the blocks attend along the first dimension, and the targets are the next ids along the second"
                )
                review.find("rows_mix", "error", _ROWS_MIX, evidence=evidence, advice=_DIMENSIONS, layer=0)

    def _judge_chance(self, review: Review, difference: Difference | None, operations: Operations) -> None:
        if "random_in_eval" in review.reasons:
            return
        if not operations.drops_out and not operations.draws:
            review.passes("random_in_eval")
        elif difference is None:
            review.skip("the model draws random numbers, but they did not change its output", "random_in_eval")
        elif not operations.drops_out and (operations.draws <= _GAUSSIAN or not self.run.description.causal):
            review.skip(
                "the model may sample on purpose, as a VAE, a denoiser or a looped model does", "random_in_eval"
            )
        else:
            advice = "Use `dropout_p=self.p if self.training else 0.0` in attention, and pass `training=self.training`."
            if not operations.drops_out:
                advice = (
                    "Draw random numbers only `if self.training`. If the model is meant to sample, as with "
                    "stochastic rounding, ignore this check."
                )
            review.find(
                "random_in_eval",
                "error" if operations.drops_out else "warning",
                "The model is random in eval mode, which adds noise to validation and generation.",
                evidence=(
                    f"{'dropout' if operations.drops_out else 'random numbers'} changed an output by "
                    f"{difference.size:.2g} of its norm, starting {difference.place}"
                ),
                advice=advice,
                layer=difference.layer,
            )

    def _judge_rows(self, review: Review, what: str, difference: Difference | None, operations: Operations) -> None:
        if difference is None or not difference.is_proof or difference.may_be_chance:
            review.skip(_TOO_NOISY, "rows_mix")
        elif operations.quantizes or operations.has_routed or operations.normalizes_batch:
            review.skip("sequences may share a scale, a batch norm or an expert's capacity by design", "rows_mix")
        else:
            review.find(
                "rows_mix",
                "error",
                _ROWS_MIX,
                evidence=f"{what} changed an output by {difference.size:.2g} of its norm, starting {difference.place}",
                advice=_DIMENSIONS,
                layer=difference.layer,
            )
