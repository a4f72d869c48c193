"""One validation or test run."""

from collections.abc import Iterable, Sequence
from typing import cast

from lightning_hstats.metrics.mergeable import Mergeable
from lightning_hstats.metrics.stock import as_window
from lightning_hstats.model.capture.passes import Pass
from lightning_hstats.monitors.base import Evaluates, Monitor, defining
from lightning_hstats.recorder.monitor_group import MonitorGroup
from lightning_hstats.records.base import Record


class Evaluation:
    """Holds the windows of the monitors that take part in a run over ``loaders`` dataloaders."""

    def __init__(self, monitors: MonitorGroup, split: str, loaders: int, training_loaders: Sequence[int] = ()) -> None:
        self._monitors = monitors
        self.splits = [f"{split}_{index}" if index else split for index in range(loaders)]
        #: The splits whose data is meant not to be trained on. The others are training data, or may be.
        self.held_out = {s for index, s in enumerate(self.splits) if index not in training_loaders and "train" not in s}
        self._windows: dict[Monitor, list[Mergeable]] = {}
        monitors.each(self._make_windows, defining("evaluation_windows", monitors.active))

    def _make_windows(self, monitor: Monitor) -> None:
        metrics = cast(Evaluates, monitor).evaluation_windows(self.splits)
        self._windows[monitor] = [as_window("of an evaluation", metric) for metric in metrics]

    def observe(self, seen: Pass) -> None:
        observers = defining("observe_evaluation", self._monitors.active)
        self._monitors.each(lambda monitor: cast(Evaluates, monitor).observe_evaluation(seen), observers)

    def report(self, step: int, *, complete: bool) -> list[Record]:
        """Merge the windows and return their records, unless a rank's run is not ``complete``."""
        monitors = self._monitors
        # A monitor that has failed on some rank has no windows there, so first agree on which are left.
        if monitors.merge([], flag=not complete):
            return []
        monitors.each(lambda m: cast(Evaluates, m).flush_evaluation(), defining("flush_evaluation", monitors.active))
        windows = [window for monitor in monitors.active for window in self._windows.get(monitor, ())]
        if windows:
            monitors.merge(windows)

        def report(monitor: Monitor) -> Iterable[Record]:
            return cast(Evaluates, monitor).report_evaluation(step)

        return monitors.records(report, defining("report_evaluation", monitors.active))
