"""Start-up: waiting until every rank has run the blocks, then agreeing on the model and trying the probe."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from lightning_hstats.errors import SetupError, warn
from lightning_hstats.model.capture.capture import Capture
from lightning_hstats.model.capture.passes import Pass
from lightning_hstats.model.discovery.description import CONTEXT_PARALLELISM, FirstPass, LossPlan
from lightning_hstats.model.discovery.layers import Layers
from lightning_hstats.model.discovery.tokens import with_own_targets
from lightning_hstats.model.probe.probe import Probe
from lightning_hstats.model.probe.readout import READOUT_FN
from lightning_hstats.model.probe.trial import DividesSequences, WorkingProbe
from lightning_hstats.recorder import probe_setup
from lightning_hstats.recorder.monitor_group import MonitorGroup
from lightning_hstats.recorder.plan import Plan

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
    """Makes the run's plan from the first pass of `split`, and holds passes back until it is known how to read them.

    Args:
        held_out: A batch of validation data for the default probe, or None.
    """

    def __init__(self, monitors: MonitorGroup, capture: Capture, held_out: Any) -> None:
        self._monitors, self._capture, self._context = monitors, capture, monitors.context
        self.split = "train"
        self.errors: list[Exception] = []  #: from reading this rank's passes
        self.held: list[Pass] = []
        self._idle_batches, self._held_out = 0, held_out

    @property
    def awaits_first_pass(self) -> bool:
        return self._capture.first_pass(self.split) is None

    def advance(self, plan: Plan, stored_probe: dict[str, Any] | None) -> tuple[Plan, list[Pass]]:
        """Return a plan with what is known by now, and the held passes that it can use. Every rank must call it.

        Raises `SetupError`, on all ranks, if any could not read its batch.
        """
        context, first = self._context, self._capture.first_pass(self.split)
        failed, some_ready, some_idle = context.ranks.any(bool(self.errors), first is not None, first is None)
        if failed:
            self._raise_first_error()
        if some_ready and not plan.has_layers:
            layers = Layers.of(len(context.blocks), context.ranks.elect(None if first is None else first.order) or ())
            plan = replace(plan, description=replace(plan.description, layers=layers), has_layers=True)
        held, self.held = self.held, []
        if context.model.stages > 1:  # a pipeline first finds its shapes, by passes on uninitialized memory
            held = []
        if first is None or some_idle:
            return plan, held
        plan = self._final(plan, first, stored_probe)
        agreed = self._capture.first_pass(self.split)
        before, after = first.losses, (agreed or first).losses
        if (before.scale, before.logits) != (after.scale, after.logits) or self._capture.reader.shifts_input:
            # They were scored with other logits or targets than the model's.
            held = [replace(seen, losses=None, log_z=None) for seen in held]
        return plan, held

    def count_idle_batch(self) -> None:
        """Note a training batch after which start-up still waits, and warn if there have been too many."""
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
                f"In {self._idle_batches} batches, rank {rank} did not run `{block}` or any other monitored block "
                "with gradients, so there is nothing to monitor yet. If you train another model, pass its path as "
                "`model=` or `blocks=`. Call blocks as `block(x)`, because `block.forward(x)` skips hooks."
            )

    def _raise_first_error(self) -> None:
        error, message = None, None
        if self.errors:
            error = self.errors[0]
            self.errors.clear()  # their tracebacks hold the pass's tensors, whose memory a retry needs
            message = str(error) if isinstance(error, SetupError) else f"Reading the first batch raised {error!r}."
        raise SetupError(self._context.ranks.elect(message)) from error

    def _final(self, plan: Plan, first: FirstPass, stored_probe: dict[str, Any] | None) -> Plan:
        """Once all ranks have seen a pass, try the probe and describe the model."""
        context, reader, description = self._context, self._capture.reader, plan.description
        if context.model.sharding.passes_are_collective:
            first = self._agree_on_head(first)
        if stored_probe is None and self._held_out is not None:
            stored_probe = probe_setup.from_held_out(self._held_out, first, reader, context)
        # Logits that are not the model's own are checked against it, as the probe's readout is.
        unchecked, is_divided = context.ranks.any(
            first.losses.relies_on_head or first.losses.overwritten or first.losses.is_unproven,
            first.holds_part_of_sequence,
        )
        # On several ranks, a pass also shows whether they divide the sequences.
        wants_probe = unchecked or context.ranks.size > 1 or any("probe" in monitor.wants for monitor in plan.observers)
        working, problem = None, None
        if wants_probe and plan.extra_passes and not (is_divided or description.divided_by):
            try:
                working, problem = probe_setup.agree_on_probe(self._monitors, reader, first, stored_probe)
            except DividesSequences:
                is_divided = True
        if working is None:
            self._monitors.lockstep.is_needed = False
        if divided_by := description.divided_by or (CONTEXT_PARALLELISM if is_divided else None):
            return replace(plan, description=replace(description, divided_by=divided_by, no_losses=""), is_final=True)
        if working is not None and first.losses.is_unproven:
            self._capture.splits[self.split].first = first = replace(first, losses=working.runner.first.losses)
        for split in self._capture.splits.values():  # an evaluation that came first chooses again
            if split.name != self.split and split.first is not None and split.first.losses.is_unproven:
                split.first = replace(split.first, losses=LossPlan())
        if working is not None and first.losses.relies_on_head and working.readout.scale != first.losses.scale:
            losses = replace(first.losses, source="head", scale=working.readout.scale)
            self._capture.splits[self.split].first = replace(first, losses=losses)
        sees_later_tokens = working is not None and not working.sight.causal
        latest_seen = context.ranks.elect(None if working is None else working.sight.latest)
        if working is not None and latest_seen == -1:
            reader.shifts_input = True
            working = replace(working, batch=replace(working.batch, tokens=with_own_targets(working.batch.tokens)))
        if sees_later_tokens and self._capture.splits[self.split].notes.from_own_ids:
            reader.masked = True
        probe = Probe(working, problem)
        causal, no_losses = not sees_later_tokens and not reader.masked, self._why_no_losses(first, working, problem)
        (is_unproven,) = context.ranks.any(first.losses.is_unproven and no_losses is None)
        description = replace(
            description, causal=causal, latest_seen=latest_seen, no_losses=no_losses, has_unproven_logits=is_unproven
        )
        return replace(plan, description=description, probe=probe, is_final=True)

    def _agree_on_head(self, first: FirstPass) -> FirstPass:
        """Each rank has chosen from its own batch how to call the head, and all must call it equally often."""
        own = first.losses
        plan = self._context.ranks.elect(own if own.relies_on_head else None, score=own.is_verified)
        if plan is None or plan == own:
            return first
        self._capture.splits[self.split].first = first = replace(first, losses=plan)
        return first

    def _why_no_losses(self, first: FirstPass, working: WorkingProbe | None, problem: str | None) -> str | None:
        notes = self._capture.splits[self.split].notes
        if doubt := notes.doubt():
            return (
                f"the targets are not known, so there is no loss curve: {doubt}. Pass a `batch_fn` that returns "
                "`Tokens(ids, mask, targets=...)`."
            )
        if self._context.inspecting and notes.from_own_ids and self._capture.reader.masked:
            return "the model is not causal, and the data has no masked labels, so there is no loss curve."
        plan = first.losses
        if plan.source is None and plan.changes_logits:
            return (
                "the model changes its head's output, and does not return the result. Return the logits, or pass "
                f"{READOUT_FN}."
            )
        if plan.source is None:
            return f"the model returned no logits and no language head was found. Pass `head=`, or {READOUT_FN}."
        if plan.relies_on_head and working is None and problem is None:
            return ""  # it would need the head to be run, and extra passes are off
        relies_on_head = plan.relies_on_head or (plan.overwritten and working is not None)
        if relies_on_head and (
            working is None or working.readout.method not in ("modules", "function") or working.readout.gap is not None
        ):
            return (
                "the model keeps no full logits in training, and its final norm and head could not be verified to "
                f"reproduce them. Return the logits from the model, or pass {READOUT_FN}."
            )
        return None
