"""A view of some runs, as the data that the browser draws."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from lightning_hstats.dashboard import incident, overview, summary
from lightning_hstats.dashboard.runs import Logs, Shown
from lightning_hstats.figures.interactive import plotly_json
from lightning_hstats.figures.style import visible
from lightning_hstats.records.base import Record
from lightning_hstats.records.views.cards import Card, Controls, View
from lightning_hstats.records.views.catalogue import VIEWS, cards_of

SERIES_CONTROLS = ("split", "axis")  # they choose between records, so a run may show under one choice alone


def views() -> dict[str, View]:
    """List the pages, whose ``cards`` take `Shown` runs: the overview, one per kind of record, and an alert's."""
    of_records = [replace(view, cards=partial(_record_cards, kind)) for kind, view in VIEWS.items()]
    every = sorted([overview.VIEW, *of_records, incident.VIEW], key=lambda view: view.order)
    return {view.name: view for view in every}


def _record_cards(kind: type[Record], runs: Sequence[Shown], controls: Controls) -> Iterable[Card]:
    named = controls.names_runs or len(runs) > 1
    return cards_of(kind, [run.snapshots(kind, named=named) for run in runs], controls)


def index(logs: Logs) -> dict[str, Any]:
    """Say what there is to see."""
    logged = {view.name for kind, view in VIEWS.items() if any(run.history.of(kind) for run in logs.runs)}
    tabs = [view for view in views().values() if view.name in logged or view is overview.VIEW]
    return {
        "revision": logs.revision,
        "views": [[view.name, view.title] for view in tabs],
        "runs": _table(tuple(logs.runs)),
        "skipped": logs.skipped,
        "empty": None if logs.runs else logs.why_empty,
    }


def page(name: str, runs: Sequence[Shown], query: Mapping[str, str], *, own_cards: bool = True) -> dict[str, Any]:
    """Give a view's controls and cards. With ``moved`` in the query, only cards that follow the slider have content.

    Args:
        own_cards: Whether to include the cards that are about one run alone.
    """
    view, controls = views()[name], Controls(query)
    try:
        cards = [card for card in view.cards(runs, controls) if own_cards or card.run is None]
        note = None if cards else _why_no_cards(view, runs)
    except Exception as error:  # a record can pass its checksum and still make no sense
        cards, note = [], _failure(error)
    offered = []
    for control in controls.shown:
        if control.get("steps"):
            offered.append(control)
        elif len(control.get("options", ())) > 1:
            offered.append(control | {"options": [(key, visible(text)) for key, text in control["options"]]})
    return {
        "guide": view.guide,
        "controls": offered,
        "cards": [drawn(card, runs, card.moves or "moved" not in query) for card in cards],
        "note": note,
        "notices": [visible(notice) for notice in dict.fromkeys(controls.notices)],
    }


def chosen(controls: Controls) -> dict[str, str]:
    """Return the query that gives the same page, also of fewer runs, whose defaults may be others."""
    defaults = {control["name"]: control["value"] for control in controls.shown if "options" in control}
    return {**controls.query, **defaults}


def series_queries(view: View, runs: Sequence[Shown]) -> list[dict[str, str]]:
    """Return a query for each split or axis of a view, the default first. A view without them has an empty one."""
    controls = Controls({})
    list(view.cards(runs, controls))
    for control in controls.shown:
        if control["name"] in SERIES_CONTROLS and len(control["options"]) > 1:
            values = dict.fromkeys([control["value"], *(value for value, _ in control["options"])])
            return [{control["name"]: value} for value in values]
    return [{}]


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


def _why_no_cards(view: View, runs: Sequence[Shown]) -> str:
    if not runs and view is not incident.VIEW:
        return "Select a run to see it."
    return view.missing or "The selected runs have logged nothing for this view."


@lru_cache(maxsize=1)  # the tab asks on every poll
def _table(runs: tuple[Shown, ...]) -> list[dict[str, Any]]:
    ranked = sorted(runs, key=lambda run: run.order)
    return [_named(run) | {"abandoned": run.run is None, "rank": ranked.index(run)} | summary.row(run) for run in runs]


def _named(run: Shown) -> dict[str, Any]:
    return {"key": run.key, "label": run.label, "name": run.name, "colour": run.colour}


def _failure(error: Exception) -> str:
    return visible(f"This could not be drawn ({type(error).__name__}: {error!s:.300}).")
