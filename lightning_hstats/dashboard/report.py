"""`lightning-hstats report`: a verdict per run, as text or JSON, with an HTML file and files of the figures."""

import json
import os
import sys
from collections.abc import Iterator

import fsspec

from lightning_hstats.dashboard import export, summary
from lightning_hstats.dashboard.report_page import html
from lightning_hstats.dashboard.runs import Logs, Shown
from lightning_hstats.errors import print_text, without_credentials
from lightning_hstats.figures.style import counted, visible
from lightning_hstats.records.alerts import cause_in_words, headline, outcome_of
from lightning_hstats.records.base import for_json
from lightning_hstats.records.reading.sweeps import short_list
from lightning_hstats.records.reading.verdict import severity

DEFAULT_OUTPUT = "hstats_report.html"
SUMMARY_VERSION = 1

_PRINTED_ALERTS, _PRINTED_HYPERPARAMETERS = 4, 20
_FAILING = {None: (), "bad": ("bad",), "unsure": ("bad", "unsure")}
_FILE_ERRORS = (OSError, ImportError, ValueError)  # the last two: a URL that fsspec has no driver for


def write_report(
    logdir: str,
    output: str | None,
    as_json: bool,
    *,
    figures: str | None = None,
    figure_format: str = "pdf",
    figure_width: str = "column",
    fail_on: str | None = None,
) -> int:
    """Print a verdict per run and write the HTML file. With ``as_json`` or ``figures``, only ``output`` asks for it.

    Args:
        figures: A directory that gets a file for each figure.
        fail_on: "bad", or "unsure" for any verdict that is not good.

    Returns:
        The exit code: 0, or 1 if there is no run, a file cannot be written, or a verdict is one to fail on.
    """
    try:
        logs = Logs({logdir: ""})
        logs.refresh()
    except _FILE_ERRORS as error:
        return _fail(f"{logdir} cannot be read: {error}")
    if not logs.runs:
        return _fail(logs.why_empty)
    runs = [run for run in logs.runs if run.run]
    if as_json:
        summaries = [summary.summarise(run) for run in runs]
        print(json.dumps(for_json({"version": SUMMARY_VERSION, "runs": summaries, "skipped": logs.skipped}), indent=2))
    else:
        verdicts = ["\n".join(map(visible, _lines(run))) for run in sorted(runs, key=lambda run: run.order)]
        print_text("\n\n".join([*verdicts, *logs.skipped]))
    if output is None and figures is None and not as_json:
        output = DEFAULT_OUTPUT
    written = []
    if output:
        document = html(logs, without_credentials(logdir) if "://" in str(logdir) else os.path.abspath(logdir))
        if not _write(output, document.encode()):
            return 1
        written.append(output)
    if figures is not None:
        count = 0
        for name, content in export.all_files(runs, figure_format, figure_width):
            if not _write(f"{figures}/{name}", content):
                return 1
            count += 1
        written.append(f"{counted(count, 'figure')} in {figures}")
    if not as_json:
        print_text(f"\nWrote {visible(without_credentials(', and '.join(written)))}")
    return int(any(run.verdict.level in _FAILING[fail_on] for run in runs))


def _write(path: str, content: bytes) -> bool:
    """Write a file, or say why that failed."""
    try:
        with fsspec.open(path, "wb") as file:
            file.write(content)
    except _FILE_ERRORS as error:
        _fail(f"{path} cannot be written: {error}")
        return False
    return True


def _lines(run: Shown) -> Iterator[str]:
    yield f"{run.label}: {run.verdict.above_findings}"
    for finding in summary.errors_first(run.history.findings):
        first, *details = str(finding).splitlines()
        yield f"  {first}"
        yield from (f"    {line}" for line in details)
    alerts = sorted((shown.alert for shown in run.alerts if not shown.abandoned), key=severity, reverse=True)
    if alerts:
        worst, *others = alerts
        if worst.cause or worst.advice:
            yield f"  likely cause: {cause_in_words(worst) or 'unknown'}. {worst.advice}"
        for alert in others[:_PRINTED_ALERTS]:
            yield f"  also {headline(alert)}, which {outcome_of(alert) or 'has not passed so far'}"
        if len(others) > _PRINTED_ALERTS:
            yield f"  and {len(others) - _PRINTED_ALERTS:,} more"
    checks = run.history.checks
    if checks.passed or checks.not_made:
        yield f"  checks: {len(checks.passed)} passed, {len(checks.not_made)} skipped"
    if run.departures:
        yield f"  differs in: {short_list(run.departures, _PRINTED_HYPERPARAMETERS)}"
    yield from (f"  {label}: {value}" for label, value in summary.facts(run))


def _fail(message: str) -> int:
    print(visible(without_credentials(message)), file=sys.stderr)
    return 1
