"""Saving what containers hold and what tensors are bound to, without copying any values.

Both are kept in a few long lists. Thousands of small objects would set off full garbage collections.
"""

from collections import OrderedDict, deque
from operator import is_
from typing import Any

from torch import Tensor

from lightning_hstats import torch_private


class Containers:
    """The items of dicts, lists, sets and the like."""

    def __init__(self) -> None:
        self._empty: list[Any] = []
        self._containers: list[Any] = []
        self._lengths: list[int] = []
        self._items: list[Any] = []  # of all containers, end to end

    def add_empty(self, containers: list[Any]) -> None:
        self._empty += containers

    def add(self, containers: list[Any]) -> None:
        self._containers += containers
        for items in map(_items, containers):
            self._lengths.append(len(items))
            self._items += items

    def restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        start = 0
        for container, length in zip(self._containers, self._lengths, strict=True):
            now, saved = _items(container), self._items[start : start + length]
            start += length
            if len(now) != length or not all(map(is_, now, saved)):
                _refill(container, saved)


def _items(container: Any) -> list[Any]:
    if type(container) is dict:
        return [*container, *container.values()]
    if isinstance(container, dict):
        base = OrderedDict if isinstance(container, OrderedDict) else dict
        return [*base.keys(container), *base.values(container)]
    return list(container)


def _refill(container: Any, items: list[Any]) -> None:
    # The base class's methods, since a subclass may forbid or redefine them.
    base: Any = next(kind for kind in (OrderedDict, dict, list, set, deque, bytearray) if isinstance(container, kind))
    base.clear(container)
    if isinstance(container, dict):
        for key, item in zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True):
            base.__setitem__(container, key, item)
    else:
        (base.update if base is set else base.extend)(container, items)


class Bindings:
    """Undoes what rebinds a tensor without writing to it, such as ``.data =`` and ``resize_``."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._data: list[Tensor] = []
        self._requires_grad: list[bool] = []
        self._grads: list[Tensor | None] = []
        self._versions: list[int | None] = []

    def add(self, tensor: Tensor) -> None:
        self._tensors.append(tensor)
        self._data.append(tensor.data)
        self._requires_grad.append(tensor.requires_grad)
        self._grads.append(tensor.grad if tensor.is_leaf else None)
        self._versions.append(torch_private.version(tensor))

    def restore(self) -> None:
        """Gradients were added after their parameters, and must have their shapes back before those take them."""
        columns: list[list[Any]] = [self._tensors, self._data, self._requires_grad, self._grads, self._versions]
        for tensor, data, requires_grad, grad, version in zip(*map(reversed, columns), strict=True):
            if not torch_private.is_same_view(tensor, data):
                tensor.data = data
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
            if tensor.is_leaf and tensor.grad is not grad:
                tensor.grad = grad
            if version is not None and torch_private.version(tensor) != version:
                torch_private.set_version(tensor, version)  # or a pending backward pass would refuse
