"""Which monitors are due on a step. It is the same on all ranks."""

from lightning_hstats.monitors.base import Monitor, defines
from lightning_hstats.recorder.monitor_group import MonitorGroup


class Schedule:
    """Monitors report at their periods, once at the start of a new run, and at the end.

    Args:
        every_step: For a rehearsal, in which all are always due.
        is_new: Whether the run starts at step 0.
    """

    def __init__(self, monitors: MonitorGroup, *, every_step: bool, is_new: bool) -> None:
        self._monitors, self._every_step = monitors, every_step
        self._owe_first = set(monitors.defining("report_first") if is_new else ())
        self._prepared: set[Monitor] = set()  # `before_step` has been called in this step
        self._unreported: set[Monitor] = set()
        self.ends_run = False  # the host knows that the step in progress is the last

    def due(self, step: int) -> list[Monitor]:
        return [m for m in self._monitors.active if self._every_step or (step + 1) % m.every_n_steps == 0]

    def to_prepare(self, step: int) -> list[Monitor]:
        """Return the monitors whose `before_step` is still to be called in this step."""
        monitors = [monitor for monitor in self._monitors.defining("before_step") if monitor not in self._prepared]
        due = self.due(step) if monitors else []
        # A run that is shorter than a monitor's period has its only report at the end.
        monitors = [
            m for m in monitors if m in due or m in self._owe_first or (self.ends_run and step < m.every_n_steps)
        ]
        self._prepared.update(monitors)
        return monitors

    def end_step(self, due: list[Monitor], *, started: bool) -> list[Monitor]:
        """Return the monitors whose first report is to be made now, outside their period."""
        ready = [
            monitor
            for monitor in (self._monitors.active if started and self._owe_first else ())
            if monitor in self._owe_first and (monitor in self._prepared or not defines(monitor, "before_step"))
        ]
        self._owe_first.difference_update(ready)
        self._prepared.clear()
        self._unreported.difference_update(monitor for monitor in ready if not self._monitors.windows[monitor])
        return [monitor for monitor in ready if monitor not in due]

    def note_batch(self) -> None:
        self._unreported = set(self._monitors.active)

    def note_report(self, monitors: list[Monitor]) -> None:
        self._unreported.difference_update(monitors)

    def unreported(self) -> list[Monitor]:
        """Return the monitors that have not reported since the last batch."""
        return [monitor for monitor in self._monitors.active if monitor in self._unreported]
