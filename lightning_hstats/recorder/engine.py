"""The one interface behind every host that trains: the course of a step, from top to bottom."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_hstats.errors import SetupError
from lightning_hstats.health.alerts.detector import Detector
from lightning_hstats.health.recovery.checkpoints import CheckpointPolicy
from lightning_hstats.health.recovery.rewinder import Rewinder, refuse_unserved
from lightning_hstats.health.recovery.settings import Rewind
from lightning_hstats.model.capture.gradients import GradientNorms, has_stepped
from lightning_hstats.model.capture.passes import Step
from lightning_hstats.monitors.base import Monitor, name_of
from lightning_hstats.recorder import judging, state
from lightning_hstats.recorder.checking import Checking
from lightning_hstats.recorder.loss_check import LossCheck
from lightning_hstats.recorder.monitored_run import MonitoredRun
from lightning_hstats.recorder.run_info import RunInfo, make_context
from lightning_hstats.recorder.schedule import Schedule
from lightning_hstats.recorder.settings import Settings
from lightning_hstats.recorder.step_totals import StepTotals
from lightning_hstats.records.alerts import Ending
from lightning_hstats.records.rewinds import Rewound

_COST_EVERY = 50  # steps


class Engine:
    """Watches the training of ``module`` from now until `close`. Every rank makes the same calls.

    For each batch a host calls `start_batch`, then `before_update` if the batch has an update, then `end_batch`.
    `Recorder` says what their arguments mean.
    """

    def __init__(self, module: nn.Module, settings: Settings, info: RunInfo) -> None:
        monitors = settings.monitors_of_run()
        self.context = context = make_context(module, monitors, settings, info)
        self.step = info.first_step  #: the step in progress, from 0
        if settings.recovery is not None:
            refuse_unserved(context.model, context.device.type)
        self._run = MonitoredRun(context, monitors, settings, info, observers=monitors, required=settings.chosen)
        self._info, self._monitors, self._meter = info, self._run.monitors, self._run.meter
        self._schedule = Schedule(self._monitors, every_step=info.dry_run, is_new=self.step == 0)
        self._totals = StepTotals(context.device, context.ranks.size)
        self._gradients = GradientNorms(context.model, context.ranks.size)
        self._loss_check = LossCheck(context, head_is_given=settings.options.head is not None)
        self._checking = Checking(self._run)
        self._saved_windows: dict[str, Any] = dict(info.saved.get("windows", {}))
        self._unfinished_evaluation: Callable[[], None] | None = None
        self.is_closed = False
        self.checkpoints = CheckpointPolicy(context.checkpoints, context.ranks, info.saved.get("replaced", []))
        self.recovery: Rewinder | None = None
        self._on_rewind = settings.recovery.on_rewind if settings.recovery else None
        alerts = judging.active_alerts(self._monitors)
        if settings.recovery is not None and alerts is not None:
            self._start_recovery(settings.recovery, alerts.detector)

    def _start_recovery(self, settings: Rewind, detector: Detector) -> None:
        context, info = self.context, self._info
        saved = info.saved.get("recovery", {})
        self.recovery = Rewinder(
            settings, context.model, context.ranks, detector, self.checkpoints, info.callbacks, saved
        )
        context.may_stop = True
        try:
            for optimizer in context.optimizers:
                self.recovery.add_optimizer(optimizer)
        except SetupError as error:
            self.close(error)
            raise

    @property
    def should_stop(self) -> bool:
        return self._monitors.should_stop or self._checking.should_stop

    @property
    def may_save(self) -> bool:
        """False once an alert has stopped the run, unless recovery has then put good weights back."""
        if not self._monitors.should_stop:
            return True
        return self.recovery is not None and self.recovery.has_stopped and self.checkpoints.has_good_weights

    @property
    def healthy_until(self) -> int:
        """Nothing is in doubt about the steps before this one."""
        alerts = judging.active_alerts(self._monitors)
        return self.step if alerts is None else alerts.detector.healthy_until

    @property
    def _last_step(self) -> int:
        return max(0, self.step - 1)

    # A training step.

    def start_batch(self, batch: Any, epoch: int | None, batch_idx: int | None, *, ends_run: bool = False) -> None:
        self._finish_evaluation()
        self._schedule.ends_run = ends_run
        if not self._totals.batches:
            self._start_step()
        example = self._checking.wants_example
        self._run.begin_batch(batch, "train", epoch, batch_idx, observed=True, step=self.step, example=example)

    def _start_step(self) -> None:
        self._checking.start_step(self.step, ends_run=self._schedule.ends_run)
        if self.recovery is not None:
            with self._meter.running():
                self.recovery.start_step(self.step)
            alerts = judging.active_alerts(self._monitors)
            if self.recovery.in_trial and alerts is not None:
                alerts.note_trial()
        # A sharded model can be probed only between steps. Others are probed at their update, if we hear of it in time.
        hears_of_update = self._totals.updates and not self.context.updates_in_backward
        if self.context.model.sharding.gathers_parameters or not hears_of_update:
            self._probe_old_weights()

    def note_gradients(self, optimizer: Optimizer, scaler: Any) -> None:
        """Measure the gradients now, for a step that clips them before `before_update`."""
        if "gradients" in self._monitors.wants:
            with self._meter.running(), self._run.warn_once.guard("The gradient norm could not be taken"):
                self._totals.measured[id(optimizer)] = self._gradients.squares(optimizer, scaler)

    def before_update(self, optimizer: Optimizer, scaler: Any, *, is_late: bool = False) -> None:
        if id(optimizer) not in self._totals.measured:
            self.note_gradients(optimizer, scaler)
        if all(optimizer is not known for known in self.context.optimizers):
            self.context.optimizers.append(optimizer)
        if not self._totals.applied:
            self.context.updates_in_backward = is_late or has_stepped(optimizer)
        can_probe = not self.context.updates_in_backward and not self.context.model.sharding.gathers_parameters
        if not self._totals.applied and can_probe:
            if not self._run.startup.is_done:  # so that the first update, too, is seen on the probe
                self._run.capture.flush()
                self._run.advance_startup()
            self._probe_old_weights()
        with self._meter.running():
            if self.recovery is not None:
                self.recovery.before_update(optimizer, scaler)
            self._totals.add_update(optimizer, scaler)
            listening = self._monitors.defining("before_update")
            self._monitors.each(lambda monitor: monitor.before_update(optimizer, scaler), listening)

    def _probe_old_weights(self) -> None:
        monitors = self._schedule.to_prepare(self.step) if self._run.startup.is_done else []
        if monitors:
            with self._run.probing():
                self._monitors.each_with_probe(lambda monitor: monitor.before_step(self.step), monitors)

    def end_batch(
        self, loss: Tensor | float | None = None, *, accumulating: bool = False, weighted: bool = False
    ) -> None:
        run = self._run
        is_first, is_first_batch = self.step == self._info.first_step, not self._totals.batches
        waits_anyway = not run.startup.is_done or (is_first_batch and (is_first or bool(self._schedule.due(self.step))))
        own_loss, was_started = None, run.capture.is_in_batch
        with self._meter.running():
            run.capture.end()
            if loss is not None:
                with run.warn_once.guard("A step's loss could not be read"):
                    own_loss = self._totals.add_loss(loss)
        self._totals.batches += 1
        self.context.probe.clear_cache()
        run.advance_startup()
        if was_started:
            run.startup.count_batch()
        self._checking.end_batch(own_loss)
        if waits_anyway and run.startup.is_done:
            with self._meter.running(waits=True):
                self._loss_check.compare(run.passes, None if weighted else own_loss)
        if run.startup.has_rows:
            self._schedule.note_batch()
        if not accumulating:
            self._end_step()

    def _end_step(self) -> None:
        step = self._totals.close(self.step)
        if self.recovery is not None and step.learning_rate is not None:
            step = replace(step, learning_rate=step.learning_rate * self.recovery.rate.scale(step.learning_rate))
        self.step += 1
        if self._run.startup.has_rows:
            due = self._schedule.due(step.index)
            self._measure(step, due)
            self._report_first(step.index, due)
            self._report(due, step.index)
            self._checking.end_step(step.index)
            self._loss_check.tell_of_gap(step.index, is_explained=self._checking.explains_loss_gap)
        if self.recovery is not None:
            self.recovery.end_step()
        if self._schedule.ends_run:
            self._judge(run_ends=True)
        elif self._is_verdict_due(step.index):
            self._judge()
        self._recover()
        self.context.probe.clear_cache()

    def _is_verdict_due(self, step: int) -> bool:
        """Whether an alert or recovery waits for ``step``, so that it is judged before its window ends."""
        alerts = judging.active_alerts(self._monitors)
        if alerts is not None and alerts.detector.due is not None and alerts.detector.due <= step:
            return True
        return self.recovery is not None and self.recovery.wants_verdict(step)

    def _measure(self, step: Step, due: list[Monitor]) -> None:
        """Take the monitors' signals of a step, and show them the step."""
        monitors, prepared = self._monitors, self._schedule.take_prepared()
        with self._meter.running(waits=bool(prepared)):
            signals = monitors.measure_step(step, due if step.index else monitors.active)
            step = replace(step, signals=signals)
            monitors.each_some_with_probe(lambda m: m.end_step(step), monitors.defining("end_step"), prepared)

    def _report_first(self, step: int, due: list[Monitor]) -> None:
        monitors = self._schedule.first_reports(due) if self._run.startup.is_done else []
        if monitors:
            with self._meter.running(waits=True):
                self._run.emit(self._monitors.records(lambda monitor: monitor.report(step), monitors))

    def _report(self, monitors: list[Monitor], step: int) -> None:
        """Reduce the monitors' windows over ranks, judge the signals among them, and emit the records."""
        if not monitors:
            return
        with self._meter.running(waits=True):
            windows = self._monitors.merge_windows(monitors)
            self._run.emit(judging.judge(self._monitors, monitors))
            self._run.emit(self._monitors.report(step, monitors, windows))
        self._schedule.note_report(monitors)
        for monitor in monitors:
            self._saved_windows.pop(name_of(monitor), None)
        self._run.report_cost(self.step, _COST_EVERY)

    def _judge(self, *, run_ends: bool = False) -> None:
        pending = [monitor for monitor in self._schedule.unreported() if monitor.reports_before_saving]
        self._report(pending, self._last_step)
        if run_ends:
            self._run.emit(judging.tell(self._monitors, Detector.finish))

    def _recover(self) -> None:
        """Rewind if the judged steps call for it. Within a step that waits, since gradients have been added up."""
        context, recovery = self.context, self.recovery
        if recovery is None or (self._totals.batches and not self.is_closed):
            return
        if judging.active_alerts(self._monitors) is None:
            recovery.switch_off("`SpikeAlerts` is off.")
        if context.stop:
            self._run.emit(judging.tell(self._monitors, Detector.release_pending))
        with self._meter.running():
            outcomes = recovery.act(self.step, must_stop=context.stop)
        for outcome in outcomes:
            if isinstance(outcome, Ending):
                self._run.emit([outcome])
                continue
            if context.ranks.rank == 0:
                context.teller.announce("rewind", outcome, self._on_rewind)
            context.stop |= recovery.has_stopped
            self._monitors.merge([])  # on a stop, all ranks agree
            context.probe.clear_cache()
            self._run.emit([Rewound(step=self.step - 1, event=outcome)])

    def judge_pending_steps(self) -> None:
        """Judge the waiting steps, and rewind if they call for it, before the weights are evaluated or saved."""
        self._finish_evaluation()
        if not self.is_closed:
            self._judge()
            self._recover()

    # Evaluation.

    def start_evaluation(self, split: str, loaders: int) -> None:
        self._finish_evaluation()
        if self.recovery is not None:
            self.recovery.before_change()  # an average may be swapped in
        self._run.start_evaluation(split, loaders)

    def start_evaluation_batch(self, batch: Any, epoch: int | None, batch_idx: int | None, loader: int = 0) -> None:
        assert self._run.evaluation is not None
        self._run.begin_batch(batch, self._run.evaluation.splits[loader], epoch, batch_idx, observed=False)

    def end_evaluation_batch(self) -> None:
        with self._meter.running():
            self._run.capture.end()

    def end_evaluation(self, *, logged: bool = True, complete: bool = True) -> None:
        """Log it at the last step that ended, unless it is not to be ``logged`` or not ``complete`` on every rank."""
        self._run.capture.end(failed=True)
        step = self._last_step if logged else None
        self._run.end_evaluation(step, complete=complete, offers_probe=not self._run.startup.is_done)

    @contextmanager
    def evaluating(self, split: str, loaders: int = 1) -> Iterator[None]:
        """Enclose an evaluation that an exception may leave, on some ranks alone."""
        self.start_evaluation(split, loaders)
        complete = False
        try:
            yield
            complete = True
        finally:
            self._run.capture.end(failed=True)
            self._unfinished_evaluation = partial(self.end_evaluation, complete=complete)
            # A rank with an exception cannot know yet whether it goes on, so all ranks meet at their next call.
            if self.context.ranks.size == 1:
                self._finish_evaluation()

    def _finish_evaluation(self) -> None:
        finish, self._unfinished_evaluation = self._unfinished_evaluation, None
        if finish is not None and not self.is_closed:
            finish()

    # Saving, and the end.

    def before_checkpoint(self) -> None:
        """Judge what is pending, and gather the unfinished windows on rank 0."""
        self.judge_pending_steps()
        if self.is_closed:
            return
        with self._meter.running(waits=True):
            saving = [monitor for monitor in self._monitors.active if not monitor.reports_before_saving]
            windows = self._monitors.merge_windows(saving)
            self._saved_windows = state.stored_windows(self._monitors)
            if self.context.ranks.rank > 0:
                for window in windows:
                    window.reset()

    def note_checkpoint(self, path: str) -> None:
        """Remember that the present weights are saved at ``path``, for alerts to point to."""
        self.checkpoints.note_saved(path, self.step)

    def state_dict(self) -> dict[str, Any]:
        """Return the state, without waiting for another rank: with several, the windows as they were last merged."""
        context, run = self.context, self._run
        probe = run.stored_probe
        if context.probe.batch is not None and run.capture.reader.options.probe is None:
            probe = context.probe.batch.stored()
        saved = {
            "version": state.VERSION,
            "run_id": context.origin.run_id,
            "branch": context.origin.branch,
            "step": self.step,
            "layers": [list(layer) for layer in context.layers.usual] if run.startup.has_rows else None,
            "probe": probe,
            "checkpoints": [list(entry) for entry in context.checkpoints],
            "replaced": self.checkpoints.state_dict(),
            "windows": state.stored_windows(self._monitors) if context.ranks.size == 1 else dict(self._saved_windows),
            "monitors": dict(self._monitors.each(lambda monitor: (name_of(monitor), monitor.state_dict()))),
        }
        if self.recovery is not None:
            saved["recovery"] = self.recovery.state_dict()
        return saved

    def finish(self) -> None:
        """Report what is left of each window."""
        self._finish_evaluation()
        self._report(self._schedule.unreported(), self._last_step)
        self._judge(run_ends=True)
        self._checking.review(self._last_step, is_last=True)
        self._recover()
        self.context.probe.clear_cache()
        self._run.report_cost(self.step, 1)

    def close(self, error: BaseException | None = None, *, stopped: bool = False) -> None:
        """Log what is left, and let go of the model. After an ``error``, no other rank is waited for."""
        if self.is_closed:
            return
        run = self._run
        try:
            if error is None:
                self._finish_evaluation()
            self.is_closed = True
            run.capture.end(failed=True)
            if error is None:
                self.finish()
                run.startup.give_up()
            else:
                run.emit(judging.judge_alone(self._monitors, self._last_step))
            run.emit_end(self._last_step, error, stopped=stopped or self.should_stop)
        finally:
            self.is_closed = True
            if self.recovery is not None:
                self.recovery.close()
            run.close()
            if run.outputs is not None and not self._info.dry_run and self.step > self._info.first_step:
                self.context.say(run.outputs.closing_lines())
