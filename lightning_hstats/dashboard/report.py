"""`lightning-hstats report`: a verdict per run, and the tab's pages in one HTML file."""

import json
import math
import os
import sys
import time
from typing import Any

import fsspec

from lightning_hstats.dashboard import incident, pages, summary
from lightning_hstats.dashboard.plugin import asset
from lightning_hstats.dashboard.runs import Logs, Shown
from lightning_hstats.figures.interactive import to_json
from lightning_hstats.records.alerts import headline, plain
from lightning_hstats.records.reading.verdict import severity

DEFAULT_OUTPUT = "hstats_report.html"
SUMMARY_VERSION = 1

_KEPT_CONTROLS = ("split", "axis")  # they choose between records, so a run may show under one choice alone
_PRINTED_ALERTS = 4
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


def write_report(logdir: str, output: str | None, as_json: bool) -> int:
    """Print a verdict per run and write the HTML file; with ``as_json``, only if ``output`` names one.

    Returns the exit code: 0, or 1 if there is no run or the file cannot be written.
    """
    try:
        logs = Logs({logdir: ""})
        logs.refresh()
    except (OSError, ImportError, ValueError) as error:  # the last two: a URL that fsspec has no driver for
        return _fail(f"{logdir} cannot be read: {error}")
    if not logs.runs:
        return _fail(logs.why_empty)
    runs = [run for run in logs.runs if run.run]
    if as_json:
        summaries = [summary.summarise(run) for run in runs]
        print(json.dumps(_finite({"version": SUMMARY_VERSION, "runs": summaries, "skipped": logs.skipped}), indent=2))
    else:
        _print("\n\n".join([*map(_verdict, sorted(runs, key=lambda run: run.verdict.order)), *logs.skipped]))
        output = output or DEFAULT_OUTPUT
    if output:
        document = html(logs, logdir if "://" in str(logdir) else os.path.abspath(logdir))
        try:
            with fsspec.open(output, "w", encoding="utf-8") as file:
                file.write(document)
        except (OSError, ImportError, ValueError) as error:
            return _fail(f"{output} cannot be written: {error}")
        if not as_json:
            _print(f"\nWrote {plain(output)}")
    return 0


def html(logs: Logs, source: str) -> str:
    """Every view of every run at its latest snapshot, with nothing left to fetch."""
    runs = [run for run in logs.runs if run.run]
    views = {}
    index = pages.index(logs)
    for name, _ in index["views"]:
        views[name] = _still(name, runs, {})
        for control in views[name]["controls"]:
            others = [value for value, _ in control["options"] if value != control["value"]]
            views |= {f"{name} {value}": _still(name, runs, {control["name"]: value}) for value in others}
    incidents = {}
    for run in runs:
        for count, (entry, alert, abandoned) in enumerate(run.alerts):
            card = incident.card(run, entry, alert, abandoned, brief=count >= _DRAWN_ALERTS)
            incidents[incident.alert_key(entry, alert)] = {
                "guide": incident.VIEW.guide,
                "cards": [pages.drawn(card, runs)],
            }
    index["runs"] = [run for run in index["runs"] if not run["abandoned"]]
    index["views"] = [view for view in index["views"] if views[view[0]]["cards"]]
    bad = sum(run.verdict.level == "bad" for run in runs)
    about = plain(f"Runs: {len(runs)}, of which {bad} went wrong. Made on {summary.moment(time.time())} from {source}")
    data = to_json({"index": index, "views": views, "incidents": incidents, "about": about}).replace("<", "\\u003c")
    return _PAGE.format(style=asset("style.css"), plotly=asset("plotly.min.js"), app=asset("index.js"), data=data)


def _still(name: str, runs: list[Shown], query: dict[str, str]) -> dict[str, Any]:
    page = pages.page(name, runs, query)
    return page | {"controls": [control for control in page["controls"] if control["name"] in _KEPT_CONTROLS]}


def _verdict(run: Shown) -> str:
    others = sorted((alert for _, alert, abandoned in run.alerts if not abandoned), key=severity, reverse=True)[1:]
    lines = [f"{run.label}: {run.verdict.text}", *(f"  also {headline(alert)}" for alert in others[:_PRINTED_ALERTS])]
    lines += [f"  and {len(others) - _PRINTED_ALERTS:,} more"] if len(others) > _PRINTED_ALERTS else []
    if (worst := run.verdict.worst) and (worst.cause or worst.advice):
        lines += [plain(f"  likely cause: {(worst.cause or 'unknown').replace('_', ' ')}. {worst.advice}")]
    return "\n".join([*lines, *(f"  {label}: {value}" for label, value in summary.facts(summary.summarise(run)))])


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a batch job's may be ASCII
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _fail(message: str) -> int:
    print(plain(message), file=sys.stderr)
    return 1
