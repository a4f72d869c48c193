"""Which monitors are due on a step. It is the same on all ranks."""

from collections.abc import Sequence

from lightning_hstats.monitors.base import Monitor
from lightning_hstats.recorder.plan import Plan


class Schedule:
    """Monitors report at their periods and at the end, and some once at the start of a new run.

    Args:
        every_step: For a dry run, in which all are always due.
        is_new: Whether the run starts at step 0.
    """

    def __init__(self, *, every_step: bool, is_new: bool) -> None:
        self._every_step = every_step
        self._owes_first_update = self._owes_first_reports = is_new
        self._prepared: list[Monitor] = []  # `before_step` has been called in this step
        self.unreported: Sequence[Monitor] = ()  #: the monitors that have not reported since the last batch
        self.ends_run = False  #: the host knows that the step in progress is the last

    def due(self, monitors: Sequence[Monitor], step: int) -> list[Monitor]:
        return [monitor for monitor in monitors if self._every_step or (step + 1) % monitor.every_n_steps == 0]

    def to_prepare(self, plan: Plan, step: int) -> list[Monitor]:
        """Return the monitors whose `before_step` is still to be called in this step."""
        due, monitors = self.due(plan.preparing, step), []
        for monitor in plan.preparing:
            # A run that is shorter than a monitor's period has its only report at the end.
            is_only_report = self.ends_run and step < monitor.every_n_steps
            if monitor not in self._prepared and (monitor in due or self._owes_first_update or is_only_report):
                monitors.append(monitor)
        if monitors:
            self._owes_first_update = False
        self._prepared += monitors
        return monitors

    def take_prepared(self) -> list[Monitor]:
        """At the end of a step, return the monitors whose `before_step` was called in it."""
        prepared, self._prepared = self._prepared, []
        return prepared

    def first_reports(self, plan: Plan, due: Sequence[Monitor]) -> list[Monitor]:
        """Return, once, the monitors that report at the start of a new run, outside their period."""
        if not self._owes_first_reports or not plan.reporting_first:
            return []
        self._owes_first_reports = False
        return [monitor for monitor in plan.reporting_first if monitor not in due]

    def note_report(self, monitors: Sequence[Monitor]) -> None:
        self.unreported = [monitor for monitor in self.unreported if monitor not in monitors]
