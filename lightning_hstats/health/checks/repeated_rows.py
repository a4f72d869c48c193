"""Whether a loader gives the same rows again and again within one epoch."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hstats.health.checks.family import CheckedRun, Family, Review
from lightning_hstats.health.checks.rows import NO_HASH, OTHER_INPUTS, HeldRows, row_hashes
from lightning_hstats.model.capture.passes import Pass, Step
from lightning_hstats.model.discovery.special_ids import SpecialIds

_REMEMBERED = 2**16  # rows. Past that, only those with low hashes are followed
_REPEATED_SHARE, _LEAST_REPEATED = 0.3, 8  # real data sets hold a few rows twice
_LEAST_IN_ORDER = 3  # batches
_UNLIKELY = 18  # of N rows drawn with replacement, the first sqrt(18 N) are all different once in 8,000 runs


class _Origin(NamedTuple):
    """Where a pass's rows come from. Rows of one batch may be equal on purpose, and a batch may be run twice."""

    epoch: int | None
    batch: tuple[int, int | None]  # the step, and the batch's index
    rows: int


class RepeatedRows(Family):
    checks = ("repeated_data",)

    def __init__(self, run: CheckedRun, special: SpecialIds) -> None:
        super().__init__(run, special)
        self._step = 0
        self._has_other_inputs = False  # some passes had, and their rows are left out
        self._hashes: list[Tensor] = []
        self._held = HeldRows(lambda batches: self._hashes.append(row_hashes(batches)))
        self._origins: list[_Origin] = []
        self._epoch = _Epoch(None)

    def observe(self, seen: Pass) -> None:
        if seen.split != "train":
            return
        self._has_other_inputs |= seen.has_other_inputs
        if seen.tokens.ids.numel() and not seen.has_other_inputs:
            self._origins.append(_Origin(seen.epoch, (self._step, seen.batch_idx), len(seen.tokens.ids)))
            self._held.add(seen.tokens)

    def end_step(self, step: Step) -> None:
        self._step += 1

    def review(self, review: Review) -> None:
        self._held.flush()
        hashes, origins, self._hashes, self._origins = self._hashes, self._origins, [], []
        values, start = torch.cat(hashes).tolist() if hashes else [], 0
        for origin in origins:
            if origin.epoch != self._epoch.number:
                self._judge(review, is_over=True)
                self._epoch = _Epoch(origin.epoch)
            if origin.epoch is not None:
                self._epoch.add(origin.batch, values[start : start + origin.rows])
            start += origin.rows
        if self._has_other_inputs:
            review.skip(OTHER_INPUTS, *self.checks)
        if self._epoch.number is None:
            review.skip("the epoch is not known. Use a trainer, or call `start_batch(epoch=...)`", *self.checks)
        self._judge(review, is_over=review.is_last)

    def _judge(self, review: Review, *, is_over: bool) -> None:
        epoch = self._epoch
        if epoch.number is None:
            return
        if not review.trains_language:
            review.skip(
                "the step's loss is not a cross-entropy on text, and other objectives reuse samples", *self.checks
            )
        elif epoch.repeated >= max(_LEAST_REPEATED, _REPEATED_SHARE * epoch.rows):
            if epoch.could_be_drawn_at_random():
                review.skip("samples repeat at random, as in sampling with replacement", *self.checks)
                return
            review.find(
                "repeated_data",
                "warning",
                "The same samples repeat within one epoch, so the model memorizes them.",
                evidence=f"{epoch.repeated:,} of {epoch.rows:,} recent samples were repeats in epoch {epoch.number}",
                advice="Look for a dataloader that restarts, or an `IterableDataset` that each worker reads in full.",
            )
        elif epoch.rows >= _LEAST_REPEATED / _REPEATED_SHARE or (is_over and epoch.batches > 1):
            review.passes(*self.checks)
            epoch.restart_counts()
        else:
            review.skip("too few samples have been seen", *self.checks)


class _Epoch:
    """Follows a sample of an epoch's rows. It is chosen by hash, so a row is followed each time or never."""

    def __init__(self, number: int | None) -> None:
        self.number = number
        self.batches = 0
        self._batch: tuple[int, int | None] | None = None
        self._batch_start = self._count = 0  # in rows, whether they are followed or not
        self._last_seen: dict[int, int] = {}
        self._limit = NO_HASH
        self._before_first_repeat: int | None = None
        self._lag: int | None = None  # of the latest repeat
        self.restart_counts()

    def restart_counts(self) -> None:
        self.rows = self.repeated = 0
        self._batches_with_repeats = self._in_order = 0

    def add(self, batch: tuple[int, int | None], rows: list[int]) -> None:
        if batch != self._batch:
            self._batch, self._batch_start, self.batches = batch, self._count, self.batches + 1
        lags = []
        for place, row in enumerate(rows, self._count):
            last = self._last_seen.get(row)
            if row >= self._limit or (last is not None and last >= self._batch_start):
                continue
            self._last_seen[row], self.rows = place, self.rows + 1
            if last is not None:
                lags.append(place - last)
                self._before_first_repeat = self._before_first_repeat or place
        self._count += len(rows)
        if lags:
            self.repeated, self._batches_with_repeats = self.repeated + len(lags), self._batches_with_repeats + 1
            self._in_order += lags[0] == self._lag
            self._lag = lags[-1]
        if len(self._last_seen) > _REMEMBERED:
            self._limit //= 2
            self._last_seen = {row: place for row, place in self._last_seen.items() if row < self._limit}

    def could_be_drawn_at_random(self) -> bool:
        """A loop repeats its rows at one distance or, if it shuffles them, only after it has given them all."""
        if self._in_order >= min(self._batches_with_repeats - 1, max(_LEAST_IN_ORDER, self._batches_with_repeats / 2)):
            return False
        followed = self._limit / NO_HASH
        pool = len(self._last_seen) * self.rows / self.repeated
        return ((self._before_first_repeat or 0) * followed) ** 2 <= _UNLIKELY * pool
