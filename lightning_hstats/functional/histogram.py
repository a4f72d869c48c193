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
    # Selecting is slow on a CPU. The special columns come after the bins, so a maximum selects them.
    logs = values.log10()
    finite = logs.nan_to_num(0.0, 0.0, 0.0)
    special = logs.sub_(finite).nan_to_num_(nan=NON_FINITE, posinf=NON_FINITE, neginf=ZERO)
    index = finite.mul_(BINS_PER_DECADE).sub_(LOWEST_DECADE * BINS_PER_DECADE).clamp_max_(BINS - 1).clamp_min_(special)
    return (index if mask is None else index.clamp_min_((~mask).to(index.dtype).mul_(IGNORED))).long()


def quantile(counts: Tensor, largest: Tensor, q: float) -> Tensor:
    """Each row's quantile, interpolated between ranks as NumPy's is. ``counts`` is ``[rows, COLUMNS]``."""
    below = torch.cat([counts[:, ZERO, None], counts[:, :BINS]], dim=1).cumsum(1)
    total = below[:, -1:]
    rank = q * (total - 1).double()
    found = torch.searchsorted(below, torch.cat([rank.floor(), rank.ceil()], dim=1).long(), right=True)
    middles = 10 ** ((found.double() - 0.5) / BINS_PER_DECADE + LOWEST_DECADE)
    low, high = torch.where(found == 0, 0.0, middles).minimum(largest[:, None]).unbind(1)
    return torch.where(total[:, 0] > 0, torch.lerp(low, high, rank[:, 0].frac()), torch.nan)
