"""One forward pass while it runs: each block's states are measured when they appear, and only the measures are kept."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lightning_hstats.functional.late import LateWork, with_late_fields
from lightning_hstats.kernels.choice import Kernels, PassMeter
from lightning_hstats.kernels.pairs import Boundaries
from lightning_hstats.kernels.torch_path import measure_together
from lightning_hstats.model.capture.example import Example
from lightning_hstats.model.capture.losses.reader import LossReader
from lightning_hstats.model.capture.passes import LatePass, ModelLoss, Pass
from lightning_hstats.model.discovery.calls import Call
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.row_fields import RowField
from lightning_hstats.model.discovery.state_shape import StateShape
from lightning_hstats.model.discovery.stream import Stream, StreamReader, StreamSurvey, candidate_streams
from lightning_hstats.model.discovery.tokens import TokenLayout

Measure = Callable[[Tensor], Mapping[str, Tensor]]  # [batch, time, width] states to [batch, time] values by name
_PLAIN = Stream(), StateShape()


@dataclass
class _Measures:
    """What one choice of the residual stream has given so far."""

    reader: StreamReader
    meter: PassMeter
    order: list[int] = field(default_factory=list)
    custom: list[Mapping[str, Tensor]] = field(default_factory=list)
    last_states: Tensor | None = None  # only while the logits may have to be made from them


@dataclass(kw_only=True)
class OpenPass:
    """Takes the events of one pass. In a split's first pass the stream is not known, so each candidate is measured."""

    parts: Parts
    tokens: TokenLayout
    call: Call | None  # None where the step runs the model's parts itself
    site: int | None  # of that call, in `Parts.callers`
    shape: StateShape
    ids_time_first: bool
    autocast: torch.dtype | None
    stream: tuple[Stream, str | None] | StreamSurvey  # with the final norm, or the survey that will find both
    takes_norms: bool  # and distances
    measure: Measure | None  # the monitors' own measures
    kernels: Kernels
    boundaries: Boundaries | None  # None if no segments are measured
    losses: LossReader | None  # None if none are wanted, or the targets are not known
    example: Example | None
    has_other_inputs: bool
    sources: RowField | None
    row_ids: RowField | None
    model_loss: ModelLoss | None = None
    needs_grad: bool = False
    under_no_grad: set[int] = field(default_factory=set)
    running: bool = True  # more blocks may follow
    usual_shape: torch.Size | None = None  # of a block's output that needs nothing but `add_usual_block`
    _by_stream: dict[Stream, _Measures] = field(default_factory=dict)

    def add_block(self, block: int, taken: Tensor | None, outputs: list[Tensor], *, borrowed: bool) -> None:
        if not self._by_stream:
            candidates = candidate_streams(len(outputs)) if isinstance(self.stream, StreamSurvey) else self.stream[:1]
            self._by_stream = {
                stream: _Measures(StreamReader(stream), PassMeter(self.kernels, self.boundaries))
                for stream in candidates
            }
        if isinstance(self.stream, StreamSurvey):
            self.stream.add_block(taken, outputs)
        for measures in self._by_stream.values():
            self._measure(measures, measures.reader.at_block(block, taken, outputs), borrowed)
        is_plain = not isinstance(self.stream, StreamSurvey) and (self.stream[0], self.shape) == _PLAIN
        if is_plain and self.measure is None and not self._keeps_states:
            self.usual_shape = outputs[0].shape if outputs[0].shape[:-1] == self.tokens.ids.shape else None

    def usual_states(self, output: Any) -> Tensor | None:
        """Return a block's states, if they are its first output, are part of the graph, and have the `usual_shape`."""
        states = output[0] if type(output) is tuple and output else output
        is_usual = type(states) is Tensor and states.requires_grad and states.shape == self.usual_shape
        return states if is_usual and torch.is_grad_enabled() else None

    def add_usual_block(self, block: int, states: Tensor) -> None:
        """As `add_block`, for what `usual_states` has returned. Call it without gradients."""
        (measures,) = self._by_stream.values()
        measures.order.append(block)
        self.needs_grad = True
        if self.takes_norms:
            measures.meter.add(states)

    @property
    def _keeps_states(self) -> bool:
        return self.losses is not None and self.losses.needs_states

    def add_input(self, norm: str | None, inputs: list[Tensor], *, borrowed: bool) -> None:
        """Take in what a norm outside the blocks is given, or without ``norm`` the head."""
        if isinstance(self.stream, StreamSurvey):
            self.stream.add_input(norm, inputs)
        for measures in self._by_stream.values():
            self._measure(measures, measures.reader.at_input(inputs[0]), borrowed)

    def _measure(self, into: _Measures, found: list[tuple[int, Tensor]], borrowed: bool) -> None:
        keeps, (rows, time) = self._keeps_states, self.tokens.ids.shape
        for block, states in found:
            # Pooled states belong to no one token, and indexing them by token would go out of bounds.
            if self.shape.fitted(states.shape, rows, time, self.parts.sharding) != self.shape:
                continue
            into.order.append(block)
            if not self.takes_norms and not keeps:
                continue
            states = self.shape.by_token(states.detach(), rows, time, self.parts.sharding)
            if keeps:
                into.last_states = states.clone() if borrowed else states
            if self.takes_norms:
                into.meter.add(states)
            if self.measure is not None:
                into.custom.append(self.measure(states))

    def found_stream(self) -> tuple[Stream, str | None]:
        """Return the residual stream and the final norm, as far as the pass has shown them."""
        if not isinstance(self.stream, StreamSurvey):
            return self.stream
        stream, final_norm = self.stream.conclude()
        likely = self.parts.likely_final_norm
        return stream, final_norm or (likely if likely not in self.stream.norms_called else None)

    def take_last_states(self) -> Tensor | None:
        """Return the last block's ``[batch, time, width]`` states if they were kept, and let go of them."""
        states = self._by_stream[self.found_stream()[0]].last_states
        self.drop_last_states()
        return states

    def drop_last_states(self) -> None:
        for measures in self._by_stream.values():
            measures.last_states = None

    def discount(self, when: Tensor) -> None:
        """Ignore all targets if the scalar ``when`` is true."""
        if self.tokens.targets is not None:
            self.tokens = replace(self.tokens, targets=torch.where(when, -1, self.tokens.targets))

    def finished(self, split: str, epoch: int | None, batch_idx: int | None, late: LateWork) -> Pass:
        found = self._by_stream[self.found_stream()[0]]
        names = set(found.custom[0] if found.custom else ()).intersection(*found.custom)  # a monitor may fail halfway
        device = self.tokens.ids.device  # a model may be spread over several
        measured = {name: torch.stack([values[name].to(device) for values in found.custom]) for name in names}
        scored = None if self.losses is None else self.losses.result()
        if self.example is not None:
            self.example.head_outputs = []  # they hold the graph
        if self.example is not None and scored is not None:
            self.example.losses, self.example.other_losses = scored.losses, scored.others
        fields: dict[str, Any] = {
            "tokens": self.tokens,
            "split": split,
            "epoch": epoch,
            "batch_idx": batch_idx,
            "order": tuple(found.order),
            "measured": measured,
            "losses": None if scored is None else scored.losses.to(device),
            "log_z": None if scored is None else scored.log_z.to(device),
            "model_loss": self.model_loss,
            "has_other_inputs": self.has_other_inputs,
            "under_no_grad": frozenset(self.under_no_grad),
            "sources": self.sources,
            "row_ids": self.row_ids,
        }
        if small := found.meter.unmeasured:
            kind = small[0].shape, len(small)
            later = late.add(kind, measure_together, tuple(small), len(small) * small[0].numel())
            return with_late_fields(LatePass, later, fields)
        norms, distances, segments = found.meter.result() or (None, None, None)
        return Pass(**fields, norms=norms, distances=distances, segments=segments)
