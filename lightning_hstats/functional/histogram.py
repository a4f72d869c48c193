"""Histograms over fixed log-spaced bins, which merge by addition."""

import torch
from torch import Tensor

from lightning_hstats.records.jumps import BINS, BINS_PER_DECADE, LOWEST_DECADE

ZERO, NON_FINITE, IGNORED = BINS, BINS + 1, BINS + 2  # columns after the bins
COLUMNS = BINS + 3


def columns(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """The histogram column of each non-negative value. Values out of range go to the outermost bins.

    >>> columns(torch.tensor([1.0, 10.0, 0.0, float("nan")])).tolist() == [1536, 1664, ZERO, NON_FINITE]
    True
    """
    scaled = values.log10().mul_(BINS_PER_DECADE).sub_(LOWEST_DECADE * BINS_PER_DECADE)
    # Only what is out of range and finite may be clamped: -inf stands for a zero.
    index = torch.where(scaled.abs() < torch.inf, scaled.clamp(0, BINS - 1), scaled)
    index = index.nan_to_num_(nan=NON_FINITE, posinf=NON_FINITE, neginf=ZERO)
    return (index if mask is None else torch.where(mask, index, IGNORED)).long()


def quantile(counts: Tensor, largest: Tensor, q: float) -> Tensor:
    """Each row's quantile, interpolated between ranks as NumPy's is. ``counts`` is ``[rows, COLUMNS]``."""
    below = torch.cat([counts[:, ZERO, None], counts[:, :BINS]], dim=1).cumsum(1)
    total = below[:, -1:]
    rank = q * (total - 1).double()
    found = torch.searchsorted(below, torch.cat([rank.floor(), rank.ceil()], dim=1).long(), right=True)
    middles = 10 ** ((found.double() - 0.5) / BINS_PER_DECADE + LOWEST_DECADE)
    low, high = torch.where(found == 0, 0.0, middles).minimum(largest[:, None]).unbind(1)
    return torch.where(total[:, 0] > 0, torch.lerp(low, high, rank[:, 0].frac()), torch.nan)
