"""Figures of the loss against position."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from lightning_hstats.figures import Axis, Figure, Line, Panel
from lightning_hstats.figures.style import number, ramp
from lightning_hstats.records.base import Array
from lightning_hstats.records.layers import shown_layers
from lightning_hstats.records.loss import LossCurve, estimated_spread
from lightning_hstats.records.views.cards import Card, Controls, RunRecords, View, over_training, shown_steps, thinning

# Where each group of positions starts: single ones at first, then four groups to a doubling.
_GROUP_STARTS: Array = np.unique(np.round(2 ** (np.arange(129) / 4)))
_POSITION, _LOSS = Axis("T, tokens of context", log=True), Axis("loss, nats")
_IN_ANSWER = Axis("T, position in the answer", log=True)
_BARS = "Dots are means over neighbouring positions, and bars two standard errors."


def cards(runs: Sequence[RunRecords], choices: Controls) -> Iterator[Card]:
    runs = choices.series("split", "Data", runs, "val")
    split, records = runs[0].items[0].series, choices.snapshot(runs)
    if answers := {run: record.answer for run, record in records.items() if record.answer}:
        draw = partial(_snapshot, answers, split, _IN_ANSWER)
        yield Card(f"Loss by position in the answer ({split})", draw, moves=True, wide=True)
        for run in answers:
            draw, tag = partial(_snapshots, run, "answer"), f"hstats_loss/{split}/by_answer_position"
            yield Card("The answer's curve as training goes on", draw, run.key, wide=True, tag=tag)
    yield Card(f"Loss by position ({split})", partial(_snapshot, records, split), moves=True, wide=True)
    for run in runs:
        tag = f"hstats_loss/{split}/by_"
        yield Card("The curve as training goes on", partial(_snapshots, run), run.key, tag=f"{tag}position")
        tag = f"{tag}step" if len(run.items) > 1 else ""
        yield Card("Each position over training", partial(_positions, run, split), run.key, tag=tag)
    yield over_training(
        f"Exponent α of the fit ({split})", runs, "α", **{"fit.alpha": "α", "answer.fit.alpha": "α in the answer"}
    )
    yield over_training(f"In-context score ({split})", runs, "nats", in_context="late loss minus early loss")


def _slimmed(record: LossCurve) -> LossCurve:
    positions, loss, counts, _ = _pooled(record.positions, record.loss, record.counts, 0.0)
    answer = record.answer and _slimmed(record.answer)
    return replace(record, positions=positions, loss=loss, counts=counts, spread=record.token_spread, answer=answer)


def _pooled(positions: Array, loss: Array, counts: Array, spread: float) -> tuple[Array, Array, Array, Array]:
    """Average neighbouring positions by their counts. Return positions, losses, counts and two standard errors."""
    group = np.unique(np.searchsorted(_GROUP_STARTS, positions, side="right"), return_inverse=True)[1]
    total = np.bincount(group, counts)
    means = (np.bincount(group, counts * values.astype(float)) / total for values in (positions, loss))
    return next(means), next(means), total, 2 * spread / np.sqrt(total)


def _curve(record: LossCurve, name: str, colour: str, key: str) -> list[Line]:
    x, y, counts, error = _pooled(record.positions, record.loss, record.counts, record.token_spread)
    text = [f"from {count:,.0f} predictions" for count in counts]
    if record.fit is None:
        return [Line(x, y, f"{name}: no fit", colour, dash="dot", marker="dot", error=error, text=text, key=key)]
    smooth = np.geomspace(x[0], x[-1], 64)
    return [
        Line(x, y, "", colour, dash="none", error=error, text=text, key=key),
        Line(smooth, record.fit(smooth), f"{name}: {record.fit.formula}", colour, key=key),
    ]


def _snapshot(records: Mapping[RunRecords, LossCurve], split: str, x: Axis = _POSITION) -> Figure:
    lines, notes = [], [_BARS]
    for run, record in records.items():
        lines += _curve(record, run.name or f"step {record.step:,}", run.colour, run.key or "curve")
        said = [f"{record.counts.sum():,} predictions, mean loss {number(record.mean)}"]
        said += [f"{record.non_finite:,} more are not finite"] if record.non_finite else []
        said += [f"R² {record.fit.r2:.3f}" if record.fit else f"no fit: {(record.no_fit or 'unknown').rstrip('.')}"]
        if record.in_context is not None and record.in_context_positions:
            early, late = record.in_context_positions
            said += [f"in-context score L({late}) − L({early}) = {number(record.in_context)}"]
        notes.append(run.says("; ".join(said) + "."))
    subtitle = f"{split} data; {'mean over ' * (split == 'train')}{shown_steps(records, windows=split == 'train')}"
    return Figure([Panel(lines, x, _LOSS)], subtitle=subtitle, note=" ".join(notes))


def _snapshots(run: RunRecords, path: str = "") -> Figure:
    records = [r for _, r in run.read([run.items[i] for i in shown_layers(len(run.items), 6)], path) if r]
    curves = [_curve(r, f"step {r.step:,}", ramp(i, len(records)), str(r.step)) for i, r in enumerate(records)]
    reasons = {r.no_fit.rstrip("."): r.step for r in records if r.no_fit}
    note = " ".join([_BARS, *(f"No fit at step {step:,}: {reason}." for reason, step in reasons.items())])
    panel = Panel([line for curve in curves for line in curve], _IN_ANSWER if path else _POSITION, _LOSS)
    return Figure([panel], subtitle=f"{run.items[0].series} data", note=note)


def _positions(run: RunRecords, split: str) -> Figure:
    points = defaultdict(list)  # by doubling of the position
    for step, positions, loss, counts, spread in run.fields("positions", "loss", "counts", "spread"):
        doubling, noise = np.log2(positions).astype(int), estimated_spread(loss, counts) if spread is None else spread
        totals, sums = np.bincount(doubling, counts), np.bincount(doubling, counts * loss)
        for power in np.flatnonzero(totals).tolist():  # step 0 has no place on a log axis
            points[power].append((step + 1, sums[power] / totals[power], 2 * noise / np.sqrt(totals[power])))
    lines = []
    for index, power in enumerate(sorted(points)):
        x, y, error = np.array(points[power]).T
        name = f"T = {2**power:,}–{2 ** (power + 1) - 1:,}" if power else "T = 1"
        lines.append(Line(x, y, name, ramp(index, len(points)), error=error, size=0.8))
    note = "Bars are two standard errors." + thinning([run])
    return Figure([Panel(lines, Axis("steps trained", log=True), _LOSS)], subtitle=f"{split} data", note=note)


VIEW = View(
    "loss",
    "Loss by position",
    30,
    "L(T) is the loss of predictions made from T tokens of context. A model that uses its context has a falling "
    "curve: dots are measured, and the line is the fit floor + scale · T^−α. Bars that overlap may be noise.",
    "No loss curves were logged. Add PositionLoss() to the monitors.",
    cards=cards,
    slimmed=_slimmed,
)
