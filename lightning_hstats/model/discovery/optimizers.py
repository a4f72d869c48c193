"""What an optimizer is, inside the wrappers that trainers put around it."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from lightning_hstats.lightning_private import fabric_scaler
from lightning_hstats.model.discovery import deepspeed

_TRAINERS = ("lightning", "pytorch_lightning", "lightning_fabric", "accelerate")


class HiddenGradients(NamedTuple):
    """What an optimizer that `hides_gradients` reports of its last update."""

    norm: Tensor | None  # over all ranks, before clipping
    were_scaled: bool


def nested_optimizers(optimizer: Any) -> list[Any]:
    """Return an optimizer and those that it wraps, outermost first."""
    nested = [optimizer]
    while (inner := getattr(nested[-1], "optimizer", None)) is not None and all(inner is not each for each in nested):
        nested.append(inner)
    return nested


def without_trainer(optimizer: Any) -> Any:
    """Return the optimizer inside the wrappers of Lightning, Fabric and Accelerate. Other wrappers may hold state."""
    nested = nested_optimizers(optimizer)
    return next((each for each in nested if type(each).__module__.partition(".")[0] not in _TRAINERS), nested[-1])


def will_skip_update(optimizer: Any) -> bool:
    """Whether a wrapper says that it ignores the next `step()`, as Accelerate's does while it accumulates."""
    states = (getattr(each, "gradient_state", None) for each in nested_optimizers(optimizer))
    return any(getattr(state, "sync_gradients", True) is False for state in states)


def scaler_of(optimizer: Any) -> Any:
    """Return the loss scaler that Accelerate's or Fabric's wrapper steps an optimizer with, or None."""
    scalers = (getattr(each, "scaler", None) or fabric_scaler(each) for each in nested_optimizers(optimizer))
    return next((scaler for scaler in scalers if isinstance(scaler, GradScaler)), None)


def hides_gradients(optimizer: Any) -> bool:
    """Whether it keeps the gradients to itself, so that no parameter has a `grad`."""
    return deepspeed.optimizer_among(nested_optimizers(optimizer)) is not None


def hidden_gradients(optimizer: Any) -> HiddenGradients:
    inner = deepspeed.optimizer_among(nested_optimizers(optimizer))
    return HiddenGradients(deepspeed.gradient_norm(inner), deepspeed.scales_loss(inner))


def has_stepped(optimizer: Any) -> bool:
    """After a backward pass: whether the update was part of it, as under LOMO."""
    if hides_gradients(optimizer):
        return deepspeed.steps_in_backward(optimizer)
    return all(parameter.grad is None for group in optimizer.param_groups for parameter in group["params"])
