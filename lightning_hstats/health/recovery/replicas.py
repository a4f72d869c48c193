"""Spreads what several ranks hold alike over them, so that only one keeps each copy.

Replicas are found by their content. That holds for any way of splitting a model or an optimizer, and a rank whose
values have come to differ keeps its own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_hstats.distributed import Ranks, Share


class Keeper(NamedTuple):
    """Who keeps the copy of some tensors."""

    is_this_rank: bool = True
    among: Ranks | None = None  # the ranks that hold the same values; None if no other does


def choose_keepers(
    checksums: Sequence[Tensor], sizes: Sequence[int], groups: Sequence[Any], ranks: Ranks
) -> list[Keeper]:
    """Choose a keeper for each item. Every rank must call it.

    Args:
        checksums: Of each item.
        sizes: In bytes.
        groups: The process group that may hold replicas of each. None stands for all ranks.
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
