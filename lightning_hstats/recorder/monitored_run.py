"""What training and inspection share: the monitors, the capture that feeds them, and the outputs that they feed."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_hstats.errors import WarnOnce, warn
from lightning_hstats.kernels.pairs import boundary_table
from lightning_hstats.model.capture.batch import Needs
from lightning_hstats.model.capture.capture import Capture
from lightning_hstats.model.capture.passes import Pass
from lightning_hstats.model.discovery.batches import BatchReader
from lightning_hstats.model.discovery.module_kinds import parameter_count
from lightning_hstats.model.discovery.nested import with_tensors
from lightning_hstats.model.discovery.options import Options
from lightning_hstats.model.discovery.tree import unwrapped
from lightning_hstats.monitors.base import Context, Monitor, name_of
from lightning_hstats.outputs import Outputs
from lightning_hstats.recorder import probe_setup, state
from lightning_hstats.recorder.cost_meter import CostMeter
from lightning_hstats.recorder.evaluation import Evaluation
from lightning_hstats.recorder.health import Decision, Health
from lightning_hstats.recorder.loss_check import LossCheck
from lightning_hstats.recorder.monitor_group import MonitorGroup
from lightning_hstats.recorder.plan import Plan
from lightning_hstats.recorder.postponed import Postponed
from lightning_hstats.recorder.probe_file import ProbeFile
from lightning_hstats.recorder.run_info import RunInfo
from lightning_hstats.recorder.settings import Settings
from lightning_hstats.recorder.startup import Startup, keeping_out_of_memory
from lightning_hstats.recorder.summary import print_summary
from lightning_hstats.records.base import End, Record, Scalars, Start


class MonitoredRun:
    """Hooks on the model from now until `close`. A driver, `Engine` or `Inspector`, says when things happen.

    Args:
        observers: The monitors whose `observe` is shown the driver's own batches.
        required: The monitors that raise `SetupError` if they cannot run. The others are switched off.
    """

    def __init__(
        self,
        context: Context,
        monitors: list[Monitor],
        settings: Settings,
        info: RunInfo,
        *,
        observers: Sequence[Monitor],
        required: Sequence[Monitor],
    ) -> None:
        self.context, self.warn_once = context, WarnOnce()
        self.monitors = MonitorGroup(monitors, context)
        self.health = Health(self.monitors, observers, settings.recovery, info)
        self._own_loop = info.own_loop
        self.probe_file = ProbeFile(context, info, settings.options)
        state.restore_monitors(self.monitors, self.probe_file.saved)
        self.health.load_monitor_states(self.probe_file.saved["monitors"])
        self.meter = CostMeter(info.first_step)
        reader = _make_reader(context, settings.options)
        self.capture = Capture(context.model, reader, self._take_pass, self._before_backward, self._lose_pass)
        self.startup = Startup(self.monitors, self.capture, info.held_out)
        head_is_given = settings.options.head is not None or settings.options.readout_fn is not None
        self.loss_check = LossCheck(context, head_is_given=head_is_given)
        self.plan = Plan(
            description=context.description,
            probe=context.probe,
            active=tuple(monitors),
            observers=tuple(observers),
            extra_passes=settings.options.probe is not False,
            has_layers=bool(info.saved.get("layers")),
        )
        self.postponed = Postponed(context.device)
        self._held: list[Pass] = []  # until the postponed work has run
        self.evaluation: Evaluation | None = None
        #: From an earlier start, or from validation data.
        self.stored_probe: dict[str, Any] | None = self.probe_file.saved.get("probe")
        self._required, self._is_observed = required, False
        self._step: int | None = None  # of the batch in progress, if it is one of training
        self.passes: list[Pass] = []  #: of the batch in progress, if it is for the observers
        self._boundaries = boundary_table(context.boundary_ids, info.device or context.model.compute_device())
        self.outputs: Outputs | None = None
        if context.ranks.rank == 0:
            self.outputs = Outputs(
                context.directory,
                context.origin,
                loggers=info.loggers,
                share_text=settings.share_text,
                validation=info.saved.get("validation"),
            )
            self.emit([_start_record(context, monitors, info, self.outputs)])

    def _adopt(self, plan: Plan) -> None:
        """Follow another plan from now on, without the monitors that are off. Nothing else changes the context's."""
        active = tuple(self.monitors.active)
        self.plan = replace(plan, active=active, observers=tuple(each for each in plan.observers if each in active))
        self.context.description, self.context.probe = plan.description, plan.probe

    def working(self, *, waits: bool = False) -> AbstractContextManager[None]:
        """As `Capture.paused`. Work that ``waits`` for the device is not charged for what is queued there."""
        if waits and self.context.device.type != "cpu":
            torch.accelerator.current_stream(self.context.device).synchronize()
        return self.capture.paused()

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Like `working`, where the weights may change before the probe is next used."""
        with self.working(waits=self.context.probe.usable):
            try:
                yield
            finally:
                self.context.probe.clear_cache()

    def postpone(self) -> None:
        """At the end of a step, leave the work in `postponed` to `catch_up`."""
        self.capture.reader.late.close_groups()  # its stream will not wait for the next step's tensors
        self.postponed.release()

    def catch_up(self) -> None:
        """Do the work that was postponed, and then show the monitors the passes that have waited for it."""
        if self.postponed.is_waiting:
            self.postponed.run()
            held, self._held = self._held, []
            with self.working():
                for seen in held:
                    with self.warn_once.guard("A forward pass was skipped"):
                        self._deliver(seen)

    # Passes.

    def begin_batch(
        self,
        batch: Any,
        split: str,
        epoch: int | None,
        batch_idx: int | None,
        *,
        observed: bool = True,
        step: int | None = None,
        example: bool = False,
    ) -> None:
        """Listen to a batch.

        Args:
            observed: Whether its passes describe the model, and are shown to the observers.
            step: Of a training batch.
            example: Whether to keep an `Example` of it.
        """
        if len(self.plan.active) != len(self.monitors.active):
            self._adopt(self.plan)
        plan, self._is_observed, self._step, self.passes = self.plan, observed, step, []
        measure = partial(self.monitors.measure_block, monitors=plan.measuring_blocks)
        needs = Needs(
            norms=observed and plan.reads_states,
            measure=measure if observed and plan.measuring_blocks else None,
            boundaries=self._boundaries,
            losses=plan.reads_losses,
            may_run_head=plan.may_run_head(step),
            example=example,
        )
        self.capture.begin(batch, split, epoch, batch_idx, needs)

    def end_batch(self, loss: Tensor | None, *, weighted: bool, compares: bool) -> None:
        """End a training batch. If it ``compares`` our losses with its own ``loss``, that is added to `postponed`."""
        was_started, was_final = self.capture.is_in_batch, self.plan.is_final
        self.stop_listening(loss)
        self.context.probe.clear_cache()
        self.advance_startup()
        compare = partial(self.compare_losses, self.passes, None if weighted else loss)
        if not self.plan.is_final:
            if was_started:
                self.startup.count_idle_batch()
        elif not was_final:
            compare()
        elif compares:
            self.postponed.add(compare)

    def stop_listening(self, loss: Tensor | None) -> None:
        if (example := self.capture.end()) is not None:
            example.step_loss = loss
            self.health.add_example(example)

    def compare_losses(self, passes: list[Pass], loss: Tensor | None) -> None:
        """Every rank must call it."""
        with self.working(waits=True):
            problem = self.loss_check.compare(passes, loss, self.capture.first_pass(self.startup.split))
        if problem is not None:
            self._adopt(self.plan.without_readout(problem))
            if self.context.ranks.rank == 0:
                warn(f"No loss curve and no JSD are logged: {problem} Training continues.")

    def _take_pass(self, seen: Pass) -> None:
        if self._is_observed:
            self.passes.append(seen)
        if self.postponed.is_waiting:
            self._held.append(seen)
        elif self._is_observed and not self.plan.is_final:
            self.startup.held.append(seen)
        elif not self.plan.is_final and (first := self.capture.first_pass(seen.split)) and first.losses.is_unproven:
            self._deliver(seen.changed(losses=None, log_z=None))
        else:
            self._deliver(seen)

    def _deliver(self, seen: Pass) -> None:
        context = self.context
        if context.model.sharding.repeats_tokens:
            return
        seen = seen.changed(rows=context.layers.rows(seen.order), step=self._step)
        if context.description.divided_by:
            seen = seen.as_partial(context.model.stage)
        if seen.tokens.ids.device != context.device:  # as on MPS, whose windows are on the host
            seen = with_tensors(seen, lambda _, tensor: tensor.to(context.device))
        if self.evaluation is not None and seen.split in self.evaluation.splits:
            self.evaluation.observe(seen)
            if seen.split not in self.evaluation.held_out and not self._is_observed:
                return
        if self._is_observed:
            self.monitors.each(lambda monitor: monitor.observe(seen), self.plan.observing_passes)
        self.health.observe(seen, is_of_step=self._is_observed)

    def _before_backward(self) -> None:
        self.health.before_backward()
        self.start_writing()  # a backward pass lets go of the interpreter's lock

    def _lose_pass(self, error: Exception) -> None:
        if self._is_observed and self.startup.awaits_first_pass:
            self.startup.errors.append(error)
        else:
            self.warn_once("A forward pass was not counted, and similar passes will be skipped too", error)

    # Start-up.

    def advance_startup(self) -> None:
        """Finish start-up if every rank has seen a pass. Every rank must call it."""
        if self.plan.is_final:
            return
        self.capture.flush()
        with self.probing(), keeping_out_of_memory():
            plan, held = self.startup.advance(self.plan, self.stored_probe)
            if self.probe_file.is_another(plan.probe):
                plan = replace(plan, description=replace(plan.description, has_new_probe=True))
            self._adopt(plan)
            for seen in held:
                self._deliver(seen)
            if plan.is_final:
                self._finish_startup()

    def _finish_startup(self) -> None:
        self.monitors.check(self.plan.observers, required=self._required)
        self._adopt(self.plan)
        self.health.start()
        if self.capture.reader.shifts_input:  # they were scored on the next tokens
            self.passes = []
        if self.context.ranks.rank == 0:
            print_summary(self.context, self.capture, self.startup.split, self.plan, own_loop=self._own_loop)

    # Evaluation.

    def start_evaluation(self, split: str, loaders: int, training_loaders: Sequence[int]) -> Evaluation:
        self.evaluation = Evaluation(self.monitors, split, loaders, training_loaders)
        return self.evaluation

    def end_evaluation(self, step: int | None, *, complete: bool, offers_probe: bool) -> None:
        """Log an evaluation at ``step``, unless that is None or it is not ``complete`` on every rank.

        Args:
            offers_probe: Whether training is still to come, so that validation data may become its probe.
        """
        assert self.evaluation is not None
        evaluation, self.evaluation = self.evaluation, None
        first = self.capture.first_pass(evaluation.splits[0])
        if offers_probe and first and self.stored_probe is None and evaluation.splits[0] != "test":
            with self.warn_once.guard(
                "No probe could be made from validation data, so a training batch is used instead"
            ):
                self.stored_probe = probe_setup.from_evaluation(first)
        if step is None:
            return
        if self.capture.reader.masked:
            self._adopt(replace(self.plan, description=replace(self.plan.description, causal=False)))
        with self.probing():
            self.emit(evaluation.report(step, complete=complete))

    # Outputs, and the end.

    def emit(self, records: Sequence[Record]) -> None:
        if self.outputs is not None and records:
            self.outputs.emit(records)

    def start_writing(self) -> None:
        if self.outputs is not None:
            self.outputs.start_writing()

    def follow(self, decision: Decision) -> None:
        """Do what the run's health calls for."""
        self.emit(decision.records)
        if decision.stop is not None:
            self.monitors.stop_for(decision.stop)
        if decision.has_rewound:
            self.context.probe.clear_cache()

    def monitor_states(self) -> dict[str, Any]:
        """Return the observers' states by name."""
        own = self.monitors.each(lambda monitor: (name_of(monitor), monitor.state_dict()), self.plan.observers)
        of_health = self.health.monitor_states()
        return {name: saved | of_health[name] if name in of_health else saved for name, saved in own}

    def report_cost(self, steps_done: int, least_steps: int) -> None:
        """Log our share of the wall time, if ``least_steps`` have passed since it was last logged."""
        if self.outputs is not None and self.meter.steps_since(steps_done) >= least_steps:
            share = self.meter.share(steps_done, self.capture.stopwatch.seconds + self.outputs.busy_seconds)
            self.emit([Scalars(step=steps_done - 1, values={"hstats_cost/share": share})])

    def emit_end(self, step: int, error: BaseException | None, *, stopped: bool) -> None:
        if error is not None:
            self.emit([End(step=step, status="failed", error=type(error).__name__, time=time.time())])
        else:
            self.emit([End(step=step, status="stopped" if stopped else "finished", time=time.time())])

    def close(self) -> None:
        """Let go of the model, and write what is left."""
        self.passes = []
        self.health.close()
        self.context.weights.close()
        self.capture.close()
        self.monitors.close()
        self.context.teller.close()
        if self.outputs is not None:
            self.outputs.close()


def _make_reader(context: Context, options: Options) -> BatchReader:
    parts, vocabulary = context.model, context.vocabulary
    embedding = unwrapped(parts.modules[parts.embedding]) if parts.embedding else None
    pad_ids = (options.pad_id, vocabulary.special("pad"), getattr(embedding, "padding_idx", None))
    pad_id = next((each for each in pad_ids if each is not None), None)
    return BatchReader(options, context.kernels, pad_id, vocabulary.special("eos"))


def _start_record(context: Context, monitors: Sequence[Monitor], info: RunInfo, outputs: Outputs) -> Start:
    return Start(
        step=info.first_step,
        parent=info.saved.get("branch"),
        time=time.time(),
        stage=info.stage,
        blocks=context.blocks,
        parameters=parameter_count(context.model.root),
        ranks=context.ranks.size,
        monitors=tuple(map(name_of, monitors)),
        label=outputs.run_name(),
        hyperparameters=outputs.hyperparameters(info.hyperparameters),
    )
