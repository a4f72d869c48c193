"""Which data a run trains on: the loss by source, the worst rows, and how many tokens are trained."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from lightning_hstats.figures.style import visible
from lightning_hstats.records.base import Array, Brief, Record

MOST_SOURCES, OTHER = 64, "other"
WORST_ROWS = 50
EXCERPT_TOKENS = 512
GAP = " […] "


@dataclass(frozen=True, kw_only=True, eq=False)
class Row(Brief):
    """A row of a batch, or one document of a packed row."""

    step: int
    epoch: int | None
    batch_idx: int | None
    sample: int  # the row in that batch
    position: int  # the column at which it starts
    rank: int
    source: str | None
    id_name: str | None  # "id" or "index", if the batch has such a field
    id: Any
    loss: float  # the mean over its trained tokens, in nats
    tokens: int  # that are trained
    usual_loss: float = float("nan")  # of the rows around it
    score: float = float("nan")  # by which rows are ranked
    checksum: int = 0  # the same if the row comes again
    words: tuple[str, ...] = ()  # the text of each token. The middle of a long row is one `GAP`
    trained: Array = field(default_factory=lambda: np.zeros(0, bool))  # [words]
    losses: Array = field(default_factory=lambda: np.zeros(0))  # [words]: of predicting each; NaN if not known

    @property
    def text(self) -> str:
        return "".join(self.words)


@dataclass(frozen=True, kw_only=True)
class TokenCounts:
    """How many tokens and rows were given to the model. Each document of a packed row counts as a row."""

    tokens: int = 0  # without padding
    trained: int = 0
    padding: int = 0
    rows: int = 0
    without_target: int = 0
    cut_off: int = 0  # rows of the `longest` length that do not end with a special token
    longest: int = 0  # of the run's rows so far

    def __add__(self, later: "TokenCounts") -> "TokenCounts":
        total = TokenCounts(**{name: count + getattr(later, name) for name, count in vars(self).items()})
        longest = max(self.longest, later.longest)
        return replace(total, longest=longest, cut_off=sum(c.cut_off for c in (self, later) if c.longest == longest))

    def shares(self) -> dict[str, float]:
        """Return the shares of the tokens that are trained, of all positions that are padding, and of the rows."""
        if not self.rows:
            return {}
        return {
            "trained": self.trained / self.tokens,
            "padding": self.padding / (self.padding + self.tokens),
            "without_target": self.without_target / self.rows,
            "cut_off": self.cut_off / self.rows,
        }


@dataclass(frozen=True, kw_only=True, eq=False)
class DataWindow(Record):
    """One window of `DataLoss`, or one validation or test run."""

    KIND = "data"
    split: str
    sources: tuple[str, ...] = ()  # that had a trained token
    losses: Array = field(default_factory=lambda: np.zeros(0))  # [sources]: the mean, in nats; NaN if not known
    tokens: Array = field(default_factory=lambda: np.zeros(0, int))  # [sources]: that are trained
    counts: TokenCounts = TokenCounts()
    rows: tuple[Row, ...] = ()  # those that have become one of the run's worst since the last record
    example: Row | None = None  # the run's first row with a trained token

    @property
    def series(self) -> str:
        return self.split

    def without_text(self) -> Self:
        return replace(self, rows=(), example=None) if self.rows or self.example else self

    def scalars(self) -> dict[str, float]:
        values = {f"hstats_data/{name}_share": share for name, share in self.counts.shares().items()}
        for name, loss, tokens in zip(self.sources, self.losses.tolist(), self.tokens.tolist(), strict=True):
            values[f"hstats_source/{self.split}/{visible(name)}/tokens"] = tokens
            if np.isfinite(loss):
                values[f"hstats_source/{self.split}/{visible(name)}/loss"] = loss
        return values


def worst_rows(rows: Iterable[Row]) -> list[Row]:
    """Return the worst of the rows in a run's records, worst first. One that came in several epochs is listed once."""
    worst: dict[int, Row] = {}
    for row in sorted(rows, key=lambda row: -row.score):
        worst.setdefault(row.checksum, row)
    return list(worst.values())[:WORST_ROWS]
