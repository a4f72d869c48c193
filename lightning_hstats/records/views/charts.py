"""The figures that users' own monitors reported."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from lightning_hstats.figures import Figure
from lightning_hstats.records.base import Chart
from lightning_hstats.records.views.cards import Card, Controls, RunRecords, View
from lightning_hstats.records.views.common import caption


def cards(runs: Sequence[RunRecords], controls: Controls) -> Iterator[Card]:
    by_tag = [run.only(tag) for run in runs for tag in sorted({item.series for item in run.items})]
    for run, chart in controls.snapshot(by_tag).items():
        yield Card(chart.figure.title or chart.tag, partial(_figure, run, chart), run.key, moves=True, tag=chart.tag)


def _figure(run: RunRecords, chart: Chart) -> Figure:
    return replace(chart.figure, subtitle=caption(chart.figure.subtitle, run.moment(chart.step)))


VIEW = View("charts", "Your charts", 90, "The figures that your own monitors reported.", cards=cards)
