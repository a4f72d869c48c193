"""The one interface of all ways to get a pass's losses, and the scoring that they share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hstats.kernels.choice import Kernels
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.routes import Route

# Limits on `distance`. Logits in 16 bits are rounded, and a fused head's are not.
SAME, SAME_IN_16_BITS = 2e-3, 0.04


class TokenLosses(NamedTuple):
    """In nats, and arbitrary where a position has no target."""

    losses: Tensor  # [batch, time]
    log_z: Tensor  # [batch, time]
    others: Tensor | None = None  # [batch, time, others]: the losses of `LossRequest.other_targets`


class Returned(NamedTuple):
    """What the model's call gave."""

    logits: Sequence[Tensor]  # one tensor, chunks along time, or none
    loss: Tensor | None  # scalar
    log_probs: Tensor | None  # [batch, time or time - 1]: of each target, as a fused head gives them


@dataclass(frozen=True, kw_only=True)
class LossRequest:
    """The pass whose losses are wanted."""

    parts: Parts
    kernels: Kernels
    targets: Tensor  # [batch, time]. After the first pass, some may turn out not to count
    other_targets: Tensor | None  # [batch, time, others]
    offset: int | None  # virtual tokens before the ids
    autocast: torch.dtype | None  # as the blocks ran, since a wrapper may end it before the model's call returns
    may_run_head: bool


class LossReader:
    """Is told of a pass's events, in this order. Each way listens to those that it needs."""

    wants_routes = False  #: `add_route` is to be called

    def __init__(self, request: LossRequest) -> None:
        self.request = request

    @property
    def needs_states(self) -> bool:
        """Whether the last block's states are to be kept for `add_states`."""
        return False

    def add_head_output(self, chunks: Sequence[Tensor], *, time_first: bool) -> None:
        """The head has been called."""

    def add_route(self, route: Route, *, time_first: bool) -> None:
        """The model has finished with that output. Compiled code shows no route."""

    def add_returned(self, returned: Returned, *, time_first: bool) -> None:
        """The model's call, which includes the head, has returned."""

    def add_states(self, states: Tensor, final_norm: str | None) -> None:
        """Take the last block's ``[batch, time, width]`` states, if `needs_states` is still true."""

    def before_backward(self, roots: Sequence[Tensor]) -> None:
        """A backward pass from ``roots`` is about to free the graph."""

    def result(self) -> TokenLosses | None:
        """Return the losses, if every position has one."""
        raise NotImplementedError


class Scorer:
    """Scores logits that come in chunks along time."""

    def __init__(self, request: LossRequest) -> None:
        self._request = request
        self._chunks: list[TokenLosses] = []
        self.scored = 0  #: positions of each row

    @property
    def complete(self) -> bool:
        return self.scored == self._request.targets.shape[1]

    def add(self, chunk: Tensor) -> None:
        """Score the ``[batch, some time, vocabulary]`` logits of the next positions."""
        request = self._request
        logits = request.parts.sharding.whole(chunk, 2, request.parts.vocab_size or 0)
        places = slice(self.scored, self.scored + logits.shape[1])
        losses, log_z = request.kernels.token_losses(logits, request.targets[:, places].to(logits.device))
        others = None
        if request.other_targets is not None:
            others = log_z[..., None] - target_logits(logits, request.other_targets[:, places])
        self._chunks.append(TokenLosses(losses, log_z, others))
        self.scored = places.stop

    def result(self) -> TokenLosses | None:
        if not self.complete or not self._chunks:
            return None
        if len(self._chunks) == 1:
            return self._chunks[0]
        losses = torch.cat([chunk.losses for chunk in self._chunks], dim=1)
        log_z = torch.cat([chunk.log_z for chunk in self._chunks], dim=1)
        others = [chunk.others for chunk in self._chunks if chunk.others is not None]
        return TokenLosses(losses, log_z, torch.cat(others, dim=1) if others else None)


def target_logits(logits: Tensor, targets: Tensor) -> Tensor:
    """Pick ``[batch, time, some]`` targets from the logits. One that is negative or too large reads a valid place."""
    return logits.gather(2, targets.to(logits.device).clamp(0, logits.shape[2] - 1))


def distance(ours: Tensor, theirs: Tensor, counted: Tensor) -> float:
    """Return how far two sets of losses lie apart, as a share of how much ours vary. Waits for the device."""
    ours, theirs = ours.cpu()[counted.cpu()].double(), theirs.cpu()[counted.cpu()].double()
    return float((ours - theirs).norm() / (ours - ours.mean()).norm()) if len(ours) > 1 else torch.nan
