"""Loss against position, and its power-law fit."""

from dataclasses import dataclass

import numpy as np

from lightning_hstats.records.base import Array, Record

_STEEP_POSITIONS = 4
BANDS_PER_DOUBLING = 4


def band_of(positions: Array) -> Array:
    """Number the bands of neighbouring context lengths: single ones at first, then four to a doubling.

    >>> band_of(np.array([1, 2, 15, 16, 18, 19]))
    array([ 2,  5, 15, 16, 16, 17])
    """
    bands: Array = (BANDS_PER_DOUBLING * np.log2(positions + 0.5)).astype(int)
    return bands


@dataclass(frozen=True, kw_only=True)
class PowerLaw:
    """``L(T) = floor + scale * T ** -alpha`` in nats, with standard errors."""

    floor: float
    scale: float
    alpha: float
    floor_error: float
    scale_error: float
    alpha_error: float
    r2: float

    def __call__(self, positions: Array) -> Array:
        loss: Array = self.floor + self.scale * positions.astype(float) ** -self.alpha
        return loss

    @property
    def formula(self) -> str:
        return f"{self.floor:.2f} + {self.scale:.2f}·T⁻ᵅ, α = {self.alpha:.2f} ± {self.alpha_error:.2f}"


@dataclass(frozen=True, kw_only=True, eq=False)
class DocumentErrors:
    """Standard errors of mean losses, in nats, from the differences between documents. NaN where too few reach."""

    mean: float
    terms: Array  # what each group of documents adds to the error of the mean; a document is always in the same group
    bands: Array  # of each band that has predictions; see `band_of`
    doublings: Array  # of each range of positions from a power of two to the next that has predictions


@dataclass(frozen=True, kw_only=True, eq=False)
class LossCurve(Record):
    """One window of `PositionLoss`."""

    KIND = "loss"
    split: str  # "train", "val", "val_1", "test", ...
    positions: Array  # [points]: the context lengths T, from 1, that had predictions
    loss: Array  # [points], nats
    counts: Array  # [points]
    mean: float
    log_z: float
    non_finite: int
    fit: PowerLaw | None
    no_fit: str | None  # why there is no fit
    in_context: float | None
    in_context_positions: tuple[int, int] | None  # (early, late)
    spread: float | None = None  # the standard deviation of one prediction's loss, where it is known
    answer: "LossCurve | None" = None  # where prompts are masked: the same, with T counted from each answer's start
    errors: DocumentErrors | None = None  # None with too few documents, and in records before 0.4.0

    def scalars(self) -> dict[str, float]:
        values = {"tokens": float(self.counts.sum())}
        if self.counts.size:
            values |= {"mean": self.mean, "log_z": self.log_z}
        if self.non_finite:
            values["non_finite"] = self.non_finite
        if self.fit:
            values |= {name: getattr(self.fit, name) for name in ("floor", "scale", "alpha", "alpha_error", "r2")}
        if self.in_context is not None:
            values["in_context"] = self.in_context
        if self.answer:
            values |= {f"answer/{tag.rpartition('/')[2]}": value for tag, value in self.answer.scalars().items()}
        return {f"hstats_loss/{self.split}/{name}": value for name, value in values.items()}

    @property
    def series(self) -> str:
        return self.split

    @property
    def token_spread(self) -> float:
        """The standard deviation of one prediction's loss, in nats: `spread`, or an estimate from the curve."""
        return estimated_spread(self.loss, self.counts) if self.spread is None else self.spread

    @property
    def mean_error(self) -> float:
        """The standard error of `mean`, in nats. Without `errors`, predictions are taken as independent."""
        return self.errors.mean if self.errors else self.token_spread / np.sqrt(self.counts.sum())

    @property
    def in_context_error(self) -> float | None:
        """The standard error of `in_context`, in nats."""
        if self.in_context_positions is None:
            return None
        return in_context_error(self.positions, self.counts, self.token_spread, self.in_context_positions)


def estimated_spread(loss: Array, counts: Array) -> float:
    """Estimate the standard deviation of one prediction's loss from a curve.

    Past its steep start the curve is smooth, so neighbouring positions differ by noise alone.
    """
    steep = min(_STEEP_POSITIONS, len(loss) // 4)
    squares = np.diff(loss[steep:]) ** 2 / (1 / counts[steep + 1 :] + 1 / counts[steep:-1])
    return float(np.sqrt(squares.mean())) if squares.size else np.nan


def in_context_error(positions: Array, counts: Array, spread: float, compared: tuple[int, int]) -> float:
    """Return the standard error of the difference between the mean losses around two positions."""
    reach = min(compared) // 10  # as the score itself averages
    early, late = (counts[np.abs(positions - centre) <= reach].sum() for centre in compared)
    return float(spread * np.sqrt(1 / early + 1 / late)) if early and late else np.nan
