"""Squared norms of many tensors, added up by group in a few launches."""

from collections.abc import Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from lightning_hstats.functional.devices import on_host
from lightning_hstats.torch_private import norm_of_each

_LEAST_VALUES = 4096


class GroupedSquares:
    """Adds up the squared norms of tensors into ``groups`` sums, without waiting for the device."""

    def __init__(self, groups: int) -> None:
        self._plan = lru_cache(maxsize=8)(partial(_plan, groups))

    def __call__(self, tensors: list[Tensor], places: Sequence[tuple[int, float]]) -> Tensor:
        """Return ``[groups]`` sums. ``places`` holds each tensor's group, and the factor of its square."""
        squares = _square_of_each(tensors)
        members, factors, zero = self._plan(tuple(places), squares.device)
        squares = squares if factors is None else squares * factors
        return torch.where(members, squares, zero).sum(1)  # a product would spread one infinity to all groups


def _plan(
    groups: int, places: tuple[tuple[int, float], ...], device: torch.device
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return which tensors each group holds, ``[groups, tensors]``, their factors unless all are 1, and a zero."""
    owners, factors = torch.tensor(places, dtype=torch.float32, device="cpu").unbind(1)
    members = (owners == torch.arange(groups, device="cpu")[:, None]).to(device, non_blocking=True)
    zero = factors.new_zeros(()).to(device, non_blocking=True)
    if all(factor == 1 for _, factor in places):
        return members, None, zero
    return members, factors.contiguous().to(device, non_blocking=True), zero


def sizes_of(tensors: list[Tensor]) -> Tensor:
    """Return ``[tensors]`` values that are finite where a tensor's norm is, in as few launches as possible."""
    return _products(tensors) if _suit_products(tensors) else _norms(tensors)


def _square_of_each(tensors: list[Tensor]) -> Tensor:
    return _products(tensors) if _suit_products(tensors) else _norms(tensors).square()


def _suit_products(tensors: list[Tensor]) -> bool:
    """On a CPU a norm runs on one thread, and a product on all. That pays for a call each only if they are large."""
    if not on_host(tensors[0]) or sum(map(Tensor.numel, tensors)) < _LEAST_VALUES * len(tensors):
        return False
    return all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors)


def _products(tensors: list[Tensor]) -> Tensor:
    flats = [tensor.view(-1) if tensor.is_contiguous() else tensor.flatten() for tensor in tensors]
    return torch.stack([flat.dot(flat) for flat in flats])


def _norms(tensors: list[Tensor]) -> Tensor:
    is_double = torch.float64 in {tensor.dtype for tensor in tensors}
    norms = norm_of_each(tensors, torch.float64 if is_double else torch.float32)
    if len({tensor.device for tensor in tensors}) > 1:
        norms = [norm.to(tensors[0].device) for norm in norms]
    return torch.stack(norms)
