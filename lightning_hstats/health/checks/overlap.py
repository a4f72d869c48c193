"""Whether the model is trained on its validation data, as whole rows or as spans of tokens at any offset."""

import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_hstats.distributed import Share
from lightning_hstats.health.checks.family import CheckedRun, Family, Review
from lightning_hstats.health.checks.rows import NO_HASH, OTHER_INPUTS, SHORTEST, HeldRows, row_hashes, span_hashes
from lightning_hstats.model.capture.backlog import joined
from lightning_hstats.model.capture.passes import Pass
from lightning_hstats.model.discovery.nested import with_tensors
from lightning_hstats.model.discovery.special_ids import SpecialIds
from lightning_hstats.model.discovery.tokens import TokenLayout

_SLOTS = 2**17
_SAMPLE, _SAMPLE_TOKENS = 1024, 2**18  # rows and spans of each validation set, and the tokens that they come from
_SPAN_BITS, _SPAN_TOKENS = 80, 50  # by the tokens' frequencies, a span of so many bits does not come again by chance
_TEMPLATE_SHARE = 0.1  # of the validation rows: text that so many have in common is a template
_LEAST_KNOWN = 32  # of a sample, to estimate a share from
_SHARED_ROWS, _LEAST_SHARED = 0.05, 3  # real data sets hold a few rows twice, and more of their passages
_SUSPECT_SPANS, _SHARED_SPANS = 0.1, 0.25


class _Sample(NamedTuple):
    """Hashes of one validation set."""

    rows: list[int]
    spans: list[int]


class _Overlap(NamedTuple):
    found: int  # of a sample, those that are known to have been trained on
    share: float | None  # of all; None if too little is known to estimate it


class _Memory:
    """Remembers any number of hashes in fixed memory, on the device.

    Each slot keeps the lowest hash that has fallen into it. A lower one is known to be new, and a higher one may have
    been forgotten. That does not depend on whether it was there, so the known ones are a fair sample.
    """

    def __init__(self) -> None:
        self._lowest: Tensor | None = None
        self._watched: Tensor | None = None  # sorted; these are never forgotten
        self._hits = torch.zeros(0, dtype=torch.int64)
        self._found: set[int] = set()
        self._unknown: set[int] = set()

    def add(self, hashes: Tensor) -> None:
        if self._lowest is None:
            self._lowest = hashes.new_full((_SLOTS,), NO_HASH)
        self._lowest.scatter_reduce_(0, hashes % _SLOTS, hashes, "amin")
        if self._watched is not None:
            self._watched, self._hits = self._watched.to(hashes.device), self._hits.to(hashes.device)
            places = torch.searchsorted(self._watched, hashes)
            self._hits.scatter_reduce_(0, places, (self._watched[places] == hashes).long(), "amax")

    def watch(self, hashes: set[int]) -> None:
        """Follow these from now on, in place of any others."""
        self.flags([])
        new = sorted(hashes - set([] if self._watched is None else self._watched.tolist()))
        if new and self._lowest is not None:
            kept = self._lowest[torch.tensor(new, device=self._lowest.device) % _SLOTS].tolist()
            self._found |= {each for each, lowest in zip(new, kept, strict=True) if each == lowest}
            self._unknown |= {each for each, lowest in zip(new, kept, strict=True) if each > lowest}
        self._found, self._unknown = self._found & hashes, self._unknown & hashes
        self._watched = torch.tensor([*sorted(hashes), NO_HASH], device="cpu")
        self._hits = torch.zeros_like(self._watched)

    def flags(self, hashes: list[int]) -> list[tuple[bool, bool]]:
        """Return whether each watched hash has been added, and whether it may have been before it was watched."""
        if self._watched is not None:
            self._found.update(self._watched[self._hits > 0].tolist())
        return [(each in self._found, each in self._unknown) for each in hashes]


