"""The figure of an alert."""

from collections.abc import Iterator, Sequence
from functools import partial

from lightning_hstats.figures import Figure
from lightning_hstats.records.alerts import Incident, headline
from lightning_hstats.records.views.cards import Card, Controls, RunRecords
from lightning_hstats.records.views.signals import around


def incident_figure(incident: Incident) -> Figure:
    """Describe the alert's own signal, those of its evidence and the usual ones, around the onset."""
    alert, signals = incident.alert, incident.signals
    names = [alert.signal, *(each.signal for each in alert.evidence), "norm", "loss", "grad_norm", "learning_rate"]
    values = signals.per_layer | signals.per_step
    measured, labels = {n: values[n] for n in names if n in values}, {s.name: s.label for s in signals.declared}
    return around(signals.steps, measured, labels, signals.layers, alert.step, alert.layer)


def cards(runs: Sequence[RunRecords], choices: Controls) -> Iterator[Card]:
    for run in runs:
        for _, incident in run.fields(""):
            yield Card(headline(incident.alert), partial(incident_figure, incident))
