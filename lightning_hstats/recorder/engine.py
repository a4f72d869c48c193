"""The engine behind `HStats` and `Recorder`."""

import os
import time
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_hstats.distributed import Ranks
from lightning_hstats.errors import SetupError, warn
from lightning_hstats.metrics.mergeable import Mergeable
from lightning_hstats.model.capture import Capture
from lightning_hstats.model.gradients import grad_square
from lightning_hstats.model.nested import with_tensors
from lightning_hstats.model.options import Options
from lightning_hstats.model.parts import find_parts
from lightning_hstats.model.probe import Probe, ProbeLost
from lightning_hstats.model.probe_batch import from_example
from lightning_hstats.model.reader import Reader
from lightning_hstats.model.seen import Pass
from lightning_hstats.model.sharding import Sharding
from lightning_hstats.model.tree import past_data_parallel, unwrapped
from lightning_hstats.model.vocabulary import Vocabulary, tokenizer_of
from lightning_hstats.monitors.base import Context, Monitor
from lightning_hstats.outputs import Outputs
from lightning_hstats.outputs.console import say
from lightning_hstats.recorder import startup, state
from lightning_hstats.recorder.loss_check import LossCheck
from lightning_hstats.recorder.meter import Meter
from lightning_hstats.recorder.roster import Roster, name_of
from lightning_hstats.recorder.tally import Tally
from lightning_hstats.records.base import Origin, Record, Scalars, Start

_COST_EVERY = 50  # steps
_MOST_IDLE = 10  # batches at the start


@dataclass(frozen=True, kw_only=True)
class Host:
    """What a Trainer knows beyond a plain loop."""

    stage: str = "fit"
    step: int | None = None
    device: torch.device | None = None
    optimised: Collection[int] = ()
    rehearsal: bool = False  # everything is due on every step


