"""Distributions of norms and jumps, over fixed log-spaced bins."""

from dataclasses import dataclass

import numpy as np

from lightning_hstats.records.base import Array, Brief, Record
from lightning_hstats.records.layers import row_names, shown_layers

# Part of the stored format. A bin is 1.8% wide, so its geometric middle is within 0.91% of all that it holds.
BINS_PER_DECADE = 128
LOWEST_DECADE = -12
BINS = 24 * BINS_PER_DECADE

_LOGGED_LAYERS = 8  # as scalars; the record holds all


@dataclass(frozen=True, kw_only=True, eq=False)
class Distribution(Brief):
    """A histogram per layer. All arrays but ``counts`` are ``[layers]``; statistics of an empty layer are NaN."""

    first_bin: int
    counts: Array  # [layers, bins from first_bin on], positive values only
    zeros: Array
    non_finite: Array
    count: Array  # finite values, zeros included
    mean: Array
    p50: Array
    p99: Array
    max: Array

    @property
    def log10_edges(self) -> Array:
        """``[bins + 1]``"""
        edges: Array = (self.first_bin + np.arange(self.counts.shape[1] + 1)) / BINS_PER_DECADE + LOWEST_DECADE
        return edges

    def cdf(self, layer: int) -> tuple[Array, Array]:
        """The edges of a layer's occupied bins, and the share of values below each. Empty without positive values."""
        used = np.flatnonzero(self.counts[layer])
        if not used.size:
            return np.empty(0), np.empty(0)
        below = self.zeros[layer] + np.concatenate([[0], np.cumsum(self.counts[layer], dtype=np.int64)])
        span = slice(used[0], used[-1] + 2)
        return 10.0 ** self.log10_edges[span], below[span] / self.count[layer]

    @property
    def last_layer(self) -> int | None:
        """The deepest layer that saw a value."""
        seen = np.flatnonzero(self.count + self.non_finite)
        return int(seen[-1]) if seen.size else None

    def headline(self, prefix: str) -> dict[str, float]:
        """The last layer's statistics under ``prefix``."""
        layer = self.last_layer
        if layer is None:
            return {}
        names = ["count", "mean", "p50", "p99", "max"] if self.count[layer] else ["count"]
        if self.non_finite[layer]:
            names.append("non_finite")
        return {f"{prefix}/{name}": float(getattr(self, name)[layer]) for name in names}


@dataclass(frozen=True, kw_only=True, eq=False)
class Jumps(Record):
    """One window of `JumpNorms`. The keys are the levels that had values: "token", "step", "segment"."""

    KIND = "jumps"
    distance: dict[str, Distribution]
    norm_change: dict[str, Distribution]
    norm: Distribution
    rounding_floor: Array | None = None  # [layers]: the median step distance that 16-bit rounding alone gives
    layers: tuple[tuple[int, int], ...] | None = None  # (block, call) of each row; None where row == block
    # The token distances in two parts: from a document's first token, whose state is often huge, and all others.
    first_pairs: Distribution | None = None
    later_pairs: Distribution | None = None
    update_step: int | None = None  # the step whose update the "step" level measures
    since_start: Array | None = None  # [layers]: the probe's median ‖now − then‖ / ‖then‖
    start_step: int | None = None  # "then" is just before this step's update

    def scalars(self) -> dict[str, float]:
        values = {tag: value for prefix, each in self._groups().items() for tag, value in each.headline(prefix).items()}
        for layer in shown_layers(len(self.norm.count), _LOGGED_LAYERS):
            if self.norm.count[layer]:
                values[f"hstats_norm/layer_{layer:02d}"] = float(self.norm.p50[layer])
        if self.rounding_floor is not None:
            values["hstats_jump/step/rounding_floor"] = float(self.rounding_floor[-1])
        return values

    def block_values(self) -> dict[str, Array]:
        names = ("count", "mean", "p50", "p99", "max")
        values = {f"{prefix}/{name}": getattr(each, name) for prefix, each in self._groups().items() for name in names}
        return values if self.since_start is None else values | {"hstats_since_start": self.since_start}

    def levels(self, measure: str) -> dict[str, Distribution]:
        """Return the distributions of "distance", "norm_change", "norm" or "token_distance", by level."""
        if measure == "norm":
            return {"norm": self.norm}
        if measure != "token_distance":
            return dict(getattr(self, measure))
        parts = {"later_pairs": self.later_pairs, "first_pairs": self.first_pairs}
        return {name: part for name, part in parts.items() if part is not None}

    def _groups(self) -> dict[str, Distribution]:
        """Return every distribution by the prefix of its tags."""
        groups = {"hstats_norm": self.norm}
        for level, values in (self.distance | self.levels("token_distance")).items():
            groups[f"hstats_jump/{level}"] = values
        for level, values in self.norm_change.items():
            groups[f"hstats_norm_change/{level}"] = values
        return groups

    @property
    def row_names(self) -> list[str]:
        return row_names(len(self.norm.count), self.layers)
