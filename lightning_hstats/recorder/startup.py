"""Start-up: waiting until every rank has run the blocks, then agreeing on the model and trying the probe."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from lightning_hstats.errors import SetupError, warn
from lightning_hstats.model.capture.capture import Capture
from lightning_hstats.model.discovery.description import Description, FirstPass
from lightning_hstats.model.discovery.layers import Layers
from lightning_hstats.model.probe.probe import Probe
from lightning_hstats.model.probe.trial import WorkingProbe
from lightning_hstats.monitors.base import Monitor
from lightning_hstats.recorder import probe_setup
from lightning_hstats.recorder.monitor_group import MonitorGroup
from lightning_hstats.recorder.summary import summary

_PATIENCE = 100  # batches without a pass, before a warning
_OUT_OF_MEMORY = re.compile(r"out of memory|can\\?'t allocate memory")  # in torch's errors, or in their repr


class _OutOfMemory(SetupError, torch.OutOfMemoryError):
    """A search for a batch size catches it, and goes on with a smaller batch."""


@contextmanager
def keeping_out_of_memory() -> Iterator[None]:
    """Let a `SetupError` that quotes a lack of memory be torch's error too. Its text is the same on all ranks."""
    try:
        yield
    except SetupError as error:
        if _OUT_OF_MEMORY.search(str(error)):
            raise _OutOfMemory(f"HStats ran out of memory. {error}") from error
        raise


