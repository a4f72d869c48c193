"""Which parameters an optimizer holds, and whose values can be read."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_hstats.model.discovery.sharding import local_part
from lightning_hstats.torch_private import is_plain


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def held_by(optimizers: Iterable[Optimizer]) -> dict[int, Tensor]:
    """Return the optimizers' parameters by their ``id``."""
    return {id(parameter): parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}


def is_dense(tensor: Tensor) -> bool:
    """Whether this rank's part is plain floating-point values, unlike a quantised or an offloaded weight."""
    values = local_part(tensor)
    has_values = is_plain(values) and not values.is_meta and values.numel() > 0
    return has_values and values.is_floating_point() and values.dtype.itemsize > 1
