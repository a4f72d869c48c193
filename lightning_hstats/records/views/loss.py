"""Figures of the loss against position."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from lightning_hstats.figures import Axis, Figure, Line, Panel
from lightning_hstats.figures.style import number, ramp
from lightning_hstats.records.base import Array
from lightning_hstats.records.layers import shown_layers
from lightning_hstats.records.loss import LossCurve, band_of, estimated_spread, in_context_error
from lightning_hstats.records.views.cards import Card, Controls, RunRecords, View
from lightning_hstats.records.views.common import (
    STEP,
    caption,
    has_values,
    over_training,
    shown_steps,
    thinning,
    with_steps,
)

_SHOWN_SNAPSHOTS = 6
_FIT_POINTS = 64
_POSITION, _LOSS = Axis("T, tokens of context", log=True), Axis("cross-entropy, nats")
_IN_ANSWER = Axis("T, position in the answer", log=True)
_BARS = "Bars are two standard errors."
_DOTS = f"Dots are means over neighboring positions. {_BARS}"


def cards(runs: Sequence[RunRecords], controls: Controls) -> Iterator[Card]:
    runs = controls.series("split", "Split", runs, "val")
    split, records = runs[0].items[0].series, controls.snapshot(runs)
    tags = f"hstats_loss/{split}"
    answers = {run: record.answer for run, record in records.items() if record.answer}
    if answers:
        draw = partial(_snapshot, answers, split, _IN_ANSWER)
        yield Card(f"Loss by position in the answer ({split})", draw, moves=True, wide=True)
    tag = "" if with_steps(runs) else f"{tags}/by_position"  # which otherwise shows several steps
    yield Card(
        f"Loss by position ({split})", partial(_snapshot, records, split, _POSITION), moves=True, wide=True, tag=tag
    )
    for run in with_steps(answers):
        draw, tag = partial(_snapshots, run, "answer", _IN_ANSWER), f"{tags}/by_answer_position"
        yield Card("Loss by position in the answer, over training", draw, run.key, wide=True, tag=tag)
    for run in with_steps(runs):
        draw = partial(_snapshots, run, "", _POSITION)
        yield Card("Loss by position, over training", draw, run.key, tag=f"{tags}/by_position")
        tag = f"{tags}/by_step" if len(run.items) > 1 else ""
        yield Card("Each position over training", partial(_positions, run, split), run.key, tag=tag)
    exponents = {"fit.alpha": "α", "answer.fit.alpha": "α in the answer"}
    yield from over_training(f"Exponent α of the fit ({split})", runs, "α", exponents)
    if has_values(with_steps(runs), "in_context"):
        yield Card(f"In-context score ({split})", partial(_in_context, with_steps(runs)))


def _grouped(record: LossCurve) -> LossCurve:
    """Average neighbouring positions by their counts."""
    _, group = np.unique(band_of(record.positions), return_inverse=True)
    counts = np.bincount(group, record.counts)
    return replace(
        record,
        positions=np.bincount(group, record.counts * record.positions.astype(float)) / counts,
        loss=np.bincount(group, record.counts * record.loss.astype(float)) / counts,
        counts=counts,
        spread=record.token_spread,
        answer=record.answer and _grouped(record.answer),
    )


def _bars(spread: float, counts: Array, by_document: Array | None) -> Array:
    """Where too few documents are known, predictions are taken as independent."""
    errors: Array = spread / np.sqrt(counts)
    return 2 * (errors if by_document is None else np.where(np.isnan(by_document), errors, by_document))


def _curve(record: LossCurve, name: str, colour: str, key: str, run: str = "") -> list[Line]:
    """Draw the measured losses as dots, and their fit as a line."""
    dots = _grouped(record)
    error = _bars(dots.token_spread, dots.counts, dots.errors.bands if dots.errors else None)
    text = [f"from {count:,.0f} predictions" for count in dots.counts]
    measured = Line(dots.positions, dots.loss, "", colour, dash="none", error=error, text=text, key=key, run=run)
    if record.fit is None:
        reason = "not finite" if record.non_finite and not record.counts.size else "no fit"
        return [replace(measured, name=f"{name}: {reason}", dash="dot", marker="dot")]
    x = np.geomspace(dots.positions[0], dots.positions[-1], _FIT_POINTS)
    return [measured, Line(x, record.fit(x), f"{name}: {record.fit.formula}", colour, key=key, run=run)]


def _snapshot(records: Mapping[RunRecords, LossCurve], split: str, x: Axis) -> Figure:
    lines, notes = [], [_DOTS]
    for run, record in records.items():
        name = run.name or run.moment(record.step) or "L(T)"
        lines += _curve(record, name, run.colour, run.key or "curve", run.key)
        notes.append(run.says(_described(record)))
        if run.has_other_objective and not all(each.has_other_objective for each in records):
            notes.append(run.says("this is not the loss that it trains on."))
    steps = f"mean over {shown_steps(records, windows=True)}" if split == "train" else shown_steps(records)
    return Figure([Panel(lines, x, _LOSS)], subtitle=caption(_data(split, records), steps), note=" ".join(notes))


def _data(split: str, runs: Iterable[RunRecords]) -> str:
    """Under DPO or RL, a fall of these curves need not be progress."""
    is_other = all(run.has_other_objective for run in runs)
    return f"{split} data; not the loss that is trained on" if is_other else f"{split} data"


def _described(record: LossCurve) -> str:
    said = [f"{record.counts.sum():,} predictions, mean loss {number(record.mean)}"]
    if record.non_finite:
        said.append(f"{record.non_finite:,} more are not finite")
    if record.fit:
        said.append(f"R² {record.fit.r2:.3f}")
    else:
        said.append(f"no fit: {(record.no_fit or 'unknown').rstrip('.')}")
    if record.in_context is not None and record.in_context_positions:
        early, late = record.in_context_positions
        score = f"{number(record.in_context)} ± {number(record.in_context_error, 2)} (one standard error)"
        said.append(f"in-context score L({late}) − L({early}) = {score}")
    return "; ".join(said) + "."


def _snapshots(run: RunRecords, path: str, x: Axis) -> Figure:
    """Draw the curve at ``path`` in each of a few records, spread over the run."""
    chosen = [run.items[index] for index in shown_layers(len(run.items), _SHOWN_SNAPSHOTS)]
    records = [record for _, record in run.read(chosen, path) if record]
    lines = []
    for index, record in enumerate(records):
        lines += _curve(record, f"step {record.step:,}", ramp(index, len(records)), str(record.step))
    reasons = {record.no_fit.rstrip("."): record.step for record in records if record.no_fit}
    note = " ".join([_DOTS, *(f"No fit at step {step:,}: {reason}." for reason, step in reasons.items())])
    return Figure([Panel(lines, x, _LOSS)], subtitle=_data(run.items[0].series, [run]), note=note)


def _positions(run: RunRecords, split: str) -> Figure:
    points = defaultdict(list)  # by doubling of the position
    rows = run.fields("positions", "loss", "counts", "spread", "errors.doublings")
    for step, positions, loss, counts, spread, errors in rows:
        trained = step + 1 if run.trained else step  # a checkpoint's step counts its updates already
        if spread is None:
            spread = estimated_spread(loss, counts)
        doubling = np.log2(positions).astype(int)
        totals, sums = np.bincount(doubling, counts), np.bincount(doubling, counts * loss)
        powers = np.flatnonzero(totals)
        for power, bar in zip(powers.tolist(), _bars(spread, totals[powers], errors), strict=True):
            points[power].append((trained, sums[power] / totals[power], bar))
    lines = []
    for index, power in enumerate(sorted(points)):
        x, y, error = np.array(points[power]).T
        name = f"T = {2**power:,}–{2 ** (power + 1) - 1:,}" if power else "T = 1"
        lines.append(Line(x, y, name, ramp(index, len(points)), error=error, size=0.8))
    x_axis = Axis("steps trained", log=all((line.x > 0).all() for line in lines), whole=True)
    return Figure([Panel(lines, x_axis, _LOSS)], subtitle=_data(split, [run]), note=_BARS + thinning([run]))


def _in_context(runs: Sequence[RunRecords]) -> Figure:
    lines = []
    for run in runs:
        steps, scores, errors, text = [], [], [], []
        rows = run.fields("in_context", "in_context_positions", "positions", "loss", "counts")
        for step, score, compared, positions, loss, counts in rows:
            if score is not None and compared is not None:
                early, late = compared
                steps.append(step)
                scores.append(score)
                errors.append(2 * in_context_error(positions, counts, estimated_spread(loss, counts), compared))
                text.append(f"L({late}) − L({early})")
        if steps:
            lines.append(run.line(steps, scores, "late loss minus early loss", error=errors, text=text))
    if not lines:
        return Figure([], note="None was logged.")
    return Figure([Panel(lines, STEP, "nats")], note=_BARS + thinning(runs))


VIEW = View(
    "loss",
    "Loss by position",
    30,
    "L(T) is the loss of predictions made from T tokens of context. A model that uses its context has a falling "
    "curve: dots are measured, and the line is the fit floor + scale · T⁻ᵅ. Bars that overlap may be noise.",
    "No loss curves were logged. Add PositionLoss() to the monitors.",
    cards=cards,
    slimmed=_grouped,
)
