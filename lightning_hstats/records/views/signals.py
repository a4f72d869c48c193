"""Figures of per-step signals. They know a signal only by its declaration, so a user's own is drawn like any other."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from lightning_hstats.figures import Axis, Figure, Guide, Heatmap, Line, Panel
from lightning_hstats.figures.style import BLUE, MAGENTA, ORANGE, RED, ramp
from lightning_hstats.records.base import Array
from lightning_hstats.records.layers import Layers, aligned, row_names, shown_layers
from lightning_hstats.records.signals import Signal
from lightning_hstats.records.views.cards import STEP, Card, Controls, RunRecords, View, block_axis

_COLUMNS = 600
# Records of 0.1.0 have these signals and no declarations.
LABELS = {
    "norm": "typical norm",
    "norm_max": "largest norm",
    "jump": "typical token jump",
    "jump_max": "largest token jump",
    "first_norm": "first token's norm",
    "loss": "loss",
    "grad_norm": "gradient norm",
    "learning_rate": "learning rate",
}


def declarations(runs: Sequence[RunRecords]) -> dict[str, Signal]:
    """Find the signals that some runs have measured, from a sample of their records."""
    found: dict[str, Signal] = {}
    for run in runs:
        for _, per_block, per_step, declared in run.fields("per_layer", "per_step", "declared", most=8):
            known = {signal.name: signal for signal in declared or ()}
            drawn = known.keys() | LABELS.keys()  # the rest are facts that only the rules need
            for name in [name for name in (*per_block, *per_step) if name in drawn and name not in found]:
                signal = known.get(name) or Signal(name, per="block" if name in per_block else "step")
                found[name] = replace(signal, label=signal.label or LABELS.get(name, name))
    return found


def history(run: RunRecords, signal: Signal) -> tuple[Array, Array, list[str]]:
    """Read a signal where it was measured: ``[steps]``, ``[steps, rows]``, and the names of the rows."""
    path = f"per_{'layer' if signal.per == 'block' else 'step'}.{signal.name}"
    rows = [row for row in run.fields("steps", path, "layers", most=None) if row[2] is not None and row[2].size]
    parts = [values.reshape(len(steps), -1) for _, steps, values, _ in rows]
    values, names = aligned(parts, [row[3] for row in rows] if signal.per == "block" else None)
    measured = ~np.isnan(values).all(1)
    return np.concatenate([np.empty(0, int), *(row[1] for row in rows)])[measured], values[measured], names


def pooled(steps: Array, values: Array, signal: Signal) -> tuple[Array, Array, str]:
    """Reduce a history to columns that keep the worst value, with NaN where steps are missing. Return a note too."""
    width = math.ceil((np.ptp(steps) + 1) / _COLUMNS) if len(steps) > _COLUMNS else 1
    firsts, low = np.flatnonzero(np.diff(steps // width, prepend=-2)), signal.bad == "low"
    x = np.add.reduceat(steps, firsts) // np.diff(firsts, append=len(steps))
    worst = (np.fmin if low else np.fmax).reduceat(values, firsts)
    worst[np.logical_or.reduceat(np.isinf(values), firsts)] = np.inf
    usual = np.median(np.diff(x)) if len(x) > 1 else 1
    gaps = np.flatnonzero(np.diff(x) > 4 * usual)
    x = np.insert(x.astype(float), np.repeat(gaps + 1, 2), np.stack([x[gaps] + usual, x[gaps + 1] - usual], 1).ravel())
    note = f"Each point is the {'smallest' if low else 'largest'} value of {width:,} steps, so no spike is lost."
    return x, np.insert(worst, np.repeat(gaps + 1, 2), np.nan, axis=0), note if width > 1 else ""


def heatmaps(x: Array, values: Array, signal: Signal, relative: bool = False) -> list[Heatmap]:
    """Colour ``[steps, rows]`` by value, or against each row's median. Values that are not finite stand out."""
    z, bar = values.T, Axis(signal.label, log=signal.scale == "log")
    made = [Heatmap(z, bar, x=x)]
    if relative:
        median = np.ma.median(np.ma.masked_invalid(z), axis=1, keepdims=True).filled(np.nan)
        bar = Axis(f"{signal.label} / median", log=True, range=(0.25, 4))
        made = [Heatmap(z / median, bar, x=x, colours=(BLUE, "#c8c8c8", ORANGE))]
    broken = Heatmap(np.where(np.isinf(z), 0, np.nan), x=x, colours=[MAGENTA], kinds=["not finite"])
    return made + [broken] * bool(np.isinf(z).any())


