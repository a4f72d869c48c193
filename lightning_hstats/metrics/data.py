"""The windows of `DataLoss`. They are filled on the host, and merge over ranks that have seen different data."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_hstats.distributed import Candidate, Ranks, Share
from lightning_hstats.metrics.mergeable import Mergeable
from lightning_hstats.records.base import Array
from lightning_hstats.records.data import MOST_SOURCES, OTHER, WORST_ROWS, Row, TokenCounts

# A row must beat the last of a full list by this much. That bounds how many rows a run of any length stores.
_MARGIN_SHARE, _LEAST_MARGIN = 0.05, 0.01
_COUNTS = ("tokens", "trained", "padding", "rows", "without_target")


class _Window(Mergeable):
    def compute(self) -> None:
        """A monitor reads a merged window itself, since this method would merge it again."""


class SourceSums(_Window):
    """By source and slot: the sum of the losses, the tokens in that sum, and all trained tokens.

    Args:
        names: The sources that have a row, the same on all ranks. It starts as ``[OTHER]``, and windows share it.
    """

    sums: Tensor  # [sources, slots, 3]

    def __init__(self, names: list[str], slots: int = 1) -> None:
        super().__init__()
        self.names, self.slots = names, slots
        self.declare("sums", (0, slots, 3), "sum")
        self._unplaced: dict[str, Array] = {}  # the sums of sources that the ranks have not agreed on
        self._first_steps: dict[str, int] = {}

    def update(self, by_source: Mapping[tuple[str, int], Array]) -> None:
        """Add the three sums by source and step. A step goes into the slot ``step % slots``."""
        sums: dict[str, Array] = {}
        for (name, step), values in by_source.items():
            is_new = name not in self.names and len(self.names) <= MOST_SOURCES
            if is_new:
                self._first_steps[name] = min(step, self._first_steps.get(name, step))
            into = self._unplaced if is_new else sums
            into.setdefault(name, np.zeros((self.slots, 3)))[step % self.slots] += values
        if sums:
            self.grow(len(self.names))
            self.sums += self._placed(sums)

    def reset(self) -> None:
        super().reset()
        self._unplaced, self._first_steps = {}, {}

    def _placed(self, by_name: Mapping[str, Array]) -> Tensor:
        table = np.zeros((len(self.names), self.slots, 3))
        for name, sums in by_name.items():
            table[self.names.index(name if name in self.names else OTHER)] += sums
        return torch.from_numpy(table).to(self.device)

    @property
    def has_rest(self) -> bool:
        return bool(self._unplaced)

    def merge_rest(self, ranks: Ranks) -> None:
        """Give the free rows to the sources that came first in training, whichever rank saw them."""
        own = [Candidate(-step, name) for name, step in self._first_steps.items() if name not in self.names]
        self.names += [each.key for each in ranks.best(own, MOST_SOURCES + 1 - len(self.names))]
        rest = Share(self._placed(self._unplaced), "sum", len(self.names))
        self._unplaced, self._first_steps = {}, {}
        ranks.merge([rest])
        self.grow(len(self.names))
        self.sums += rest.value

    def read(self) -> dict[str, Array]:
        """Return the ``[slots, 3]`` sums of each source that has a row, with `OTHER` last."""
        by_name = list(zip(self.names, self.sums.cpu().numpy(), strict=False))
        return dict(by_name[1:] + by_name[:1])


class Counts(_Window):
    """The parts of `TokenCounts`."""

    totals: Tensor
    longest: Tensor
    unended: Tensor  # by length, the rows that do not end with a special token

    def __init__(self) -> None:
        super().__init__()
        self.declare("totals", (len(_COUNTS),), "sum", torch.int64)
        self.declare("longest", (1,), "max", torch.int64)
        self.declare("unended", (0,), "sum", torch.int64)

    def update(self, lengths: Array, trained: Array, has_ended: Array, positions: int) -> None:
        """Add some documents, which with their padding fill ``positions``."""
        totals = [lengths.sum(), trained.sum(), positions - lengths.sum(), len(lengths), (trained == 0).sum()]
        self.totals += torch.tensor(totals, device=self.device)
        self.longest.clamp_(min=int(lengths.max(initial=0)))
        unended = np.bincount(lengths[~has_ended])
        self.grow(len(unended), "unended")
        self.unended[: len(unended)] += torch.from_numpy(unended).to(self.device)

    def read(self) -> TokenCounts:
        longest = int(self.longest)
        cut_off = int(self.unended[longest : longest + 1].sum())
        return TokenCounts(**dict(zip(_COUNTS, self.totals.tolist(), strict=True)), longest=longest, cut_off=cut_off)


class RawRow(NamedTuple):
    """A row whose tokens are not decoded yet."""

    row: Row
    ids: list[int]  # of its `words`; negative for the gap


class WorstRows(_Window):
    """The scores of the run's worst rows, the same on all ranks, and the rows that have not been reported."""

    def __init__(self) -> None:
        super().__init__()
        self.scores: dict[int, float] = {}  #: by `Row.checksum`
        self._own: list[Candidate] = []
        self._new: list[RawRow] = []

    def is_wanted(self, score: float, checksum: int | None = None) -> bool:
        """Return whether a row would enter the list, or clearly beat its own earlier score."""
        least = min(self.scores.values()) if len(self.scores) >= WORST_ROWS else -math.inf
        if checksum in self.scores:
            least = self.scores[checksum]
        return score > least + max(_LEAST_MARGIN, _MARGIN_SHARE * least)

    def update(self, raw: RawRow) -> None:
        if self.is_wanted(raw.row.score, raw.row.checksum):
            self._own.append(Candidate(raw.row.score, raw.row.checksum, raw))

    @property
    def has_rest(self) -> bool:
        return bool(self._own)

    def merge_rest(self, ranks: Ranks) -> None:
        own, self._own = self._own, []
        best = ranks.best(own, WORST_ROWS, [Candidate(score, checksum) for checksum, score in self.scores.items()])
        self.scores = {each.key: each.score for each in best}
        self._new += [each.payload for each in best if each.payload is not None]

    def take_new(self) -> list[RawRow]:
        new, self._new = self._new, []
        return new
