"""What monitors are shown. All tensors are detached and on the model's device, and may be kept but not changed."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """What each place of a batch is. All tensors are ``[batch, time]``."""

    ids: Tensor
    real: Tensor  # bool: not padding
    follows: Tensor  # bool: real, and the place before it is a real token of the same document
    position: Tensor  # how many tokens of its document come before a real token
    targets: Tensor | None  # what the output here should predict; negative where nothing counts


@dataclass(frozen=True)
class Pass:
    """One counted forward pass. What no monitor wants is ``None``; values outside their mask are arbitrary."""

    tokens: Layout
    split: str  # "train", "val", "val_1", "test", ...
    epoch: int | None
    batch_idx: int | None
    order: tuple[int, ...]  # the block behind each layer; a block that runs twice makes two layers
    norms: Tensor | None = None  # [layers, batch, time], where `tokens.real`
    distances: Tensor | None = None  # [layers, batch, time], to the place before, where `tokens.follows`
    segments: tuple[Tensor, Tensor, Tensor] | None = None  # distances, norm changes [layers, pairs]; mask [pairs]
    losses: Tensor | None = None  # [batch, time], nats, where `tokens.targets >= 0`
    log_z: Tensor | None = None  # likewise


@dataclass(frozen=True)
class Step:
    """One finished training step on this rank."""

    index: int
    loss: Tensor | None  # scalar: the mean of the training step's own losses over the micro-batches
    grad_square: Tensor | None  # scalar: summed over all ranks it is the squared norm, unscaled and unclipped
    loss_scaled: bool  # a loss scaler is at work, so gradients overflow now and then
    learning_rate: float | Tensor | None


@dataclass(frozen=True)
class States:
    """The block outputs of one probe pass, at its real tokens in row order."""

    values: Tensor  # [layers, tokens, width], in the model's own dtype
    order: tuple[int, ...]  # as in `Pass`
