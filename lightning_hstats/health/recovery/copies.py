"""A copy of some slots in host memory, and putting it back in place."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_hstats.distributed import Ranks, summed_over
from lightning_hstats.health.recovery import replicas
from lightning_hstats.health.recovery.host_memory import HostMemory, pieces
from lightning_hstats.health.recovery.slots import Slot
from lightning_hstats.model.discovery.sharding import is_distributed, local_part
from lightning_hstats.torch_private import dense_parts

_LEAST_DEALT = 64  # bytes; every rank keeps its own step counts and other scalars


class _Held:
    """Stands for a tensor in a slot's value. It keeps no device memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.layout = _layout(tensor)
        self.sizes = [part.nbytes for part in _parts(tensor)]
        self.start = 0  # of its bytes in the blocks
        self.keeper = replicas.Keeper()
        local = local_part(tensor)
        self.make: Callable[[], Tensor] = partial(torch.empty, local.shape, dtype=local.dtype, device=local.device)
        if is_distributed(tensor):
            mesh, whole = (tensor.device_mesh, tensor.placements), {"shape": tensor.shape, "stride": tensor.stride()}
            make_local, from_local = self.make, type(tensor).from_local
            self.make = lambda: from_local(make_local(), *mesh, **whole)


class Copy:
    """Lays out a copy of ``slots``; `allocate` and `fill` then take it. Every rank must make the same calls.

    No method raises, since other ranks would wait. The first error on this rank is kept in `error`.
    """

    def __init__(self, slots: Callable[[], Sequence[Slot]], ranks: Ranks) -> None:
        self.error: Exception | None = None
        self.blocks: list[Tensor] = []
        self._values: list[tuple[Slot, Any, list[_Held]]] = []
        self._sources: list[tuple[_Held, Tensor, bool]] = []
        items: list[tuple[_Held, Tensor, Any]] = []  # what may be dealt out, with its checksum and its group
        with self._noting_errors():
            for slot in slots():
                pairs: list[tuple[_Held, Tensor]] = []
                self._values.append((slot, _frozen(slot.read(), pairs), [held for held, _ in pairs]))
                self._sources += [(held, tensor, slot.waits_for_update) for held, tensor in pairs]
            for held, tensor, _ in self._sources if ranks.size > 1 else ():
                if sum(held.sizes) >= _LEAST_DEALT and replicas.may_have_replicas(tensor):
                    items.append(
                        (held, replicas.checksum(_parts(tensor), ranks.device), replicas.replica_group(tensor))
                    )
        if ranks.size > 1 and not ranks.any(self.error is not None)[0]:
            sizes = [sum(held.sizes) for held, _, _ in items]
            keepers = replicas.deal([item[1] for item in items], sizes, [item[2] for item in items], ranks)
            for (held, _, _), keeper in zip(items, keepers, strict=True):
                held.keeper = keeper
        self._sources = [source for source in self._sources if source[0].keeper.is_this_rank]
        self.size = 0  #: the bytes that this rank keeps
        for held, _, _ in self._sources:
            held.start, self.size = self.size, self.size + sum(held.sizes)

    def allocate(self, memory: HostMemory) -> None:
        with self._noting_errors():
            self.blocks = memory.allocate(self.size)

    def fill(self, memory: HostMemory) -> None:
        """Start copying. It does not wait for the device."""
        sources, self._sources = self._sources, []
        with self._noting_errors():
            for held, tensor, beside in sources:
                start = held.start
                for part in _parts(tensor):
                    with memory.copying_from(part.device, beside=beside) as queued:
                        data = replicas.as_bytes(part)
                        for piece, place in pieces(self.blocks, start, len(data)):
                            piece.copy_(data[place], non_blocking=queued)
                    start += part.nbytes

    def restore(self) -> None:
        """Put the values back, into the tensors that are there now wherever they fit."""
        for slot, frozen, helds in self._values:
            targets: dict[_Held, Tensor] = {}
            with self._noting_errors():
                value = _thawed(frozen, slot.read(), targets, replace=slot.write is not None)
                if slot.write is not None:
                    slot.write(value)
            for held in helds:
                self._put_back(held, _parts(targets[held]) if held in targets else [])

    def _put_back(self, held: _Held, targets: list[Tensor]) -> None:
        start, (is_kept_here, among) = held.start, held.keeper
        for index, size in enumerate(held.sizes):
            device = among.device if among else targets[index].device if targets else "cpu"
            data = torch.zeros(size, dtype=torch.uint8, device=device)
            with self._noting_errors():
                for piece, place in pieces(self.blocks, start, size) if is_kept_here else ():
                    data[place].copy_(piece)
            if among is not None:
                summed_over(data, [among.group])  # all ranks but the keeper add zeros
            with self._noting_errors():
                if targets:
                    with torch.inference_mode(targets[index].is_inference()):
                        targets[index].copy_(data.view(targets[index].dtype).view(targets[index].shape))
            start += size

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = self.error or error


def _parts(tensor: Tensor) -> list[Tensor]:
    """Return the plain tensors that hold a tensor's values, with one value for each that `expand` has repeated."""
    parts = [part.detach() for part in dense_parts(tensor) if part.numel()]
    return [p[tuple(slice(None if stride else 1) for stride in p.stride())] if 0 in p.stride() else p for p in parts]


def _layout(tensor: Tensor) -> list[tuple[torch.Size, torch.dtype]]:
    return [(part.shape, part.dtype) for part in _parts(tensor)]


def _frozen(value: Any, pairs: list[tuple[_Held, Tensor]]) -> Any:
    """Copy containers, with a `_Held` for each dense tensor. Add those to ``pairs``."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        pairs.append((_Held(value), value))
        return pairs[-1][0]
    return _rebuilt(value, lambda _, item: _frozen(item, pairs))


def _thawed(frozen: Any, current: Any, targets: dict[_Held, Tensor], *, replace: bool) -> Any:
    """Undo `_frozen`, with the tensors of ``current`` where they fit. Note in ``targets`` which are to be filled."""
    if isinstance(frozen, _Held):
        fits = isinstance(current, Tensor) and _layout(current) == frozen.layout
        if fits or replace:
            targets[frozen] = current if fits else frozen.make()
        return targets.get(frozen)
    items = current if isinstance(current, dict) else dict(enumerate(current if _is_sequence(current) else ()))
    return _rebuilt(frozen, lambda key, item: _thawed(item, items.get(key), targets, replace=replace))


def _rebuilt(value: Any, change: Callable[[Any, Any], Any]) -> Any:
    """Copy a value, with ``change(key, item)`` for each item of a container. Other objects are shared."""
    if isinstance(value, dict):
        changed = copy(value)
        changed.update({key: change(key, item) for key, item in value.items()})
        return changed
    if _is_sequence(value):
        return type(value)(change(index, item) for index, item in enumerate(value))
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def _is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple)
