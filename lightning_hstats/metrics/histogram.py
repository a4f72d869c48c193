"""Distributions of non-negative values, one per layer."""

from typing import Any

import torch
from torch import Tensor

from lightning_hstats.functional import histogram
from lightning_hstats.functional.jumps import token_distances
from lightning_hstats.metrics.mergeable import Mergeable
from lightning_hstats.records.jumps import BINS, Distribution


class LogHistogram(Mergeable):
    """Count, mean and maximum exactly, and quantiles within 1%, in constant memory.

    >>> metric = LogHistogram()
    >>> metric.update(torch.tensor([[1.0, 2.0, 6.0, torch.nan]]))
    >>> {name: float(metric.compute()[name]) for name in ("count", "mean", "max", "non_finite")}
    {'count': 3.0, 'mean': 3.0, 'max': 6.0, 'non_finite': 1.0}
    """

    counts: Tensor
    total: Tensor
    largest: Tensor

    def __init__(self, layers: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.declare("counts", (layers, histogram.COLUMNS), "sum", torch.int64)
        self.declare("total", (layers,), "sum")
        self.declare("largest", (layers,), "max")

    def update(self, values: Tensor, mask: Tensor | None = None) -> None:
        """Add ``[layers, ...]`` values where ``mask``, shaped ``[...]``, is true."""
        if not values.numel():
            return
        layers = len(values)
        self.grow(layers)
        values = values.detach().reshape(layers, -1).to(torch.promote_types(values.dtype, torch.float32))
        mask = None if mask is None else mask.reshape(-1).bool()
        columns = histogram.columns(values, mask)
        self.counts[:layers].scatter_add_(1, columns, columns.new_ones(()).expand_as(columns))
        positive = values.nan_to_num(0.0, 0.0, 0.0).clamp_min_(0)
        if mask is not None:
            positive.mul_(mask.to(positive.dtype))
        self.total[:layers].add_(positive.sum(1, dtype=torch.float64))
        self.largest[:layers].clamp_min_(positive.amax(1))

    def compute(self) -> dict[str, Tensor]:
        """``count``, ``mean``, ``p50``, ``p99``, ``max``, ``zeros`` and ``non_finite``, each ``[layers]``.

        As everywhere in torchmetrics, a result with one element is a scalar.
        """
        return self._statistics()

    def distribution(self, layers: int | None = None) -> Distribution:
        """This process's state, for the first ``layers`` layers or all, as a record holds it."""
        counts = self.counts[:layers, :BINS].cpu().numpy()
        used = counts.sum(0).nonzero()[0]
        first, stop = (int(used[0]), int(used[-1]) + 1) if used.size else (0, 0)
        statistics = {name: value[:layers].numpy() for name, value in self._statistics().items()}
        return Distribution(first_bin=first, counts=counts[:, first:stop].copy(), **statistics)

    def _statistics(self) -> dict[str, Tensor]:
        counts, total, largest = self.counts.cpu(), self.total.cpu(), self.largest.cpu()
        count = counts[:, : histogram.ZERO + 1].sum(1)
        return {
            "count": count,
            "mean": total / count,
            "p50": histogram.quantile(counts, largest, 0.5),
            "p99": histogram.quantile(counts, largest, 0.99),
            "max": torch.where(count > 0, largest, torch.nan),
            "zeros": counts[:, histogram.ZERO].clone(),
            "non_finite": counts[:, histogram.NON_FINITE].clone(),
        }


class TokenJumps(LogHistogram):
    """The distances between neighbouring tokens' states."""

    def update(self, values: Tensor, mask: Tensor | None = None) -> None:
        """Add ``[batch, time, width]`` or ``[layers, batch, time, width]`` states, with a ``[batch, time]`` mask."""
        states = values.detach() if values.ndim == 4 else values.detach()[None]
        super().update(token_distances(states), None if mask is None else mask[:, 1:].bool() & mask[:, :-1].bool())
