"""Loss against position, and its power-law fit."""

from dataclasses import dataclass

from lightning_hstats.records.base import Array, Record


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
    no_fit: str | None  # why the data fix no exponent
    in_context: float | None
    in_context_positions: tuple[int, int] | None  # (early, late)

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
        return {f"hstats_loss/{self.split}/{name}": value for name, value in values.items()}
