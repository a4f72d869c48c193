"""The one interface behind every host that trains: the course of a step, from top to bottom."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_hstats.errors import SetupError, without_credentials
from lightning_hstats.health.recovery.rewinder import refuse_unserved
from lightning_hstats.model.capture.gradients import GradientNorms
from lightning_hstats.model.capture.hooks import Event
from lightning_hstats.model.capture.passes import Step
from lightning_hstats.model.discovery.optimizers import has_stepped
from lightning_hstats.monitors.base import Monitor, can_report_late, defining, name_of
from lightning_hstats.recorder import state
from lightning_hstats.recorder.monitored_run import MonitoredRun
from lightning_hstats.recorder.run_info import RunInfo, make_context
from lightning_hstats.recorder.schedule import Schedule
from lightning_hstats.recorder.settings import Settings
from lightning_hstats.recorder.step_totals import StepTotals
from lightning_hstats.recorder.trial import trial_of_this_process
from lightning_hstats.records.base import Saved

_COST_EVERY = 50  # steps


class Engine:
    """Watches the training of ``module`` from now until `close`. Every rank makes the same calls.

    For each batch a host calls `start_batch`, then `before_update` if the batch has an update, then `end_batch`.
    `Recorder` says what their arguments mean.
    """

    def __init__(self, module: nn.Module, settings: Settings, info: RunInfo) -> None:
        trial = trial_of_this_process()
        self._trial = None if trial is None or trial.is_taken else trial
        if trial is not None:
            settings, info = trial.adapt(module, settings, info)
        monitors = settings.monitors_of_run()
        self.context = context = make_context(module, monitors, settings, info)
        self.step = info.first_step  #: the step in progress, from 0
        if settings.recovery is not None:
            refuse_unserved(context.model, context.device.type)
        self._run = MonitoredRun(context, monitors, settings, info, observers=monitors, required=settings.chosen)
        self._info, self._monitors, self.health = info, self._run.monitors, self._run.health
        self._schedule = Schedule(every_step=info.dry_run, is_new=self.step == 0)
        self._totals = StepTotals(context.device, context.ranks.size)
        self._gradients = GradientNorms(context.model, context.ranks.size)
        # A sharded model can be probed only between steps. Others are probed at their update, if we hear of it in time.
        self._probes_at_update = False
        self._saved_windows: dict[str, Any] = dict(info.saved.get("windows", {}))
        self._unfinished_evaluation: Callable[[], None] | None = None
        self.is_closed = False
        self.reads_batches = settings.options.batch_fn is not None  #: and not only the model's arguments
        if self._trial is not None:
            self._trial.start(context)
        try:
            self.health.add_optimizers(context.optimizers)
        except SetupError as error:
            self.close(error)
            raise

    def led_by(self, leader: Callable[[Event], None]) -> AbstractContextManager[None]:
        """For a host without hooks of its own: ``leader`` gets each event of the model, and may start a batch."""
        return self._run.capture.led_by(leader)

    # A training step.

    def start_batch(self, batch: Any, epoch: int | None, batch_idx: int | None, *, ends_run: bool = False) -> None:
        self._finish_evaluation()
        if self._trial is not None and self.step + 1 - self._info.first_step >= self._trial.folder.steps:
            ends_run = True
        self._schedule.ends_run = ends_run
        if not self._totals.batches:
            with self._run.working():
                self.health.start_step(self.step, ends_run=ends_run)
            if not self._probes_at_update:
                self._probe_old_weights()
        self._run.begin_batch(batch, "train", epoch, batch_idx, step=self.step, example=self.health.wants_example)

    def drop_batch(self) -> None:
        """In place of `end_batch`, for a batch that has turned out not to be one of training."""
        self._run.catch_up()
        self._run.capture.end(failed=True)

    def note_gradients(self, optimizer: Optimizer, scaler: Any) -> None:
        """Measure the gradients now, for a step that clips them before `before_update`."""
        if "gradients" in self._run.plan.wants:
            with self._run.working(), self._run.warn_once.guard("The gradient norm could not be computed"):
                self._totals.measured[id(optimizer)] = self._gradients.squares(optimizer, scaler)

    def before_update(self, optimizer: Optimizer, scaler: Any, *, is_late: bool = False, noted_as: Any = None) -> None:
        """``noted_as`` is what `note_gradients` was given in place of all optimizers, if they were not known."""
        context = self.context
        self._run.catch_up()
        if noted_as is not None:
            self._totals.measured[id(optimizer)] = self._totals.measured.pop(id(noted_as), None)
        if id(optimizer) not in self._totals.measured:
            self.note_gradients(optimizer, scaler)
        if all(optimizer is not known for known in context.optimizers):
            context.optimizers.append(optimizer)
        if not self._totals.applied:
            context.updates_in_backward = is_late or has_stepped(optimizer)
            self._probes_at_update = not context.updates_in_backward and not context.model.sharding.gathers_parameters
            if self._probes_at_update:
                self._run.advance_startup()  # so that the first update, too, is seen on the probe
                self._probe_old_weights()
        with self._run.working():
            self.health.before_update(optimizer, scaler)
            self._totals.add_update(optimizer, scaler)
            self._monitors.before_update(optimizer, scaler)

    def end_batch(
        self, loss: Tensor | float | None = None, *, accumulating: bool = False, weighted: bool = False
    ) -> None:
        self._run.catch_up()
        own_loss = None
        if loss is not None:
            with self._run.working(), self._run.warn_once.guard("A step's loss could not be read"):
                own_loss = self._totals.add_loss(loss)
        due = self._schedule.due(self._run.plan.monitors, self.step)
        compares = not self._totals.batches and (bool(due) or self.step == self._info.first_step)
        self._totals.batches += 1
        self._run.end_batch(own_loss, weighted=weighted, compares=compares)
        if compares and not self._can_postpone(due):
            self._run.postponed.run_at_once()
        self._schedule.unreported = self._run.plan.monitors
        if not accumulating:
            self.end_step()

    def end_step(self, loss: Tensor | None = None) -> None:
        """For a host that ends each batch as ``accumulating``. A ``loss`` replaces the mean of the batches' own."""
        run, health = self._run, self.health
        run.catch_up()
        if loss is not None:
            self._totals.losses = [loss]
        step = health.with_applied_rate(self._totals.close(self.step))
        self.step += 1
        due = self._schedule.due(run.plan.monitors, step.index)
        if run.plan.monitors:
            self._measure(step, due)
            self._report_first(step.index, due)
        run.postponed.add(partial(self._conclude, step.index, due))
        if self._can_postpone(due):
            run.postpone()
        else:
            run.postponed.run_at_once()
        health.end_step()
        self.context.weights.end_step()
        if self._schedule.ends_run or health.is_urgent(step.index):
            self._judge(run_ends=self._schedule.ends_run)
        self._recover()
        self.context.probe.clear_cache()
        if self._trial is not None and self._schedule.ends_run:
            self.close()

    def _can_postpone(self, due: Sequence[Monitor]) -> bool:
        """Whether nothing needs this step's records at once, and they need no extra pass and no other rank."""
        context = self.context
        if not due or not self._run.postponed.is_possible or not self._probes_at_update or context.ranks.size > 1:
            return False
        if context.may_stop or self._schedule.ends_run or self.health.wants_example:
            return False
        if not self._run.plan.is_final or self._run.loss_check.needs_proof:
            return False
        return all(can_report_late(each) and not ("probe" in each.wants and context.probe.usable) for each in due)

    def _conclude(self, step: int, due: Sequence[Monitor]) -> None:
        """Report the monitors that are due, and run the checks if they are."""
        self._report(due, step)
        if self.health.is_review_due(step):
            with self._run.working(waits=True):
                self._run.follow(self.health.review(step, is_last=False))
        self._run.loss_check.tell_of_gap(step, self.health.found)

    def _probe_old_weights(self) -> None:
        if monitors := self._schedule.to_prepare(self._run.plan, self.step):
            with self._run.probing():
                self._monitors.each_with_probe(lambda monitor: monitor.before_step(self.step), monitors)

    def _measure(self, step: Step, due: list[Monitor]) -> None:
        """Take the monitors' signals of a step, and show them the step."""
        prepared = self._schedule.take_prepared()
        with self._run.working(waits=bool(prepared) and self.context.probe.usable):
            signals = self._monitors.measure_step(step, due if step.index else self._run.plan.monitors)
            step = replace(step, signals=signals)
            self._monitors.end_step(step, prepared)
            self.health.add_step(step)

    def _report_first(self, step: int, due: list[Monitor]) -> None:
        if monitors := self._schedule.first_reports(self._run.plan, due):
            with self._run.working(waits=True):
                self._run.emit(self._monitors.records(lambda monitor: monitor.report(step), monitors))
            self._schedule.note_report([monitor for monitor in monitors if not self._monitors.windows[monitor]])

    def _report(self, monitors: Sequence[Monitor], step: int) -> None:
        """Merge the monitors' windows over ranks, judge the signals if they are among them, and emit the records."""
        if not monitors:
            return
        with self._run.working(waits=True):
            windows, signals = self._monitors.flush(monitors), self.health.flush(monitors)
            self._monitors.merge([*windows, *signals])
            if signals:
                self._run.follow(self.health.judge())
            self._run.emit(self._monitors.report(step, monitors, windows))
        self._schedule.note_report(monitors)
        for monitor in monitors:
            self._saved_windows.pop(name_of(monitor), None)
        self._run.report_cost(self.step, _COST_EVERY)

    def _judge(self, *, run_ends: bool = False) -> None:
        self._run.catch_up()
        self._report([each for each in self._schedule.unreported if each.reports_before_saving], self._last_step)
        if run_ends:
            self._run.emit(self.health.finish_alerts().records)

    def _recover(self) -> None:
        """Within a step a rewind must wait, since gradients have been added up."""
        if self.health.rewinder is not None and (not self._totals.batches or self.is_closed):
            with self._run.working():
                self._run.follow(self.health.recover(self.step))

    # The run's state, for a host.

    @property
    def should_stop(self) -> bool:
        return self._monitors.stop is not None

    @property
    def may_save(self) -> bool:
        return self._monitors.stop is None or self._monitors.stop.may_save

    @property
    def healthy_until(self) -> int:
        """Nothing is in doubt about the steps before this one."""
        return self.step if self.health.healthy_until is None else self.health.healthy_until

    @property
    def _last_step(self) -> int:
        return max(0, self.step - 1)

    def judge_pending_steps(self) -> None:
        """Judge the waiting steps, and rewind if they call for it, before the weights are evaluated or saved."""
        self._finish_evaluation()
        if not self.is_closed:
            self._judge()
            self._recover()

    # Evaluation.

    def start_evaluation(self, split: str, loaders: int, training_loaders: Sequence[int] = ()) -> None:
        self._run.catch_up()
        self._finish_evaluation()
        if self.health.rewinder is not None:
            self.health.rewinder.before_change()  # an average may be swapped in
        self._run.start_evaluation(split, loaders, training_loaders)

    def start_evaluation_batch(self, batch: Any, epoch: int | None, batch_idx: int | None, loader: int = 0) -> None:
        assert self._run.evaluation is not None
        self._run.begin_batch(batch, self._run.evaluation.splits[loader], epoch, batch_idx, observed=False)

    def end_evaluation_batch(self) -> None:
        self._run.capture.end()

    def end_evaluation(self, *, logged: bool = True, complete: bool = True, step: int | None = None) -> None:
        """Log it, by default at the last step that ended, if it is to be ``logged`` and all ranks' are ``complete``."""
        self._run.capture.end(failed=True)
        step = self._last_step if step is None else step
        self._run.end_evaluation(step if logged else None, complete=complete, offers_probe=not self._run.plan.is_final)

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
        with self._run.working(waits=True):
            windows = self._monitors.flush([each for each in self._monitors.active if not each.reports_before_saving])
            self._monitors.merge(windows)
            unsaved = defining("report_unsaved", self._monitors.active)
            self._run.emit(self._monitors.records(lambda monitor: monitor.report_unsaved(self._last_step), unsaved))
            self._saved_windows = state.stored_windows(self._monitors)
            if self.context.ranks.rank > 0:
                for window in windows:
                    window.reset()
        self._run.start_writing()  # a job may be killed as soon as it has saved

    def note_checkpoint(self, path: str) -> None:
        """Remember that the present weights are saved at ``path``, for alerts and the verdict to point to."""
        self.health.note_checkpoint(path, self.step)
        if self.step:
            shown = without_credentials(path) if "://" in path else os.path.abspath(path)
            self._run.emit([Saved(step=self._last_step, path=shown)])
            self._run.start_writing()

    def state_dict(self) -> dict[str, Any]:
        """Return the state, without waiting for another rank: with several, the windows as they were last merged."""
        context, run = self.context, self._run
        run.catch_up()
        saved = {
            "version": state.VERSION,
            "run_id": context.origin.run_id,
            "branch": context.origin.branch,
            "step": self.step,
            "layers": [list(layer) for layer in context.layers.usual] if run.plan.has_layers else None,
            "probe": run.stored_probe if context.probe.batch is None else context.probe.batch.stored(),
            "windows": state.stored_windows(self._monitors) if context.ranks.size == 1 else dict(self._saved_windows),
            "monitors": run.monitor_states(),
            "validation": {} if run.outputs is None else run.outputs.validation_state(),
        }
        return run.probe_file.set_apart(saved | self.health.state_dict())

    def finish(self) -> None:
        """Report what is left of each window."""
        self._run.catch_up()
        self._finish_evaluation()
        self._report(self._schedule.unreported, self._last_step)
        self._judge(run_ends=True)
        with self._run.working(waits=True):
            self._run.follow(self.health.review(self._last_step, is_last=True))
        self._recover()
        self.context.probe.clear_cache()
        self._run.report_cost(self.step, 1)

    def close(self, error: BaseException | None = None, *, stopped: bool = False, alone: bool = False) -> None:
        """Log what is left, and let go of the model. After an ``error``, or if ``alone``, no rank is waited for."""
        if self.is_closed:
            return
        run = self._run
        try:
            with run.warn_once.guard("The last records are lost"):  # a failed device must not hide the user's error
                run.catch_up()
            if error is None and not alone:
                self._finish_evaluation()
            self.is_closed = True
            run.capture.end(failed=True)
            if error is None and not alone:
                self.finish()
                with run.working(waits=True):
                    run.follow(self.health.review_deeply(self._last_step))
                run.startup.give_up()
            else:
                run.emit(self.health.judge_alone().records)
            run.emit_end(self._last_step, error, stopped=stopped or self.should_stop)
        finally:
            self.is_closed = True
            run.close()
            if (
                run.outputs is not None
                and self._info.is_kept
                and not self._info.dry_run
                and self.step > self._info.first_step
            ):
                run.outputs.print_closing()
        if self._trial is not None:
            self._trial.end(self.context, self.step - self._info.first_step, error, alone=alone)
