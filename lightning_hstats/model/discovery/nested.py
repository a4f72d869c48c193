"""The tensors inside batches, arguments and outputs, by dotted name."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import fields, is_dataclass
from functools import lru_cache
from typing import Any

from torch import Tensor

_COMMON_LEAVES = frozenset({Tensor, type(None), bool, int, float, str})  # they need none of the slower tests


def items_of(value: Any) -> list[tuple[Any, Any]]:
    """Return the keys and items of a container; nothing for any other value."""
    if type(value) in _COMMON_LEAVES:
        return []
    if isinstance(value, (dict, Mapping)):  # the first is far quicker to test
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in fields(value)]
    return []


def tensors_in(value: Any, name: str = "") -> dict[str, Tensor]:
    """Return the tensors inside a value, by dotted name.

    >>> import torch
    >>> list(tensors_in({"text": ["a"], "pair": (torch.ones(1), torch.ones(1))}))
    ['pair.0', 'pair.1']
    """
    if isinstance(value, Tensor):
        return {name: value}
    found: dict[str, Tensor] = {}
    for key, item in items_of(value):
        if type(item) is Tensor:
            found[f"{name}.{key}" if name else str(key)] = item
        elif type(item) not in _COMMON_LEAVES:
            found.update(tensors_in(item, f"{name}.{key}" if name else str(key)))
    return found


def leaves(value: Any, name: str = "") -> dict[str, Any]:
    """Return all that is no container, by dotted name. An empty container has no leaves."""
    items = items_of(value)
    if not items and not isinstance(value, Mapping | list | tuple):
        return {name: value}
    named = (leaves(item, f"{name}.{key}" if name else str(key)) for key, item in items)
    return {path: leaf for found in named for path, leaf in found.items()}


def with_tensors(value: Any, replace: Callable[[str, Tensor], Any], name: str = "") -> Any:
    """A copy of ``value`` in which each tensor has gone through ``replace(name, tensor)``."""
    if isinstance(value, Tensor):
        return replace(name, value)
    if not tensors_in(value):
        return value
    return rebuilt(value, lambda key, item: with_tensors(item, replace, f"{name}.{key}" if name else str(key)))


def rebuilt(value: Any, change: Callable[[Any, Any], Any]) -> Any:
    """A copy of a container in which each item has gone through ``change(key, item)``."""
    items = {key: change(key, item) for key, item in items_of(value)}
    if isinstance(value, list | tuple):
        return type(value)(*items.values()) if hasattr(value, "_fields") else type(value)(items.values())
    result = copy(value)
    for key, item in items.items():
        if isinstance(value, Mapping):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # it may be frozen
    return result


@lru_cache(maxsize=256)
def last_name(name: str) -> str:
    return name.rpartition(".")[2]


def outline(value: Any) -> str:
    """Say which tensors a batch or a call holds, for a message."""
    found = [
        f"{name or 'a tensor'} {list(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}"
        for name, tensor in tensors_in(value).items()
    ]
    return ", ".join(found[:8]) or f"a {type(value).__name__} with no tensors"