class Engine:
    """Watches ``module`` from now until `close`. Every rank makes the same calls; `Recorder` says what they mean."""

    def __init__(
        self,
        module: nn.Module,
        monitors: list[Monitor] | None,
        settings: Options,
        host: Host,
        *,
        log_dir: str | os.PathLike[str],
        name: str,
        loggers: Sequence[Any],
        earlier: dict[str, Any],
    ) -> None:
        self._host = host
        root = past_data_parallel(module)
        parts = find_parts(root, settings, host.optimised)
        device = host.device or next(parts.modules[parts.blocks[0]].parameters(), torch.empty(0)).device
        ranks = Ranks(device)
        identity = (earlier.get("run_id", uuid.uuid4().hex[:12]), uuid.uuid4().hex[:8], os.fspath(log_dir))
        run_id, branch, directory = ranks.elect(identity) or identity
        vocabulary = Vocabulary(tokenizer_of(settings.tokenizer, unwrapped(root)), parts.words)
        self.context = context = Context(
            origin=Origin(run_id=run_id, branch=branch, name=name),
            blocks=parts.blocks,
            device=torch.device("cpu") if device.type == "mps" else device,  # MPS has no float64
            ranks=ranks,
            vocabulary=vocabulary,
            probe=Probe(root, self._probe_lost),
            directory=directory,
            say=say,
            checkpoints=[(step, path) for step, path in earlier.get("checkpoints", [])],
        )
        self._roster = Roster(monitors, context)
        state.restore_monitors(self._roster, earlier)
        self.step: int = earlier.get("step", 0) if host.step is None else host.step  #: the step in progress, from 0

        self._meter = Meter(device)
        self._checked = self._prepared = self._in_step = self._closed = False
        self._error: Exception | None = None
        self._warned = False
        self._idle_batches = 0
        self._loss_check = LossCheck()
        self._stored_probe: dict[str, Any] | None = earlier.get("probe")
        self._merged_windows: dict[str, Any] = earlier.get("windows", {})
        self._unreported: set[Monitor] = set()
        self._cost_step = self.step
        self._tally = Tally(context.device)
        self._evaluation: tuple[Sequence[str], list[Mergeable]] | None = None
        self._batch: Any = None

        pad_ids = [settings.pad_id, vocabulary.special("pad")]
        pad_ids.append(
            getattr(unwrapped(parts.modules[parts.embedding]), "padding_idx", None) if parts.embedding else None
        )
        reader = Reader(settings, next((pad_id for pad_id in pad_ids if pad_id is not None), None))
        fitting = self._roster.active if host.stage == "fit" else []
        boundaries = [token for monitor in fitting for token in monitor.boundaries()]
        self._capture = Capture(parts, reader, Sharding(root), self._deliver, self._pass_lost)
        self._capture.wants = self._roster.wants
        self._capture.end_segments_at(boundaries, device)
        self._outputs = None
        if ranks.rank == 0:
            self._outputs = Outputs(directory, context.origin, loggers=loggers)
        start = Start(
            step=self.step,
            parent=earlier.get("branch"),
            time=time.time(),
            stage=host.stage,
            blocks=parts.blocks,
            parameters=sum(parameter.numel() for parameter in root.parameters()),
            ranks=ranks.size,
            monitors=tuple(map(name_of, self._roster.active)),
        )
        self._emit([start])

    def start_batch(self, batch: Any, epoch: int | None, batch_idx: int | None, loader: int = 0) -> None:
        if self._evaluation is not None:
            split = self._evaluation[0][loader]
            if "losses" in self._roster.wants or split not in self._capture.examples:
                self._capture.begin(batch, split, epoch, batch_idx)
            return
        first, self._in_step = not self._in_step, True
        if first and self._prepared:
            self._before_step()
        self._batch = batch
        compared = not self._checked or (first and bool(self._due()))
        self._loss_check.begin(wanted=compared and self.context.ranks.rank == 0)
        self._capture.begin(batch, "train", epoch, batch_idx)

    def before_update(self, optimizer: Optimizer, scaler: Any) -> None:
        if id(optimizer) not in self._tally.measured:
            self.note_gradients(optimizer, scaler)
        self._tally.add_update(optimizer, scaler)
        # Only now is it known how to call the model. A sharded one may be probed between steps alone.
        if not self._prepared and self._due() and not self._capture.sharding.gathers_parameters:
            self._capture.flush()
            if "train" not in self._capture.examples and self._error is None:
                return
            listening, self._capture.taps.listening = self._capture.taps.listening, False
            self._prepare()
            self._before_step()
            self._capture.taps.listening = listening

    def end_batch(self, loss: Tensor | float | None = None, *, accumulating: bool = False) -> None:
        with self._meter.running():
            try:
                self._capture.end()
            except Exception as error:
                self._pass_lost(error)
            if self._evaluation is not None:
                if self._error is not None and self._host.stage != "fit" and not self._capture.examples:
                    raise SetupError(str(self._error)) from self._error
                return
            if loss is not None:
                self._tally.add_loss(loss)
            self.context.probe.forget()
        if not self._checked:
            idle = loss is None and self._error is None and "train" not in self._capture.examples
            if idle and self._idle_batches < _MOST_IDLE:  # the step skipped its batch, so there is nothing to go by yet
                self._idle_batches += 1
                self.step += not accumulating
                return
            self._check()
        if self._loss_check.pending:
            with self._meter.running(waits=True):
                comparable = loss is not None and not self.context.no_losses
                self._loss_check.compare(self.step, self._tally.losses[-1] if comparable else None)
        self._batch, self._unreported = None, set(self._roster.active)
        if not accumulating:
            self._end_step()

    def close(self, *, crashed: bool = False) -> None:
        """Log what is left of each window, and let go of the model. After a crash, no other rank is waited for."""
        if self._closed:
            return
        self._closed = True
        try:
            self._capture.taps.listening = False
            if crashed:
                self._emit(self._roster.records(lambda m: m.report_alone(max(0, self.step - 1)), self._roster.active))
            else:
                self.finish()
        finally:
            self._capture.taps.remove()
            self._capture.examples.clear()
            self._roster.close()
            if self._outputs is not None:
                self._outputs.close()

    def _due(self) -> list[Monitor]:
        return [m for m in self._roster.active if self._host.rehearsal or (self.step + 1) % m.every_n_steps == 0]

    def _deliver(self, seen: Pass) -> None:
        if seen.split == "train":
            self._loss_check.add(seen)
        if not self._capture.sharding.repeats_tokens:
            if seen.tokens.ids.device.type == "mps":
                seen = with_tensors(seen, lambda _, tensor: tensor.cpu())
            self._roster.each(lambda m: m.observe(seen) if seen.split == "train" else m.observe_evaluation(seen))

    def note_gradients(self, optimizer: Optimizer, scaler: Any) -> None:
        if "gradients" in self._roster.wants:
            with self._meter.running():
                try:
                    square = grad_square(optimizer, scaler, self._capture.sharding, self.context.ranks.size)
                    self._tally.measured[id(optimizer)] = square
                except Exception as error:
                    self._warn_once(f"The gradient norm could not be taken: {error!r:.300}. Training goes on.")

    def _pass_lost(self, error: Exception) -> None:
        if self._checked or self._evaluation is not None:
            self._warn_once(f"A forward pass was not counted, nor will others like it be: {error!r:.400}")
        if not self._checked and (self._evaluation is None or self._host.stage != "fit"):
            self._error = self._error or error

    def _warn_once(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warn(message)

    def _probe_lost(self, error: Exception) -> None:
        warn(f"A probe pass failed with {error!r:.300}. Step jumps and snapshots are off; training goes on.")

    def _prepare(self) -> None:
        self._prepared = True
        startup.agree_readable(self.context, self._capture, self._error, self._batch)
        # A loss that is read off the head is checked against the model, as the probe's readout is.
        read_out = self.context.ranks.elect(self._capture.loss_source.get(True) == "readout" or None)
        if "probe" in self._roster.wants or read_out:
            startup.prepare_probe(self.context, self._capture, self._stored_probe)

    def _check(self) -> None:
        context, capture = self.context, self._capture
        with self._meter.running(waits=True):
            if not self._prepared:
                self._prepare()
            self._checked = True
            capture.reader.masked |= not context.probe.causal and capture.findings["train"].from_own_ids
            context.causal = context.probe.causal and not capture.reader.masked
            context.no_losses = startup.why_no_losses(context, capture) if "losses" in self._roster.wants else None
            self._roster.check()
            context.probe.rehearsing = False
            context.probe.forget()
            capture.wants = self._roster.wants
            if context.ranks.rank == 0:
                names = [name_of(monitor) for monitor in self._roster.active]
                say(startup.summary(context, capture, names, "JumpNorms" in names and capture.boundaries is None))

    def _before_step(self) -> None:
        due = [monitor for monitor in self._due() if type(monitor).before_step is not Monitor.before_step]
        if due:
            with self._meter.running(waits=True):
                probe = self.context.probe
                # Made here, so that a rank whose monitor has failed still joins a sharded model's pass.
                with suppress(ProbeLost):
                    if probe.usable and any("probe" in monitor.wants for monitor in due):
                        probe.states()
                self._roster.each(lambda monitor: monitor.before_step(self.step), due)
                probe.forget()

    def _end_step(self) -> None:
        with self._meter.running():
            step = self._tally.close(self.step)
            self._roster.each(lambda monitor: monitor.end_step(step))
            self._in_step = False
        due = self._due()
        self.step += 1
        self._report(due)

    def _report(self, monitors: Sequence[Monitor]) -> None:
        """Merge, report and reset, at the last step that ended."""
        if not monitors:
            return
        step = max(0, self.step - 1)
        with self._meter.running(waits=True):
            self._roster.each(lambda monitor: monitor.flush(), monitors)
            windows = [window for monitor in monitors for window in self._roster.windows[monitor].values()]
            self._roster.merge(windows)
            self._emit(self._roster.records(lambda monitor: monitor.report(step), monitors))
            for window in windows:
                window.reset()
            for monitor in monitors:
                self._merged_windows.pop(name_of(monitor), None)
            self._unreported.difference_update(monitors)
            self.context.probe.forget()
        self._report_cost(_COST_EVERY)

    def _report_cost(self, least_steps: int) -> None:
        if self._outputs is not None and self.step - self._cost_step >= least_steps:
            self._cost_step = self.step
            share = self._meter.share(self._capture.seconds + self._outputs.busy_seconds)
            self._emit([Scalars(step=self.step - 1, values={"hstats_cost/share": share})])

    def finish(self) -> None:
        self._report([monitor for monitor in self._roster.active if monitor in self._unreported])
        self._report_cost(1)

    def settle(self) -> None:
        """Before a checkpoint: judge what is pending, and gather the unfinished windows on rank 0."""
        if self._closed:
            return
        self._report([m for m in self._roster.active if m.reports_before_saving and m in self._unreported])
        with self._meter.running(waits=True):
            self._roster.each(lambda monitor: monitor.flush())
            windows = [window for monitor in self._roster.active for window in self._roster.windows[monitor].values()]
            self._roster.merge(windows)
            self._merged_windows = state.stored_windows(self._roster)
            for window in windows if self.context.ranks.rank else ():
                window.reset()

    def saved(self) -> dict[str, Any]:
        """The state, without waiting for another rank: with several, the windows as they were last merged."""
        roster, probe = self._roster, self.context.probe
        roster.each(lambda monitor: monitor.flush(), [m for m in roster.active if not m.reports_before_saving])
        default_probe = probe.batch is not None and self._capture.reader.options.probe is None
        return {
            "version": state.VERSION,
            "run_id": self.context.origin.run_id,
            "branch": self.context.origin.branch,
            "step": self.step,
            "probe": probe.batch.stored() if probe.batch and default_probe else self._stored_probe,
            "checkpoints": [list(entry) for entry in self.context.checkpoints],
            "windows": state.stored_windows(roster) if self.context.ranks.size == 1 else dict(self._merged_windows),
            "monitors": dict(roster.each(lambda monitor: (name_of(monitor), monitor.state_dict()))),
        }

    def start_evaluation(self, split: str, loaders: int) -> None:
        splits = [f"{split}_{index}" if index else split for index in range(loaders)]
        windows = self._roster.each(lambda monitor: monitor.evaluation_windows(splits))
        self._evaluation = (splits, [window for some in windows for window in some])

    def end_evaluation(self, step: int | None) -> None:
        """``step`` is None for a run that is not logged."""
        assert self._evaluation is not None
        (splits, windows), self._evaluation = self._evaluation, None
        example = self._capture.examples.get(splits[0])
        wanted = self._stored_probe is None and not self._prepared and splits[0] != "test"
        if wanted and example and example.layout.targets is not None and (example.layout.targets >= 0).any():
            with suppress(Exception):  # the first training batch serves as well
                self._stored_probe = from_example(example, "validation data").stored()
        if step is not None and windows:
            with self._meter.running(waits=True):
                self.context.causal &= not self._capture.reader.masked
                self._roster.merge(windows)
                self._emit(self._roster.records(lambda m: m.report_evaluation(step), self._roster.active))

    def _emit(self, records: Sequence[Record]) -> None:
        if self._outputs is not None and records:
            self._outputs.emit(records)
