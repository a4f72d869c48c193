"""Alerts, rewinds and findings in TensorBoard's Markdown, in which users' text stays text."""

import re

from lightning_hstats.figures.style import visible
from lightning_hstats.records.alerts import Alert, cause_in_words, kind_in_words, place
from lightning_hstats.records.findings import Checked, Finding, what_passed
from lightning_hstats.records.rewinds import RewindEvent
from lightning_hstats.records.signals import in_words


def alert_title(alert: Alert) -> str:
    """What happened, where and when, in a few words."""
    return f"{kind_in_words(alert).capitalize()} at step {alert.step}: {in_words(alert.signal, alert.layer)}"


def alert_markdown(alert: Alert) -> str:
    """The alert as Markdown. Its details are an indented code block, inside which nothing is markup."""
    details = {
        "kind": alert.kind,
        "likely cause": cause_in_words(alert),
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
    about = f"{_plain(alert.summary)} {_with_code(alert.advice)}".strip()
    return "\n".join([f"### {_plain(alert_title(alert))}", "", about, "", *lines])


def rewind_markdown(event: RewindEvent) -> str:
    """The rewind as Markdown, with its details in a code block."""
    return "\n".join([f"### Rewind {event.title}", "", *(f"    {visible(line)}" for line in str(event).splitlines())])


def finding_markdown(finding: Finding) -> str:
    """The finding as Markdown."""
    lines = [f"### {_plain(finding.title[0].upper() + finding.title[1:])}", _with_code(finding.summary)]
    if finding.evidence:
        lines.append(f"**Evidence:** {_with_code(finding.evidence)}")
    if finding.advice:
        lines.append(f"**Advice:** {_with_code(finding.advice)}")
    return "\n\n".join(lines)


def checks_markdown(checks: Checked) -> str:
    """Which checks passed, and why the others were skipped, as Markdown."""
    lines = [f"**Passed:** {_plain('; '.join(map(what_passed, checks.passed))) or 'none'}", ""]
    lines += [f"- {_with_code(f'`{name}` was skipped: {why}')}" for name, why in checks.not_made.items()]
    return "\n".join(lines)


def _plain(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>&|#]|\b_|_\b", lambda found: f"&#{ord(found[0])};", visible(text))


def _with_code(text: str) -> str:
    """Like `_plain`, but keep the code spans of our own messages. Nothing is markup inside them."""
    pieces = re.split(r"((?<!`)`[^`]+`(?!`))", text.strip())
    return "".join(visible(piece) if index % 2 else _plain(piece) for index, piece in enumerate(pieces))
