"""Running a user's modules, and then undoing whatever they did to themselves."""

import gc
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_hstats import torch_private
from lightning_hstats.functional.devices import on_host
from lightning_hstats.model.discovery.sharding import Sharding
from lightning_hstats.model.probe import model_state
from lightning_hstats.model.probe.model_state import storage_bytes
from lightning_hstats.process_wide import shared

_COPIED_BYTES = 64 << 20  # of buffers and arrays, which a custom kernel or NumPy can write to unseen


@contextmanager
def transaction(
    roots: Iterable[Any], sharding: Sharding, *, host_bytes: int = 0, before_operator: Callable[..., None] | None = None
) -> Iterator[None]:
    """Put back, on leaving and also after an exception, all state that can be reached from ``roots``.

    Containers and attributes are copied shallowly. A tensor is copied only just before an operator writes to it, so a
    model that leaves its weights alone costs no copy of them.

    Args:
        roots: Modules, and any other objects to protect.
        sharding: Of the model. A strategy that gathers parameters is left to rebind them.
        host_bytes: Up to this many bytes of any tensors, weights too, are copied to the host beforehand.
        before_operator: Is given each torch operator, with its arguments and keywords, before it runs.
    """
    with ExitStack() as undo:
        guard = _WriteGuard(before_operator)
        with torch.inference_mode(False), torch_private.outside_dispatch_modes(), _without_collection():
            _Snapshot(undo.callback, guard, sharding.gathers_parameters, host_bytes).take(roots)
        undo.callback(guard.restore)
        with guard:
            yield


