"""One forward pass while it runs: each tensor is measured when it appears, and only the measures are kept."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_hstats.functional import jumps
from lightning_hstats.functional.loss import token_losses
from lightning_hstats.model.calls import Call
from lightning_hstats.model.seen import Layout, Pass
from lightning_hstats.model.segments import Pairs


@dataclass
class OpenPass:
    layout: Layout
    call: Call | None  # None where the step runs the model's parts itself
    site: int | None  # of that call
    time_first: bool  # the states are [time, batch, width]
    ids_time_first: bool
    pairs: Pairs | None = None  # where segments are measured
    needs_grad: bool = False
    running: bool = True  # more blocks may follow
    partial_logits: bool = False
    last_states: Tensor | None = None  # only while the loss may have to come from the readout
    order: list[int] = field(default_factory=list)
    _norms: list[Tensor] = field(default_factory=list)
    _distances: list[Tensor] = field(default_factory=list)
    _segments: list[Tensor] = field(default_factory=list)
    _losses: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # chunks along time

    def measure(self, states: Tensor) -> None:
        """``[batch, time, width]``"""
        states = jumps.widened(states)
        self._norms.append(jumps.norms(states))
        self._distances.append(jumps.token_distances(states))
        if self.pairs is not None:
            self._segments.append(jumps.norms(self.pairs.differences(states.flatten(0, 1), 0)))

    @property
    def scored(self) -> int:
        """How many places of each row have a loss."""
        return sum(losses.shape[1] for losses, _ in self._losses)

    @property
    def has_losses(self) -> bool:
        return self.scored == self.layout.ids.shape[1]

    def score(self, logits: Tensor) -> None:
        """Add ``[batch, some time, vocabulary]`` logits, which go on where the last ones ended."""
        assert self.layout.targets is not None
        start = self.scored
        self._losses.append(token_losses(logits, self.layout.targets[:, start : start + logits.shape[1]]))

    def forget_losses(self) -> None:
        self._losses.clear()

    def discount(self, when: Tensor) -> None:
        """Ignore all targets if the scalar ``when`` is true."""
        if self.layout.targets is not None:
            self.layout = replace(self.layout, targets=torch.where(when, -1, self.layout.targets))

    def finished(self, split: str, epoch: int | None, batch_idx: int | None) -> Pass:
        norms = distances = segments = losses = log_z = None
        if self._norms:
            norms, distances = torch.stack(self._norms), pad(torch.stack(self._distances), (1, 0))
            if self.pairs is not None:
                changes = self.pairs.differences(norms.flatten(1), 1).abs_()
                segments = (torch.stack(self._segments), changes, self.pairs.paired)
        if self.has_losses:
            parts = zip(*self._losses, strict=True)
            losses, log_z = (torch.cat(part, dim=1) if len(part) > 1 else part[0] for part in parts)
        return Pass(self.layout, split, epoch, batch_idx, tuple(self.order), norms, distances, segments, losses, log_z)
