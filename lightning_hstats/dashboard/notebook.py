"""A record's figures in a notebook: the cards that the tab would show if its run held nothing else."""

from typing import Any

from plotly import graph_objects

from lightning_hstats.dashboard import pages, plots
from lightning_hstats.dashboard.cards import Choices
from lightning_hstats.dashboard.runs import Shown
from lightning_hstats.dashboard.views.incident import signals_figure
from lightning_hstats.records.alerts import Incident, Signals, headline
from lightning_hstats.records.base import Origin, Record
from lightning_hstats.records.codec import encode, series_of
from lightning_hstats.records.events import Entry, EventFile
from lightning_hstats.records.reading import History


def figures(record: Record, **choices: object) -> list[Any]:
    """Plotly figures. ``choices`` stand for the tab's controls, such as ``block=3``."""
    if isinstance(record, Incident):
        return [_plotly(headline(record.alert), signals_figure(record.signals, record.alert))]
    if isinstance(record, Signals):
        return [_plotly("Signals", signals_figure(record))]
    origin = Origin(run_id="", branch="")
    nowhere = EventFile(None, "", "", keep=True)
    entry = Entry(origin, record.KIND, series_of(record), record.step, nowhere, 0, 0, encode(record, origin))
    run = Shown("", "the record", plots.RUN_COLOURS[0], History([entry]))
    found = []
    for view in pages.TABS.values():
        asked = Choices({name: str(value) for name, value in choices.items()})
        for card in view.cards([run], asked):
            if card.moves and (figure := card.draw().get("figure")):
                found.append(_plotly(f"{card.title}, step {record.step:,}", figure))
    return found


def _plotly(title: str, figure: plots.Figure) -> Any:
    drawn = graph_objects.Figure(figure, skip_invalid=True)  # an older plotly lacks a few niceties
    ink = {"colorway": [plots.GREY], "xaxis_automargin": True, "yaxis_automargin": True}
    return drawn.update_layout(title_text=plots.text(title), margin_t=60, template="plotly_white", **ink)
