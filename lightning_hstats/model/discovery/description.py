"""What start-up has found out, frozen."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lightning_hstats.model.discovery.calls import Call
from lightning_hstats.model.discovery.layers import Layers
from lightning_hstats.model.discovery.logit_scale import LogitScale
from lightning_hstats.model.discovery.state_shape import StateShape
from lightning_hstats.model.discovery.stream import Stream
from lightning_hstats.model.discovery.tokens import TokenLayout

#: Where a pass's logits come from: what the model returns, the head's output, or what its loss makes of that.
LogitSource = Literal["output", "head", "loss"]
#: Where its losses come from: the loss's graph, the model's log-probabilities, its logits, or our own call of the head.
LossSource = Literal["graph", "log_probs", "logits", "head"]


CONTEXT_PARALLELISM, PIPELINE_PARALLELISM = "context parallelism", "pipeline parallelism"


class GraphPath(NamedTuple):
    """How the logits get to the log-softmax of the step's loss."""

    operators: tuple[str, ...]  # those on the way that change the order of the values, or leave some out
    time_first: bool


@dataclass(frozen=True, kw_only=True)
class LossPlan:
    """How the losses of a split's passes are got."""

    source: LossSource | None = None  # None if there is no way
    logits: LogitSource | None = None  # None if the pass makes no full logits
    head_calls: int = 0  # the model's own, in a pass
    returns_logits: bool = False  # of any shape
    overwritten: bool = False  # the model's loss works in place on the logits that it returns
    graph: GraphPath | None = None
    scale: LogitScale = field(default_factory=LogitScale)  # for the head's output, from the model's call or ours
    changes_logits: bool = False  # the model works on the head's output, and does not return the result
    is_unproven: bool = False  # the head's output is scored, and it was not seen whether the model changes it
    is_verified: bool = False  # that call gave the model's own log-probability of each target

    @property
    def relies_on_head(self) -> bool:
        """Whether we make logits ourselves, with the final norm and the head."""
        return self.source in ("log_probs", "head")


@dataclass(frozen=True, kw_only=True)
class FirstPass:
    """What the first counted pass of a split showed on this rank. Later passes, and the probe, are read likewise."""

    call: Call | None  # a copy; None where the step runs the model's parts itself, or calls it on embeddings
    tokens: TokenLayout
    batch: dict[str, Tensor]
    order: tuple[int, ...]  # the blocks, as they ran
    stream: Stream
    shape: StateShape
    final_norm: str | None
    losses: LossPlan
    autocast: torch.dtype | None
    holds_part_of_sequence: bool  # as far as this pass shows


@dataclass(frozen=True, kw_only=True)
class Description:
    """What all ranks have agreed about the model and its batches."""

    layers: Layers
    causal: bool = True  # each position sees only those before it
    latest_seen: int | None = None  # as `Sight.latest`: -1 if the model shifts its own input; None if unknown
    #: "context parallelism" or "pipeline parallelism": a rank holds only a part of each sequence, or of the model.
    divided_by: str | None = None
    has_new_probe: bool = False  # values from before a resume are of another probe
    has_unproven_logits: bool = False  # only the model's loss can show that the head's output is its logits
    no_losses: str | None = None  # why passes have no per-token losses; empty if that is as the user asked
