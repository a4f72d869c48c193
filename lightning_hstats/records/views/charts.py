"""The figures that users' own monitors reported."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from lightning_hstats.figures import Figure
from lightning_hstats.records.base import Chart
from lightning_hstats.records.views.cards import Card, Controls, RunRecords, View


def cards(runs: Sequence[RunRecords], choices: Controls) -> Iterator[Card]:
    def draw(chart: Chart) -> Figure:
        subtitle = "; ".join(filter(None, [chart.figure.subtitle, f"step {chart.step:,}"]))
        return replace(chart.figure, subtitle=subtitle)

    each = [run.only(tag) for run in runs for tag in sorted({item.series for item in run.items})]
    for run, chart in choices.snapshot(each).items():
        yield Card(chart.figure.title or chart.tag, partial(draw, chart), run.key, moves=True, tag=chart.tag)


VIEW = View("charts", "Your charts", 90, "The figures that your own monitors reported.", cards=cards)
