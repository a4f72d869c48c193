"""Squared norms of many tensors, added up by group in a few launches."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hstats.functional.devices import on_host
from lightning_hstats.torch_private import flattened, norm_of_each

_SMALL = 2**13  # values. Copying so many costs less than a norm of their own does
_ROW = 256  # values
_KIND = attrgetter("dtype", "device", "layout")


class Place(NamedTuple):
    """Where a tensor's squared norm goes."""

    group: int
    factor: float


class GroupedSquares:
    """A plan to measure lists of tensors like ``tensors``. Nothing here waits for the device.

    Small tensors are copied into the rows of one matrix, with zeros after those of each place. Each row is then a
    piece, and so is each large tensor. Looking at every tensor on every step would take longer than measuring it, so
    a plan that no longer fits shows that by raising `RuntimeError`.

    Args:
        places: For each tensor, or None for one that is left out.
        groups: How many there are.
    """

    def __init__(self, tensors: Sequence[Tensor], places: Sequence[Place | None], groups: int) -> None:
        used = {index: place for index, place in enumerate(places) if place is not None}
        self._groups, self._device = groups, tensors[min(used)].device if used else torch.device("cpu")
        dtypes = {tensors[index].dtype for index in used}
        self._dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        small = {i for i in used if tensors[i].numel() <= _SMALL and tensors[i].device == self._device}
        self._large = [index for index in used if index not in small]
        self._large_kinds = [_KIND(tensors[index]) for index in self._large]
        self.places = [used[index] for index in self._large]  #: of each piece
        self._padding: list[Tensor] = []  # indexed as if it followed the tensors
        # Flattening takes a call for each tensor, which those of one dimension can do without.
        self._shaped = self._in_rows(tensors, {i: used[i] for i in sorted(small) if tensors[i].ndim != 1})
        self._flat = self._in_rows(tensors, {i: used[i] for i in sorted(small) if tensors[i].ndim == 1})
        self._is_spread = any(tensors[index].device != self._device for index in self._large)
        # On a CPU a norm runs on one thread, and a product on all.
        self._takes_products = all(on_host(tensors[index]) for index in used) and dtypes == {torch.float32}

    def _in_rows(self, tensors: Sequence[Tensor], chosen: dict[int, Place]) -> list[int]:
        """Add rows for some tensors. Return the indices of those and of their padding, in the order of the rows."""
        by_place, order = defaultdict(list), []
        for index, place in chosen.items():
            by_place[place].append(index)
        zeros = tensors[min(chosen)].new_zeros(_ROW) if chosen else torch.empty(0)
        for place, indices in by_place.items():
            values = sum(tensors[index].numel() for index in indices)
            self.places += [place] * -(-values // _ROW)
            order += indices
            if values % _ROW:
                order.append(len(tensors) + len(self._padding))
                self._padding.append(zeros[values % _ROW :])
        return order

    def norms(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return the norm of each piece."""
        found = [self._norms_of_large([tensors[index] for index in self._large])] if self._large else []
        if self._shaped or self._flat:
            pick = [*tensors, *self._padding].__getitem__
            shaped = [flattened(list(map(pick, self._shaped)))] if self._shaped else []
            rows = torch.cat([*shaped, *map(pick, self._flat)]).view(len(self.places) - len(self._large), _ROW)
            found.append(torch.linalg.vector_norm(rows, dim=1, dtype=self._dtype))
        return torch.cat(found) if len(found) > 1 else found[0]

    def _norms_of_large(self, tensors: list[Tensor]) -> Tensor:
        if list(map(_KIND, tensors)) != self._large_kinds:
            raise RuntimeError("A tensor has another type or device than was planned for.")
        if self._takes_products:
            flats = [each.flatten() for each in tensors]
            return torch.stack([flat.dot(flat) for flat in flats]).sqrt_()
        norms = norm_of_each(tensors, self._dtype)
        return torch.stack([norm.to(self._device) for norm in norms] if self._is_spread else norms)

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return the ``[groups]`` sums."""
        if not self.places:
            return torch.zeros(self._groups, device=self._device)
        squares = self.norms(tensors).square_()
        members, factors, zero = self._weights
        squares = squares if factors is None else squares.mul_(factors)
        return torch.where(members, squares, zero).sum(1)  # a product would spread one infinity to all groups

    @cached_property
    def _weights(self) -> tuple[Tensor, Tensor | None, Tensor]:
        """Which pieces each group holds, ``[groups, pieces]``, their factors unless all are 1, and a zero."""
        owners, factors = torch.tensor(self.places, dtype=torch.float32, device="cpu").unbind(1)
        members = (owners == torch.arange(self._groups, device="cpu")[:, None]).to(self._device, non_blocking=True)
        zero = factors.new_zeros(()).to(self._device, non_blocking=True)
        if all(place.factor == 1 for place in self.places):
            return members, None, zero
        return members, factors.contiguous().to(self._device, non_blocking=True), zero
