"""Which monitors are due on a step. It is the same on all ranks."""

from lightning_hstats.monitors.base import Monitor
from lightning_hstats.recorder.monitor_group import MonitorGroup


class Schedule:
    """Monitors report at their periods and at the end, and some once at the start of a new run.

    Args:
        every_step: For a dry run, in which all are always due.
        is_new: Whether the run starts at step 0.
    """

    def __init__(self, monitors: MonitorGroup, *, every_step: bool, is_new: bool) -> None:
        self._monitors, self._every_step = monitors, every_step
        self._owes_first_update = self._owes_first_reports = is_new
        self._prepared: list[Monitor] = []  # `before_step` has been called in this step
        self._unreported: set[Monitor] = set()
        self.ends_run = False  # the host knows that the step in progress is the last

    def due(self, step: int) -> list[Monitor]:
        return [m for m in self._monitors.active if self._every_step or (step + 1) % m.every_n_steps == 0]

    def to_prepare(self, step: int) -> list[Monitor]:
        """Return the monitors whose `before_step` is still to be called in this step."""
        due, monitors = self.due(step), []
        for monitor in self._monitors.defining("before_step"):
            # A run that is shorter than a monitor's period has its only report at the end.
            is_only_report = self.ends_run and step < monitor.every_n_steps
            if monitor not in self._prepared and (monitor in due or self._owes_first_update or is_only_report):
                monitors.append(monitor)
        self._owes_first_update = False
        self._prepared += monitors
        return monitors

    def take_prepared(self) -> list[Monitor]:
        """At the end of a step, return the monitors whose `before_step` was called in it."""
        prepared, self._prepared = self._prepared, []
        return prepared

    def first_reports(self, due: list[Monitor]) -> list[Monitor]:
        """Return, once, the monitors that report at the start of a new run, outside their period."""
        if not self._owes_first_reports:
            return []
        self._owes_first_reports = False
        monitors = [m for m in self._monitors.active if m.reports_first_step and m not in due]
        self.note_report([monitor for monitor in monitors if not self._monitors.windows[monitor]])
        return monitors

    def note_batch(self) -> None:
        self._unreported = set(self._monitors.active)

    def note_report(self, monitors: list[Monitor]) -> None:
        self._unreported.difference_update(monitors)

    def unreported(self) -> list[Monitor]:
        """Return the monitors that have not reported since the last batch."""
        return [monitor for monitor in self._monitors.active if monitor in self._unreported]
