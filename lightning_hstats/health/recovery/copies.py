"""A copy of some slots in host memory, and putting it back in place."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_hstats.distributed import Ranks, summed_over
from lightning_hstats.functional.checksum import as_bytes, checksum
from lightning_hstats.health.recovery import replicas
from lightning_hstats.health.recovery.host_memory import HostMemory, pieces
from lightning_hstats.health.recovery.slots import Slot
from lightning_hstats.model.discovery.nested import items_of, rebuilt
from lightning_hstats.model.discovery.sharding import is_distributed, local_part
from lightning_hstats.torch_private import dense_parts

_LEAST_SHARED = 64  # bytes; every rank keeps its own step counts and other scalars


class _Held:
    """Stands for a tensor in a slot's value. It keeps no device memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.layout = _layout(tensor)
        self.sizes = [part.nbytes for part in plain_parts(tensor)]
        self.start = 0  # of its bytes in the blocks
        self.keeper = replicas.Keeper()
        local = local_part(tensor)
        self.make: Callable[[], Tensor] = partial(torch.empty, local.shape, dtype=local.dtype, device=local.device)
        if is_distributed(tensor):
            mesh, whole = (tensor.device_mesh, tensor.placements), {"shape": tensor.shape, "stride": tensor.stride()}
            make_local, from_local = self.make, type(tensor).from_local
            self.make = lambda: from_local(make_local(), *mesh, **whole)


class _Source(NamedTuple):
    """A tensor that is still to be copied."""

    held: _Held
    tensor: Tensor
    waits_for_update: bool


class _Value(NamedTuple):
    """What a slot held, with a `_Held` for each tensor."""

    slot: Slot
    frozen: Any
    tensors: list[_Held]


class Copy:
    """Lays out a copy of ``slots``; `allocate` and `fill` then take it. Every rank must make the same calls.

    No method raises, since other ranks would wait. The first error on this rank is kept in `error`.
    """

    def __init__(self, slots: Callable[[], Sequence[Slot]], ranks: Ranks) -> None:
        self.error: Exception | None = None
        self.blocks: list[Tensor] = []
        self._values: list[_Value] = []
        self._sources: list[_Source] = []
        with self._noting_errors():
            for slot in slots():
                pairs: list[tuple[_Held, Tensor]] = []
                frozen = _frozen(slot.read(), pairs)
                self._values.append(_Value(slot, frozen, [held for held, _ in pairs]))
                self._sources += [_Source(held, tensor, slot.waits_for_update) for held, tensor in pairs]
        if ranks.size > 1:
            self._leave_replicas_to_one_rank(ranks)
        self.size = 0  #: the bytes that this rank keeps
        for source in self._sources:
            source.held.start = self.size
            self.size += sum(source.held.sizes)

    def _leave_replicas_to_one_rank(self, ranks: Ranks) -> None:
        shared, checksums, groups = [], [], []
        with self._noting_errors():
            for source in self._sources:
                if sum(source.held.sizes) >= _LEAST_SHARED and replicas.may_have_replicas(source.tensor):
                    shared.append(source.held)
                    checksums.append(checksum(plain_parts(source.tensor), ranks.device))
                    groups.append(replicas.replica_group(source.tensor))
        if ranks.any(self.error is not None)[0]:
            return
        keepers = replicas.choose_keepers(checksums, [sum(held.sizes) for held in shared], groups, ranks)
        for held, keeper in zip(shared, keepers, strict=True):
            held.keeper = keeper
        self._sources = [source for source in self._sources if source.held.keeper.is_this_rank]

    def allocate(self, memory: HostMemory) -> None:
        with self._noting_errors():
            self.blocks = memory.allocate(self.size)

    def fill(self, memory: HostMemory) -> None:
        """Start copying. It does not wait for the device."""
        sources, self._sources = self._sources, []
        with self._noting_errors():
            for held, tensor, beside in sources:
                start = held.start
                for part in plain_parts(tensor):
                    with memory.copying_from(part.device, beside=beside) as queued:
                        data = as_bytes(part)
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
                self._put_back(held, plain_parts(targets[held]) if held in targets else [])

    def _put_back(self, held: _Held, targets: list[Tensor]) -> None:
        start, among = held.start, held.keeper.among
        for index, size in enumerate(held.sizes):
            device = targets[index].device if targets else torch.device("cpu")
            if among is not None:
                device = among.device
            data = torch.zeros(size, dtype=torch.uint8, device=device)
            if held.keeper.is_this_rank:
                with self._noting_errors():
                    for piece, place in pieces(self.blocks, start, size):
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


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """Return the plain tensors that hold a tensor's values, with one value for each that `expand` has repeated."""
    parts = [part.detach() for part in dense_parts(tensor) if part.numel()]
    return [p[tuple(slice(None if stride else 1) for stride in p.stride())] if 0 in p.stride() else p for p in parts]


def _layout(tensor: Tensor) -> list[tuple[torch.Size, torch.dtype]]:
    return [(part.shape, part.dtype) for part in plain_parts(tensor)]


def _frozen(value: Any, pairs: list[tuple[_Held, Tensor]]) -> Any:
    """Copy containers, with a `_Held` for each dense tensor. Add those to ``pairs``."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        pairs.append((_Held(value), value))
        return pairs[-1][0]
    return _copied(value, lambda _, item: _frozen(item, pairs))


def _thawed(frozen: Any, current: Any, targets: dict[_Held, Tensor], *, replace: bool) -> Any:
    """Undo `_frozen`, with the tensors of ``current`` where they fit. Note in ``targets`` which are to be filled."""
    if isinstance(frozen, _Held):
        fits = isinstance(current, Tensor) and _layout(current) == frozen.layout
        if fits or replace:
            targets[frozen] = current if fits else frozen.make()
        return targets.get(frozen)
    items = dict(items_of(current))
    return _copied(frozen, lambda key, item: _thawed(item, items.get(key), targets, replace=replace))


def _copied(value: Any, change: Callable[[Any, Any], Any]) -> Any:
    """Copy a value, with ``change(key, item)`` for each item of a container. Other objects are shared."""
    if isinstance(value, dict | list | tuple):
        return rebuilt(value, change)
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value
