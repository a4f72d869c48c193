"""Casting a module's weights once, however often it is called."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hstats.torch_private import TorchDispatchMode, is_cast, written_tensors


class CastOnce(TorchDispatchMode):
    """While it is open, a weight of ``modules`` that is cast again, by autocast or by hand, gets its first copy.

    Autocast's own cache cannot serve: training would go on to use copies that were made without gradients.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        plain = (p for module in modules for p in module.parameters() if type(p) is nn.Parameter and not p.is_meta)
        self._weights = {_memory(parameter) for parameter in plain} - {0}  # a sharded weight has none until it is used
        self._copies: dict[tuple[Any, ...], Tensor] = {}

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for memory in map(_memory, written_tensors(operator, args, kwargs)):
            self._copies = {key: copy for key, copy in self._copies.items() if memory not in (key[0], _memory(copy))}
        if not is_cast(operator) or (memory := _memory(args[0])) not in self._weights:
            return operator(*args, **kwargs)
        key = (memory, args[0].storage_offset(), args[0].shape, args[0].stride(), args[0].dtype, *kwargs.items())
        if key not in self._copies:
            self._copies[key] = operator(*args, **kwargs)
        return self._copies[key]


def _memory(tensor: Tensor) -> int:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if plain else 0
