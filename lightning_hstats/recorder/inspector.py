"""The driver of a run without training: `inspect_model`, and a Trainer's `validate` and `test`."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from lightning_hstats.recorder import state
from lightning_hstats.recorder.monitored_run import MonitoredRun
from lightning_hstats.recorder.run_info import RunInfo, make_context
from lightning_hstats.recorder.settings import Settings

_STARTUP_ROUNDS = 2  # one after the first batch, and one at the end
_EXAMINED_BATCHES = 4


class Inspector:
    """Watches one evaluation of ``module``. Its methods are `Engine`'s, and every rank makes the same calls.

    If the run `inspects`, the batches feed every monitor that needs no training, and each reports once.

    Args:
        strict: Whether a monitor that the user has named raises `SetupError` if it cannot run.
    """

    def __init__(self, module: nn.Module, settings: Settings, info: RunInfo, *, strict: bool) -> None:
        monitors = settings.monitors_of_run()
        self.context = make_context(module, monitors, settings, info)
        self.step = info.first_step
        observers = [monitor for monitor in monitors if info.inspects and not monitor.needs_training]
        required = settings.chosen if strict else []
        self._run = MonitoredRun(self.context, monitors, settings, info, observers=observers, required=required)
        self._batches = 0
        self._splits: list[str] = []
        self._rounds = 0
        self._closed = False

    def start_evaluation(self, split: str, loaders: int, training_loaders: Sequence[int] = ()) -> None:
        self._splits = self._run.start_evaluation(split, loaders, training_loaders).splits
        self._run.startup.split = split
        self._run.health.start_step(self.step, ends_run=True)

    def start_evaluation_batch(self, batch: Any, epoch: int | None, batch_idx: int | None, loader: int = 0) -> None:
        example = self._run.health.wants_example and self._batches < _EXAMINED_BATCHES
        self._run.begin_batch(batch, self._splits[loader], epoch, batch_idx, example=example)

    def end_evaluation_batch(self) -> None:
        self._run.stop_listening(None)
        self._batches += 1
        if not self._rounds:
            self._advance_startup()

    def end_evaluation(self) -> None:
        run = self._run
        run.capture.end(failed=True)
        while self._rounds < _STARTUP_ROUNDS:  # a rank without a batch has missed the first
            self._advance_startup()
        run.end_evaluation(self.step, complete=True, offers_probe=True)
        if run.plan.is_final and run.plan.observers:
            with run.probing():
                windows = run.monitors.flush(run.plan.observers)
                run.monitors.merge(windows)
                run.emit(run.monitors.report(self.step, run.plan.observers, windows))
                run.emit(run.health.review(self.step, is_last=True).records)

    def state_dict(self) -> dict[str, Any]:
        """Return what a fit that follows takes over: the run's identity, and a probe of validation data."""
        saved = {"version": state.VERSION, "run_id": self.context.origin.run_id, "probe": self._run.stored_probe}
        return self._run.probe_file.set_apart(saved)

    def monitor_states(self) -> dict[str, Any]:
        """Return what the monitors take over to the inspection of a later checkpoint."""
        return self._run.monitor_states()

    def close(self, error: BaseException | None = None) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            self._run.emit_end(max(0, self.step - 1), error, stopped=False)
        finally:
            self._run.close()

    def _advance_startup(self) -> None:
        self._rounds += 1
        if not self._run.plan.is_final:
            self._run.advance_startup()
            if self._run.plan.is_final:
                self._run.compare_losses(self._run.passes, None)
