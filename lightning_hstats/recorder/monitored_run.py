"""What training and inspection share: the monitors, the capture that feeds them, and the outputs that they feed."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_hstats.errors import WarnOnce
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
from lightning_hstats.recorder.monitor_group import MonitorGroup
from lightning_hstats.recorder.run_info import RunInfo
from lightning_hstats.recorder.settings import Settings
from lightning_hstats.recorder.startup import Startup, keeping_out_of_memory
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
        state.restore_monitors(self.monitors, info.saved)
        self.meter = CostMeter(context.device, info.first_step)
        self.capture = Capture(context.model, _make_reader(context, settings.options), self._take_pass, self._lose_pass)
        has_rows = bool(info.saved.get("layers"))
        self.startup = Startup(self.monitors, self.capture, required, info.held_out, has_rows=has_rows)
        self.evaluation: Evaluation | None = None
        self.stored_probe: dict[str, Any] | None = info.saved.get("probe")  #: from a checkpoint or validation data
        self.passes: list[Pass] = []  #: those of the latest batch that was for the observers
        self._observers, self._is_observed = observers, False
        self._held: list[Pass] = []  # until start-up has said what their layers and losses are
        self._boundaries = boundary_table(context.boundary_ids, info.device or context.model.compute_device())
        self.outputs: Outputs | None = None
        if context.ranks.rank == 0:
            self.outputs = Outputs(context.directory, context.origin, loggers=info.loggers)
            self.emit([_start_record(context, monitors, info, self.outputs)])

    @property
    def observers(self) -> list[Monitor]:
        return [monitor for monitor in self._observers if monitor in self.monitors.active]

    # Passes.

    def begin_batch(
        self,
        batch: Any,
        split: str,
        epoch: int | None,
        batch_idx: int | None,
        *,
        observed: bool,
        step: int | None = None,
        example: bool = False,
    ) -> None:
        """Listen to a batch.

        Args:
            observed: Whether its passes describe the model, and are shown to the observers.
            step: Of a training batch.
            example: Whether to keep an `Example` of it.
        """
        self._is_observed, self.passes = observed, []
        observers = self.observers if observed else []
        measuring = self.monitors.defining("measure_block", observers)
        wants_states = bool(measuring) or any("norms" in monitor.wants for monitor in observers)
        needs = Needs(
            measure=partial(self.monitors.measure_block, monitors=measuring) if wants_states else None,
            boundaries=self._boundaries,
            losses="losses" in self.monitors.wants,
            may_run_head=self._may_run_head(step),
            example=example,
        )
        self.capture.begin(batch, split, epoch, batch_idx, needs)

    def _may_run_head(self, step: int | None) -> bool:
        """It is the same on all ranks, since a sharded head waits for them."""
        if self.capture.reader.options.probe is False or self.context.description.no_losses:
            return False
        if step is None or not self.startup.is_done:
            return True
        periods = [monitor.run_head_every_n_steps for monitor in self.monitors.active if "losses" in monitor.wants]
        return any((step + 1) % period == 0 for period in periods)

    def _take_pass(self, seen: Pass) -> None:
        if self._is_observed:
            self.passes.append(seen)
        if self._is_observed and not self.startup.is_done:
            self._held.append(seen)
        else:
            self._deliver(seen)

    def _deliver(self, seen: Pass) -> None:
        context = self.context
        if context.model.sharding.repeats_tokens:
            return
        seen = replace(seen, rows=context.layers.rows(seen.order))
        if seen.tokens.ids.device != context.device:  # as on MPS, whose windows are on the host
            seen = with_tensors(seen, lambda _, tensor: tensor.to(context.device))
        if self.evaluation is not None:
            self.evaluation.observe(seen)
        if self._is_observed:
            self.monitors.each(lambda monitor: monitor.observe(seen), self.observers)

    def _lose_pass(self, error: Exception) -> None:
        if self._is_observed and self.startup.awaits_first_pass:
            self.startup.errors.append(error)
        else:
            self.warn_once("A forward pass was not counted, nor will others like it be", error)

    # Start-up, and the probe.

    def advance_startup(self) -> None:
        """Finish start-up if every rank has seen a pass. Every rank must call it."""
        if self.startup.is_done:
            return
        with self.probing(), keeping_out_of_memory():
            all_have_passes = self.startup.agree_on_rows()
            if all_have_passes:
                self.startup.describe(self.stored_probe, self.observers)
            held, self._held = self._held, []
            if not self.startup.trusts_first_losses:
                held = [replace(seen, losses=None, log_z=None) for seen in held]
            for seen in held if self.startup.has_rows else ():
                self._deliver(seen)
            if all_have_passes:
                self.startup.finish(self.observers)

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Enclose work that may run the probe: its passes are not counted."""
        with self.meter.running(waits=True), self.capture.paused():
            try:
                yield
            finally:
                self.context.probe.clear_cache()

    # Evaluation.

    def start_evaluation(self, split: str, loaders: int) -> Evaluation:
        self.evaluation = Evaluation(self.monitors, split, loaders)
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
            with self.warn_once.guard("No probe could be made from validation data, so a training batch will serve"):
                self.stored_probe = probe_setup.from_evaluation(first)
        if step is None:
            return
        if self.capture.reader.masked:
            self.context.description = replace(self.context.description, causal=False)
        with self.probing():
            self.emit(evaluation.report(step, complete=complete))

    # Outputs, and the end.

    def emit(self, records: Sequence[Record]) -> None:
        if self.outputs is not None and records:
            self.outputs.emit(records)

    def report_cost(self, steps_done: int, least_steps: int) -> None:
        """Log our share of the wall time, if ``least_steps`` have passed since it was last logged."""
        if self.outputs is not None and self.meter.steps_since(steps_done) >= least_steps:
            share = self.meter.share(steps_done, self.capture.seconds + self.outputs.busy_seconds)
            self.emit([Scalars(step=steps_done - 1, values={"hstats_cost/share": share})])

    def emit_end(self, step: int, error: BaseException | None, *, stopped: bool) -> None:
        if error is not None:
            self.emit([End(step=step, status="failed", error=type(error).__name__, time=time.time())])
        else:
            self.emit([End(step=step, status="stopped" if stopped else "finished", time=time.time())])

    def close(self) -> None:
        """Let go of the model, and write what is left."""
        self.passes = []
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
