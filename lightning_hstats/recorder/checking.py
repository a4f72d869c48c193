"""The stage of a step in which `Checks` reviews the run."""

from torch import Tensor

from lightning_hstats.monitors.checks import Checks
from lightning_hstats.recorder.monitored_run import MonitoredRun

_EXPLAIN_A_GAP = {"labels_not_shifted", "labels_shifted_twice", "padding_in_loss", "future_leak"}


class Checking:
    """Gives `Checks` what only a driver knows. Without that monitor, it does nothing."""

    def __init__(self, run: MonitoredRun) -> None:
        self._run = run
        self._monitor = next((monitor for monitor in run.observers if isinstance(monitor, Checks)), None)
        self.wants_example = False  #: of the batches of the step in progress
        if self._monitor is not None:
            run.capture.on_backward = self._before_backward

    @property
    def _checks(self) -> Checks | None:
        return self._monitor if self._monitor in self._run.monitors.active else None

    @property
    def should_stop(self) -> bool:
        """It is the same on all ranks. Unlike after an alert, the weights may still be saved."""
        return self._monitor is not None and self._monitor.should_stop

    @property
    def explains_loss_gap(self) -> bool:
        """Whether a finding says why the step's loss is not the curve's."""
        return self._monitor is not None and bool(self._monitor.found & _EXPLAIN_A_GAP)

    def start_step(self, step: int, *, ends_run: bool) -> None:
        self.wants_example = self._checks is not None and self._checks.examines(step, ends_run=ends_run)

    def end_batch(self, loss: Tensor | None) -> None:
        example, self._run.capture.example = self._run.capture.example, None
        if self._checks is not None and example is not None:
            example.step_loss = loss
            self._checks.add_example(example)

    def end_step(self, step: int) -> None:
        if self._checks is not None:
            self._checks.count_step()
            if self._checks.is_due(step):
                self.review(step, is_last=False)

    def review(self, step: int, *, is_last: bool) -> None:
        """Every rank must call it."""
        run, checks = self._run, self._checks
        if checks is None or not run.startup.is_done:
            return
        with run.meter.running(waits=True), run.capture.paused():
            run.emit(checks.review(step, is_last=is_last))

    def _before_backward(self) -> None:
        if self._checks is not None:
            self._run.monitors.call(self._checks, self._checks.before_backward)