class ValidationOverlap(Family):
    checks = ("validation_in_training",)
    is_collective = True

    def __init__(self, run: CheckedRun, special: SpecialIds) -> None:
        super().__init__(run, special)
        self._has_other_inputs = False  # some passes had, and their rows are left out
        self._held = HeldRows(self._remember)
        self._rows, self._spans = _Memory(), _Memory()
        self._length = self._time = 0  # of a span and of a row. The ranks agree on them at the first review
        self._first: list[TokenLayout] = []  # training's passes until then
        self._validation: dict[str, list[TokenLayout]] = {}
        self._is_full: set[str] = set()  # the sets of which enough has been seen
        self._has_grown = False
        self._samples: dict[str, _Sample] = {}  # the same on all ranks

    def observe(self, seen: Pass) -> None:
        self._has_other_inputs |= seen.has_other_inputs
        if not seen.tokens.ids.numel() or seen.has_other_inputs or seen.split in self._is_full:
            return
        if seen.split == "train":
            self._held.add(seen.tokens)
            return
        passes = self._validation.setdefault(seen.split, [])
        passes.append(seen.tokens)
        self._has_grown = True
        if sum(len(each.ids) for each in passes) >= _SAMPLE or sum(e.ids.numel() for e in passes) >= _SAMPLE_TOKENS:
            self._is_full.add(seen.split)

    def _remember(self, batches: list[TokenLayout]) -> None:
        if not self._length:
            self._first += batches
            return
        self._rows.add(row_hashes(batches))
        self._spans.add(span_hashes(batches, self._length))

    def review(self, review: Review) -> None:
        ranks = self.run.ranks
        if self._has_other_inputs:
            review.skip(OTHER_INPUTS, *self.checks)
        if not self._length:
            length = time = SHORTEST
            with review.guard(*self.checks):
                self._held.flush()
                time = max([time, *(each.ids.shape[1] for each in self._first)])
                length = _span_length(self._first, time)
            self._length, self._time = ranks.maxima(length, time)
            first, self._first = self._first, []
            for tokens in first:
                self._held.add(tokens)
        (has_grown,) = ranks.any(self._has_grown)
        if has_grown:
            self._choose_samples(review)
        if not self._samples:
            review.skip("no validation data was seen", *self.checks)
        elif has_grown or review.is_thorough or review.is_last:
            self._judge(review, self._overlaps(review))

    def _choose_samples(self, review: Review) -> None:
        own: dict[str, _Sample] = {}
        with review.guard(*self.checks):
            own = {split: _sample(passes, self._length) for split, passes in self._validation.items()}
        self._has_grown = False
        own = {split: sample for split, sample in own.items() if sample.rows}
        self._samples = self.run.ranks.elect(own, sum(len(sample.rows) for sample in own.values())) or {}
        with review.guard(*self.checks):
            self._rows.watch({row for sample in self._samples.values() for row in sample.rows})
            self._spans.watch({span for sample in self._samples.values() for span in sample.spans})

    def _overlaps(self, review: Review) -> dict[str, tuple[_Overlap, _Overlap]]:
        """Return each validation set's overlap with what any rank has trained on: of its rows, and of its spans."""
        sizes = [len(hashes) for sample in self._samples.values() for hashes in sample]
        flags = [(False, True)] * sum(sizes)
        with review.guard(*self.checks):
            self._held.flush()
            flags = [
                flag
                for sample in self._samples.values()
                for flag in (*self._rows.flags(sample.rows), *self._spans.flags(sample.spans))
            ]
        share = Share(torch.tensor(flags, dtype=torch.int64, device="cpu"), "max", len(flags))
        self.run.ranks.merge([share])
        overlaps = [_overlap(*part.bool().unbind(1)) for part in share.value.split(sizes)]
        return {split: (overlaps[2 * index], overlaps[2 * index + 1]) for index, split in enumerate(self._samples)}

    def _judge(self, review: Review, overlaps: dict[str, tuple[_Overlap, _Overlap]]) -> None:
        found: dict[str, tuple[str, str]] = {}
        for split, (rows, spans) in overlaps.items():
            sample = self._samples[split]
            # A span that crosses the border between two training rows cannot match.
            of_possible = (spans.share or 0) / max(0.5, 1 - (self._length - 1) / self._time)
            if rows.found >= min(_LEAST_SHARED, len(sample.rows)) and (rows.share or 0) >= _SHARED_ROWS:
                found[split] = "error", f"{rows.share:.0%} of {len(sample.rows):,} sampled sequences of `{split}`"
            # A small share may still grow, so its warning waits for the end.
            elif spans.found >= _LEAST_KNOWN // 2 and of_possible >= (
                _SUSPECT_SPANS if review.is_last else _SHARED_SPANS
            ):
                what = f"{spans.share:.0%} of {len(sample.spans):,} sampled spans of {self._length} tokens of `{split}`"
                found[split] = "error" if of_possible >= _SHARED_SPANS else "warning", what
            elif rows.share is None or (spans.share is None and sample.spans):
                review.skip("validation began too late in a long run", *self.checks)
        if not found:
            if "validation_in_training" not in review.reasons:
                review.passes(*self.checks)
            return
        severity, what = min(found.values())
        advice = (
            "Split the data before you copy it or cut it into windows. Remove the shared samples from the training set."
        )
        if len(found) < len(overlaps):
            severity = "warning"
            advice += ' If this set is meant to be training data, put "train" in its name.'
        elif severity == "warning":
            advice += " Text with much boilerplate, such as source code, can also share this much."
        review.find(
            "validation_in_training",
            severity,
            "The model is trained on its validation data, so the validation loss looks better than it is.",
            evidence=f"{what} have been trained on so far",
            advice=advice,
        )


