"""`Checks`: the settings for naming the mistakes that make a run wrong from its first step."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning_hstats.errors import SetupError, choices
from lightning_hstats.health.checks.reviewer import CHECKS, REVIEW_EVERY
from lightning_hstats.monitors.base import Monitor
from lightning_hstats.records.findings import Finding

_SEVERITIES = ("error", "warning")


class Checks(Monitor):
    """Detects setup mistakes, such as a missing causal mask or labels that are shifted twice.

    The checks run after the first step, every 25 steps, and at the end. Each mistake is reported once, as a `Finding`.
    See ``docs/checks.md`` for the list.

    Args:
        ignore: The names of the checks to skip.
        stop_on: The names of the checks whose finding stops training. Pass "error" to stop on any error, or "warning"
            to stop on any finding.
        on_finding: A function that is called on rank 0 with each `Finding`.
        deep: Whether to run the deep checks after the last step. They test for leaks in training mode, and test the
            backward pass, the precision and the KV cache. They run the model in training mode a few more times, so use
            them in a trial run.

    Example:
        >>> from lightning_hstats import HStats
        >>> callback = HStats(extra=[Checks(ignore=["document_leak"], stop_on="error")])
    """

    wants = frozenset({"probe", "gradients"})

    def __init__(
        self,
        ignore: str | Sequence[str] = (),
        stop_on: str | Sequence[str] = (),
        on_finding: Callable[[Finding], Any] | None = None,
        *,
        deep: bool = False,
    ) -> None:
        super().__init__(every_n_steps=REVIEW_EVERY)
        self.ignore = choices("ignore", ignore, CHECKS)
        self.stop_on = choices("stop_on", stop_on, (*CHECKS, *_SEVERITIES))
        if both := set(self.ignore) & set(self.stop_on):
            raise SetupError(f"{min(both)!r} is in both `stop_on` and `ignore`, so it would never stop the run.")
        if on_finding is not None and not callable(on_finding):
            raise SetupError(f"`on_finding` must be a function that takes a Finding, but is {on_finding!r:.60}.")
        if not isinstance(deep, bool):
            raise SetupError(f"`deep` must be True or False, but is {deep!r:.60}.")
        self.on_finding, self.deep = on_finding, deep
        self.may_be_late = on_finding is None and not self.stop_on

    def stops_on(self, finding: Finding) -> bool:
        """Whether a finding ends training. ``stop_on="warning"`` includes errors."""
        return finding.check in self.stop_on or finding.severity in self.stop_on or "warning" in self.stop_on