class Startup:
    """Sets the context's description and probe, from the first pass of `split`.

    Args:
        required: The monitors that raise `SetupError` if they cannot run. The others are switched off.
        held_out: A batch of validation data for the default probe, or None.
        has_rows: Whether the rows of the layers are known already, from a checkpoint.
    """

    def __init__(
        self, monitors: MonitorGroup, capture: Capture, required: Sequence[Monitor], held_out: Any, *, has_rows: bool
    ) -> None:
        self._monitors, self._capture, self._context, self._required = monitors, capture, monitors.context, required
        self.split = "train"
        self.errors: list[Exception] = []  #: from reading this rank's passes
        self.has_rows = has_rows  #: monitors can be shown passes, though a rank may still wait for its first
        self.is_done = False
        self.trusts_first_losses = True  #: False if they were made with a scale that has proved wrong
        self._idle_batches, self._held_out = 0, held_out

    @property
    def awaits_first_pass(self) -> bool:
        return not self.is_done and self._capture.first_pass(self.split) is None

    def agree_on_rows(self) -> bool:
        """Fix the rows of the layers once any rank has seen a pass, and return whether all have.

        Every rank must call it. Raises `SetupError`, on all ranks, if any could not read its batch.
        """
        context, first = self._context, self._capture.first_pass(self.split)
        failed, some_ready, some_idle = context.ranks.any(bool(self.errors), first is not None, first is None)
        if failed:
            self._raise_first_error()
        if some_ready and not self.has_rows:
            order = context.ranks.elect(None if first is None else first.order) or ()
            context.description = Description(layers=Layers.of(len(context.blocks), order))
            self.has_rows = True
        return not some_idle

    def finish(self, observers: list[Monitor]) -> None:
        """After `describe`, let the monitors check that they can run. Every rank must call it."""
        context = self._context
        self._monitors.check(observers, required=self._required)
        self.is_done = True
        if context.ranks.rank == 0:
            active = [monitor for monitor in observers if monitor in self._monitors.active]
            context.say(summary(context, self._capture, self.split, active))

    def count_batch(self) -> None:
        """Note a training batch, and warn if start-up has waited through too many."""
        if not self.is_done:
            self._idle_batches += 1
            if self._idle_batches == _PATIENCE:
                self._warn_idle()

    def give_up(self) -> None:
        """Warn if training ends while start-up is still waiting."""
        if 0 < self._idle_batches < _PATIENCE:
            self._warn_idle()

    def _warn_idle(self) -> None:
        if self.awaits_first_pass:
            rank, block = self._context.ranks.rank, self._context.blocks[0]
            warn(
                f"In {self._idle_batches} batches, rank {rank} did not run `{block}` or any other watched block with "
                "gradients, so there is nothing to monitor until it does. If another model is trained, pass its path "
                "as `model=` or `blocks=`. Call blocks as `block(x)`, since `block.forward(x)` passes hooks by."
            )

    def _raise_first_error(self) -> None:
        error, message = None, None
        if self.errors:
            error = self.errors[0]
            self.errors.clear()  # their tracebacks hold the pass's tensors, whose memory a retry needs
            message = str(error) if isinstance(error, SetupError) else f"Reading the first batch raised {error!r}."
        raise SetupError(self._context.ranks.elect(message)) from error

    def describe(self, stored_probe: dict[str, Any] | None, observers: list[Monitor]) -> None:
        """Once all ranks have seen a pass, set the context's description and probe. Every rank must call it."""
        context, reader, first = self._context, self._capture.reader, self._capture.first_pass(self.split)
        assert first is not None
        if context.model.sharding.passes_are_collective:
            first = self._agree_on_head(first)
        if stored_probe is None and self._held_out is not None:
            stored_probe = probe_setup.from_held_out(self._held_out, first, reader, context)
        # Logits that are not the model's own are checked against it, as the probe's readout is.
        (unchecked,) = context.ranks.any(first.losses.relies_on_head or first.losses.overwritten)
        wants_probe = unchecked or any("probe" in monitor.wants for monitor in observers)
        working, problem = None, None
        if wants_probe and reader.options.probe is not False:
            working, problem = probe_setup.agree_on_probe(self._monitors, reader, first, stored_probe)
        context.probe = Probe(working, problem)
        if working is not None and first.losses.relies_on_head and working.readout.scale != first.losses.scale:
            plan = replace(first.losses, source="head", scale=working.readout.scale)
            self._capture.splits[self.split].first = replace(first, losses=plan)
            self.trusts_first_losses = False
        sees_later_tokens = working is not None and not working.causal
        if sees_later_tokens and self._capture.splits[self.split].notes.from_own_ids:
            reader.masked = True
        context.description = replace(
            context.description,
            causal=not sees_later_tokens and not reader.masked,
            no_losses=self._why_no_losses(first, working),
        )

    def _agree_on_head(self, first: FirstPass) -> FirstPass:
        """Each rank has chosen from its own batch how to call the head, and all must call it equally often."""
        own = first.losses
        plan = self._context.ranks.elect(own if own.relies_on_head else None, score=own.is_verified)
        if plan is None or plan == own:
            return first
        self.trusts_first_losses &= plan.scale == own.scale
        self._capture.splits[self.split].first = first = replace(first, losses=plan)
        return first

    def _why_no_losses(self, first: FirstPass, working: WorkingProbe | None) -> str | None:
        notes = self._capture.splits[self.split].notes
        if doubt := notes.doubt():
            return (
                f"the targets are not known, so there is no loss curve: {doubt}. "
                "Pass `batch_fn`, returning `Tokens(ids, mask, targets=...)`."
            )
        if self._context.inspecting and notes.from_own_ids and self._capture.reader.masked:
            return "the model is not causal, and the data have no masked labels, so there is no loss curve."
        plan = first.losses
        if plan.source is None:
            return "the model gave no logits and no language head was found. If it has one, pass `head=`."
        if plan.relies_on_head and working is None and self._context.probe.problem is None:
            return ""  # it would need the head to be run, and extra passes are off
        relies_on_head = plan.relies_on_head or (plan.overwritten and working is not None)
        if relies_on_head and (working is None or working.readout.method != "modules"):
            return (
                "the model keeps no full logits in training, and its final norm and head were not shown to give them. "
                "Pass `final_norm=` and `head=`, or let the model return its logits."
            )
        return None
