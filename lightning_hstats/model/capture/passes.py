"""What monitors are shown. All tensors are detached and on the model's device, and may be kept but not changed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from lightning_hstats.model.discovery.tokens import TokenLayout


class ModelLoss(NamedTuple):
    """The loss that the model's own call returned."""

    value: Tensor
    items: Tensor | int | None  # what the call was told to divide the sum by, in place of its own number of targets

    def means(self, targets: int) -> list[float]:
        """Return what it may be as a mean over the pass's ``targets``. Waits for the device."""
        if self.items is None or not targets:
            return [float(self.value)]
        return [float(self.value), float(self.value) * float(self.items) / targets]


@dataclass(frozen=True)
class Pass:
    """One counted forward pass. What no monitor wants is ``None``, and values outside their mask are arbitrary.

    A layer is one call of a block, so a block that is skipped has none, and one that runs twice has two.
    """

    tokens: TokenLayout
    split: str  # "train", "val", "val_1", "test", ...
    epoch: int | None
    batch_idx: int | None
    order: tuple[int, ...]  # the block behind each layer
    rows: tuple[int, ...] = ()  # each layer's row in `Context.layers`, the same in every pass and on every rank
    norms: Tensor | None = None  # [layers, batch, time], where `tokens.token_mask`
    distances: Tensor | None = None  # [layers, batch, time], to the position before, where `tokens.follows`
    segments: tuple[Tensor, Tensor, Tensor] | None = None  # distances, norm changes [layers, pairs]; mask [pairs]
    measured: Mapping[str, Tensor] = field(default_factory=dict)  # from `Monitor.measure_block`: [layers, batch, time]
    losses: Tensor | None = None  # [batch, time], nats, where `tokens.targets >= 0`
    log_z: Tensor | None = None  # likewise
    model_loss: ModelLoss | None = None
    has_other_inputs: bool = False  # such as an image or an encoder's text, so equal tokens are not equal rows


@dataclass(frozen=True)
class Step:
    """One finished training step on this rank."""

    index: int
    loss: Tensor | None  # scalar: the mean of the training step's own losses over the micro-batches
    #: ``[blocks + 3]``: the squared gradient norms of each block, the embedding, the head and the rest, unscaled and
    #: unclipped. They are this rank's share, to be summed over all ranks.
    grad_squares: Tensor | None
    loss_scaled: bool  # a loss scaler is at work, so gradients overflow now and then
    learning_rate: float | Tensor | None
    grad_square: Tensor | None  # this rank's share of the whole squared norm; under DeepSpeed only this is known
    signals: Mapping[str, Tensor | float] = field(default_factory=dict)  # from all monitors' `measure_step`
