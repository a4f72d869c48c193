"""Is the run healthy, and if not, when and where did it go wrong?"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from lightning_hstats.dashboard import summary
from lightning_hstats.dashboard.incident import alert_key
from lightning_hstats.dashboard.runs import Shown
from lightning_hstats.figures import Figure, Guide, Heatmap, Line, Panel
from lightning_hstats.figures.style import GREEN, GREY, RED, number, visible
from lightning_hstats.records.alerts import Signals, headline
from lightning_hstats.records.jumps import Jumps
from lightning_hstats.records.layers import aligned
from lightning_hstats.records.signals import Signal
from lightning_hstats.records.views import signals
from lightning_hstats.records.views.cards import STEP, Card, Controls, View, block_axis

_LOSS = Signal("loss", label="loss")


def cards(runs: Sequence[Shown], choices: Controls) -> Iterator[Card]:
    declared = signals.declarations([run.snapshots(Signals) for run in runs])
    per_block = {name: signal for name, signal in declared.items() if signal.per == "block"}
    name = choices.pick("signal", "Signal", {name: signal.label for name, signal in per_block.items()}, "norm")
    scale = choices.pick("scale", "Colour", {"value": "by value", "relative": "against each block's median"})
    for run in sorted(runs, key=lambda run: (run.run is None, run.verdict.order)):
        draw = partial(_figure, run, per_block.get(name, Signal("norm", per="block")), scale == "relative")
        yield Card("Health", draw, run.key, wide=True, extras=partial(_health, run))


def _health(run: Shown) -> dict[str, Any]:
    facts = summary.summarise(run)
    alerts = [
        {
            "key": alert_key(entry, alert),
            "abandoned": abandoned,
            "headline": headline(alert),
            "cells": [
                f"{alert.step:,}",
                visible(alert.kind.replace("_", "-")),
                visible(signals.LABELS.get(alert.signal, alert.signal)),
                *("–" if place is None else str(place) for place in (alert.layer, alert.rank)),
                *map(number, (alert.value, alert.baseline)),
                visible((alert.cause or "–").replace("_", " ")),
            ],
            "text": alert.text and [visible(part) for part in (alert.text[0][-24:], alert.text[1], alert.text[2][:16])],
        }
        for entry, alert, abandoned in run.alerts
    ]
    said = {"status": facts["status"], "level": facts["level"], "text": facts["verdict"]}
    return {"verdict": said, "facts": summary.facts(facts), "alerts": alerts}


def _figure(run: Shown, signal: Signal, relative: bool) -> Figure:
    """Draw a signal by block and step with the alerts on it, above the loss."""
    steps, values, names = signals.history(run.snapshots(Signals), signal)
    if not steps.size and signal.name == "norm" and (rows := run.snapshots(Jumps).fields("norm.p50", "layers")):
        signal, steps = Signal("norm", label="median norm"), np.array([row[0] for row in rows])
        values, names = aligned([row[1][None] for row in rows], [row[2] for row in rows])
    if not steps.size:
        return Figure([], note="This signal has no values yet. Norms come from SpikeAlerts or JumpNorms.")
    x, values, note = signals.pooled(steps, values, signal)
    marks: list[Heatmap | Line | Guide] = [*signals.heatmaps(x, values, signal, relative), *_markers(run, names)]
    restarts = [start.step for start in run.run.starts if start.stage == "fit" and start.step] if run.run else []
    marks += [Guide(step, "restart" if len(restarts) <= 8 else "") for step in restarts]
    marks += [Guide(event.step - 0.5, colour=GREEN) for event in run.history.recovery_events]
    panels = [Panel(marks, STEP, block_axis(names, top=0.07 * len(names)))]
    curves: list[Line | Guide] = []
    for history in [run.history, *(run.run.abandoned.values() if run.run else ())]:
        steps, loss, _ = signals.history(history.snapshots(Signals), _LOSS)
        if steps.size:
            x, loss, _ = signals.pooled(steps, loss, _LOSS)
            name, colour = ("", run.colour) if history is run.history else ("abandoned loss", GREY)
            curves += [Line(x, loss[:, 0], name, colour), *([] if name else signals.not_finite(x, loss))]
    y = signals.value_axis("loss", [curve.y for curve in curves if isinstance(curve, Line)])
    panels += [Panel([*curves, *_rewinds(run, curves)], STEP, y, 0.3)] if curves else []
    return Figure(panels, subtitle=f"{signal.label} by block and step", note=note)


def _rewinds(run: Shown, curves: Sequence[Line | Guide]) -> Iterator[Line | Guide]:
    """Shade the steps that were undone, and mark each rewind on the loss. A click opens its alert."""
    events, loss = run.history.recovery_events, curves[0]
    if not events or not isinstance(loss, Line) or not (finite := np.isfinite(loss.y)).any():
        return
    yield from (Guide(event.to_step - 0.5, to=event.step - 0.5, colour=GREEN) for event in events)
    keys = {(alert.raised_at, headline(alert)): alert_key(entry, alert) for entry, alert, _ in run.alerts}
    x = [event.step for event in events]
    y = np.interp(x, np.asarray(loss.x)[finite], np.asarray(loss.y)[finite])
    text = [f"Rewind {'; '.join(str(event).splitlines()[:2])}" for event in events]
    links = [keys.get((event.alert.raised_at, headline(event.alert)), "") for event in events]
    yield Line(x, y, "rewind", GREEN, dash="none", marker="square", text=text, links=links)


def _markers(run: Shown, names: list[str]) -> Iterator[Line]:
    above = 1.035 * len(names) - 0.5  # for alerts that name no block
    for abandoned, name, colour in ((False, "alert", RED), (True, "abandoned alert", GREY)):
        if found := [(entry, alert) for entry, alert, left in run.alerts if left == abandoned]:
            x = [alert.step for _, alert in found]
            y = [names.index(str(alert.layer)) if str(alert.layer) in names else above for _, alert in found]
            text, links = [f"{headline(alert)}. Click to open" for _, alert in found], [alert_key(*f) for f in found]
            yield Line(x, y, name, colour, dash="none", marker="diamond", text=text, links=links)


VIEW = View(
    "overview",
    "Overview",
    0,
    "In a run's picture, each row is a block and each column a moment of training. A healthy run changes colour "
    "smoothly; an upright stripe is a sudden change, and it begins in its lowest block. Open an alert to see more. "
    "A green band holds the steps that a rewind has undone.",
    "Tick a run to see it.",
    cards=cards,
)
