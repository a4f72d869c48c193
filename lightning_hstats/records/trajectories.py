"""The paths of probe tokens, projected on six principal components."""

from dataclasses import dataclass, replace
from math import isfinite, nan
from typing import Self

from lightning_hstats.records.base import Array, Record


@dataclass(frozen=True, kw_only=True, eq=False)
class Paths(Record):
    """One snapshot of `Trajectories`. States that were not finite are NaN, and there may be no component at all."""

    KIND = "paths"
    axis: str  # "recurrence", "depth" or "training"
    points: Array  # [points]: the call, block or training step of each point
    projected: Array  # [tokens, points, components <= 6], each token's mean subtracted
    distance: Array  # [tokens, points], to the token's last state, from the full states
    explained: Array  # [components], shares of the variance
    token_ids: Array  # [tokens]
    text: tuple[str, ...]  # per token
    last_move: float
    mean_cosine: float  # between the last states of different tokens
    block: int | None = None  # the block that is followed, where the axis or the user singles one out
    layers: tuple[tuple[int, int], ...] | None = None  # along "depth", each point's (block, call), if not its block

    def without_text(self) -> Self:
        return replace(self, text=tuple(f"#{at}" for at in range(len(self.text))))

    def scalars(self) -> dict[str, float]:
        values = {
            "last_move": self.last_move,
            "explained_variance": float(self.explained.sum()) if self.explained.size else nan,
            "mean_cosine": self.mean_cosine,
        }
        return {f"hstats_path/{name}": value for name, value in values.items() if isfinite(value)}

    @property
    def series(self) -> str:
        return self.axis
