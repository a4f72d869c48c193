"""Which view draws which kind of record."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from lightning_hstats.figures.interactive import plotly_figure
from lightning_hstats.records.alerts import Incident, Signals
from lightning_hstats.records.base import Chart, Record, figures_of
from lightning_hstats.records.data import DataWindow
from lightning_hstats.records.decoding import Decoding
from lightning_hstats.records.jsd import JSDSnapshot
from lightning_hstats.records.jumps import Jumps
from lightning_hstats.records.loss import LossCurve
from lightning_hstats.records.trajectories import Paths
from lightning_hstats.records.views import charts, data, decoding, incident, jsd, jumps, loss, signals, trajectories
from lightning_hstats.records.views.cards import Card, Controls, RunRecords, View

VIEWS: dict[type[Record], View] = {
    Signals: signals.VIEW,
    Jumps: jumps.VIEW,
    LossCurve: loss.VIEW,
    DataWindow: data.VIEW,
    JSDSnapshot: jsd.VIEW,
    Paths: trajectories.VIEW,
    Decoding: decoding.VIEW,
    Chart: charts.VIEW,
}


def cards_of(kind: type[Record], runs: Sequence[RunRecords], controls: Controls) -> Iterable[Card]:
    """Describe a kind's figures for the runs that have such records, and note those that have none."""
    with_records = [run for run in runs if run.items]
    if not with_records:
        return ()
    controls.notices += [
        run.says("not shown, since nothing was logged for this view.") for run in runs if not run.items
    ]
    if kind is Incident:
        return incident.cards(with_records, controls)
    return VIEWS[kind].cards(with_records, controls) if kind in VIEWS else ()


def plotly_figures(kind: type[Record], runs: list[RunRecords], asked: dict[str, Any], *, one_record: bool) -> list[Any]:
    """Draw a kind's cards for a notebook. One record has no figures over training."""
    controls = Controls({name: str(value) for name, value in asked.items()})
    cards = list(cards_of(kind, runs, controls))
    if cards:
        controls.refuse_unknown()
    if one_record and any(card.moves for card in cards):
        cards = [card for card in cards if card.moves]
    by_key, drawn = {run.key: run for run in runs}, []
    for card in cards:
        figure = card.figure()
        if figure.panels:
            title = by_key[card.run].says(card.title) if card.run else card.title
            subtitle = " ".join([figure.subtitle, *controls.notices])
            drawn.append(plotly_figure(replace(figure, title=title, subtitle=subtitle)))
    return drawn


def _record_figures(record: Record, asked: dict[str, Any]) -> list[Any]:
    """Draw one record for a notebook."""
    # Alone, a record does not say whether its model was trained here, and an inspected model's step 0 means nothing.
    alone = RunRecords([record], trained=record.series == "train", has_steps=record.step > 0)
    return plotly_figures(type(record), [alone], asked, one_record=True)


for _kind in (*VIEWS, Incident):
    figures_of.register(_kind, _record_figures)
