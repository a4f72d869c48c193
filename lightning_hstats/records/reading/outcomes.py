"""A run's alerts, findings and rewinds, from its records."""

from functools import cached_property
from typing import Any, cast

from lightning_hstats.records.alerts import Alert, Ending, Incident
from lightning_hstats.records.base import Record, Start
from lightning_hstats.records.findings import CAN_END, Checked, Finding, Found
from lightning_hstats.records.rewinds import RewindEvent, Rewound, as_ended


class Outcomes:
    """What a run's monitors concluded. A subclass has the records: on disk, or in the memory of a run that ends."""

    KINDS = (Start, Incident, Ending, Found, Checked, Rewound)  # that are read here

    def values(self, kind: type[Record], path: str = "") -> list[tuple[str, Any]]:
        """Return the branch of each record of a kind, and its value at a dotted path. The path "" is the record."""
        raise NotImplementedError

    @cached_property
    def trained(self) -> bool:
        """False for a model that was only validated, tested or inspected."""
        stages = {stage for _, stage in self.values(Start, "stage")}
        return "fit" in stages or not stages

    @cached_property
    def findings(self) -> list[Finding]:
        """The mistakes that `Checks` has found, in step order, except for `ended_findings`."""
        return [finding for finding in self._all_findings if not self._has_ended(finding)]

    @cached_property
    def ended_findings(self) -> list[Finding]:
        """The findings that are no longer true, such as `no_gradient` once a backbone has been unfrozen."""
        return [finding for finding in self._all_findings if self._has_ended(finding)]

    @cached_property
    def _all_findings(self) -> list[Finding]:
        """One that a resume finds again is listed once."""
        first: dict[object, Finding] = {}
        for _, finding in self.values(Found, "finding"):
            first.setdefault((finding.check, finding.severity, finding.layer, finding.parameters), finding)
        return list(first.values())

    def _has_ended(self, finding: Finding) -> bool:
        if finding.check not in CAN_END:
            return False
        # The latest record that does not skip the check has the last word.
        later = [record for _, record in self.values(Checked) if finding.check not in record.not_made]
        return bool(later) and later[-1].step > finding.step and finding.check in later[-1].passed

    @cached_property
    def checks(self) -> Checked:
        """The checks without a finding: ``passed`` names those that ran, and ``not_made`` the skipped ones."""
        passed: dict[str, None] = {}
        not_made: dict[str, str] = {}
        # Each start has its own latest word. What passed before a resume stands, if it could not be tried after it.
        latest = dict(self.values(Checked)).values()
        for record in latest:
            passed |= dict.fromkeys(record.passed)
            not_made |= record.not_made
        found = {finding.check for finding in self.findings}
        return Checked(
            step=max((record.step for record in latest), default=0),
            passed=tuple(name for name in passed if name not in found),
            not_made={name: why for name, why in not_made.items() if name not in found and name not in passed},
        )

    @cached_property
    def endings(self) -> list[Ending]:
        return [ending for _, ending in self.values(Ending)]

    def as_ended(self, alert: Alert) -> Alert:
        """Return a stored alert with how it ended, and the advice that follows from that."""
        return as_ended(alert, self.endings, self.recovery_events)

    @property
    def alerts(self) -> list[Alert]:
        ended = [self.as_ended(alert) for _, alert in self.values(Incident, "alert")]
        return sorted(ended, key=lambda alert: alert.step)

    @property
    def data_changed(self) -> bool:
        """Whether an alert has shown the training data to have become of another kind."""
        return any(ending.ended == "data" for ending in self.endings)

    @cached_property
    def labels(self) -> dict[str, str]:
        """The labels that users' signals declare, for those that alerts may name."""
        declared = self.values(Incident, "signals.declared")
        return {signal.name: signal.label for _, signals in declared for signal in signals or () if signal.label}

    @cached_property
    def recovery_events(self) -> list[RewindEvent]:
        """All that recovery did: the `rewinds`, and each time that it gave up."""
        return [event for _, event in self.values(Rewound, "event")]

    @property
    def rewinds(self) -> list[RewindEvent]:
        """The rewinds after which training continued."""
        return [event for event in self.recovery_events if event.stop_reason is None]

    @property
    def gave_up(self) -> RewindEvent | None:
        """The rewind at which recovery stopped training, with its `stop_reason`, unless training was resumed."""
        fits = [branch for branch, stage in self.values(Start, "stage") if stage == "fit"]
        for branch, event in self.values(Rewound, "event")[-1:]:
            if event.stop_reason and (not fits or fits[-1] == branch):
                return cast(RewindEvent, event)
        return None
