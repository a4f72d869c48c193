"""What start-up has found out, frozen."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lightning_hstats.model.discovery.calls import Call
from lightning_hstats.model.discovery.layers import Layers
from lightning_hstats.model.discovery.state_shape import StateShape
from lightning_hstats.model.discovery.stream import Stream
from lightning_hstats.model.discovery.tokens import TokenLayout

#: Where a pass's logits come from: what the model returns, the head's output, or our own call of the head.
LogitSource = Literal["output", "head", "readout"]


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
    logit_source: LogitSource | None  # None if the pass was not scored
    logits_overwritten: bool  # the model's loss works in place on the logits that it returns
    autocast: torch.dtype | None


@dataclass(frozen=True, kw_only=True)
class Description:
    """What all ranks have agreed about the model and its batches."""

    layers: Layers
    causal: bool = True  # each position sees only those before it
    no_losses: str | None = None  # why passes have no per-token losses; empty if that is as the user asked
