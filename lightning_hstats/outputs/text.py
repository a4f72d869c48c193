"""Alerts, rewinds and findings in TensorBoard's Markdown, in which users' text stays text."""

import re

from lightning_hstats.figures.style import visible
from lightning_hstats.records.alerts import Alert, place
from lightning_hstats.records.findings import Checked, Finding
from lightning_hstats.records.rewinds import RewindEvent


def alert_title(alert: Alert) -> str:
    """What happened, where and when, in a few words."""
    where = "" if alert.layer is None else f" of block {alert.layer}"
    return f"{alert.kind.replace('_', '-').capitalize()} in {alert.signal}{where} at step {alert.step}"


def alert_markdown(alert: Alert) -> str:
    """The alert as Markdown. Its details are an indented code block, inside which nothing is markup."""
    details = {
        "kind": alert.kind,
        "likely cause": alert.cause,
        "evidence": "; ".join(map(str, alert.evidence)) or None,
        "onset step": alert.step,
        "raised at step": alert.raised_at,
        "value": alert.value,
        "baseline": alert.baseline,
        "block": alert.layer,
        **place(alert),
        "text": None if alert.text is None else "{}⟦{}⟧{}".format(*alert.text),
        "learning rate": alert.learning_rate,
        "checkpoint": alert.checkpoint or "none from before the onset",
        "saved batch": alert.batch_file,
    }
    lines = [
        f"    {name:<16}{visible(f'{value:.4g}' if isinstance(value, float) else str(value))}"
        for name, value in details.items()
        if value is not None
    ]
    return "\n".join([f"### {_plain(alert_title(alert))}", "", _plain(f"{alert.summary} {alert.advice}"), "", *lines])


def rewind_markdown(event: RewindEvent) -> str:
    """The rewind as Markdown, with its details in a code block."""
    return "\n".join([f"### Rewind {event.title}", "", *(f"    {visible(line)}" for line in str(event).splitlines())])


def finding_markdown(finding: Finding) -> str:
    """The finding as Markdown."""
    lines = [f"### {_plain(finding.title[0].upper() + finding.title[1:])}", _plain(finding.summary)]
    if finding.evidence:
        lines.append(f"**Evidence:** {_plain(finding.evidence)}")
    if finding.advice:
        lines.append(f"**Advice:** {_plain(finding.advice)}")
    return "\n\n".join(lines)


def checks_markdown(checks: Checked) -> str:
    """Which checks passed, and why the others were not made, as Markdown."""
    lines = [f"**Passed:** {_plain(', '.join(checks.passed)) or 'none'}", ""]
    lines += [f"- {_plain(f'{name} was not made: {why}')}" for name, why in checks.not_made.items()]
    return "\n".join(lines)


def _plain(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>&|#]|\b_|_\b", lambda found: f"&#{ord(found[0])};", visible(text.strip()))
