"""Mistakes that `Checks` has found, and which of its checks have run."""

from dataclasses import dataclass, field

from lightning_hstats.figures.style import visible
from lightning_hstats.records.base import Record

#: These checks continue after a finding, which ends when they pass. The harm of other mistakes stays.
CAN_END = frozenset({"no_gradient", "not_in_optimizer", "not_learning", "updates_lost"})


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A mistake in how a run is set up. It holds no training text.

    Attributes:
        check: The check that found it, such as "future_leak".
        severity: "error", or "warning" where it may be meant.
        step: The step at which it was found.
        layer: The first block at fault, or None.
        parameters: The names of the parameters concerned.
        ranks: The ranks concerned. Empty with one process.
        summary: What is wrong, in one plain sentence.
        evidence: What was measured.
        advice: How to fix it.

    Example:
        >>> print(Finding(check="zero_learning_rate", severity="error", step=9, summary="The rate stays at 0."))
        error at step 9 (zero_learning_rate): The rate stays at 0.
    """

    check: str
    severity: str
    step: int
    layer: int | None = None
    parameters: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()
    summary: str = ""
    evidence: str = ""
    advice: str = ""

    @property
    def title(self) -> str:
        """What was found and when, in a few words."""
        return f"{self.severity} at step {self.step} ({self.check})"

    def __str__(self) -> str:
        lines = [f"{self.title}: {self.summary}"]
        if self.evidence:
            lines.append(f"evidence: {self.evidence}")
        if self.advice:
            lines.append(f"advice: {self.advice}")
        return "\n".join(visible(line) for line in lines)


@dataclass(frozen=True, kw_only=True, eq=False)
class Found(Record):
    """Stores a `Finding`."""

    KIND = "finding"
    finding: Finding

    @property
    def series(self) -> str:
        return self.finding.check


@dataclass(frozen=True, kw_only=True, eq=False)
class Checked(Record):
    """How all checks without a finding stand. It is stored whenever that changes, so the latest one holds."""

    KIND = "checks"
    passed: tuple[str, ...] = ()
    not_made: dict[str, str] = field(default_factory=dict)  # by check, why
