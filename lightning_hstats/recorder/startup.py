"""Start-up: waiting until every rank has run the blocks, then agreeing on the model and rehearsing the probe."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning_hstats.errors import SetupError, warn
from lightning_hstats.model.capture.capture import Capture
from lightning_hstats.model.capture.passes import Pass
from lightning_hstats.model.discovery.description import Description, FirstPass
from lightning_hstats.model.discovery.layers import Layers
from lightning_hstats.model.probe.probe import Probe
from lightning_hstats.monitors.base import Monitor, name_of
from lightning_hstats.recorder import probe_setup
from lightning_hstats.recorder.monitor_group import MonitorGroup
from lightning_hstats.recorder.summary import summary

_PATIENCE = 100  # batches without a pass, before a warning


class Startup:
    """Lives from the first batch until `advance` has set the context's description and probe.

    Args:
        split: The split whose first pass describes the model.
        strict: Whether a monitor that cannot run is an error, and not a warning.
        saved: The checkpoint's state, which may hold the rows of the layers.
        deliver: Shows a pass to the monitors.
    """

    def __init__(
        self,
        monitors: MonitorGroup,
        capture: Capture,
        split: str,
        *,
        strict: bool,
        saved: dict[str, Any],
        deliver: Callable[[Pass], None],
    ) -> None:
        self._monitors, self._capture, self._context = monitors, capture, monitors.context
        self.split, self._strict, self._deliver = split, strict, deliver
        self.errors: list[Exception] = []  # from reading this rank's passes
        self.has_rows = bool(saved.get("layers"))
        self._held: list[Pass] = []
        self._idle_batches = 0

    def add(self, seen: Pass) -> None:
        """Deliver a pass, or hold it until the ranks have agreed on the rows of its layers."""
        (self._deliver if self.has_rows else self._held.append)(seen)

    def advance(self, stored_probe: dict[str, Any] | None, taking_part: list[Monitor]) -> bool:
        """Finish start-up if every rank has seen a pass, and return whether it has. Every rank must call it.

        Raises `SetupError`, on all ranks, if any could not read its batch or a listed monitor cannot run.
        """
        context, first = self._context, self._capture.first_pass(self.split)
        failed, some_ready, some_idle = context.ranks.any(bool(self.errors), first is not None, first is None)
        if failed:
            error = self.errors[0] if self.errors else None
            told = str(error) if isinstance(error, SetupError) else f"Reading the first batch raised {error!r}."
            raise SetupError(context.ranks.elect(error and told)) from error
        if some_ready and not self.has_rows:
            order = context.ranks.elect(first and first.order) or ()
            context.description, self.has_rows = Description(layers=Layers.of(len(context.blocks), order)), True
        while self.has_rows and self._held:
            self._deliver(self._held.pop(0))
        if some_idle or first is None:
            return False
        self._describe(first, stored_probe, taking_part)
        self._monitors.check(taking_part, strict=self._strict)
        if context.ranks.rank == 0:
            names = [name_of(monitor) for monitor in taking_part if monitor in self._monitors.active]
            context.say(summary(context, self._capture, self.split, names, bool(self._monitors.boundary_ids)))
        return True

    def count_idle_batch(self) -> None:
        """Note a batch after which start-up is still waiting."""
        self._held.clear()
        self._idle_batches += 1
        if self._idle_batches == _PATIENCE:
            self._warn_idle()

    def give_up(self) -> None:
        """The run ends while start-up is still waiting."""
        if 0 < self._idle_batches < _PATIENCE:
            self._warn_idle()

    def _warn_idle(self) -> None:
        if self._capture.first_pass(self.split) is None:
            rank, block = self._context.ranks.rank, self._context.blocks[0]
            warn(
                f"In {self._idle_batches} batches, rank {rank} did not run `{block}` or any other watched block"
                f"{' with gradients' * (self.split == 'train')}, so there is nothing to monitor until it does. If "
                "another model is trained, pass its path as `model=` or `blocks=`. Call blocks as `block(x)`, "
                "since `block.forward(x)` passes hooks by."
            )

    def _describe(self, first: FirstPass, stored_probe: dict[str, Any] | None, taking_part: list[Monitor]) -> None:
        context, capture = self._context, self._capture
        wants = {want for monitor in taking_part for want in monitor.wants}
        # Logits that are not the model's own are checked against it, as the probe's readout is.
        (unchecked,) = context.ranks.any(first.logit_source == "readout" or first.logits_overwritten)
        rehearsed, problem = None, None
        if ("probe" in wants or unchecked) and capture.reader.options.probe is not False:
            rehearsed, problem = probe_setup.agree_on_probe(self._monitors, capture.reader, first, stored_probe)
        context.probe = Probe(rehearsed, problem)
        notes = capture.splits[self.split].notes
        capture.reader.masked |= rehearsed is not None and not rehearsed.causal and notes.from_own_ids
        plain = rehearsed is not None and rehearsed.readout.method == "modules"
        no_losses = None
        if doubt := notes.doubt():
            no_losses = (
                f"the targets are not known, so there is no loss curve: {doubt}. "
                "Pass `batch_fn`, returning `Tokens(ids, mask, targets=...)`."
            )
        elif context.inspecting and notes.from_own_ids and capture.reader.masked:
            no_losses = "the model is not causal, and the data have no masked labels, so there is no loss curve."
        elif first.logit_source is None:
            no_losses = "the model gave no logits and no language head was found. If it has one, pass `head=`."
        elif first.logit_source == "readout" and rehearsed is None and problem is None:
            no_losses = ""  # it would need the head to be run, and extra passes are off
        elif not plain and (first.logit_source == "readout" or (first.logits_overwritten and rehearsed)):
            no_losses = (
                "the model keeps no full logits in training, and its final norm and head were not shown to give them. "
                "Pass `final_norm=` and `head=`, or let the model return its logits."
            )
        causal = (rehearsed is None or rehearsed.causal) and not capture.reader.masked
        context.description = replace(context.description, causal=causal, no_losses=no_losses)
