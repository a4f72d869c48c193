"""Which parameters an optimizer holds, and whose values can be read."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_hstats.model.discovery.sharding import local_part
from lightning_hstats.torch_private import is_flat_parameter, is_plain, parameter_table


def parameters_of(optimizer: Optimizer) -> list[Any]:
    parameters: list[Any] = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    return parameters


def held_by(optimizers: Iterable[Optimizer]) -> dict[int, Tensor]:
    """Return the optimizers' parameters by their ``id``."""
    return {id(parameter): parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}


def unpacked_parameters(root: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters by name, without those whose bits are 4-bit codes.

    bitsandbytes packs these into any type, also bfloat16. Sharding makes plain parameters of them, and FSDP1 joins
    them with others, so only the module shows what they are.
    """
    packed = set()
    for module in root.modules():
        for name, parameter in parameter_table(module).items():
            if parameter is None or parameter.requires_grad:
                continue
            holders = module.modules() if is_flat_parameter(name) else [module] if name == "weight" else []
            if any(hasattr(each, "quant_storage") for each in (parameter, *holders)):
                packed.add(id(parameter))
    return {name: parameter for name, parameter in root.named_parameters() if id(parameter) not in packed}


def are_ordinary(tensors: Iterable[Tensor]) -> bool:
    """Whether all are real, dense and whole, so that a step need not look at each."""
    kinds = set(map(attrgetter("__class__", "layout", "dtype"), tensors))
    return all(
        kind in (Tensor, nn.Parameter) and layout == torch.strided and not dtype.is_complex
        for kind, layout, dtype in kinds
    )


def local_values(tensor: Tensor) -> Tensor:
    """Return this rank's part, from inside a subclass that only wraps it, as torchao's float8 weights do."""
    part = local_part(tensor)
    if type(part) in (Tensor, nn.Parameter):
        return part
    inner = [each for each in vars(part).values() if isinstance(each, Tensor) and is_plain(each)]
    alike = [each for each in inner if (each.shape, each.dtype) == (part.shape, part.dtype)]
    return alike[0] if len(alike) == 1 and hasattr(part, "__tensor_flatten__") else part


def is_dense(tensor: Tensor) -> bool:
    """Whether its `local_values` are plain floating-point numbers, unlike a quantized or an offloaded weight."""
    if nn.parameter.is_lazy(tensor):
        return False
    values = tensor if type(tensor) in (Tensor, nn.Parameter) else local_values(tensor).detach()
    has_values = is_plain(values) and not values.is_meta and values.numel() > 0
    return has_values and values.is_floating_point() and values.dtype.itemsize > 1
