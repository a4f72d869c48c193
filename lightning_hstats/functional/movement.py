"""How far outputs move between two variants of a pass, and how much of that is noise."""

from collections.abc import Sequence
from itertools import combinations, product

import torch
from torch import Tensor

OVER_NOISE = 8  # times the movement between equal passes, which a GPU's kernels may show


def movement(before: Tensor, after: Tensor) -> Tensor:
    """Return the distance between ``[positions, width]`` outputs, relative to the norm of each of ``before``."""
    distance: Tensor = (after - before).norm(dim=-1)
    return distance / before.square().sum(-1).sqrt().clamp_min(1e-30)


def movement_beyond_noise(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    """Return the ``[positions]`` movement between all repeats of two variants, and 0 where noise explains it.

    A router that is undecided can flip in one repeat and not in the next, so the smallest movement counts.

    >>> base, noisy, moved = torch.tensor([[[1.0], [1.0]], [[1.5], [1.0]], [[2.0], [2.0]]])
    >>> movement_beyond_noise([base, noisy], [moved, moved])
    tensor([0., 1.])
    """
    size = torch.stack([movement(*pair) for pair in product(first, second)]).amin(0)
    equal_pairs = [*combinations(first, 2), *combinations(second, 2)]
    if not equal_pairs or not len(size):
        return size
    noise = torch.stack([movement(*pair) for pair in equal_pairs]).amax(0)
    return size.masked_fill(size <= OVER_NOISE * noise.clamp_min(noise.median()), 0.0)
