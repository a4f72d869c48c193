"""A view of some runs, as the data that the browser draws."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from lightning_hstats.dashboard import incident, overview, summary
from lightning_hstats.dashboard.runs import Logs, Shown
from lightning_hstats.figures import Line, static
from lightning_hstats.figures.interactive import legend_group, plotly_json
from lightning_hstats.figures.style import visible
from lightning_hstats.records.alerts import Incident
from lightning_hstats.records.base import Record
from lightning_hstats.records.views.cards import Card, Controls, View
from lightning_hstats.records.views.catalogue import VIEWS, cards_of

Cards = Callable[[Sequence[Shown], Controls], Iterable[Card]]


def _record_cards(kind: type[Record], runs: Sequence[Shown], choices: Controls) -> Iterable[Card]:
    return cards_of(kind, [run.snapshots(kind, named=len(runs) > 1) for run in runs], choices)


def views() -> dict[str, tuple[View, Cards]]:
    """Find the pages: the overview, one for each kind of record that has a view, and that of an alert."""
    found: list[tuple[View, Cards]] = [(overview.VIEW, overview.cards), (incident.VIEW, incident.cards)]
    found += [(view, partial(_record_cards, kind)) for kind, view in VIEWS.items()]
    return {view.name: (view, cards) for view, cards in sorted(found, key=lambda pair: pair[0].order)}


def index(logs: Logs) -> dict[str, Any]:
    """Say what there is to see."""
    had = {view for kind, view in VIEWS.items() if any(run.history.of(kind) for run in logs.runs)}
    tabs = [view for view, _ in views().values() if (view.missing or view in had) and view is not incident.VIEW]
    return {
        "revision": logs.revision,
        "views": [[view.name, view.title] for view in tabs],
        "runs": _table(tuple(logs.runs)),
        "skipped": logs.skipped,
        "empty": None if logs.runs else logs.why_empty,
    }


def page(name: str, runs: Sequence[Shown], query: Mapping[str, str]) -> dict[str, Any]:
    """Give a view's controls and cards. With ``moved`` in the query, only cards that follow the slider have content."""
    (view, make), choices = views()[name], Controls(query)
    try:
        cards = list(make(runs, choices))
        note = None if cards else (view.missing or "The ticked runs have none.") if runs else "Tick a run to see it."
    except Exception as error:  # a record can pass its checksum and still make no sense
        cards, note = [], _failure(error)
    controls = [
        control | ({"options": [(key, visible(text)) for key, text in options]} if options else {})
        for control in choices.controls
        if len(options := control.get("options", ())) > 1 or "steps" in control
    ]
    boxes = [drawn(card, runs, card.moves or "moved" not in query) for card in cards]
    notices = [visible(notice) for notice in dict.fromkeys(choices.notices)]
    return {"guide": view.guide, "controls": controls, "cards": boxes, "note": note, "notices": notices}


def drawn(card: Card, runs: Sequence[Shown], draw: bool = True) -> dict[str, Any]:
    """Give a card as the browser gets it."""
    content: dict[str, Any] = {}
    try:
        if draw:
            content |= card.extras()  # first, since alerts must be listed whatever is wrong with the figure
            figure = card.figure()
            content |= {"subtitle": visible(figure.subtitle), "note": visible(figure.note.strip())}
            content["figure"] = plotly_json(figure) if figure.panels else None
    except Exception as error:
        content["note"] = _failure(error)
    run = next((_named(run) for run in runs if run.key == card.run), None)
    return {"title": visible(card.title), "run": run, "wide": card.wide, "content": content or None}


def export(name: str, runs: Sequence[Shown], query: Mapping[str, str]) -> bytes:
    """Draw the ``card``-th card of a page as a file in ``format``, without the curves that are ``hidden``."""
    choices, hidden = Controls(query), query.get("hidden", "").split(",")
    card = list(views()[name][1](runs, choices))[int(query["card"])]
    figure = card.figure()
    panels = [
        replace(panel, marks=[m for m in panel.marks if not (isinstance(m, Line) and legend_group(m) in hidden)])
        for panel in figure.panels
    ]
    whose = [run.name for run in runs if run.key == card.run or len(runs) == 1]
    figure = replace(figure, panels=panels, subtitle="; ".join(filter(None, [*whose, figure.subtitle])), note="")
    width = static.PAGE if query.get("width") == "page" else static.COLUMN
    return static.render(figure, query["format"], width=width, dpi=300)


@lru_cache(maxsize=1)  # the tab asks on every poll
def _table(runs: tuple[Shown, ...]) -> list[dict[str, Any]]:
    ranked = sorted(runs, key=lambda run: (run.run is None, run.verdict.order))
    rows = []
    for run in runs:
        worst = next((incident.alert_key(e, a) for e, a, _ in run.alerts if str(a) == str(run.verdict.worst)), None)
        own = {"abandoned": run.run is None, "alerts": len(run.history.of(Incident)), "rank": ranked.index(run)}
        rows.append(_named(run) | own | summary.row(run) | {"worst": worst})
    return rows


def _named(run: Shown) -> dict[str, Any]:
    return {"key": run.key, "label": run.label, "name": run.name, "colour": run.colour}


def _failure(error: Exception) -> str:
    return visible(f"This could not be drawn ({type(error).__name__}: {error!s:.300}).")
