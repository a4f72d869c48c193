"""Figures of norms and jumps."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from lightning_hstats.figures import Axis, Figure, Line, Panel
from lightning_hstats.figures.style import number
from lightning_hstats.records.base import Array
from lightning_hstats.records.jumps import Distribution, Jumps
from lightning_hstats.records.layers import aligned, all_names
from lightning_hstats.records.views.cards import Card, Controls, RunRecords, View
from lightning_hstats.records.views.common import (
    STEP,
    block_axis,
    caption,
    legend_key,
    shown_steps,
    thinning,
    with_steps,
)

JumpsByRun = Mapping[RunRecords, Jumps]

_LEVELS = ("token", "segment", "step")
_DASHES = {"segment": "dash", "step": "dot", "first_pairs": "dash"}  # the others are solid
_LAST_BLOCK = "-1"
_CDF_TAG = "hstats_jump/cdf"
_MEDIAN = Axis("median distance", log=True)


def cards(runs: Sequence[RunRecords], controls: Controls) -> Iterator[Card]:
    records = {run: _with_step_level(run, record) for run, record in controls.snapshot(runs).items()}
    block = controls.pick("block", "Block", {_LAST_BLOCK: "last"} | {name: name for name in _all_rows(records)})
    for title, measure in (("Distance ‖b − a‖", "distance"), ("Norm change |‖b‖ − ‖a‖|", "norm_change")):
        yield Card(title, partial(_cdfs, records, measure, block), moves=True, tag=_CDF_TAG)
    if any(record.first_pairs for record in records.values()):
        apart = partial(_cdfs, records, "token_distance", block)
        yield Card("Token distance, first token separately", apart, moves=True, tag=_CDF_TAG)
    if any(record.since_start is not None for record in records.values()):
        yield Card("Change since the start, by block", partial(_since_start, records), moves=True, tag=_CDF_TAG)
    yield Card("Norm ‖h‖", partial(_cdfs, records, "norm", block), moves=True)
    yield Card("Median distance by block", partial(_by_block, records), moves=True)
    if with_steps(runs):
        yield Card("Median distance over training", partial(_over_training, with_steps(runs), block), wide=True)


def _with_step_level(run: RunRecords, record: Jumps) -> Jumps:
    """A window that the end of training cut short has no step jumps, so it shows those of the window before."""
    if "step" in record.distance:
        return record
    before = run.at(record.step - 1)
    if before is None or "step" not in before.distance or before.row_names != record.row_names:
        return record
    return replace(
        record,
        distance=record.distance | {"step": before.distance["step"]},
        norm_change=record.norm_change | {"step": before.norm_change["step"]},
        rounding_floor=before.rounding_floor,
        update_step=before.step if before.update_step is None else before.update_step,
    )


def _level_name(record: Jumps, level: str) -> str:
    if level == "step" and record.update_step not in (None, record.step):
        return f"step (at step {record.update_step:,})"
    return level.replace("_", " ")


def _row_of(record: Jumps, block: str) -> int | None:
    """Find a block's row, if it has values."""
    if block == _LAST_BLOCK:
        return record.norm.last_layer
    if block not in record.row_names:
        return None
    row = record.row_names.index(block)
    return row if record.norm.count[row] + record.norm.non_finite[row] else None


def _cdfs(records: JumpsByRun, measure: str, block: str) -> Figure:
    lines, notes, blocks = list[Line](), [], []
    for run, record in records.items():
        row = _row_of(record, block)
        if row is None:
            notes.append(run.says("no values for this block."))
            continue
        blocks.append(record.row_names[row])
        left_out = defaultdict(list)
        for level, values in record.levels(measure).items():
            if row >= len(values.count):
                continue
            name = f"{_level_name(record, level)}, median {number(values.p50[row])}"
            if measure == "token_distance":
                name += f", p99 {number(values.p99[row])}"
            lines += _cdf(run, values, row, name, level)
            for what, count in (("not finite", values.non_finite[row]), ("zero", values.zeros[row])):
                if count:
                    left_out[what].append(f"{count:,} ({level.replace('_', ' ')})")
        notes += [run.says(f"Values that are {what}: {', '.join(counts)}.") for what, counts in left_out.items()]
        if measure == "distance" and record.rounding_floor is not None and record.rounding_floor[row] > 0:
            floor = record.rounding_floor[row]
            name = f"16-bit rounding floor of step, {number(floor)}"
            lines.append(run.line([floor, floor], [0, 1], name, "floor", dash="dashdot", marker="none", size=0.5))
    if lines:
        lines.append(legend_key("median", "ring"))
    x, y = Axis(measure.replace("_", " "), log=True), Axis("share of values below", range=(-0.02, 1.02))
    shown_blocks = "last block" if len(set(blocks)) > 1 else f"block {blocks[0] if blocks else '–'}"
    subtitle = caption(_source(records), shown_blocks, shown_steps(records, windows=True))
    return Figure([Panel(lines, x, y)], subtitle=subtitle, note=" ".join(notes))


