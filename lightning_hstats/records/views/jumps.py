"""Figures of norms and jumps."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from lightning_hstats.figures import Axis, Figure, Panel
from lightning_hstats.figures.style import number
from lightning_hstats.records.jumps import Jumps
from lightning_hstats.records.layers import aligned
from lightning_hstats.records.views.cards import (
    STEP,
    Card,
    Controls,
    RunRecords,
    View,
    block_axis,
    legend_key,
    shown_steps,
    thinning,
)

_DASHES = {"token": "solid", "segment": "dash", "step": "dot"}


def cards(runs: Sequence[RunRecords], choices: Controls) -> Iterator[Card]:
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


def _cdfs(records: Mapping[RunRecords, Jumps], measure: str, block: str) -> Figure:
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


def _by_block(records: Mapping[RunRecords, Jumps]) -> Figure:
    lines, names = [], _all_rows(records)
    for run, record in records.items():
        for level, found in record.distance.items():
            x = [names.index(name) for name in record.row_names[: len(found.p50)]]
            text = [f"p99 {number(p99)}, max {number(most)}" for p99, most in zip(found.p99, found.max, strict=True)]
            lines.append(run.line(x, found.p50[: len(x)], level, dash=_DASHES.get(level, "solid"), text=text))
    panel = Panel(lines, block_axis(names), Axis("median distance", log=True))
    note = "Hover for the 99th percentile and the maximum."
    return Figure([panel], subtitle=_source(records) + shown_steps(records, windows=True), note=note)


def _over_training(runs: Sequence[RunRecords], block: str) -> Figure:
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


def _since_start(records: Mapping[RunRecords, Jumps]) -> Figure:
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


def _source(records: Mapping[RunRecords, Jumps]) -> str:
    return "training data; " if all(run.trained for run in records) else ""


def _all_rows(records: Mapping[RunRecords, Jumps]) -> list[str]:
    return aligned([r.norm.count[None] for r in records.values()], [r.layers for r in records.values()])[1]


VIEW = View(
    "jumps",
    "Jumps",
    20,
    "A jump is how far a block's state moves: to the next token, to the next segment (the end of a sentence), or "
    "across one update (step). A curve gives the share of jumps up to a size, so further right means larger jumps.",
    "No jumps were logged. Add JumpNorms() to the monitors; it logs after its first every_n_steps steps.",
    cards=cards,
)
