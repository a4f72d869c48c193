"""The figure of an alert: its signals around the onset."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from lightning_hstats.figures import Figure, Guide, Line, Panel
from lightning_hstats.figures.style import BLUE, RED, ramp
from lightning_hstats.records.alerts import Incident, headline
from lightning_hstats.records.base import Array
from lightning_hstats.records.layers import RowCalls, row_names, shown_layers
from lightning_hstats.records.signals import label_of
from lightning_hstats.records.views.cards import Card, Controls, RunRecords
from lightning_hstats.records.views.common import STEP
from lightning_hstats.records.views.signals import not_finite_bands, value_axis

_USUAL_SIGNALS = ("norm", "loss", "grad_norm", "learning_rate")
_SHOWN_BLOCKS = 8  # beside the one that is blamed
_HEIGHT_PER_STEP, _HEIGHT_PER_BLOCK = 0.3, 0.5  # of a panel, by what its signal is measured for


def cards(runs: Sequence[RunRecords], controls: Controls) -> Iterator[Card]:
    for run in runs:
        for _, incident in run.fields(""):
            yield Card(headline(incident.alert), partial(incident_figure, incident))


def incident_figure(incident: Incident) -> Figure:
    """Stack a panel for the alert's own signal, those of its evidence and the usual ones."""
    alert, signals, steps = incident.alert, incident.signals, incident.signals.steps
    measured = signals.per_layer | signals.per_step
    labels = {signal.name: signal.label for signal in signals.declared}
    panels: list[Panel] = []
    for name in dict.fromkeys([alert.signal, *(each.signal for each in alert.evidence), *_USUAL_SIGNALS]):
        values = measured.get(name)
        if values is None or np.isnan(values).all():
            continue
        used = ~np.isnan(values).reshape(len(steps), -1).all(1)  # a periodic signal has few
        if values.ndim == 1:
            lines, height = [Line(steps[used], values[used], colour=BLUE, size=0.8)], _HEIGHT_PER_STEP
        else:
            lines, height = _blocks(steps[used], values[used], signals.layers, alert.layer), _HEIGHT_PER_BLOCK
        onset = Guide(alert.step, "" if panels else "onset", colour=RED)
        y = value_axis(label_of(name, labels.get(name, "")), [values])
        panels.append(Panel([*not_finite_bands(steps, values), *lines, onset], STEP, y, height))
    return Figure(panels, subtitle=f"steps {steps[0]:,}–{steps[-1]:,}" if panels else "")


def _blocks(steps: Array, values: Array, layers: RowCalls, blamed: int | None) -> list[Line]:
    """Draw some rows of ``[steps, rows]`` values. Those of the ``blamed`` block stand out."""
    rows, lines = values.shape[1], []
    for row, name in enumerate(row_names(rows, layers)):
        block = layers[row][0] if layers else row
        if block == blamed:
            lines.append(Line(steps, values[:, row], f"block {name}", RED, size=1.3))
        elif row in shown_layers(rows, _SHOWN_BLOCKS):
            lines.append(Line(steps, values[:, row], f"block {name}", ramp(row, rows), size=0.65))
    return lines
