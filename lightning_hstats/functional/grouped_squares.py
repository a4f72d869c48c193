"""Squared norms of many tensors, added up by group in a few launches."""

from collections.abc import Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from lightning_hstats.functional.devices import on_host
from lightning_hstats.torch_private import norm_of_each


class GroupedSquares:
    """Adds up the squared norms of tensors into ``groups`` sums, without waiting for the device."""

    def __init__(self, groups: int) -> None:
        self._plan = lru_cache(maxsize=8)(partial(_plan, groups))

    def __call__(self, tensors: list[Tensor], places: Sequence[tuple[int, float]]) -> Tensor:
        """Return ``[groups]`` sums. ``places`` holds each tensor's group, and the factor of its square."""
        squares = _square_of_each(tensors)
        members, factors, zero = self._plan(tuple(places), squares.device)
        return torch.where(members, squares * factors, zero).sum(1)  # a product would spread one infinity to all groups


def _plan(groups: int, places: tuple[tuple[int, float], ...], device: torch.device) -> tuple[Tensor, ...]:
    """Return which tensors each group holds, ``[groups, tensors]``, their factors, and a zero."""
    owners, factors = torch.tensor(places, dtype=torch.float32, device="cpu").unbind(1)
    members = owners == torch.arange(groups, device="cpu")[:, None]
    return tuple(each.to(device, non_blocking=True) for each in (members, factors.contiguous(), factors.new_zeros(())))


def _square_of_each(tensors: list[Tensor]) -> Tensor:
    device, kinds = tensors[0].device, {tensor.dtype for tensor in tensors}
    if kinds == {torch.float32} and all(map(on_host, tensors)):
        # There a norm runs on one thread, and a product on all.
        flats = [tensor.view(-1) if tensor.is_contiguous() else tensor.flatten() for tensor in tensors]
        return torch.stack([flat.dot(flat) for flat in flats])
    norms = norm_of_each(tensors, torch.float64 if torch.float64 in kinds else torch.float32)
    return torch.stack([norm if norm.device == device else norm.to(device) for norm in norms]).square()
