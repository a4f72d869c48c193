"""Cards as files for a paper."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from lightning_hstats.dashboard import pages
from lightning_hstats.dashboard.runs import Shown
from lightning_hstats.figures import Figure, Line, static
from lightning_hstats.figures.interactive import legend_group
from lightning_hstats.records.views.cards import Card, Controls
from lightning_hstats.records.views.common import caption

_WIDTHS = {"column": static.COLUMN, "page": static.PAGE}
_DPI = 300
_LONGEST_FILE_NAME = 80  # characters, which may have three bytes each


def card_file(view: str, runs: Sequence[Shown], query: Mapping[str, str]) -> bytes:
    """Draw the ``card``-th card of a page as a file in ``format``, without the curves that are ``hidden``."""
    controls, hidden = Controls(query), set(query.get("hidden", "").split(","))
    card = list(pages.views()[view].cards(runs, controls))[int(query["card"])]
    figure = card.figure()
    gone = _runs_of(figure) - _runs_of(_without(figure, hidden))
    left = [run for run in runs if run.key not in gone]
    if card.run is None and gone and left:  # drawn anew, or its subtitle and its bands would still show those runs
        others = pages.views()[view].cards(left, Controls(pages.chosen(controls), names_runs=True))
        figure = next((other.figure() for other in others if other.title == card.title and other.run is None), figure)
    return _rendered(card, _without(figure, hidden), runs, query["format"], query.get("width", "column"))


def all_files(runs: Sequence[Shown], kind: str, width: str) -> Iterator[tuple[str, bytes]]:
    """Give the name and content of a file for each figure, at the latest snapshot, for each split and axis."""
    taken: set[str] = set()
    for view in pages.views().values():
        for query in pages.series_queries(view, runs):
            for card in view.cards(runs, Controls(query)):
                figure = card.figure()
                if figure.panels:
                    whose = [run.name for run in runs if run.key == card.run and len(runs) > 1]
                    series = [value for value in query.values() if value not in card.title]
                    name = _file_name(" ".join([view.name, card.title, *series, *whose]), taken)
                    yield f"{name}.{kind}", _rendered(card, figure, runs, kind, width)


def _file_name(text: str, taken: set[str]) -> str:
    name = first = re.sub(r"\W+", "_", text.lower()).strip("_")[:_LONGEST_FILE_NAME]
    repeat = 1
    while name in taken:
        repeat += 1
        name = f"{first}_{repeat}"
    taken.add(name)
    return name


def _runs_of(figure: Figure) -> set[str]:
    return {mark.run for panel in figure.panels for mark in panel.marks if isinstance(mark, Line) and mark.run}


def _without(figure: Figure, hidden: set[str]) -> Figure:
    panels = []
    for panel in figure.panels:
        marks = [mark for mark in panel.marks if not (isinstance(mark, Line) and legend_group(mark) in hidden)]
        panels.append(replace(panel, marks=marks))
    return replace(figure, panels=panels)


def _rendered(card: Card, figure: Figure, runs: Sequence[Shown], kind: str, width: str) -> bytes:
    whose = [run.name for run in runs if run.key == card.run or len(runs) == 1]
    figure = replace(figure, subtitle=caption(*whose, figure.subtitle), note="")
    return static.render(figure, kind, width=_WIDTHS.get(width, static.COLUMN), dpi=_DPI)