def not_finite(x: Array, values: Array) -> list[Guide]:
    """Mark the stretches of ``x`` at which any of ``[steps, ...]`` values is not finite."""
    ends = np.flatnonzero(np.diff(np.isinf(values).any(tuple(range(1, values.ndim))), prepend=False, append=False))
    spans = [(x[first] - 0.5, x[last - 1] + 0.5) for first, last in ends.reshape(-1, 2)[:50]]
    return [
        Guide(first, "" if index else "not finite", to=to, colour=MAGENTA) for index, (first, to) in enumerate(spans)
    ]


def value_axis(label: str, values: Sequence[Array]) -> Axis:
    """Make an axis that is logarithmic if the values span more than a decade."""
    finite = np.concatenate([np.empty(0), *(part[np.isfinite(part)] for part in values)])
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    return Axis(label, log=bool(0 < 10 * low < high), range=(0, 2 * float(high)) if low == high > 0 else None)


def cards(runs: Sequence[RunRecords], choices: Controls) -> Iterator[Card]:
    """Give each signal a card: one for all runs, or for each run if it has a value per block."""
    for signal in declarations(runs).values():
        title = signal.label[0].upper() + signal.label[1:]
        tag = f"hstats_signal/{signal.name}/by_step" if signal.name not in LABELS and signal.scalar_tag else ""
        if signal.per == "step":
            yield Card(title, partial(_curves, runs, signal), tag=tag)
        elif len(runs) == 1 or signal.name not in LABELS:  # the overview has those, and a sweep has many cards
            yield from (Card(title, partial(_by_block, run, signal), run.key, tag=tag) for run in runs)


def around(
    steps: Array,
    measured: Mapping[str, Array],
    labels: Mapping[str, str],
    layers: Layers,
    onset: int,
    culprit: int | None,
) -> Figure:
    """Stack a panel for each signal. The ``onset`` is marked, and the block ``culprit`` stands out."""
    panels: list[Panel] = []
    for name, values in measured.items():
        if np.isnan(values).all():
            continue
        used = ~np.isnan(values).reshape(len(steps), -1).all(1)  # a periodic signal has few
        marks: list[Line | Guide] = [*not_finite(steps, values)]
        if values.ndim == 1:
            marks.append(Line(steps[used], values[used], colour=BLUE, size=0.8))
        for row, block in enumerate(row_names(values.shape[1], layers)[: values.shape[1]] if values.ndim > 1 else ()):
            blamed, rows = block.split()[0] == str(culprit), values.shape[1]
            if blamed or row in shown_layers(rows, 8):
                colour, size = (RED, 1.3) if blamed else (ramp(row, rows), 0.65)
                marks.append(Line(steps[used], values[used, row], f"block {block}", colour, size=size))
        marks.append(Guide(onset, "" if panels else "onset", colour=RED))
        label = labels.get(name) or LABELS.get(name, name)
        panels.append(Panel(marks, STEP, value_axis(label, [values]), 0.3 if values.ndim == 1 else 0.5))
    return Figure(panels, subtitle=f"steps {steps[0]:,}–{steps[-1]:,}" if panels else "")


def _curves(runs: Sequence[RunRecords], signal: Signal) -> Figure:
    lines, guides, note = [], [], ""
    for run in runs:
        steps, values, _ = history(run, signal)
        if steps.size:
            x, values, note = pooled(steps, values, signal)
            lines.append(run.line(x, values[:, 0], signal.label))
            guides += not_finite(x, values)
    y = value_axis(signal.label, [line.y for line in lines])
    return Figure([Panel([*lines, *guides], STEP, y)], note=note) if lines else Figure([], note="It was not measured.")


def _by_block(run: RunRecords, signal: Signal) -> Figure:
    steps, values, names = history(run, signal)
    if not steps.size:
        return Figure([], note="It was not measured.")
    x, values, note = pooled(steps, values, signal)
    return Figure([Panel(heatmaps(x, values, signal), STEP, block_axis(names))], note=note)


VIEW = View(
    "signals",
    "Signals",
    10,
    "What is measured on every step, or every few.",
    cards=cards,
    slimmed=lambda record: record,
)
