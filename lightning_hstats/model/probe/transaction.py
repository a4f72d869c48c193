"""Running a user's modules, and then undoing whatever they did to themselves."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_hstats import torch_private
from lightning_hstats.functional.devices import on_host
from lightning_hstats.model.discovery.sharding import Sharding
from lightning_hstats.model.probe import model_state
from lightning_hstats.model.probe.model_state import storage_bytes
from lightning_hstats.model.probe.shallow import Bindings, Containers

_COPIED_BYTES = 64 << 20  # of buffers and arrays, which a custom kernel or NumPy can write to unseen


class SaveOnce:
    """Lets the transactions inside `enclosing` share one snapshot. Each of them still restores it."""

    def __init__(self) -> None:
        self.is_open = False
        self.snapshot: _Snapshot | None = None

    @contextmanager
    def enclosing(self) -> Iterator[None]:
        """Between the transactions nothing may change the model, since the next one would undo that."""
        was_open, self.is_open = self.is_open, True
        try:
            yield
        finally:
            if not was_open:
                self.is_open, self.snapshot = False, None


@contextmanager
def transaction(
    roots: Iterable[Any],
    sharding: Sharding,
    *,
    host_bytes: int = 0,
    before_operator: Callable[..., None] | None = None,
    save_once: SaveOnce | None = None,
) -> Iterator[None]:
    """Put back, on leaving and also after an exception, all state that can be reached from ``roots``.

    Containers and attributes are copied shallowly. A tensor is copied only just before an operator writes to it, so a
    model that leaves its weights alone costs no copy of them.

    Args:
        roots: Modules, and any other objects to protect.
        sharding: Of the model. A strategy that gathers parameters is left to rebind them.
        host_bytes: Up to this many bytes of any tensors, weights too, are copied to the host beforehand.
        before_operator: Is given each operator that may write or draw, with its arguments, before it runs.
        save_once: May hold a snapshot of the model already.
    """
    snapshot = _Snapshot(sharding.gathers_parameters, host_bytes)
    if save_once is None or not save_once.is_open or sharding.gathers_parameters:
        save_once = SaveOnce()  # which nothing shares
    # A transaction inside this one finds none, and so takes its own.
    snapshot, save_once.snapshot = save_once.snapshot or snapshot, None
    with torch.inference_mode(False), torch_private.outside_dispatch_modes():
        snapshot.take(roots)
    try:
        snapshot.lend_iterators()
        with _WriteGuard(snapshot, before_operator):
            yield
    finally:
        snapshot.restore()
        save_once.snapshot = snapshot


class _WriteGuard(torch_private.SideEffectMode):
    """Copies a watched storage just before the first operator writes to it."""

    def __init__(self, snapshot: "_Snapshot", before_operator: Callable[..., None] | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._snapshot, self._before_operator = snapshot, before_operator

    def before_operator(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if self._before_operator is not None:
            self._before_operator(operator, args, kwargs)
        for tensor in torch_private.written_tensors(operator, args, kwargs):
            for part in torch_private.dense_parts(tensor):
                self._snapshot.copy(part.untyped_storage())


class _Snapshot:
    """Knows, for each object, how to put it back. It can do so any number of times."""

    def __init__(self, sharded: bool, host_bytes: int) -> None:
        self._sharded, self._host_room, self._room = sharded, host_bytes, _COPIED_BYTES
        self._seen: dict[int, Any] = {}
        self._watched: dict[int, torch.UntypedStorage] = {}  # those that have no copy yet
        self._copies: list[tuple[torch.UntypedStorage, Tensor]] = []
        self._bindings, self._containers = Bindings(), Containers()
        self._iterators: list[tuple[dict[Any, Any], Any, Any]] = []  # each with its dict and its key
        self._others: list[Callable[[], Any]] = []

    def take(self, roots: Iterable[Any]) -> None:
        """Add what can be reached from ``roots``, and is not in the snapshot yet."""
        dicts, gradients, left_alone, has_iterators = list[Any](), set[int](), set[int](), False
        empty: list[Any] = []
        for kind, values in model_state.reachable_by_type(roots, self._seen, empty):
            if issubclass(kind, model_state.CONTAINERS):
                values = [each for each in values if id(each) not in left_alone] if left_alone else values
                self._containers.add(values)
                dicts += values if kind is dict else ()
            elif issubclass(kind, nn.Module):
                left_alone.update(id(torch_private.parameter_table(each)) for each in values if self._sharded)
            elif issubclass(kind, Tensor):
                gradients.update(id(each.grad) for each in values if each.is_leaf)
                for each in values:
                    self._take_tensor(each, is_weight=id(each) in gradients or isinstance(each, nn.Parameter))
            else:
                has_iterators |= _is_plain_iterator(kind)
                for each in values:
                    self._take_other(each)
        self._containers.add_empty([each for each in empty if id(each) not in left_alone] if left_alone else empty)
        for each in dicts if has_iterators else ():
            self._iterators += ((each, key, item) for key, item in each.items() if _is_plain_iterator(type(item)))

    def _take_other(self, value: Any) -> None:
        if isinstance(value, model_state.GENERATORS):
            self._others.append(partial(model_state.set_generator_state, value, model_state.generator_state(value)))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= self._room:
                self._room -= value.nbytes
                self._others.append(partial(np.copyto, value, value.copy()))
        else:
            self._others += (partial(object.__setattr__, value, *slot) for slot in model_state.slots(value).items())

    def _take_tensor(self, tensor: Tensor, *, is_weight: bool) -> None:
        parts = torch_private.dense_parts(tensor)
        for part in parts:
            storage = part.untyped_storage()
            if size := storage.nbytes():
                self._watched[id(storage)] = storage
                if size <= self._host_room:
                    self._host_room -= size
                    self.copy(storage, "cpu")
                elif size <= self._room and not is_weight:
                    self._room -= size
                    self.copy(storage)
        if len(parts) == 1 and parts[0] is tensor and not (self._sharded and is_weight):
            self._bindings.add(tensor)

    def copy(self, storage: torch.UntypedStorage, device: str | None = None) -> None:
        """Copy a storage's values, if it is in the snapshot and has no copy yet."""
        if self._watched.pop(id(storage), None) is not None:
            self._copies.append((storage, storage_bytes(storage).to(device, copy=True)))

    def lend_iterators(self) -> None:
        """An iterator cannot be wound back, so the pass gets a copy of it, where Python can make one."""
        for container, key, iterator in self._iterators:
            with suppress(TypeError, DeprecationWarning):
                container[key] = copy(iterator)

    def restore(self) -> None:
        with torch_private.outside_dispatch_modes(), ExitStack() as undo:  # an error in one part skips no other
            undo.callback(self._bindings.restore)
            for other in self._others:
                undo.callback(other)
            undo.callback(self._containers.restore)
            undo.callback(_restore_values, self._copies)


def _restore_values(copies: list[tuple[torch.UntypedStorage, Tensor]]) -> None:
    for storage, saved in copies:
        now = storage_bytes(storage)[: len(saved)]
        # A storage that FSDP has freed is empty. One on the host may be a read-only mapping of a file.
        if len(now) == len(saved) and not (on_host(now) and torch.equal(now, saved)):
            now.copy_(saved)


def _is_plain_iterator(kind: type) -> bool:
    return kind.__module__ in ("itertools", "builtins") and hasattr(kind, "__next__")
