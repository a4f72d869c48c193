"""The engine behind every host: the course of a step, from top to bottom."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_hstats.errors import WarnOnce
from lightning_hstats.health.recovery.rewinder import Rewinder
from lightning_hstats.kernels.pairs import boundary_table
from lightning_hstats.model.capture.batch import Needs
from lightning_hstats.model.capture.capture import Capture
from lightning_hstats.model.capture.gradients import GradientNorms
from lightning_hstats.model.capture.passes import Pass
from lightning_hstats.model.discovery.nested import with_tensors
from lightning_hstats.model.discovery.options import Options
from lightning_hstats.monitors.base import Monitor, name_of
from lightning_hstats.outputs import Outputs
from lightning_hstats.recorder import probe_setup, setup, state
from lightning_hstats.recorder.evaluation import Evaluation
from lightning_hstats.recorder.loss_check import LossCheck
from lightning_hstats.recorder.meter import Meter
from lightning_hstats.recorder.monitor_group import MonitorGroup
from lightning_hstats.recorder.monitor_list import monitors_of_run
from lightning_hstats.recorder.schedule import Schedule
from lightning_hstats.recorder.startup import Startup
from lightning_hstats.recorder.step_totals import StepTotals
from lightning_hstats.records.base import End, Record, Scalars

_COST_EVERY = 50  # steps
_CHECKPOINTS = 100  # whose paths are remembered


class Engine:
    """Watches ``module`` from now until `close`. Every rank makes the same calls; `Recorder` says what they mean."""

    def __init__(self, module: nn.Module, listed: list[Monitor] | None, options: Options, host: setup.Host) -> None:
        monitors = monitors_of_run(listed)
        self._host, self._warn_once = host, WarnOnce()
        self.context = context = setup.make_context(module, monitors, options, host)
        self.step = host.first_step  #: the step in progress, from 0
        self.recovery: Rewinder | None = None
        if host.recovery is not None and host.stage == "fit":
            self.recovery = Rewinder(host.recovery, context, monitors, host.callbacks, host.saved.get("recovery", {}))
        self.monitors = MonitorGroup(monitors, context)
        state.restore_monitors(self.monitors, host.saved)
        self._saved: dict[str, Any] = {"probe": host.saved.get("probe"), "windows": dict(host.saved.get("windows", {}))}
        self._schedule = Schedule(self.monitors, every_step=host.rehearsal, is_new=self.step == 0)
        self._meter, self._loss_check = Meter(context.device, self.step), LossCheck()
        self._totals = StepTotals(context.device, context.ranks.size)
        self._gradients = GradientNorms(context.model, context.ranks.size)
        self._capture = Capture(context.model, setup.make_reader(context, options), self._take_pass, self._lose_pass)
        self._boundaries = boundary_table(self.monitors.boundary_ids, host.device or context.model.compute_device())
        split, strict = {"fit": "train", "validate": "val"}.get(host.stage, "test"), host.strict and listed is not None
        #: The phases that the run is in: None once start-up is over, and outside an evaluation.
        self._startup: Startup | None = Startup(
            self.monitors, self._capture, split, strict=strict, saved=host.saved, deliver=self._deliver
        )
        self._evaluation: Evaluation | None = None
        self._outputs = (
            Outputs(context.directory, context.origin, loggers=host.loggers) if context.ranks.rank == 0 else None
        )
        self._closed = False
        self.emit([setup.start_record(context, monitors, host)])

    @property
    def should_stop(self) -> bool:
        return self.monitors.should_stop

    @property
    def may_save(self) -> bool:
        """False once an alert has stopped the run, unless recovery has then put good weights back."""
        last = self.recovery.events[-1] if self.recovery and self.recovery.events else None
        return not self.should_stop or (last is not None and last.stop_reason is not None and last.restored)

    @property
    def _is_observing(self) -> bool:
        """Whether monitors are shown steps: from the first pass on any rank, while start-up waits for the others."""
        return self._startup is None or self._startup.has_rows

    # The course of a training step.

    def start_batch(
        self, batch: Any, epoch: int | None, batch_idx: int | None, loader: int = 0, *, ends_run: bool = False
    ) -> None:
        if self._evaluation is not None:
            self._capture.begin(batch, self._evaluation.splits[loader], epoch, batch_idx, self._needs())
            return
        self._schedule.ends_run = ends_run
        if self.recovery is not None and not self._totals.batches:
            with self._meter.running():
                self.recovery.start_step(self.step)
        # A sharded model can be probed only between steps. Others are probed at their update, if we hear of updates.
        if not self._totals.batches and (self.context.model.sharding.gathers_parameters or not self._totals.updates):
            self._before_step()
        compared = self._startup is not None or (not self._totals.batches and bool(self._schedule.due(self.step)))
        self._loss_check.begin(wanted=compared and self.context.ranks.rank == 0)
        self._capture.begin(batch, "train", epoch, batch_idx, self._needs())

    def note_gradients(self, optimizer: Optimizer, scaler: Any) -> None:
        """Measure the gradients now, for a step that clips them before `before_update`."""
        if "gradients" in self.monitors.wants:
            with self._meter.running(), self._warn_once.guard("The gradient norm could not be taken"):
                self._totals.measured[id(optimizer)] = self._gradients.squares(optimizer, scaler)

    def before_update(self, optimizer: Optimizer, scaler: Any) -> None:
        if id(optimizer) not in self._totals.measured:
            self.note_gradients(optimizer, scaler)
        if all(optimizer is not known for known in self.context.optimizers):
            self.context.optimizers.append(optimizer)
        if not self._totals.applied and not self.context.model.sharding.gathers_parameters:
            if self._startup is not None:
                self._capture.flush()
                self._advance_startup()
            self._before_step()
        with self._meter.running():
            if self.recovery is not None:
                self.recovery.before_update(optimizer, scaler)
            self._totals.add_update(optimizer, scaler)
            self.monitors.each(lambda m: m.before_update(optimizer, scaler), self.monitors.defining("before_update"))

    def end_batch(
        self, loss: Tensor | float | None = None, *, accumulating: bool = False, weighted: bool = False
    ) -> None:
        with self._meter.running():
            self._capture.end()
            if loss is not None and self._evaluation is None:
                with self._warn_once.guard("A step's loss could not be read"):
                    self._totals.add_loss(loss)
        if self._evaluation is not None:
            if self._host.stage != "fit" and self._evaluation.count_batch() == 1:
                self._advance_startup()
            return
        self._totals.batches += 1
        self.context.probe.clear_cache()
        self._advance_startup()
        if self._startup is not None:
            self._startup.count_idle_batch()
        if self._loss_check.pending:
            with self._meter.running(waits=True):
                comparable = self._totals.losses and not weighted and self.context.description.no_losses is None
                self._loss_check.compare(
                    self.step, self._totals.losses[-1] if comparable and loss is not None else None
                )
        if self._is_observing:
            self._schedule.note_batch()
        if not accumulating:
            self._end_step()

    def _end_step(self) -> None:
        step = self._totals.close(self.step)
        due = self._schedule.due(self.step) if self._is_observing else []
        self.step += 1
        if self._is_observing:
            with self._meter.running():
                if signals := self.monitors.measure_step(step, due if step.index else self.monitors.active):
                    step = replace(step, signals=signals)
                self.monitors.each(lambda monitor: monitor.end_step(step))
        if first := self._schedule.end_step(due, started=self._startup is None):
            with self._meter.running(waits=True):
                self.emit(self.monitors.records(lambda monitor: monitor.report_first(step.index), first))
        self._report(due, step.index)
        if self.recovery is not None:
            self.recovery.end_step()
            if self.recovery.wants_verdict(step.index, ends_run=self._schedule.ends_run):
                self._judge()
            self._recover()
        self.context.probe.clear_cache()

    def _report(self, monitors: list[Monitor], step: int) -> None:
        """Merge, report and reset."""
        if monitors:
            with self._meter.running(waits=True):
                self.emit(self.monitors.report(step, monitors))
                self._schedule.note_report(monitors)
                for monitor in monitors:
                    self._saved["windows"].pop(name_of(monitor), None)
            self._report_cost(_COST_EVERY)

    def _judge(self) -> None:
        """Judge the steps that are pending."""
        self._report([m for m in self._schedule.unreported() if m.reports_before_saving], max(0, self.step - 1))

    def _recover(self) -> None:
        """Rewind if the judged steps call for it. Within a step that waits, since gradients have been added up."""
        if self.recovery is not None and (not self._totals.batches or self._closed):
            with self._meter.running():
                records = self.recovery.act(self.step, detector_is_on=self.recovery.detector in self.monitors.active)
            if records:
                self.monitors.merge([])  # on a stop, all ranks agree
                self.context.probe.clear_cache()
                self.emit(records)

    def settle(self) -> None:
        """Judge the pending steps and rewind if they call for it, before the weights are evaluated or saved."""
        if not self._closed:
            self._judge()
            self._recover()

    def _before_step(self) -> None:
        if self._startup is None and (monitors := self._schedule.to_prepare(self.step)):
            with self._probing():
                self.monitors.each_with_probe(lambda monitor: monitor.before_step(self.step), monitors)

    # Passes, and start-up.

    def _needs(self) -> Needs:
        training, monitors = self._evaluation is None, self.monitors
        taking_part = self._taking_part() if training or self._host.inspects else []
        measuring = monitors.defining("measure_block", taking_part)
        wanted = measuring or any("norms" in monitor.wants for monitor in taking_part)
        return Needs(
            measure=partial(monitors.measure_block, monitors=measuring) if wanted else None,
            boundaries=self._boundaries,
            losses="losses" in monitors.wants,
            may_run_head=self._capture.reader.options.probe is not False and not self.context.description.no_losses,
        )

    def _taking_part(self) -> list[Monitor]:
        """Return the monitors that are shown the passes' states."""
        if self._host.stage == "fit":
            return self.monitors.active
        return [monitor for monitor in self.monitors.active if self._host.inspects and not monitor.needs_training]

    def _take_pass(self, seen: Pass) -> None:
        if seen.split == "train":
            self._loss_check.add(seen)
        starting = self._startup is not None and (seen.split == "train" or self._host.stage != "fit")
        (self._startup.add if self._startup and starting else self._deliver)(seen)

    def _deliver(self, seen: Pass) -> None:
        if self.context.model.sharding.repeats_tokens:
            return
        seen = replace(seen, rows=self.context.layers.rows(seen.order))
        if seen.tokens.ids.device != self.context.device:  # as on MPS, whose windows are on the host
            seen = with_tensors(seen, lambda _, tensor: tensor.to(self.context.device))
        if seen.split != "train":
            self.monitors.each(lambda monitor: monitor.observe_evaluation(seen))
        if seen.split == "train" or self._host.inspects:
            self.monitors.each(lambda monitor: monitor.observe(seen), self._taking_part())

    def _lose_pass(self, error: Exception) -> None:
        starting = self._startup is not None and (self._evaluation is None or self._host.stage != "fit")
        if self._startup is not None and starting and self._capture.first_pass(self._startup.split) is None:
            self._startup.errors.append(error)
        else:
            self._warn_once("A forward pass was not counted, nor will others like it be", error)

    def _advance_startup(self) -> None:
        if self._startup is not None:
            with self._probing():
                if self._startup.advance(self._saved["probe"], list(self._taking_part())):
                    self._startup = None

    @contextmanager
    def _probing(self) -> Iterator[None]:
        with self._meter.running(waits=True), self._capture.paused():
            try:
                yield
            finally:
                self.context.probe.clear_cache()

    # Evaluation.

    def start_evaluation(self, split: str, loaders: int) -> None:
        if self.recovery is not None:
            self.recovery.before_change()  # an average may be swapped in
        self._evaluation = Evaluation(self.monitors, split, loaders)
        if self._startup is not None and self._host.stage != "fit":
            self._startup.split = split

    def abandon_batch(self) -> None:
        """Stop listening to a batch that has raised."""
        self._capture.end(failed=True)

    def end_evaluation(self, step: int | None, *, complete: bool = True) -> None:
        """``step`` is None for a run that is not logged. Nor is one that is not ``complete`` on every rank."""
        assert self._evaluation is not None
        evaluation, first = self._evaluation, self._capture.first_pass(self._evaluation.splits[0])
        self.abandon_batch()
        if self._host.stage != "fit":
            for _ in range(1 if evaluation.batches else 2):  # a rank without a batch has missed one round
                self._advance_startup()
        self._evaluation = None
        if first and self._saved["probe"] is None and evaluation.splits[0] != "test" and self._awaits_training:
            with self._warn_once.guard("No probe could be made from validation data, so a training batch will serve"):
                self._saved["probe"] = probe_setup.from_evaluation(first)
        if step is not None:
            if self._capture.reader.masked:
                self.context.description = replace(self.context.description, causal=False)
            with self._probing():
                self.emit(evaluation.report(step, complete=complete))
            if self._startup is None and self._host.inspects:
                self._report(self._taking_part(), step)

    @property
    def _awaits_training(self) -> bool:
        return self._startup is not None or self._host.stage != "fit"

    # Saving, and the end.

    def finish(self) -> None:
        """Report what is left of each window."""
        self._report(self._schedule.unreported(), max(0, self.step - 1))
        self._recover()
        self.context.probe.clear_cache()
        self._report_cost(1)

    def before_checkpoint(self) -> None:
        """Judge what is pending, and gather the unfinished windows on rank 0."""
        if self._closed:
            return
        self.settle()
        with self._meter.running(waits=True):
            windows = self.monitors.merge_windows([m for m in self.monitors.active if not m.reports_before_saving])
            self._saved["windows"] = state.stored_windows(self.monitors)
            for window in windows if self.context.ranks.rank else ():
                window.reset()

    def note_checkpoint(self, path: str) -> None:
        """Remember that the present weights are saved at ``path``, for alerts to point to."""
        known = self.context.checkpoints
        known[:] = [*(entry for entry in known if entry[1] != path), (self.step - 1, path)][-_CHECKPOINTS:]

    def saved(self) -> dict[str, Any]:
        """Return the state, without waiting for another rank: with several, the windows as they were last merged."""
        context, monitors = self.context, self.monitors
        own_probe = (
            context.probe.batch if self._capture.reader.options.probe is None and not self._awaits_training else None
        )
        return {
            "version": state.VERSION,
            "run_id": context.origin.run_id,
            "branch": context.origin.branch,
            "step": self.step,
            "layers": [list(layer) for layer in context.layers.usual] if self._is_observing else None,
            "probe": own_probe.stored() if own_probe else self._saved["probe"],
            "checkpoints": [list(entry) for entry in context.checkpoints],
            "windows": state.stored_windows(monitors) if context.ranks.size == 1 else dict(self._saved["windows"]),
            "monitors": dict(monitors.each(lambda monitor: (name_of(monitor), monitor.state_dict()))),
            **({"recovery": self.recovery.state_dict()} if self.recovery else {}),
        }

    def close(self, error: BaseException | None = None, *, stopped: bool = False) -> None:
        """Log what is left, and let go of the model. After an ``error``, no other rank is waited for."""
        if self._closed:
            return
        self._closed, last = True, max(0, self.step - 1)
        try:
            self.abandon_batch()
            if error is not None:
                found = self.monitors.each(lambda monitor: list(monitor.report_alone(last)))
                self.emit([record for records in found for record in records])
            else:
                self.finish()
                if self._startup is not None:
                    self._startup.give_up()
            kind = None if error is None else type(error).__name__
            status = "failed" if error is not None else "stopped" if stopped or self.should_stop else "finished"
            self.emit([End(step=last, status=status, error=kind, time=time.time())])
        finally:
            self._capture.close()
            self.monitors.close()
            if self.recovery is not None:
                self.recovery.close()
            if self._outputs is not None:
                self._outputs.close()
                if self._host.stage == "fit" and not self._host.rehearsal and self.step > self._host.first_step:
                    self.context.say(self._outputs.closing_lines())

    def _report_cost(self, least_steps: int) -> None:
        if self._outputs is not None and self._meter.steps_since(self.step) >= least_steps:
            share = self._meter.share(self.step, self._capture.seconds + self._outputs.busy_seconds)
            self.emit([Scalars(step=self.step - 1, values={"hstats_cost/share": share})])

    def emit(self, records: Sequence[Record]) -> None:
        if self._outputs is not None and records:
            self._outputs.emit(records)
