"""A copy of some slots in host memory, and putting it back in place."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_hstats.distributed import Ranks, summed_over
from lightning_hstats.functional.checksum import as_bytes, checksum
from lightning_hstats.health.recovery import replicas
from lightning_hstats.health.recovery.forms import Form, plain_parts
from lightning_hstats.health.recovery.host_memory import HostMemory, pieces
from lightning_hstats.health.recovery.slots import Slot
from lightning_hstats.model.discovery.nested import items_of, leaves, rebuilt, tensors_in
from lightning_hstats.model.discovery.sharding import is_distributed, replica_groups

_LEAST_SHARED = 64  # bytes; every rank keeps its own step counts and other scalars


class _Held:
    """Stands for a tensor in a slot's value. It keeps no device memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.form = Form(tensor)
        self.sizes = [part.nbytes for part in self.form.parts(tensor)]
        self.start = 0  # of its bytes in the blocks
        self.keeper = replicas.Keeper()


@dataclass
class _Attributes:
    """Stands for an object that holds tensors, such as a projector in an optimizer's state."""

    owner: Any
    frozen: dict[str, Any]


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
                among = replica_groups(source.tensor) if is_distributed(source.tensor) else [None]
                if among and sum(source.held.sizes) >= _LEAST_SHARED:
                    shared.append(source.held)
                    checksums.append(checksum(plain_parts(source.tensor), ranks.device))
                    groups.append(among[0])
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
                for part in held.form.parts(tensor):
                    with memory.copying_from(part.device, beside=beside) as queued:
                        data = as_bytes(part)
                        for piece, place in pieces(self.blocks, start, len(data)):
                            piece.copy_(data[place], non_blocking=queued)
                    start += part.nbytes

    @property
    def slots(self) -> list[Slot]:
        return [value.slot for value in self._values]

    def restore(self, but: Collection[Hashable] = ()) -> None:
        """Put the values back, into the tensors that are there now wherever they fit. Skip slots with these keys."""
        for slot, frozen, helds in self._values:
            if slot.key in but:
                continue
            targets: dict[_Held, list[Tensor]] = {}
            with self._noting_errors():
                slot.write(_thawed(frozen, slot.read(), targets))
            for held in helds:
                self._put_back(held, targets.get(held, []))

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


def _frozen(value: Any, pairs: list[tuple[_Held, Tensor]]) -> Any:
    """Copy containers, with a `_Held` for each dense tensor. Add those to ``pairs``."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        pairs.append((_Held(value), value))
        return pairs[-1][0]
    if attributes := _state_of(value):
        return _Attributes(value, _frozen(attributes, pairs))
    return _copied(value, lambda _, item: _frozen(item, pairs))


def _state_of(value: Any) -> dict[str, Any]:
    """Return the tensors and numbers of an object that holds tensors. Other objects inside it are left alone."""
    if isinstance(value, Tensor | dict | list | tuple) or callable(value):
        return {}
    state = {
        name: item
        for name, item in getattr(value, "__dict__", {}).items()
        if all(isinstance(leaf, Tensor | int | float | None) for leaf in leaves(item).values())
    }
    return state if tensors_in(state) else {}


def _thawed(frozen: Any, current: Any, targets: dict[_Held, list[Tensor]]) -> Any:
    """Undo `_frozen`, with the tensors of ``current`` where they fit. Note in ``targets`` which are to be filled."""
    if isinstance(frozen, _Held):
        tensor = frozen.form.fitted(current)
        targets[frozen] = frozen.form.parts(tensor)
        return tensor
    if isinstance(frozen, _Attributes):
        vars(frozen.owner).update(_thawed(frozen.frozen, vars(frozen.owner), targets))
        return frozen.owner
    items = dict(items_of(current))
    return _copied(frozen, lambda key, item: _thawed(item, items.get(key), targets))


def _copied(value: Any, change: Callable[[Any, Any], Any]) -> Any:
    """Copy a value, with ``change(key, item)`` for each item of a container. Other objects are shared."""
    if isinstance(value, dict | list | tuple):
        return rebuilt(value, change)
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value
