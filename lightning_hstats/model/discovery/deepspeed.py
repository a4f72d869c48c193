"""All that is particular to DeepSpeed, without importing it. `sharding` and `optimizers` answer in general terms."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def defines(value: Any) -> bool:
    """Whether a module or an optimizer is one of DeepSpeed's."""
    return str(type(value).__module__).partition(".")[0] == "deepspeed"


def partitions(root: nn.Module) -> bool:
    """Whether ZeRO 3 holds the parameters, which are then empty between passes."""
    return any(hasattr(parameter, "ds_id") for parameter in root.parameters())


def whole_size(parameter: Tensor) -> int:
    """Return how many values a parameter has, also while ZeRO 3 has emptied it."""
    return getattr(parameter, "ds_numel", parameter.numel())


def optimizer_among(optimizers: Iterable[Any]) -> Any:
    """Return the one that keeps the gradients to itself and takes their norm, or None."""
    for each in optimizers:  # one for bf16 has no norm before its first update
        if "_global_grad_norm" in getattr(each, "__dict__", ()) or (defines(each) and hasattr(each, "optimizer")):
            return each
    return None


def steps_in_backward(wrapper: Any) -> bool:
    """Whether it is Accelerate's wrapper, under which `backward` also updates."""
    return type(wrapper).__name__ == "DeepSpeedOptimizerWrapper"


def gradient_norm(optimizer: Any) -> Tensor | None:
    norm = getattr(optimizer, "_global_grad_norm", None)
    return None if norm is None else torch.as_tensor(norm).detach().float().reshape(())


def scales_loss(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "dynamic_loss_scale", False))
