"""Histograms over fixed log-spaced bins, which merge by addition."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_hstats.records.base import Array
from lightning_hstats.records.jumps import BINS, BINS_PER_DECADE, LOWEST_DECADE

ZERO, NON_FINITE, IGNORED = BINS, BINS + 1, BINS + 2  # columns after the bins
COLUMNS = BINS + 3


class Tally(NamedTuple):
    """A histogram for each layer."""

    counts: Tensor  # [layers, COLUMNS], int64
    total: Tensor  # [layers], float64: of the finite values
    largest: Tensor  # likewise


def count(values: Tensor, mask: Tensor | None, into: Tally) -> None:
    """Add ``[layers, n]`` values where ``mask``, ``[n]``, is true."""
    index = columns(values, mask)
    into.counts.scatter_add_(1, index, index.new_ones(()).expand_as(index))
    positive = values.nan_to_num(0.0, 0.0, 0.0).clamp_min_(0)
    if mask is not None:
        positive.mul_(mask.to(positive.dtype))
    into.total.add_(positive.sum(1, dtype=torch.float64))
    into.largest.clamp_min_(positive.amax(1))


def columns(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """The histogram column of each non-negative value. Values out of range go to the outermost bins.

    >>> columns(torch.tensor([1.0, 10.0, 0.0, float("nan")])).tolist() == [1536, 1664, ZERO, NON_FINITE]
    True
    """
    # Selecting is slow on a CPU. The special columns come after the bins, so a maximum selects them.
    logs = values.log10()
    finite = logs.nan_to_num(0.0, 0.0, 0.0)
    special = logs.sub_(finite).nan_to_num_(nan=NON_FINITE, posinf=NON_FINITE, neginf=ZERO)
    index = finite.mul_(BINS_PER_DECADE).sub_(LOWEST_DECADE * BINS_PER_DECADE).clamp_max_(BINS - 1).clamp_min_(special)
    return (index if mask is None else index.clamp_min_((~mask).to(index.dtype).mul_(IGNORED))).long()


def statistics(counts: Array, total: Array, largest: Array) -> dict[str, Array]:
    """Return what a `Tally` says of each layer. The mean, the quantiles and the maximum of an empty one are NaN."""
    first, stop = used_bins(counts)
    below = np.concatenate([counts[:, ZERO, None], counts[:, first:stop]], axis=1).cumsum(1)
    finite = below[:, -1].copy()
    sized = {
        "mean": total / np.maximum(finite, 1),
        "p50": _quantile(below, first, largest, 0.5),
        "p99": _quantile(below, first, largest, 0.99),
        "max": largest,
    }
    return {
        "count": finite,
        **{name: np.where(finite > 0, values, np.nan) for name, values in sized.items()},
        "zeros": counts[:, ZERO].copy(),
        "non_finite": counts[:, NON_FINITE].copy(),
    }


def used_bins(counts: Array) -> tuple[int, int]:
    """Return the first bin that any layer has used, and the one after the last."""
    used = np.flatnonzero(counts[:, :BINS].any(0))
    return (int(used[0]), int(used[-1]) + 1) if used.size else (0, 0)


def _quantile(below: Array, first: int, largest: Array, q: float) -> Array:
    """Return each row's quantile, interpolated between ranks as NumPy's is.

    Args:
        below: Adds up the zeros, and then the bins from the ``first`` on.
    """
    rank = q * (below[:, -1] - 1)
    ends = []
    for whole_rank in (np.floor(rank), np.ceil(rank)):
        found = (below <= whole_rank.astype(np.int64)[:, None]).sum(1)
        middles = 10 ** ((first + found - 0.5) / BINS_PER_DECADE + LOWEST_DECADE)
        ends.append(np.minimum(np.where(found == 0, 0.0, middles), largest))
    between: Array = ends[0] + (ends[1] - ends[0]) * (rank % 1)
    return between
