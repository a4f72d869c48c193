"""One alert: its text, its likely cause, and its signals around the onset."""

import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from lightning_hstats.dashboard.runs import Shown
from lightning_hstats.figures import Figure
from lightning_hstats.figures.style import number, visible
from lightning_hstats.records.alerts import Alert, headline, place
from lightning_hstats.records.storage.events import Entry
from lightning_hstats.records.views.cards import Card, Controls, View
from lightning_hstats.records.views.incident import incident_figure


def alert_key(entry: Entry, alert: Alert) -> str:
    """Name an alert, the same wherever its logs are moved."""
    return f"{alert.step}-{zlib.crc32(ascii((entry.origin, entry.step, headline(alert))).encode()):x}"


def cards(runs: Sequence[Shown], choices: Controls) -> Iterator[Card]:
    for run in runs:
        for entry, alert, abandoned in run.alerts:
            if alert_key(entry, alert) == choices.query.get("alert"):
                yield card(run, entry, alert, abandoned)


def card(run: Shown, entry: Entry, alert: Alert, abandoned: bool, *, brief: bool = False) -> Card:
    """Describe an alert's card. ``brief`` leaves out the figure."""
    title = headline(alert) + (" (abandoned by a rollback)" if abandoned else "")
    draw = (lambda: Figure([])) if brief else lambda: incident_figure(entry.load())
    return Card(title, draw, run.key, wide=True, extras=partial(_details, alert))


def _details(alert: Alert) -> dict[str, Any]:
    facts = {
        "likely cause": alert.cause and alert.cause.replace("_", " "),
        "evidence": "; ".join(map(str, alert.evidence)) or None,
        "value": None if alert.value is None else number(alert.value),
        "baseline": None if alert.baseline is None else number(alert.baseline),
        "raised at step": alert.raised_at,
        **place(alert),
        "learning rate": None if alert.learning_rate is None else number(alert.learning_rate),
        "last checkpoint before it": alert.checkpoint or "none",
        "saved batch": alert.batch_file,
    }
    return {
        "verdict": alert.summary and {"status": "alerts", "level": "bad", "text": visible(alert.summary)},
        "advice": visible(alert.advice),
        "text": alert.text and [visible(part) for part in alert.text],
        "facts": [(name, visible(str(value))) for name, value in facts.items() if value is not None],
    }


VIEW = View(
    "incident",
    "Alert",
    99,
    "The dashed line is the onset. Look for the lowest block that moves there, and for whether the loss follows.",
    "This alert is no longer in the logs.",
    cards=cards,
)
