"""Dealing out what several ranks hold alike, so that only one of them keeps a copy.

Replicas are found by their content. That holds for any way of splitting a model or an optimizer, and a rank whose
values have come to differ keeps its own.
"""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_hstats.distributed import Ranks, Share
from lightning_hstats.model.discovery.sharding import is_distributed

_COLUMNS = 1021  # a prime, so that the checksum changes when values move by whole rows
_PRIME, _MODULUS = 2**31 - 1, 2**55 - 55


class Keeper(NamedTuple):
    """Who keeps the copy of some tensors."""

    is_this_rank: bool = True
    among: Ranks | None = None  # the ranks that hold the same values; None if no other does


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a plain tensor's values as one row of bytes: a view, where it is contiguous."""
    flat = tensor.detach().contiguous().view(-1)
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)  # one element may have any stride


def replica_group(tensor: Tensor) -> Any:
    """Return the process group along which a DTensor is replicated. None stands for all ranks."""
    if is_distributed(tensor):
        for axis, placement in enumerate(tensor.placements):
            if placement.is_replicate() and tensor.device_mesh.size(axis) > 1:
                return tensor.device_mesh.get_group(axis)
    return None


def may_have_replicas(tensor: Tensor) -> bool:
    return not is_distributed(tensor) or replica_group(tensor) is not None


def checksum(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    """Reduce the shapes and bits of some tensors to one integer, without waiting for the device."""
    layout = zlib.crc32(ascii([(part.shape, part.dtype) for part in parts]).encode())
    total = torch.full((), layout + 1, dtype=torch.int64, device=device)
    for part in parts:
        data = as_bytes(part)
        fits = len(data) % 4 == 0 and data.storage_offset() % 4 == 0
        words = data.view(torch.int32) if fits and len(data) else data
        whole = len(words) - len(words) % _COLUMNS
        sums = torch.cat([words[:whole].view(-1, _COLUMNS).sum(0, dtype=words.dtype), words[whole:]]).long()
        # Weights that grow evenly would give all shifts of a pattern one sum.
        weights = (torch.arange(1, len(sums) + 1, device=sums.device) * 1_103_515_245 % _PRIME) ** 2 % _PRIME
        total = (total * 31 + (sums * weights).sum().to(device)) % _MODULUS
    return total


def deal(checksums: Sequence[Tensor], sizes: Sequence[int], groups: Sequence[Any], ranks: Ranks) -> list[Keeper]:
    """Choose a keeper for each item. Every rank must call it.

    Args:
        checksums: Of each item.
        sizes: In bytes.
        groups: From `replica_group`.
    """
    keepers = [Keeper()] * len(sizes)
    for group in dict.fromkeys([None, *groups]):
        among = ranks if group is None else Ranks(ranks.device, group)
        items = [index for index, each in enumerate(groups) if each is group]
        own = torch.stack([checksums[i] for i in items]) if items else torch.zeros(0, dtype=torch.int64)
        extremes = Share(torch.stack([own, -own], 1), "max", 0)
        among.merge([extremes])
        alike = (extremes.value.sum(1) == 0).tolist()
        loads = [0] * among.size
        for index in sorted((i for i, same in zip(items, alike, strict=False) if same), key=lambda i: -sizes[i]):
            keeper = loads.index(min(loads))
            loads[keeper] += sizes[index]
            keepers[index] = Keeper(keeper == among.rank, among)
    return keepers
