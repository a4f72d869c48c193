"""The result of `lightning-hstats check`, as an exit code, text and JSON."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field

from lightning_hstats.errors import without_credentials
from lightning_hstats.figures.style import counted, visible
from lightning_hstats.records.alerts import Alert, headline
from lightning_hstats.records.base import for_json
from lightning_hstats.records.findings import Finding

VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Result:
    steps: int = 0
    problem: str | None = None  # why the command was not checked to the end
    findings: Sequence[Finding] = ()  # those that stand at the end
    alerts: Sequence[Alert] = ()
    passed: Sequence[str] = ()
    not_made: dict[str, str] = field(default_factory=dict)
    is_elsewhere: bool = False  # rank 0 ran on another node, whose command has the result

    @property
    def errors(self) -> int:
        """A value that is not finite is an error too."""
        has_non_finite = any(alert.kind == "non_finite" for alert in self.alerts)
        return sum(finding.severity == "error" for finding in self.findings) + has_non_finite

    def exit_code(self, *, strict: bool) -> int:
        if self.problem is not None:
            return 2
        return 1 if self.errors or (strict and self.findings) else 0

    def as_json(self, *, strict: bool) -> str:
        summary = {
            "version": VERSION,
            "exit_code": self.exit_code(strict=strict),
            "problem": self.problem and without_credentials(self.problem),
            "steps": self.steps,
            "findings": [asdict(finding) for finding in self.findings],
            "checks": {"passed": self.passed, "not_made": self.not_made},
            "alerts": [{"kind": alert.kind, "step": alert.step, "headline": headline(alert)} for alert in self.alerts],
        }
        return json.dumps(for_json(summary), indent=2)

    def as_text(self) -> str:
        return "\n".join(map(visible, self._lines()))

    def _lines(self) -> Iterator[str]:
        """The findings come last, so that a long list of skipped checks does not scroll them out of view."""
        is_complete = self.problem is None and not self.is_elsewhere
        if is_complete:
            yield from self._other_checks()
        for finding in sorted(self.findings, key=lambda finding: finding.severity != "error"):
            first, *details = str(finding).splitlines()
            yield first
            yield from (f"    {line}" for line in details)
        yield from (f"alert: {headline(alert)}" for alert in self.alerts)
        if is_complete:
            warnings = counted(sum(finding.severity != "error" for finding in self.findings), "warning")
            yield (
                f"Checked {counted(self.steps, 'step')}: {counted(self.errors, 'error')}, {warnings}, "
                f"{len(self.passed)} passed, {len(self.not_made)} skipped."
            )
        elif self.problem is None:
            yield f"Checked {counted(self.steps, 'step')}. The result is on the node of rank 0."

    def _other_checks(self) -> Iterator[str]:
        for reason in dict.fromkeys(self.not_made.values()):
            yield f"skipped: {', '.join(check for check, why in self.not_made.items() if why == reason)} ({reason})"
        if self.passed:
            yield f"ruled out: {', '.join(self.passed)}"
