"""What monitors are shown. All tensors are detached and on the model's device, and may be kept but not changed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_hstats.functional.late import late_field
from lightning_hstats.model.discovery.row_fields import RowField
from lightning_hstats.model.discovery.tokens import UNKNOWN_ID, TokenLayout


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
    is_partial: bool = False  # of a sequence or of the model; its positions are this rank's own, and it has no pairs
    has_other_inputs: bool = False  # such as an image or an encoder's text, so equal tokens are not equal rows
    under_no_grad: frozenset[int] = frozenset()  # the blocks for which the user switched gradients off
    sources: RowField | None = None  # where each token comes from, if the batch says
    row_ids: RowField | None = None  # the batch's own `id` or `index`
    step: int | None = None  # of a training pass

    def changed(self, **fields: Any) -> "Pass":
        """As `dataclasses.replace`, in a fraction of the time."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), **fields)
        return other

    def as_partial(self, stage: int) -> "Pass":
        """Return it without what only a rank with whole sequences and the whole model can know.

        Args:
            stage: Of a pipeline. Only the first keeps the ids, so that each token is counted once.
        """
        ids = self.tokens.ids if stage == 0 else torch.full_like(self.tokens.ids, UNKNOWN_ID)
        tokens = replace(self.tokens, ids=ids, targets=None)
        return self.changed(tokens=tokens, distances=None, segments=None, losses=None, log_z=None, is_partial=True)


class LatePass(Pass):
    """Its few states are measured when one of these is first read."""

    norms = late_field("norms")
    distances = late_field("distances")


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
    grad_square: (
        Tensor | None
    )  # this rank's share of the whole squared norm; known even if an optimizer hides gradients
    signals: Mapping[str, Tensor | float] = field(default_factory=dict)  # from all monitors' `measure_step`
