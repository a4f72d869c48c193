"""Whether rows come again too soon, or are both trained and validated on."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hstats.distributed import Share
from lightning_hstats.health.checks.family import CheckedRun, Family, Review
from lightning_hstats.health.checks.rows import OTHER_INPUTS, row_hashes
from lightning_hstats.model.capture.passes import Pass
from lightning_hstats.model.discovery.special_ids import SpecialIds
from lightning_hstats.model.discovery.tokens import TokenLayout

_REMEMBERED = 2**16  # rows, the first of the epoch and of the run: a loop comes back to those
_VALIDATION_ROWS = 1024
_HELD_TOKENS, _HELD_PASSES = 2**20, 256  # before they are reduced to a number for each row
# Real data sets hold a few rows twice.
_REPEATED_SHARE, _LEAST_REPEATED = 0.3, 8
_SHARED_SHARE, _LEAST_SHARED = 0.05, 3


class _Origin(NamedTuple):
    """Where a pass's rows come from. Rows of one batch may be equal on purpose, and a batch may be run twice."""

    is_validation: bool
    epoch: int | None
    batch: tuple[int, int | None]  # the step, and the batch's index
    rows: int


class Data(Family):
    checks = ("repeated_data", "validation_in_training")
    is_collective = True

    def __init__(self, run: CheckedRun, special: SpecialIds) -> None:
        super().__init__(run, special)
        self._step = 0
        self._has_other_inputs = False  # some passes had, and their rows are left out
        self._held: list[TokenLayout] = []
        self._held_tokens = 0
        self._hashes: list[Tensor] = []
        self._origins: list[_Origin] = []
        self._epoch: int | None = None
        self._in_epoch: dict[int, tuple[int, int | None]] = {}  # by row, the batch in which it first came
        self._rows = self._repeated = 0  # since `repeated_data` was last judged
        self._trained: set[int] = set()
        self._validation_rows = 0
        self._own_sample: set[int] = set()
        self._sample: list[int] = []  # of validation rows, the same on all ranks
        self._shared: set[int] = set()  # those of them that this rank has trained on

    def observe(self, seen: Pass) -> None:
        is_validation = seen.split != "train"
        # A split with such a name is training data that is evaluated on purpose.
        if is_validation and (self._validation_rows >= _VALIDATION_ROWS or "train" in seen.split):
            return
        self._has_other_inputs |= seen.has_other_inputs
        if seen.tokens.ids.numel() and not seen.has_other_inputs:
            self._validation_rows += len(seen.tokens.ids) if is_validation else 0
            self._origins.append(_Origin(is_validation, seen.epoch, (self._step, seen.batch_idx), len(seen.tokens.ids)))
            self._held.append(seen.tokens)
            self._held_tokens += seen.tokens.ids.numel()
        if self._held_tokens >= _HELD_TOKENS or len(self._held) >= _HELD_PASSES:
            self._reduce()

    def end_step(self) -> None:
        self._step += 1

    def _reduce(self) -> None:
        if self._held:
            self._hashes.append(row_hashes(self._held))
        self._held, self._held_tokens = [], 0

    def review(self, review: Review) -> None:
        known, latest = len(self._own_sample), set[int]()
        if self._has_other_inputs:
            review.skip(OTHER_INPUTS, *self.checks)
        with review.guard(*self.checks):
            latest = self._take_rows()
            self._check_repeats(review)
        if "validation_in_training" in review.open:
            self._check_validation(review, latest, has_grown=len(self._own_sample) > known)

    def _take_rows(self) -> set[int]:
        """Count the rows since the last review, and return those of training."""
        self._reduce()
        hashes, origins, self._hashes, self._origins = self._hashes, self._origins, [], []
        values, start, latest = torch.cat(hashes).tolist() if hashes else [], 0, set[int]()
        for origin in origins:
            rows = set(values[start : start + origin.rows]) - {0}
            start += origin.rows
            if origin.is_validation:
                self._own_sample |= rows
            else:
                latest |= rows
                self._count_repeats(origin, rows)
        if len(self._trained) < _REMEMBERED:
            self._trained |= latest
        return latest

    def _count_repeats(self, origin: _Origin, rows: set[int]) -> None:
        if origin.epoch != self._epoch:
            self._epoch, self._in_epoch = origin.epoch, {}
        if origin.epoch is None:
            return
        self._rows += len(rows)
        self._repeated += sum(self._in_epoch.get(row, origin.batch) != origin.batch for row in rows)
        if len(self._in_epoch) < _REMEMBERED:
            self._in_epoch.update({row: origin.batch for row in rows if row not in self._in_epoch})

    def _check_repeats(self, review: Review) -> None:
        if self._epoch is None:
            review.skip("the epoch is not known: pass `epoch=` to `start_batch`", "repeated_data")
        elif not review.trains_language:
            review.skip("the step's loss is not a cross-entropy on text, and others reuse their rows", "repeated_data")
        elif self._repeated >= max(_LEAST_REPEATED, _REPEATED_SHARE * self._rows):
            review.find(
                "repeated_data",
                "warning",
                "The same rows come again and again within one epoch, so the model learns them by heart.",
                evidence=f"{self._repeated:,} of the last {self._rows:,} rows had come before in epoch {self._epoch}",
                advice="Look for a loader that starts over, or an `IterableDataset` that each worker reads in full.",
            )
        elif self._rows >= _LEAST_REPEATED / _REPEATED_SHARE or (review.is_last and review.steps_seen > 1):
            review.passes("repeated_data")
            self._rows = self._repeated = 0
        else:
            review.skip("too few rows have been seen to tell", "repeated_data")

    def _check_validation(self, review: Review, latest: set[int], *, has_grown: bool) -> None:
        ranks = self.run.ranks
        found = set(self._sample) & latest - self._shared
        has_grown, has_found = ranks.any(has_grown, bool(found))
        if has_grown:
            own = sorted(self._own_sample)[:_VALIDATION_ROWS]
            self._sample = ranks.elect(own, len(own)) or []
            found = set(self._sample) & (self._trained | latest)
        self._shared |= found
        if not self._sample:
            review.skip("no validation data were seen", "validation_in_training")
        if not self._sample or not (has_grown or has_found):
            return
        share = Share(
            torch.tensor([row in self._shared for row in self._sample], dtype=torch.int64), "max", len(self._sample)
        )
        ranks.merge([share])
        count = int(share.value.sum())
        if count < max(min(_LEAST_SHARED, len(self._sample)), _SHARED_SHARE * len(self._sample)):
            review.passes("validation_in_training")
            return
        review.find(
            "validation_in_training",
            "error",
            "The model is trained on its validation data, so the validation loss looks better than it is.",
            evidence=f"{count:,} of a sample of {len(self._sample):,} validation rows have been trained on so far",
            advice="Split the data before it is copied or repeated, and remove from training the rows that both hold.",
        )