def _cdf(run: RunRecords, values: Distribution, row: int, name: str, level: str) -> list[Line]:
    """Draw one distribution, and a ring at its median."""
    if values.non_finite[row] and not values.count[row]:
        name = f"{level.replace('_', ' ')}, not finite"
    else:
        name += f" (n = {values.count[row]:,})"
    median = values.p50[row] if values.p50[row] > 0 else np.nan  # zero has no place on a log axis
    return [
        run.line(*values.cdf(row), name, level, dash=_DASHES.get(level, "solid"), marker="none"),
        run.line([median], [0.5], "", level, dash="none", marker="ring"),
    ]


def _by_block(records: JumpsByRun) -> Figure:
    lines, names = [], _all_rows(records)
    for run, record in records.items():
        for level, found in record.distance.items():
            x = [names.index(name) for name in record.row_names[: len(found.p50)]]
            text = [f"p99 {number(p99)}, max {number(most)}" for p99, most in zip(found.p99, found.max, strict=True)]
            name, dash = _level_name(record, level), _DASHES.get(level, "solid")
            lines.append(run.line(x, found.p50[: len(x)], name, level, dash=dash, text=text))
    subtitle = caption(_source(records), shown_steps(records, windows=True))
    note = "Hover for the 99th percentile and the maximum."
    return Figure([Panel(lines, block_axis(names), _MEDIAN)], subtitle=subtitle, note=note)


def _over_training(runs: Sequence[RunRecords], block: str) -> Figure:
    lines = []
    for run in runs:
        rows = run.fields("layers", *(f"distance.{level}.p50" for level in _LEVELS))
        for index, level in enumerate(_LEVELS):
            steps, parts, all_layers = [], [], []
            for step, layers, *by_level in rows:
                if by_level[index] is not None:
                    steps.append(step)
                    parts.append(by_level[index][None])
                    all_layers.append(layers)
            medians, names = aligned(parts, all_layers)
            dash = _DASHES.get(level, "solid")
            if block in names:
                lines.append(run.line(steps, medians[:, names.index(block)], level, dash=dash))
            elif steps and block == _LAST_BLOCK:
                lines.append(run.line(steps, [_last_measured(row) for row in medians], level, dash=dash))
    subtitle = caption(_source(runs), "last block" if block == _LAST_BLOCK else f"block {block}")
    return Figure([Panel(lines, STEP, _MEDIAN)], subtitle=subtitle, note=thinning(runs))


def _last_measured(by_row: Array) -> float:
    """Return the value of the last block that ran, which may change in a run."""
    measured = by_row[~np.isnan(by_row)]
    return float(measured[-1]) if measured.size else np.nan


def _since_start(records: JumpsByRun) -> Figure:
    lines, names = [], _all_rows(records)
    for run, record in records.items():
        if record.since_start is not None:
            x, legend = [names.index(name) for name in record.row_names], f"since step {record.start_step:,}"
            if not np.isfinite(record.since_start).any():
                legend += ", not finite"
            lines.append(run.line(x, record.since_start, legend, "change"))
    note = "The median distance of the probe's states from where they began, as a share of their norm then."
    panel = Panel(lines, block_axis(names), Axis("distance / norm at the start", from_zero=True))
    return Figure([panel], subtitle=caption("probe", shown_steps(records)), note=note)


def _source(runs: JumpsByRun | Sequence[RunRecords]) -> str:
    return "training data" if all(run.trained for run in runs) else ""


def _all_rows(records: JumpsByRun) -> list[str]:
    return all_names([record.row_names for record in records.values()])


VIEW = View(
    "jumps",
    "Jumps",
    20,
    "A jump is how far a block's state moves: to the next token, to the next segment (the end of a sentence), or "
    "across one update (step). A curve gives the share of jumps up to a size, so further right means larger jumps.",
    "No jumps were logged. Add JumpNorms() to the monitors; it logs after its first every_n_steps steps.",
    cards=cards,
)
