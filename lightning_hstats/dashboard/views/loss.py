"""How much the model gains from context."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from lightning_hstats.dashboard import plots
from lightning_hstats.dashboard.cards import Card, Choices, Content, having, legend, over_training, thinning
from lightning_hstats.dashboard.runs import Shown, fields, record_at, thinned
from lightning_hstats.records.alerts import plain
from lightning_hstats.records.base import Array, shown_layers
from lightning_hstats.records.events import Entry
from lightning_hstats.records.loss import LossCurve

TITLE = "Loss by position"
GUIDE = (
    "L(T) is the loss of predictions made from T tokens of context. A model that uses its context has a falling "
    "curve: dots are measured, and the line is the fit floor + scale · T^−α."
)
MISSING = "No loss curves were logged. Add PositionLoss() to the monitors."

_POINTS = 400


def cards(runs: Sequence[Shown], choices: Choices) -> Iterator[Card]:
    splits = sorted({entry.series for run in runs for entry in run.of(LossCurve)})
    if not splits:
        return
    split = choices.pick("split", "Data", {name: plain(name) for name in splits}, "val")
    found = having(runs, LossCurve, split)
    step = choices.step(found.values())
    yield Card(plain(f"Loss by position ({split})"), partial(_snapshot, found, step), moves=True, wide=True)
    for run, entries in found.items():
        yield Card("The curve as training goes on", partial(_snapshots, entries), run)
        yield Card("Each position over training", partial(_positions, run, entries), run)
    yield over_training("Exponent α of the fit", found, "α", **{"fit.alpha": "α"})
    yield over_training("In-context score", found, "nats", in_context="late loss minus early loss")


def _snapshot(found: Mapping[Shown, Sequence[Entry]], step: int) -> Content:
    traces, notes = [], []
    for run, entries in found.items():
        record: LossCurve = record_at(entries, step)
        traces += _curve(record, legend(run, found, f"step {record.step:,}"), run.colour)
        said = [f"{record.counts.sum():,} predictions, mean loss {plots.number(record.mean)}"]
        said += [f"R² {record.fit.r2:.3f}" if record.fit else f"no fit: {(record.no_fit or 'unknown').rstrip('.')}"]
        if record.in_context is not None and record.in_context_positions:
            early, late = record.in_context_positions
            said += [f"in-context score L({late}) − L({early}) = {plots.number(record.in_context)}"]
        said += [f"{record.non_finite:,} not finite"] if record.non_finite else []
        notes.append(plain((f"{run.label}: " if len(found) > 1 else "") + "; ".join(said) + "."))
    return {"figure": _figure(traces), "note": " ".join(notes)}


def _snapshots(entries: Sequence[Entry]) -> Content:
    records = [entries[index].packed().get() for index in shown_layers(len(entries), 6)]
    traces = [
        trace
        for index, record in enumerate(records)
        for trace in _curve(record, f"step {record.step:,}", plots.ramp(index, len(records)))
    ]
    return {"figure": _figure(traces)}


def _curve(record: LossCurve, name: str, colour: str) -> list[dict[str, Any]]:
    # Late positions crowd on a log axis, so a long context shows a log-spaced choice of them.
    count = len(record.positions)
    drawn = np.arange(count) if count <= _POINTS else _log_spaced(count, _POINTS) - 1
    positions, fit = record.positions[drawn], record.fit
    dots = plots.line(
        positions,
        record.loss[drawn],
        f"{name}, no fit",
        colour,
        mode="markers",
        marker={"size": 4, "color": colour, "opacity": 0.55},
        customdata=record.counts[drawn],
        hovertemplate=name + "<br>L(%{x}) = %{y:.3f}, from %{customdata:,} predictions<extra></extra>",
        legendgroup=name,
        showlegend=fit is None,
    )
    if fit is None:
        return [dots]
    formula = f"{fit.floor:.2f} + {fit.scale:.2f}·T<sup>−{fit.alpha:.2f} ± {fit.alpha_error:.2f}</sup>"
    return [dots, plots.line(positions, fit(positions), f"{name}: {formula}", colour, mode="lines", legendgroup=name)]


def _figure(traces: list[dict[str, Any]]) -> plots.Figure:
    return plots.figure(traces, plots.axis("T, tokens of context", log=True, dtick="D2"), plots.axis("loss, nats"))


def _positions(run: Shown, entries: Sequence[Entry]) -> Content:
    rows = [row for row in fields(thinned(entries), "positions", "loss") if row[1].size]
    seen = np.unique(np.concatenate([positions for _, positions, _ in rows] or [[]])).astype(int)
    chosen = seen[_log_spaced(len(seen), 9) - 1] if seen.size else seen
    table = np.full((len(rows), len(chosen)), np.nan)
    for index, (_, positions, loss) in enumerate(rows):
        at = np.searchsorted(positions, chosen).clip(max=len(positions) - 1)
        table[index] = np.where(positions[at] == chosen, loss[at], np.nan)
    done = [entry.step + 1 for entry, *_ in rows]  # step 0 has no place on a log axis
    traces = [
        plots.line(done, table[:, index], f"T = {position}", plots.ramp(index, len(chosen)))
        for index, position in enumerate(chosen)
    ]
    figure = plots.figure(traces, plots.axis("steps trained", log=True, dtick="D2"), plots.axis("loss, nats"))
    return {"figure": figure, "note": thinning({run: entries})}


def _log_spaced(last: int, most: int) -> Array:
    """At most ``most`` whole numbers from 1 to ``last``."""
    return np.unique(np.geomspace(1, last, most).round().astype(int))
