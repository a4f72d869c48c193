"""Joining the results of work that is done in chunks to bound its memory."""

from collections.abc import Iterable, Sequence

from torch import Tensor


def concat_chunks(chunks: Iterable[Sequence[Tensor]], length: int, dim: int) -> Sequence[Tensor]:
    """Concatenate each of the chunks' results along ``dim``, where they add up to ``length``.

    Each chunk is copied as it comes. Small results that were kept in a list would lie between the chunks' large
    temporaries, and keep malloc from reusing any of those.

    >>> import torch
    >>> concat_chunks(((part, -part) for part in torch.arange(3).split(2)), length=3, dim=0)
    [tensor([0, 1, 2]), tensor([ 0, -1, -2])]
    """
    wholes: list[Tensor] = []
    done = 0
    for parts in chunks:
        size = parts[0].shape[dim]
        if size == length:
            return parts
        if not wholes:
            wholes = [part.new_empty(*part.shape[:dim], length, *part.shape[dim + 1 :]) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole.narrow(dim, done, size).copy_(part)
        done += size
    if done != length:
        raise ValueError(f"the chunks add up to a length of {done}, not {length}")
    return wholes
