"""Norms of hidden states, and distances between them."""

import torch
from torch import Tensor


def widened(values: Tensor) -> Tensor:
    """At least float32: 16-bit squares overflow, and 16-bit differences round."""
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def norms(states: Tensor) -> Tensor:
    """``[..., width]`` to ``[...]``"""
    # An accelerator widens 16-bit values as it reads them, with no copy.
    states = states if states.dtype.itemsize > 1 else states.float()
    lengths: Tensor = torch.linalg.vector_norm(
        states, dim=-1, dtype=None if states.dtype.itemsize > 2 else torch.float32
    )
    return lengths


def distances(before: Tensor, after: Tensor) -> Tensor:
    """``[..., width]`` twice, to ``[...]``"""
    return norms(widened(after) - before)


def token_distances(states: Tensor) -> Tensor:
    """``[..., time, width]`` to ``[..., time - 1]``: from each place to the next.

    >>> token_distances(torch.tensor([[0.0, 0.0], [3.0, 4.0], [3.0, 5.0]]))
    tensor([5., 1.])
    """
    states = widened(states)
    return distances(states[..., :-1, :], states[..., 1:, :])
