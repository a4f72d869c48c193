"""One alert: its text, its likely cause, how it ended, and its signals around the onset."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from lightning_hstats.dashboard.runs import Shown, ShownAlert
from lightning_hstats.figures import Figure
from lightning_hstats.figures.style import number, visible
from lightning_hstats.records.alerts import cause_in_words, headline, outcome_of, place
from lightning_hstats.records.reading.verdict import has_settled
from lightning_hstats.records.views.cards import Card, Controls, View
from lightning_hstats.records.views.incident import incident_figure


def cards(runs: Sequence[Shown], controls: Controls) -> Iterator[Card]:
    for run in runs:
        for shown in run.alerts:
            if shown.key == controls.query.get("alert"):
                yield card(run, shown)


def card(run: Shown, shown: ShownAlert, *, brief: bool = False) -> Card:
    """Describe an alert's card. ``brief`` leaves out the figure."""

    def draw() -> Figure:
        return Figure([]) if brief else incident_figure(shown.entry.load())

    title = headline(shown.alert)
    title = title[0].upper() + title[1:]
    if shown.abandoned:
        title += " (abandoned by a rollback)"
    return Card(title, draw, run.key, wide=True, extras=partial(_details, shown))


def _details(shown: ShownAlert) -> dict[str, Any]:
    alert = shown.alert
    facts = {
        "how it ended": f"it {outcome_of(alert)}" if alert.ended else "not yet known",
        "rewind": None if shown.rewind is None else shown.rewind.title,
        "likely cause": cause_in_words(alert),
        "value": None if alert.value is None else number(alert.value),
        "baseline": None if alert.baseline is None else number(alert.baseline),
        "raised at step": alert.raised_at,
        **place(alert),
        "learning rate": None if alert.learning_rate is None else number(alert.learning_rate),
        "last checkpoint before it": alert.checkpoint or "none",
        "saved batch": alert.batch_file,
    }
    level = "unsure" if has_settled(alert) else "bad"
    return {
        "verdict": alert.summary and {"status": "alerts", "level": level, "text": visible(alert.summary)},
        "evidence": [visible(str(each)) for each in alert.evidence],
        "advice": visible(alert.advice),
        "text": alert.text and [visible(part) for part in alert.text],
        "facts": [(name, visible(str(value))) for name, value in facts.items() if value is not None],
    }


VIEW = View(
    "incident",
    "Alert",
    99,
    "The dashed line is the onset. Look for the lowest block that moves there, and for whether the loss follows.",
    "This alert is not in these logs.",
    cards=cards,
)
