"""A view of some runs, as the data that the browser draws."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightning_hstats.dashboard.cards import Card, Choices
from lightning_hstats.dashboard.runs import Logs, Shown
from lightning_hstats.dashboard.views import decoding, incident, jumps, layers, loss, overview, trajectories
from lightning_hstats.records.alerts import plain

TABS = {
    "overview": overview,
    "jumps": jumps,
    "loss": loss,
    "layers": layers,
    "trajectories": trajectories,
    "decoding": decoding,
}
VIEWS = TABS | {"incident": incident}


def index(logs: Logs) -> dict[str, Any]:
    """What there is to see."""
    return {
        "revision": logs.revision,
        "views": [[name, view.TITLE] for name, view in TABS.items()],
        "runs": [_named(run) | {"abandoned": run.run is None, "alerts": run.alert_count} for run in logs.runs],
        "skipped": logs.skipped,
        "empty": None if logs.runs else logs.why_empty,
    }


def page(name: str, runs: Sequence[Shown], query: Mapping[str, str]) -> dict[str, Any]:
    """A view's controls and cards. With ``moved`` in the query, only the cards that follow the slider have content."""
    view, choices = VIEWS[name], Choices(query)
    try:
        cards = list(view.cards(runs, choices))
        note = None if cards else view.MISSING if runs else "Tick a run to see it."
    except Exception as error:  # a record can pass its checksum and still make no sense
        cards, note = [], _failure(error)
    boxes = [drawn(card, card.moves or "moved" not in query) for card in cards]
    return {"guide": view.GUIDE, "controls": choices.controls, "cards": boxes, "note": note}


def drawn(card: Card, draw: bool = True) -> dict[str, Any]:
    """A card as the browser gets it."""
    run = card.run and _named(card.run)
    try:
        with np.errstate(all="ignore"):  # a broken run's zeros and NaNs become gaps
            content = card.draw() if draw else None
    except Exception as error:
        content = {"note": _failure(error)}
    return {"title": card.title, "run": run, "wide": card.wide, "content": content}


def _named(run: Shown) -> dict[str, Any]:
    return {"key": run.key, "label": run.label, "colour": run.colour}


def _failure(error: Exception) -> str:
    return plain(f"This could not be drawn ({type(error).__name__}: {error!s:.300}).")
