"""Distributions of norms and jumps, over fixed log-spaced bins."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from lightning_hstats.figures import Axis, Figure, Panel
from lightning_hstats.figures.style import number
from lightning_hstats.records.base import Array, Brief, Record, shown_layers
from lightning_hstats.records.views import (
    STEP,
    Card,
    Choices,
    Snapshots,
    View,
    aligned,
    block_axis,
    legend_key,
    row_names,
    shown_steps,
    thinning,
)

_DASHES = {"token": "solid", "segment": "dash", "step": "dot"}

# Part of the stored format. A bin is 1.8% wide, so its geometric middle is within 0.91% of all that it holds.
BINS_PER_DECADE = 128
LOWEST_DECADE = -12
BINS = 24 * BINS_PER_DECADE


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
    VIEW = View(
        "jumps",
        "Jumps",
        20,
        "A jump is how far a block's state moves: to the next token, to the next segment (the end of a sentence), or "
        "across one update (step). A curve gives the share of jumps up to a size, so further right means larger jumps.",
        "No jumps were logged. Add JumpNorms() to the monitors; it logs after its first every_n_steps steps.",
    )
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
        for layer in shown_layers(len(self.norm.count), 8):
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
        if measure != "token_distance":
            return {"norm": self.norm} if measure == "norm" else dict(getattr(self, measure))
        parts = {"later_pairs": self.later_pairs, "first_pairs": self.first_pairs}
        return {name: part for name, part in parts.items() if part is not None}

    def _groups(self) -> dict[str, Distribution]:
        prefixes = {"distance": "hstats_jump", "token_distance": "hstats_jump", "norm_change": "hstats_norm_change"}
        found = {f"{prefixes[m]}/{level}": each for m in prefixes for level, each in self.levels(m).items()}
        return {"hstats_norm": self.norm} | found

    @property
    def row_names(self) -> list[str]:
        return row_names(len(self.norm.count), self.layers)

    @classmethod
    def cards(cls, runs: Sequence[Snapshots], choices: Choices) -> Iterator[Card]:
        records = choices.snapshot(runs)
        names = [name for record in records.values() for name in record.row_names]
        block = choices.pick("block", "Block", {"-1": "last"} | {name: name for name in names})
        for title, measure in (("Distance ‖b − a‖", "distance"), ("Norm change |‖b‖ − ‖a‖|", "norm_change")):
            yield Card(title, partial(_cdfs, records, measure, block), moves=True, tag="hstats_jump/cdf")
        if any(record.first_pairs for record in records.values()):
            apart = partial(_cdfs, records, "token_distance", block)
            yield Card("Token distance, with the first token's apart", apart, moves=True, tag="hstats_jump/cdf")
        if any(record.since_start is not None for record in records.values()):
            change = partial(_since_start, records)
            yield Card("Change since the start, by block", change, moves=True, tag="hstats_jump/cdf")
        yield Card("Norm ‖h‖", partial(_cdfs, records, "norm", block), moves=True)
        yield Card("Median distance by block", partial(_by_block, records), moves=True)
        yield Card("Median distance over training", partial(_over_training, runs, block), wide=True)


def _cdfs(records: Mapping[Snapshots, Jumps], measure: str, block: str) -> Figure:
    lines, notes, blocks = [], list[str](), set()
    for run, record in records.items():
        names = record.row_names
        row = record.norm.last_layer if block == "-1" else names.index(block) if block in names else None
        if row is None or not record.norm.count[row] + record.norm.non_finite[row]:
            notes.append(run.says("no values for this block."))
            continue
        blocks.add(names[row])
        for level, values in record.levels(measure).items():
            if row >= len(values.count):
                continue
            apart = {"not finite": values.non_finite[row], "zero": values.zeros[row]}
            notes += [run.says(f"{n:,} {level} values are {what}.") for what, n in apart.items() if n]
            name = f"{level.replace('_', ' ')}, median {number(values.p50[row])}"
            name += f", p99 {number(values.p99[row])}" * (measure == "token_distance")
            name += f" at step {record.update_step}" * (
                level == "step" and record.update_step not in (None, record.step)
            )
            dash = _DASHES.get(level, "dash" if level == "first_pairs" else "solid")
            lines.append(
                run.line(*values.cdf(row), f"{name} (n = {values.count[row]:,})", level, dash=dash, marker="none")
            )
            lines.append(run.line([values.p50[row] or np.nan], [0.5], "", level, dash="none", marker="ring"))
        floor = 0 if record.rounding_floor is None or measure != "distance" else record.rounding_floor[row]
        if floor > 0:
            name = f"16-bit rounding floor of step, {number(floor)}"
            lines.append(run.line([floor] * 2, [0, 1], name, "floor", dash="dashdot", marker="none", size=0.5))
    lines += [legend_key("median", "ring")] if lines else []
    x, y = Axis(measure.replace("_", " "), log=True), Axis("share of values below", range=(-0.02, 1.02))
    subtitle = f"{_source(records)}block {' or '.join(sorted(blocks)) or '–'}; {shown_steps(records, windows=True)}"
    return Figure([Panel(lines, x, y)], subtitle=subtitle, note=" ".join(notes))


def _by_block(records: Mapping[Snapshots, Jumps]) -> Figure:
    lines, names = [], _all_rows(records)
    for run, record in records.items():
        for level, found in record.distance.items():
            x = [names.index(name) for name in record.row_names[: len(found.p50)]]
            text = [f"p99 {number(p99)}, max {number(most)}" for p99, most in zip(found.p99, found.max, strict=True)]
            lines.append(run.line(x, found.p50[: len(x)], level, dash=_DASHES.get(level, "solid"), text=text))
    panel = Panel(lines, block_axis(names), Axis("median distance", log=True))
    note = "Hover for the 99th percentile and the maximum."
    return Figure([panel], subtitle=_source(records) + shown_steps(records, windows=True), note=note)


def _over_training(runs: Sequence[Snapshots], block: str) -> Figure:
    lines = []
    for run in runs:
        table = run.fields("layers", *(f"distance.{level}.p50" for level in _DASHES))
        for column, (level, dash) in enumerate(_DASHES.items(), 2):
            if rows := [row for row in table if row[column] is not None]:
                medians, names = aligned([row[column][None] for row in rows], [row[1] for row in rows])
                if block == "-1":  # the last one that ran, which may change
                    y = [next(iter(row[~np.isnan(row)][::-1]), np.nan) for row in medians]
                    lines.append(run.line([row[0] for row in rows], y, level, dash=dash))
                elif block in names:
                    lines.append(run.line([row[0] for row in rows], medians[:, names.index(block)], level, dash=dash))
    subtitle = "training data; " + ("last block" if block == "-1" else f"block {block}")
    return Figure([Panel(lines, STEP, Axis("median distance", log=True))], subtitle=subtitle, note=thinning(runs))


def _since_start(records: Mapping[Snapshots, Jumps]) -> Figure:
    names = _all_rows(records)
    lines = [
        run.line([names.index(name) for name in r.row_names], r.since_start, f"since step {r.start_step:,}", "change")
        for run, r in records.items()
        if r.since_start is not None
    ]
    note = "The median distance of the probe's states from where they began, as a share of their norm then."
    most = max(line.y[np.isfinite(line.y)].max(initial=0) for line in lines) or 1
    panel = Panel(lines, block_axis(names), Axis("distance / norm at the start", range=(0, 1.05 * most)))
    return Figure([panel], subtitle=f"probe; {shown_steps(records)}", note=note)


def _source(records: Mapping[Snapshots, Jumps]) -> str:
    return "training data; " if all(run.trained for run in records) else ""


def _all_rows(records: Mapping[Snapshots, Jumps]) -> list[str]:
    return aligned([r.norm.count[None] for r in records.values()], [r.layers for r in records.values()])[1]