@shared
@contextmanager
def _without_collection() -> Iterator[None]:
    """A snapshot's many small objects would be taken for long-lived ones, and set off full garbage collections."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class _WriteGuard(torch_private.TorchDispatchMode):
    """Copies a watched storage just before the first operator writes to it."""

    supports_higher_order_operators = True

    def __init__(self, before_operator: Callable[..., None] | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._before_operator = before_operator
        self.watched: dict[int, torch.UntypedStorage] = {}
        self._copies: list[tuple[torch.UntypedStorage, Tensor]] = []

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if self._before_operator is not None:
            self._before_operator(operator, args, kwargs or {})
        for tensor in torch_private.written_tensors(operator, args, kwargs or {}):
            for part in torch_private.dense_parts(tensor):
                self.copy(part.untyped_storage())
        return operator(*args, **kwargs or {})

    def copy(self, storage: torch.UntypedStorage, device: str | None = None) -> None:
        if self.watched.pop(id(storage), None) is not None:
            self._copies.append((storage, storage_bytes(storage).to(device, copy=True)))

    def restore(self) -> None:
        with torch_private.outside_dispatch_modes():
            for storage, saved in self._copies:
                now = storage_bytes(storage)[: len(saved)]
                # A storage that FSDP has freed is empty. One on the host may be a read-only mapping of a file.
                if len(now) == len(saved) and not (on_host(now) and torch.equal(now, saved)):
                    now.copy_(saved)


class _Bound(NamedTuple):
    """A tensor, and what it was bound to."""

    tensor: Tensor
    data: Tensor
    binding: tuple[Any, ...]
    requires_grad: bool
    grad: Tensor | None
    version: int | None


class _Snapshot:
    """Registers, for each object, how to put it back."""

    def __init__(self, on_exit: Callable[..., Any], guard: _WriteGuard, sharded: bool, host_bytes: int) -> None:
        self._on_exit, self._guard, self._sharded = on_exit, guard, sharded
        self._host_room, self._room = host_bytes, _COPIED_BYTES
        self._tensors: list[_Bound] = []

    def take(self, roots: Iterable[Any]) -> None:
        empty: list[Any] = []
        found = list(model_state.reachable(roots, empty))
        left_alone = set()
        if self._sharded:
            left_alone = {id(torch_private.parameter_table(each)) for _, each in found if isinstance(each, nn.Module)}
            empty = [container for container in empty if id(container) not in left_alone]
        containers = []
        self._on_exit(_restore_tensors, self._tensors)
        for name, value in found:
            if isinstance(value, model_state.CONTAINERS):
                if id(value) not in left_alone:
                    containers.append((value, _items(value)))
                    _lend_iterators(value)
            elif isinstance(value, Tensor):
                self._take_tensor(value, is_weight=name.endswith(".grad") or isinstance(value, nn.Parameter))
            elif isinstance(value, model_state.GENERATORS):
                self._on_exit(model_state.set_generator_state, value, model_state.generator_state(value))
            elif isinstance(value, np.ndarray):
                if value.flags.writeable and value.nbytes <= self._room:
                    self._room -= value.nbytes
                    self._on_exit(np.copyto, value, value.copy())
            elif not isinstance(value, nn.Module):
                for slot, item in model_state.slots(value).items():
                    self._on_exit(object.__setattr__, value, slot, item)
        self._on_exit(_restore_containers, containers)
        self._on_exit(_clear, empty)

    def _take_tensor(self, tensor: Tensor, *, is_weight: bool) -> None:
        parts = torch_private.dense_parts(tensor)
        for storage in (part.untyped_storage() for part in parts):
            if size := storage.nbytes():
                self._guard.watched[id(storage)] = storage
                if size <= self._host_room:
                    self._host_room -= size
                    self._guard.copy(storage, "cpu")
                elif size <= self._room and not is_weight:
                    self._room -= size
                    self._guard.copy(storage)
        if len(parts) == 1 and parts[0] is tensor and not (self._sharded and is_weight):
            grad = tensor.grad if tensor.is_leaf else None
            version = torch_private.version(tensor)
            self._tensors.append(_Bound(tensor, tensor.data, _binding(tensor), tensor.requires_grad, grad, version))


def _restore_tensors(tensors: list[_Bound]) -> None:
    """Undo what rebinds a tensor without writing to it, such as ``.data =`` and ``resize_``."""
    for tensor, data, binding, requires_grad, grad, version in reversed(tensors):
        if _binding(tensor) != binding:
            tensor.data = data
        if tensor.requires_grad != requires_grad:
            tensor.requires_grad_(requires_grad)
        if tensor.is_leaf and tensor.grad is not grad:
            tensor.grad = grad
        if version is not None and torch_private.version(tensor) != version:  # or a pending backward pass would refuse
            torch_private.set_version(tensor, version)


def _binding(tensor: Tensor) -> tuple[Any, ...]:
    return id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _items(container: Any) -> list[Any]:
    if isinstance(container, dict):
        base = OrderedDict if isinstance(container, OrderedDict) else dict
        return [*base.keys(container), *base.values(container)]
    return list(container)


def _clear(containers: list[Any]) -> None:
    for container in filter(None, containers):
        container.clear()


def _restore_containers(containers: list[tuple[Any, list[Any]]]) -> None:
    for container, items in containers:
        now = _items(container)
        if len(now) == len(items) and all(map(is_, now, items)):
            continue
        # The base class's methods, since a subclass may forbid or redefine them.
        base: Any = next(
            kind for kind in (OrderedDict, dict, list, set, deque, bytearray) if isinstance(container, kind)
        )
        base.clear(container)
        if isinstance(container, dict):
            for key, item in zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True):
                base.__setitem__(container, key, item)
        else:
            (base.update if base is set else base.extend)(container, items)


def _lend_iterators(container: Any) -> None:
    """An iterator cannot be wound back, so the pass gets a copy of it, where Python can make one."""
    if type(container) is dict and any(map(_is_plain_iterator, set(map(type, container.values())))):
        for key, item in container.items():
            if _is_plain_iterator(item.__class__):
                with suppress(TypeError, DeprecationWarning):
                    container[key] = copy(item)


def _is_plain_iterator(kind: type) -> bool:
    return kind.__module__ in ("itertools", "builtins") and hasattr(kind, "__next__")
