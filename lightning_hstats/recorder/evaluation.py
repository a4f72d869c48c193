"""One validation or test run."""

from lightning_hstats.metrics.mergeable import Mergeable
from lightning_hstats.metrics.stock import as_window
from lightning_hstats.monitors.base import Monitor
from lightning_hstats.recorder.monitor_group import MonitorGroup
from lightning_hstats.records.base import Record


class Evaluation:
    """Holds the monitors' windows for a run over ``loaders`` dataloaders."""

    def __init__(self, monitors: MonitorGroup, split: str, loaders: int) -> None:
        self._monitors = monitors
        self.splits = [f"{split}_{index}" if index else split for index in range(loaders)]
        self.batches = 0
        self._windows = dict(monitors.each(self._make_windows))

    def _make_windows(self, monitor: Monitor) -> tuple[Monitor, list[Mergeable]]:
        return monitor, [as_window("of an evaluation", each) for each in monitor.evaluation_windows(self.splits)]

    def count_batch(self) -> int:
        self.batches += 1
        return self.batches

    def report(self, step: int, *, complete: bool) -> list[Record]:
        """Merge the windows and return their records, unless a rank's run is not ``complete``."""
        monitors = self._monitors
        # A monitor that has failed on some rank has no windows there, so first agree on which are left.
        if monitors.merge([], flag=not complete):
            return []
        if windows := [window for monitor in monitors.active for window in self._windows.get(monitor, ())]:
            monitors.merge(windows)
        return monitors.records(lambda monitor: monitor.report_evaluation(step), monitors.defining("report_evaluation"))
