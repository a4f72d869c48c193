"""Is the run healthy, and if not, when and where did it go wrong?"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from lightning_hstats.dashboard import plots, summary
from lightning_hstats.dashboard.cards import Card, Choices, Content
from lightning_hstats.dashboard.runs import Shown, fields
from lightning_hstats.dashboard.views.incident import SIGNALS, alert_key
from lightning_hstats.records.alerts import Signals, headline, plain
from lightning_hstats.records.base import Array
from lightning_hstats.records.jumps import Jumps
from lightning_hstats.records.reading import History

TITLE = "Overview"
GUIDE = (
    "Each row is a block and each column a moment of training. A healthy run changes colour smoothly; an upright "
    "stripe is a sudden change, and it begins in its lowest block. Open an alert to see its signals and its text."
)
MISSING = ""

_COLUMNS = 600
_DIVERGING = [[0, "rgb(47,126,216)"], [0.5, "rgba(140,140,140,0.12)"], [1, "rgb(232,113,10)"]]


def cards(runs: Sequence[Shown], choices: Choices) -> Iterator[Card]:
    signal = choices.pick("signal", "Signal", SIGNALS)
    scale = choices.pick("scale", "Colour", {"value": "by value", "relative": "against each block's median"})
    for run in runs:
        yield Card("Health", partial(_health, run, signal, scale == "relative"), run, wide=True)


def _health(run: Shown, signal: str, relative: bool) -> Content:
    facts = summary.summarise(run)
    alerts = [
        {
            "key": alert_key(entry),
            "abandoned": abandoned,
            "headline": headline(alert),
            "cells": [
                f"{alert.step:,}",
                plain(alert.kind.replace("_", "-")),
                plain(SIGNALS.get(alert.signal, alert.signal)),
                *("–" if place is None else str(place) for place in (alert.layer, alert.rank)),
                *map(plots.number, (alert.value, alert.baseline)),
            ],
            "text": alert.text and [plain(alert.text[0][-24:]), plain(alert.text[1]), plain(alert.text[2][:16])],
        }
        for entry, alert, abandoned in summary.alerts_of(run)
    ]
    said = {"status": facts["status"], "text": summary.verdict(facts)}
    content = {"verdict": said, "facts": summary.facts(facts), "alerts": alerts}
    try:  # the alerts must be listed whatever is wrong with the signals
        return content | norms(run, signal, relative)
    except (ValueError, IndexError) as error:
        return content | {"note": plain(f"The heatmap could not be drawn: the records do not fit together ({error}).")}


def norms(run: Shown, signal: str, relative: bool) -> Content:
    """A signal by block and step with the alerts on it, above the loss."""
    name = SIGNALS[signal]
    steps, values, loss = _signals(run.history, signal)
    if not values.size and (rows := fields(run.of(Jumps), "norm.p50")):
        name = "median norm"
        steps, values = np.array([entry.step for entry, _ in rows]), np.stack([median for _, median in rows])
    if not values.size:
        return {"note": "No norms yet. They come from SpikeAlerts or JumpNorms, after the first logging step."}
    x, pooled, width = _pooled(steps, values)
    blocks = pooled.shape[1]
    traces = _heatmaps(x, pooled.T, name, relative)
    curves = [(steps, loss, "loss", run.colour)] if np.isfinite(loss).any() else []
    for history in run.run.abandoned.values() if run.run and curves else ():
        left_steps, _, left_loss = _signals(history, signal)
        curves += [(left_steps, left_loss, "loss, abandoned", plots.GREY)] if left_loss.size else []
    for at, curve, label, colour in curves:
        traces.append(plots.line(*_pooled(at, curve)[:2], label, colour, yaxis="y2", showlegend=False))
    restarts = [start.step for start in run.run.starts if start.stage == "fit" and start.step] if run.run else []
    figure = plots.figure(
        [*traces, *_markers(run, blocks)],
        plots.axis("step", anchor="y2" if curves else "y"),
        plots.block_axis(blocks, domain=[0.27 if curves else 0, 1], range=[-0.5, blocks - 0.5 + _top(blocks)]),
        yaxis2=plots.axis("loss", domain=[0, 0.22], visible=bool(curves), nticks=4),
        shapes=[plots.upright(step, "restart" if len(restarts) <= 8 else "") for step in restarts],
        height=420,
    )
    note = f"A column holds the largest value of {width:,} steps, so no spike is lost." if width > 1 else ""
    return {"figure": figure, "note": note}


def _signals(history: History, signal: str) -> tuple[Array, Array, Array]:
    """``[steps]``, the signal ``[steps, blocks]`` and the loss ``[steps]``."""
    rows = fields(history.of(Signals), "steps", f"per_layer.{signal}", "per_step.loss")
    rows = [row for row in rows if row[2] is not None and row[2].size]
    if not rows:
        return np.empty(0), np.empty((0, 0)), np.empty(0)
    losses = [np.full(len(steps), np.nan) if loss is None else loss for _, steps, _, loss in rows]
    return np.concatenate([row[1] for row in rows]), np.concatenate([row[2] for row in rows]), np.concatenate(losses)


def _pooled(steps: Array, values: Array) -> tuple[Array, Array, int]:
    """Each column's middle step and largest values, and the steps to a column."""
    width = math.ceil((np.ptp(steps) + 1) / _COLUMNS) if len(steps) > _COLUMNS else 1
    firsts = np.flatnonzero(np.diff(steps // width, prepend=-2))
    middles = np.add.reduceat(steps, firsts) // np.diff(firsts, append=len(steps))
    return middles, np.stack([np.fmax.reduce(part) for part in np.split(values, firsts[1:])]), width


def _heatmaps(x: Array, values: Array, name: str, relative: bool) -> list[dict[str, Any]]:
    logs = np.ma.masked_invalid(np.log10(values))
    bar: dict[str, Any] = {"y": 1, "yanchor": "top", "len": 0.8}
    if relative:
        logs = logs - np.ma.median(logs, axis=1, keepdims=True)
        bar |= {"tickvals": np.log10([0.25, 0.5, 1, 2, 4]), "ticktext": ["×¼", "×½", "×1", "×2", "×4"]}
        scale = {"colorscale": _DIVERGING, "zmin": -0.61, "zmax": 0.61}
    else:
        # A few huge cells would leave one colour for all the rest.
        low, high = np.percentile(logs.compressed(), [0.5, 99.5]) if logs.count() else (0, 1)
        ticks = np.linspace(low, high, 5)
        bar |= {"tickvals": ticks, "ticktext": [plots.number(10**tick) for tick in ticks]}
        scale = {"zmin": low - 0.01, "zmax": high + 0.01}
    blocks, where = np.arange(len(values)), "step %{x:,}, block %{y}<br>"
    hover = where + name + " %{customdata:.4~g}"
    traces = [plots.heatmap(x, blocks, logs.filled(np.nan), name, hover, customdata=values, bar=bar, **scale)]
    if (broken := np.isinf(values)).any():
        paint = {"colorscale": [[0, "#ff2fd0"], [1, "#ff2fd0"]], "showscale": False, "showlegend": True}
        traces.append(
            plots.heatmap(x, blocks, np.where(broken, 1, np.nan), "", where + "not finite", name="not finite", **paint)
        )
    return traces


def _top(blocks: int) -> float:
    """The height of the strip above the last block, for alerts that name no block."""
    return blocks * 0.07


def _markers(run: Shown, blocks: int) -> Iterator[dict[str, Any]]:
    alerts = summary.alerts_of(run)
    for abandoned, name, colour in ((False, "alert", plots.ALERT), (True, "abandoned alert", plots.GREY)):
        if found := [(entry, alert) for entry, alert, left in alerts if left == abandoned]:
            yield plots.line(
                [alert.step for _, alert in found],
                [blocks - 0.5 + _top(blocks) / 2 if alert.layer is None else alert.layer for _, alert in found],
                name,
                colour,
                mode="markers",
                marker={"symbol": "diamond", "size": 13, "color": colour, "line": {"color": "white", "width": 1.5}},
                cliponaxis=False,
                customdata=[alert_key(entry) for entry, _ in found],
                meta="alerts",
                hovertext=[plots.text(headline(alert)) for _, alert in found],
                hovertemplate="%{hovertext}<br>Click to open<extra></extra>",
            )
