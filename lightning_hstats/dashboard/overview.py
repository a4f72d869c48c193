"""Is the run healthy, and if not, when and where did it go wrong?"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from lightning_hstats.dashboard import summary
from lightning_hstats.dashboard.runs import Shown, ShownAlert
from lightning_hstats.figures import Figure, Guide, Heatmap, Line, Panel
from lightning_hstats.figures.style import GREEN, GREY, RED, counted, number, visible
from lightning_hstats.records.alerts import Signals, cause_in_words, headline, kind_in_words, outcome_of
from lightning_hstats.records.findings import Finding, what_passed
from lightning_hstats.records.jumps import Jumps
from lightning_hstats.records.layers import aligned, row_name
from lightning_hstats.records.reading import History
from lightning_hstats.records.signals import LABELS, Signal, in_words
from lightning_hstats.records.views import signals
from lightning_hstats.records.views.cards import Card, Controls, View
from lightning_hstats.records.views.common import STEP, block_axis
from lightning_hstats.records.views.signals import SignalHistory

_LOSS = Signal("loss", label="loss")
_NORM, _MEDIAN_NORM = (
    Signal("norm", per="block", label=LABELS["norm"]),
    Signal("norm", per="block", label="median norm"),
)
_NO_BLOCK = "none"  # the row of alerts that name no block
_LABELLED_RESTARTS = 8
_LETTERS_BEFORE, _LETTERS_AFTER = 24, 16  # an alert's token, in the table
_LOSS_HEIGHT = 0.35
_BAND_GREEN = "#d0ede5"  # as a band of GREEN looks on white


def cards(runs: Sequence[Shown], controls: Controls) -> Iterator[Card]:
    stored = [run.snapshots(Signals) for run in runs]
    per_block = {
        name: signal
        for name, signal in signals.declarations(stored).items()
        if signal.per == "block" and any(signals.is_measured(each, signal) for each in stored)
    }
    name = controls.pick("signal", "Signal", {name: signal.label for name, signal in per_block.items()}, "norm")
    relative = False
    if any(run.history.has_steps for run in runs):
        scales = {"value": "by value", "relative": "relative to each block's median"}
        relative = controls.pick("scale", "Color", scales) == "relative"
    for run in sorted(runs, key=lambda run: run.order):
        draw = partial(_figure, run, per_block.get(name, _NORM), relative)
        yield Card("Health", draw, run.key, wide=True, extras=partial(_health, run))


def _health(run: Shown) -> dict[str, Any]:
    verdict = run.verdict
    return {
        "verdict": {"status": verdict.status, "level": verdict.level, "text": verdict.above_findings},
        "findings": [_finding(finding) for finding in summary.errors_first(run.history.findings)],
        "facts": summary.facts(run),
        "lists": _lists(run),
        "alerts": [_alert_row(shown, run.history.labels) for shown in run.alerts],
    }


def _lists(run: Shown) -> list[tuple[str, list[str]]]:
    """Give the lists that open on request, under titles that count their items."""
    checks = run.history.checks
    skipped = [f"Whether {what_passed(name)} (`{name}`): {why}" for name, why in checks.not_made.items()]
    lists = [
        (f"{counted(len(checks.passed), 'check')} passed", [what_passed(name) for name in checks.passed]),
        (f"{counted(len(skipped), 'check')} skipped", skipped),
        (f"Differs in {counted(len(run.departures), 'hyperparameter')}", summary.departures_in_words(run)),
    ]
    return [(title, [visible(item) for item in items]) for title, items in lists if items]


def _finding(finding: Finding) -> dict[str, str]:
    return {
        "level": "bad" if finding.severity == "error" else "unsure",
        "title": visible(f"{finding.severity.capitalize()} at step {finding.step:,}"),
        "check": visible(finding.check),
        "summary": visible(finding.summary),
        "evidence": visible(finding.evidence),
        "advice": visible(finding.advice),
    }


def _alert_row(shown: ShownAlert, labels: dict[str, str]) -> dict[str, Any]:
    alert, excerpt = shown.alert, None
    if alert.text:
        before, token, after = alert.text
        excerpt = [visible(before[-_LETTERS_BEFORE:]), visible(token), visible(after[:_LETTERS_AFTER])]
    cells = [
        f"{alert.step:,}",
        visible(kind_in_words(alert)),
        visible(in_words(alert.signal, declared=labels.get(alert.signal, ""))),
        "–" if alert.layer is None else row_name(alert.layer, alert.call),
        "–" if alert.rank is None else str(alert.rank),
        number(alert.value),
        number(alert.baseline),
        visible(cause_in_words(alert) or "–"),
        outcome_of(alert) or "not yet known",
    ]
    return {
        "key": shown.key,
        "abandoned": shown.abandoned,
        "headline": headline(alert),
        "cells": cells,
        "text": excerpt,
    }


def _figure(run: Shown, signal: Signal, relative: bool) -> Figure:
    """Draw a signal by block and step with the alerts on it, above the loss."""
    history = signals.signal_history(run.snapshots(Signals), signal)
    if not history.steps.size and signal.name == "norm":
        signal, history = _MEDIAN_NORM, _median_norms(run)
        if not history.steps.size:
            return Figure([], note="No norms were logged yet. They come from SpikeAlerts or JumpNorms.")
    if not history.steps.size:
        return Figure([], note=f"This run has not logged the {in_words(signal.name, declared=signal.label)}.")
    if not run.history.has_steps:
        line = Line(range(len(history.names)), history.values[-1], colour=run.colour)
        panel = Panel([line], block_axis(history.names), signals.value_axis(signal.label, [line.y]))
        return Figure([panel], subtitle=f"{signal.label} by block")
    history = signals.pooled(history, signal)
    rows = history.names
    if any(_row_of(shown) not in rows for shown in run.alerts):
        rows = [*rows, _NO_BLOCK]
    marks: list[Heatmap | Line | Guide] = [*signals.heatmaps(history, signal, relative), *_alert_markers(run, rows)]
    restarts = [start.step for start in run.fits if start.step]
    marks += [Guide(step, "restart" if len(restarts) <= _LABELLED_RESTARTS else "") for step in restarts]
    for event in run.history.recovery_events:
        marks.append(Guide(event.step - 0.5, colour=RED if event.stop_reason else GREEN))
    panels = [Panel(marks, STEP, block_axis(rows)), *_loss_panel(run)]
    return Figure(panels, subtitle=f"{signal.label} by block and step", note=history.note)


def _median_norms(run: Shown) -> SignalHistory:
    rows = run.snapshots(Jumps).fields("norm.p50", "norm.non_finite", "layers")
    parts = [np.where(np.isnan(median) & (broken > 0), np.inf, median)[None] for _, median, broken, _ in rows]
    values, names = aligned(parts, [layers for *_, layers in rows])
    return SignalHistory(np.array([step for step, *_ in rows]), values, names)


def _row_of(shown: ShownAlert) -> str:
    return _NO_BLOCK if shown.alert.layer is None else row_name(shown.alert.layer, shown.alert.call)


def _alert_markers(run: Shown, rows: list[str]) -> Iterator[Line]:
    for abandoned, name, colour in ((False, "alert", RED), (True, "abandoned alert", GREY)):
        found = [shown for shown in run.alerts if shown.abandoned == abandoned]
        if found:
            x = [shown.alert.step for shown in found]
            y = [rows.index(_row_of(shown) if _row_of(shown) in rows else _NO_BLOCK) for shown in found]
            text = [f"{headline(shown.alert)}. Click to open" for shown in found]
            yield Line(x, y, name, colour, dash="none", marker="diamond", text=text, links=[each.key for each in found])


def _loss_of(history: History) -> SignalHistory | None:
    loss = signals.signal_history(history.snapshots(Signals), _LOSS)
    return signals.pooled(loss, _LOSS) if loss.steps.size else None


def _loss_panel(run: Shown) -> Iterator[Panel]:
    lines, marks = [], list[Line | Guide]()
    for branch in run.abandoned:  # first, so that they lie behind the loss that was kept
        abandoned = _loss_of(branch)
        if abandoned is not None:
            lines.append(Line(abandoned.steps, abandoned.values[:, 0], "abandoned loss", GREY, size=0.7))
    loss = _loss_of(run.history)
    if loss is not None:
        lines.append(Line(loss.steps, loss.values[:, 0], "", run.colour))
        marks = [*signals.not_finite_bands(loss.steps, loss.values), *_recovery_marks(run, lines[-1])]
    if lines:
        yield Panel([*lines, *marks], STEP, signals.value_axis("loss", [line.y for line in lines]), _LOSS_HEIGHT)


def _recovery_marks(run: Shown, loss: Line) -> Iterator[Line | Guide]:
    """Shade the steps that were undone, and mark on the loss what recovery did. A click opens its alert."""
    finite = np.isfinite(loss.y)
    keys = {(shown.alert.raised_at, headline(shown.alert)): shown.key for shown in run.alerts}
    if run.history.rewinds:
        yield Line([np.nan], [np.nan], "undone", _BAND_GREEN, dash="none", marker="square")
    stops = [event for event in run.history.recovery_events if event.stop_reason]
    for events, name, colour, marker in (
        (run.history.rewinds, "rewind", GREEN, "square"),
        (stops, "gave up", RED, "cross"),
    ):
        for event in events:
            if event.restored:
                yield Guide(event.to_step - 0.5, to=event.step - 0.5, colour=colour)
        if events and finite.any():
            x = [event.step for event in events]
            y = np.interp(x, loss.x[finite], loss.y[finite])
            text = ["; ".join(str(event).splitlines()[:2]) for event in events]
            links = [keys.get((event.alert.raised_at, headline(event.alert)), "") for event in events]
            yield Line(x, y, name, colour, dash="none", marker=marker, text=text, links=links)


VIEW = View(
    "overview",
    "Overview",
    0,
    "In each heatmap, a healthy run changes color smoothly. A vertical stripe is a sudden change, which starts in "
    "its lowest block. Click an alert for details.",
    "Select a run to see it.",
    cards=cards,
)
