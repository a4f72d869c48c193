"""How far the hidden states move."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from lightning_hstats.dashboard import plots
from lightning_hstats.dashboard.cards import Card, Choices, Content, having, legend, thinning
from lightning_hstats.dashboard.runs import Shown, fields, record_at, thinned
from lightning_hstats.records.events import Entry
from lightning_hstats.records.jumps import Distribution, Jumps

TITLE = "Jumps"
GUIDE = (
    "A jump is how far a block's state moves: to the next token, to the next sentence end (segment), or across one "
    "optimizer update (step). A curve gives the share of jumps up to a size, so further right means larger jumps."
)
MISSING = "No jumps were logged. Add JumpNorms() to the monitors; it logs after its first every_n_steps steps."

_DASHES = {"token": "solid", "segment": "dash", "step": "dot"}


def cards(runs: Sequence[Shown], choices: Choices) -> Iterator[Card]:
    if not (found := having(runs, Jumps)):
        return
    step = choices.step(found.values())
    records: dict[Shown, Jumps] = {run: record_at(entries, step) for run, entries in found.items()}
    block = choices.block(max(len(record.norm.count) for record in records.values()))
    yield Card("Distance ‖b − a‖", partial(_cdfs, records, "distance", block), moves=True)
    yield Card("Norm change |‖b‖ − ‖a‖|", partial(_cdfs, records, "norm_change", block), moves=True)
    yield Card("Norm ‖h‖", partial(_cdfs, records, "norm", block), moves=True)
    yield Card("Median distance by block", partial(_by_block, records), moves=True)
    yield Card("Median distance over training", partial(_over_training, found, block), wide=True)


def _cdfs(records: Mapping[Shown, Jumps], measure: str, chosen: int) -> Content:
    traces, notes = [], []
    for run, record in records.items():
        block = chosen if chosen >= 0 else record.norm.last_layer
        if block is None or block >= len(record.norm.count):
            notes.append(f"{run.label} has no values for this block.")
            continue
        whose = f"{run.label}: " if len(records) > 1 else ""
        notes.append(f"{whose}block {block}, step {record.step:,}.")
        levels: dict[str, Distribution] = {"norm": record.norm} if measure == "norm" else getattr(record, measure)
        for level, distribution in levels.items():
            if broken := distribution.non_finite[block]:
                notes.append(f"{broken:,} {level} values are not finite.")
            if zeros := distribution.zeros[block]:
                notes.append(f"{zeros:,} {level} values are zero.")
            name = legend(run, records, f"{plots.text(level)} (n = {distribution.count[block]:,})")
            hover = name + "<br>%{y:.2%} are at most %{x:.3~g}<extra></extra>"
            style = {"dash": _DASHES.get(level, "solid"), "mode": "lines", "hovertemplate": hover}
            traces.append(plots.line(*distribution.cdf(block), name, run.colour, **style))
        if measure == "distance" and record.rounding_floor is not None and record.rounding_floor[block] > 0:
            floor, name = [record.rounding_floor[block]] * 2, legend(run, records, "16-bit rounding floor of step")
            traces.append(plots.line(floor, [0, 1], name, plots.GREY, dash="dashdot", mode="lines"))
    share = plots.axis("share of values", range=[-0.02, 1.02], tickformat=".0%")
    return {
        "figure": plots.figure(traces, plots.axis(measure.replace("_", " "), log=True, nticks=5), share),
        "note": " ".join(notes),
    }


def _by_block(records: Mapping[Shown, Jumps]) -> Content:
    traces = []
    for run, record in records.items():
        for level, found in record.distance.items():
            name = legend(run, records, plots.text(level))
            trace = plots.line(range(len(found.p50)), found.p50, name, run.colour, dash=_DASHES.get(level, "solid"))
            hover = "<br>block %{x}: median %{y:.3~g}, p99 %{customdata[0]:.3~g}, max %{customdata[1]:.3~g}"
            more = {"customdata": np.stack([found.p99, found.max], 1), "hovertemplate": f"{name}{hover}<extra></extra>"}
            traces.append(trace | more)
    blocks = max(len(record.norm.count) for record in records.values())
    note = "Hover for the 99th percentile and the maximum."
    return {"figure": plots.figure(traces, plots.block_axis(blocks), plots.axis("distance", log=True)), "note": note}


def _over_training(found: Mapping[Shown, Sequence[Entry]], chosen: int) -> Content:
    traces = []
    for run, entries in found.items():
        rows = fields(thinned(entries), *(f"distance.{level}.p50" for level in _DASHES))
        for column, (level, dash) in enumerate(_DASHES.items(), 1):
            points = []
            for row in rows:
                seen = np.flatnonzero(~np.isnan(row[column])) if row[column] is not None else np.empty(0, int)
                if seen.size and chosen <= seen[-1]:
                    points.append((row[0].step, row[column][seen[-1] if chosen < 0 else chosen]))
            if points:
                steps, medians = zip(*points, strict=True)
                traces.append(plots.line(steps, medians, legend(run, found, level), run.colour, dash=dash))
    return {
        "figure": plots.figure(traces, plots.axis("step"), plots.axis("distance", log=True)),
        "note": thinning(found),
    }