def _overlap(is_found: Tensor, is_unknown: Tensor) -> _Overlap:
    count, known = int(is_found.sum()), int((~is_unknown).sum())
    if known and known >= min(_LEAST_KNOWN, len(is_found) / 2):
        return _Overlap(count, max(count / len(is_found), int((is_found & ~is_unknown).sum()) / known))
    return _Overlap(count, count / len(is_found) if count >= _LEAST_SHARED else None)


def _span_length(batches: list[TokenLayout], time: int) -> int:
    """Letters and bases need longer spans than words do. Long rows leave room for spans that are safer still."""
    if not batches:
        return SHORTEST
    ids = joined(each.ids for each in batches).cpu()[joined(each.token_mask for each in batches).cpu()]
    _, counts = ids.unique(return_counts=True)
    bits = float(torch.special.entr(counts / counts.sum()).sum()) / math.log(2)
    return max(SHORTEST, min(time, max(math.ceil(_SPAN_BITS / max(bits, 1.0)), min(time // 3, _SPAN_TOKENS))))


def _sample(passes: list[TokenLayout], length: int) -> _Sample:
    """Take the lowest hashes, which `_Memory` is least likely to have forgotten."""
    on_host = [with_tensors(replace(tokens, targets=None), lambda _, tensor: tensor.cpu()) for tokens in passes]
    rows = row_hashes(on_host)
    widths = torch.tensor([tokens.ids.shape[1] for tokens in passes for _ in range(len(tokens.ids))], device="cpu")
    # A template is made of short pieces that many different rows hold. A span must be mostly other text.
    piece = max(3, length // 3)
    pieces = span_hashes(on_host, piece).tolist()
    holders = Counter(each for each, _ in set(zip(pieces, rows.repeat_interleave(widths).tolist(), strict=True)))
    many = max(2, _TEMPLATE_SHARE * len(rows.unique()))
    ends_template = torch.tensor([each != NO_HASH and holders[each] >= many for each in pieces], device="cpu")
    is_template = pad(ends_template, (0, piece - 1)).unfold(0, piece, 1).any(1)
    is_own_text = pad(is_template, (length - 1, 0)).unfold(0, length, 1).sum(1) <= length // 4
    spans = span_hashes(on_host, length)[is_own_text]
    return _Sample(*(each[each != NO_HASH].unique()[:_SAMPLE].tolist() for each in (rows, spans)))
