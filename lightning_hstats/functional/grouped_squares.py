"""Squared norms of many tensors, added up by group in a few launches."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_hstats.functional.devices import on_host
from lightning_hstats.torch_private import flattened, norm_of_each

_SMALL = 2**13  # values. Copying so many costs less than a norm of their own does
_KIND = attrgetter("dtype", "device")


class Place(NamedTuple):
    """Where a tensor's squared norm goes."""

    group: int
    factor: float


class GroupedSquares:
    """A plan to measure lists of tensors like ``tensors``. Nothing here waits for the device.

    Small tensors of one place are joined, and measured as one piece. Each other tensor is a piece by itself.

    Args:
        places: For each tensor, or None for one that is left out.
        groups: How many there are.
    """

    def __init__(self, tensors: list[Tensor], places: Sequence[Place | None], groups: int) -> None:
        self._outline, self._groups = _outline(tensors), groups
        used = {index: place for index, place in enumerate(places) if place is not None}
        self._device = tensors[min(used)].device if used else torch.device("cpu")
        small, self._large = defaultdict(list), []
        for index, place in used.items():
            if tensors[index].numel() <= _SMALL and tensors[index].device == self._device:
                small[place].append(index)
            else:
                self._large.append(index)
        self._small = [index for indices in small.values() for index in indices]
        self._lengths = [sum(tensors[index].numel() for index in indices) for indices in small.values()]
        self.places = [*(used[index] for index in self._large), *small]  #: of each piece
        dtypes = {tensors[index].dtype for index in used}
        self._dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        self._is_spread = any(tensors[index].device != self._device for index in used)
        # On a CPU a norm runs on one thread, and a product on all.
        is_on_host = all(on_host(tensors[index]) for index in used)
        self._takes_products = bool(self._large) and is_on_host and dtypes == {torch.float32}

    def fits(self, tensors: list[Tensor]) -> bool:
        """Whether the plan still holds for these tensors."""
        return _outline(tensors) == self._outline

    def sizes(self, tensors: list[Tensor]) -> Tensor:
        """Return a value for each piece, which is finite if the piece's norm is."""
        pieces = [tensors[index] for index in self._large]
        if self._small:
            pieces += flattened([tensors[index] for index in self._small]).split_with_sizes(self._lengths)
        if self._takes_products:
            flats = [piece.reshape(-1) for piece in pieces]
            return torch.stack([flat.dot(flat) for flat in flats])
        norms = norm_of_each(pieces, self._dtype)
        return torch.stack([norm.to(self._device) for norm in norms] if self._is_spread else norms)

    def __call__(self, tensors: list[Tensor]) -> Tensor:
        """Return the ``[groups]`` sums."""
        squares = self.sizes(tensors) if self._takes_products else self.sizes(tensors).square()
        members, factors, zero = self._weights
        squares = squares if factors is None else squares * factors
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


def _outline(tensors: list[Tensor]) -> tuple[Any, ...]:
    return list(map(Tensor.numel, tensors)), list(map(_KIND, tensors))
