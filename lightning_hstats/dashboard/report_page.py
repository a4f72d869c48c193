"""The tab's pages in one HTML file, which needs no server."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_hstats.dashboard import incident, pages, summary
from lightning_hstats.dashboard.plugin import asset
from lightning_hstats.dashboard.runs import Logs, Shown
from lightning_hstats.figures.interactive import to_json
from lightning_hstats.figures.style import counted, visible

_DETAIL_CONTROLS = ("passage", "prompt", "tokens", "signal")  # they change what the same cards show
_MOST_DETAILS = 64  # options of one such control, since each adds its figures to the file
_DRAWN_ALERTS = 100  # of each run; the later ones keep their text and their facts

_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>HStats report</title>
<link rel="icon" href="data:,">
<style>{style}</style>
<script>{plotly}</script>
</head>
<body>
<script type="application/json" id="pages">{data}</script>
<script type="module">{app}
renderReport(JSON.parse(document.getElementById("pages").textContent));
</script>
</body>
</html>
"""


def html(logs: Logs, source: str) -> str:
    """Every view of every run at its latest snapshot, with nothing left to fetch."""
    runs = [run for run in logs.runs if run.run]
    index, views = pages.index(logs), {}
    for name, _ in index["views"]:
        views[name] = _page(name, runs, {})
        for control in views[name]["controls"]:
            if control["name"] in pages.SERIES_CONTROLS:
                others = [value for value, _ in control["options"] if value != control["value"]]
                views |= {f"{name} {value}": _page(name, runs, {control["name"]: value}) for value in others}
    incidents = {}
    for run in runs:
        for count, shown in enumerate(run.alerts):
            card = incident.card(run, shown, brief=count >= _DRAWN_ALERTS)
            incidents[shown.key] = {"guide": incident.VIEW.guide, "cards": [pages.drawn(card, runs)]}
    index["runs"] = [run for run in index["runs"] if not run["abandoned"]]
    index["views"] = [[name, title] for name, title in index["views"] if views[name]["cards"]]
    bad = sum(run.verdict.level == "bad" for run in runs)
    about = f"{counted(len(runs), 'run')}, {bad} with a serious problem."
    about = visible(f"{about} Created on {summary.moment(time.time())} from {source}")
    data = to_json({"index": index, "views": views, "incidents": incidents, "about": about}).replace("<", "\\u003c")
    return _PAGE.format(style=asset("style.css"), plotly=asset("plotly.min.js"), app=asset("index.js"), data=data)


def _page(name: str, runs: Sequence[Shown], query: Mapping[str, str]) -> dict[str, Any]:
    """Give a page with what the browser needs to untick runs, and to choose another passage, prompt or signal."""
    page = pages.page(name, runs, query)
    kept = (*pages.SERIES_CONTROLS, *_DETAIL_CONTROLS)
    page["controls"] = [control for control in page["controls"] if control["name"] in kept]
    query = {control["name"]: control["value"] for control in page["controls"]}
    page["details"] = {}
    for control in page["controls"]:
        if control["name"] in _DETAIL_CONTROLS:
            if len(control["options"]) > _MOST_DETAILS:
                page["notices"].append(
                    f"{control['label']}: this report has the first {_MOST_DETAILS}. The tab has all."
                )
                control["options"] = control["options"][:_MOST_DETAILS]
            page["details"][control["name"]] = {
                value: _own_contents(name, runs, query | {control["name"]: value}, page["cards"])
                for value, _ in control["options"][1:]
            }
    if len(runs) > 1:
        _add_captions(name, runs, query, page["cards"])
    return page


def _own_contents(
    name: str, runs: Sequence[Shown], query: Mapping[str, str], usual: list[dict[str, Any]]
) -> list[dict[str, Any] | None]:
    """Give each card's content under another choice, or ``None`` where it is the ``usual`` one."""
    cards = pages.page(name, runs, query if name == "overview" else {**query, "moved": ""})["cards"]
    return [
        card["content"] if card["content"] and to_json(card) != to_json(same) else None
        for card, same in zip(cards, usual, strict=True)
    ]


def _add_captions(name: str, runs: Sequence[Shown], query: Mapping[str, str], cards: list[dict[str, Any]]) -> None:
    """Give each card of several runs the subtitle and note that it has with each run alone."""
    shared = {card["title"]: card["content"] for card in cards if card["run"] is None}
    for run in runs if shared else ():
        for card in pages.page(name, [run], query, own_cards=False)["cards"]:
            if card["title"] in shared:
                words = {part: card["content"].get(part, "") for part in ("subtitle", "note")}
                shared[card["title"]].setdefault("captions", {})[run.key] = words
