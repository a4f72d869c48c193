"""The few snapshots that are kept: taking one, choosing one, and restoring it on all ranks."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_hstats.distributed import Ranks
from lightning_hstats.errors import SetupError
from lightning_hstats.health.recovery import host_memory, slots
from lightning_hstats.health.recovery.copies import Copy
from lightning_hstats.health.recovery.decision import Level
from lightning_hstats.health.recovery.forms import float_parts
from lightning_hstats.health.recovery.frozen import FrozenWeights
from lightning_hstats.health.recovery.host_memory import HostMemory, in_words
from lightning_hstats.health.recovery.slots import Slot
from lightning_hstats.model.discovery.parameters import parameters_of
from lightning_hstats.model.discovery.sharding import Sharding, local_part

_MARGIN = 8  # healthy steps that make a snapshot good: a cause can come this long before its spike
_HORIZON = 50  # steps by which a sudden or lasting change may be found after its onset
_USABLE = 0.9  # of the free memory
_REGROWTH = 1.1  # of a snapshot's size, from which the free memory is checked again

Source = Callable[[], Sequence[Slot]]


class SnapshotError(SetupError):
    """Taking or restoring a snapshot failed on some rank. It is raised on all."""


@dataclass(eq=False)
class Snapshot:
    """Training as it was when ``step`` began."""

    step: int
    baselines: Any  # the detector's
    level: Level
    copies: list[Copy]
    is_good: bool = False  # the steps after it were judged healthy

    def is_good_for(self, onset: int) -> bool:
        """Whether a step on these weights was healthy. A slow drift may be dated to before one that passed as good."""
        return self.is_good or self.step < onset


class _Bytes(NamedTuple):
    each: int  # snapshot
    once: int  # for the frozen weights


class Snapshots:
    """Every rank must make the same calls, and they hold snapshots of the same steps.

    Args:
        modules: Lists those whose parameters and buffers are copied, the model first.
        others: Further places to copy.
        period: Steps between two snapshots.
    """

    def __init__(
        self,
        modules: Callable[[], list[nn.Module]],
        others: Sequence[Slot],
        sharding: Sharding,
        ranks: Ranks,
        period: int,
    ) -> None:
        self._modules, self._sharding, self._ranks = modules, sharding, ranks
        self._sources: list[Source] = [lambda: [*slots.module_slots(modules(), self._left_out), *others]]
        self._frozen: FrozenWeights | None = None
        self._shared: list[Copy] = []  # of the frozen weights, for all snapshots
        self._left_out: set[int] = set()  # the ids of those that the latest snapshot need not hold
        self._memory, self._checked = HostMemory(ranks.device), 0
        self.optimizers: list[Optimizer] = []
        self.held: list[Snapshot] = []  # oldest first
        self.margin = min(_MARGIN, period)
        self.most = 3 if 2 * period >= _HORIZON else 4

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """Copy an optimizer from now on. It has not updated yet, so its present state is that of every snapshot."""
        self.optimizers.append(optimizer)
        self._add(lambda: slots.optimizer_slots(optimizer, self._modules()))

    def add_scaler(self, scaler: Any) -> None:
        self._add(lambda: [slots.scaler_slot(scaler)], first=True)  # it waits for the device, so before any copy

    def take(self, step: int, baselines: Any, level: Level, healthy_until: int) -> Snapshot:
        """Take a snapshot, in place of the one that is least needed. Steps before ``healthy_until`` were healthy."""
        if len(self.held) == self.most:
            dropped = self._least_needed(healthy_until)
            self.held.remove(dropped)
            self._memory.recycle([block for copy in dropped.copies for block in copy.blocks])
        self._sharding.reshard()
        if self._frozen is None:
            self._copy_frozen_weights()
        else:
            self._left_out = self._frozen.unchanged()
        self.held.append(Snapshot(step, baselines, level, self._copies(self._sources, 0)))
        self._memory.recycle([])
        return self.held[-1]

    def _least_needed(self, healthy_until: int) -> Snapshot:
        if healthy_until - self.held[1].step >= _HORIZON:
            return self.held[0]
        newest, before = self.held[-1], self.held[-2]
        return before if newest.is_good and newest.step + self.margin <= healthy_until else newest

    def _copy_frozen_weights(self) -> None:
        self._frozen = frozen = FrozenWeights(self._modules()[0], self._ranks)
        self._left_out = {id(slot.read()) for slot in frozen.slots}
        if frozen.slots:
            with _outside_autograd():
                self._shared = [Copy(lambda: frozen.slots, self._ranks)]
                self._check_memory(0)
                self._fill(self._shared)

    def join(self) -> None:
        """Call it before anything changes the weights: the latest snapshot may still be reading them."""
        self._memory.join()

    def note_healthy(self, until: int) -> None:
        for snapshot in self.held:
            snapshot.is_good |= snapshot.step + self.margin <= until

    def best_for(self, onset: int) -> Snapshot:
        """Return the snapshot to go back to from an incident: the newest from well before it, or else the oldest."""
        before = [snapshot for snapshot in self.held if snapshot.step + self.margin <= onset]
        return before[-1] if before else self.held[0]

    def drop_after(self, snapshot: Snapshot) -> None:
        del self.held[self.held.index(snapshot) + 1 :]

    def restore(self, snapshot: Snapshot) -> None:
        """Put training back."""
        self.join()
        self._sharding.reshard()  # after a validation, FSDP's root still holds whole weights
        copies = [*self._shared, *snapshot.copies]
        with _outside_autograd():
            for copy in self._shared:
                copy.restore(but=_keys(snapshot.copies))  # which hold the frozen weights that had changed
            for copy in snapshot.copies:
                copy.restore()
            for parameter in (p for optimizer in self.optimizers for p in parameters_of(optimizer)):
                if parameter.grad is not None:  # a loop may add the next gradients to these
                    parameter.grad.zero_()
        self._agree(copies, "restored", self._unrestored(_keys(copies)))

    def _unrestored(self, restored: Collection[Hashable]) -> Exception | None:
        """Look at what was added after the snapshot. A new cache, or a new average of the weights, may be sound."""
        modules = self._modules()
        own = {id(parameter) for parameter in modules[0].parameters()}
        for slot in slots.module_slots(modules):
            if slot.key is not None and slot.key not in restored:
                tensor = slot.read()
                if id(tensor) in own or any(part.isnan().any() for part in float_parts(tensor)):
                    return ValueError(f"the tensor {slot.key[1]!r} was added to a module after the snapshot")
        return None

    def describe_memory(self) -> str:
        """Say how much memory the snapshots will take, or raise `SetupError` if that is not free."""
        with _outside_autograd():
            size = sum(Copy(source, self._ranks).size for source in self._sources)
        # A loss scaler may have skipped every update so far.
        waiting = [p for each in self.optimizers if slots.awaits_state(each) for p in parameters_of(each)]
        moments = 2 * sum(local_part(parameter).nbytes for parameter in waiting if parameter.requires_grad)
        size += moments // (1 if self._sharding.passes_are_collective else self._ranks.size)
        each, once = self._check_memory(size)
        frozen = f" and one copy of {in_words(once)} of frozen weights" if self._shared else ""
        return (
            f"{self.most} of {in_words(each)} each{frozen}, {in_words(self.most * each + once)} of this host's memory"
        )

    def clear(self) -> None:
        self.join()
        self.held, self._sources, self._modules, self.optimizers = [], [], list, []
        self._frozen, self._shared = None, []
        self._memory.recycle([])

    def _add(self, source: Source, *, first: bool = False) -> None:
        self._sources.insert(0 if first else len(self._sources), source)
        for snapshot in self.held:
            snapshot.copies += self._copies([source], sum(copy.size for copy in snapshot.copies))

    def _copies(self, sources: Sequence[Source], beside: int) -> list[Copy]:
        """Copy ``sources`` for a snapshot that holds ``beside`` bytes already."""
        with _outside_autograd():
            copies = [Copy(source, self._ranks) for source in sources]
            size = beside + sum(copy.size for copy in copies)
            if self._ranks.any(size > _REGROWTH * self._checked)[0]:
                self._check_memory(size)
            self._fill(copies)
        return copies

    def _fill(self, copies: list[Copy]) -> None:
        for copy in copies:
            copy.allocate(self._memory)
        # Agreeing reads from the device, which would wait for the copies. Their own errors are told next time.
        self._agree([*copies, *self._all_copies()], "taken")
        for copy in copies:
            copy.fill(self._memory)

    def _all_copies(self) -> list[Copy]:
        return [*self._shared, *(copy for snapshot in self.held for copy in snapshot.copies)]

    def _check_memory(self, size: int) -> _Bytes:
        """Return the bytes on this host, if a full set of snapshots of ``size`` bytes on this rank fits."""
        self._checked, ranks = size, self._ranks
        each = host_memory.on_this_host(size, ranks)
        once = host_memory.on_this_host(sum(copy.size for copy in self._shared), ranks)
        held = host_memory.on_this_host(sum(copy.size for copy in self._all_copies() if copy.blocks), ranks)
        free, needed, problem = host_memory.free_bytes(), self.most * each + once, None
        if free is not None and needed - held > _USABLE * free:
            problem = (
                f"`recovery` needs at least {in_words(needed)} of host memory for {self.most} snapshots, but rank "
                f"{ranks.rank}'s host has {in_words(free + held)} free. Give the job more memory, spread it over more "
                "hosts, or omit `recovery`."
            )
        if problem := ranks.elect(problem):
            raise SnapshotError(problem)
        return _Bytes(each, once)

    def _agree(self, copies: Sequence[Copy], done: str, other_error: Exception | None = None) -> None:
        error = next((copy.error for copy in copies if copy.error), other_error)
        problem = error and f"A snapshot could not be {done} on rank {self._ranks.rank}: {error!r:.300}."
        if problem := self._ranks.elect(problem):
            raise SnapshotError(problem) from error


def _keys(copies: Sequence[Copy]) -> set[Hashable]:
    return {slot.key for copy in copies for slot in copy.slots}


@contextmanager
def _outside_autograd() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield
