"""Distributions of non-negative values, one per layer."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lightning_hstats.functional import histogram
from lightning_hstats.functional.jumps import token_distances
from lightning_hstats.kernels.choice import Kernels
from lightning_hstats.metrics.mergeable import Mergeable
from lightning_hstats.records.base import Array
from lightning_hstats.records.jumps import Distribution


class LogHistogram(Mergeable):
    """Tracks a distribution of non-negative values per layer, in constant memory.

    The count, mean and maximum are exact. Quantiles are accurate to 1%.

    Args:
        layers: The initial number of distributions. It grows as needed.
        kwargs: Passed to `torchmetrics.Metric`.

    Example:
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
        """Add values.

        Args:
            values: ``[layers, ...]``.
            mask: ``[...]``, true for the values to count.
        """
        self.add(values, mask, range(len(values)))

    def add(
        self,
        values: Tensor,
        mask: Tensor | None,
        rows: Sequence[int],
        apart: tuple[Self, Tensor] | None = None,
        *,
        kernels: Kernels | None = None,
    ) -> None:
        """Like `update`, with each layer of ``values`` going to its own one of ``rows``.

        Args:
            apart: Another histogram, and a mask of the values that go there instead.
            kernels: A run's, which may count in one launch.
        """
        if not values.numel():
            return
        layers = len(values)
        values = values.detach().reshape(layers, -1).to(torch.promote_types(values.dtype, torch.float32))
        mask = None if mask is None else mask.reshape(-1).bool()
        if apart is not None:
            other, chosen = apart[0], apart[1].reshape(-1).bool()
            theirs = chosen if mask is None else chosen & mask
            other.add(values, theirs, rows, kernels=kernels)
            mask = ~theirs if mask is None else mask ^ theirs
        self.grow(max(rows) + 1)
        count = histogram.count if kernels is None else kernels.count
        # Runs of consecutive rows are slices, which need no index on the device.
        starts = [layer for layer in range(layers) if not layer or rows[layer] != rows[layer - 1] + 1]
        for start, stop in pairwise([*starts, layers]):
            into = slice(rows[start], rows[start] + stop - start)
            count(values[start:stop], mask, histogram.Tally(self.counts[into], self.total[into], self.largest[into]))

    def join(self, *parts: Self) -> None:
        """Hold the values of all ``parts``, in place of its own."""
        self.reset()
        rows = max(len(part.counts) for part in (self, *parts))
        self.grow(rows)
        for part in parts:
            part.grow(rows)
            self.counts += part.counts
            self.total += part.total
            self.largest = torch.maximum(self.largest, part.largest)

    def compute(self) -> dict[str, Tensor]:
        """Compute the statistics of all values so far.

        Returns:
            A dict with ``count``, ``mean``, ``p50``, ``p99``, ``max``, ``zeros`` and ``non_finite``. Each is
                ``[layers]``, or a scalar if there is one layer.
        """
        return {name: torch.from_numpy(value) for name, value in histogram.statistics(*self._on_host()).items()}

    def used_rows(self) -> list[int]:
        """Return the rows that have been given a value. Waits for the device."""
        return [int(row) for row in np.flatnonzero(self.counts.cpu().numpy().any(1))]

    def distribution(self, rows: Sequence[int] | None = None) -> Distribution:
        """Return this process's state, or some rows of it, as a record holds it."""
        rows = range(len(self.counts)) if rows is None else rows
        self.grow(max(rows, default=0) + 1)
        counts, total, largest = (state[list(rows)] for state in self._on_host())
        first, stop = histogram.used_bins(counts)
        statistics = histogram.statistics(counts, total, largest)
        return Distribution(first_bin=first, counts=counts[:, first:stop].copy(), **statistics)

    def _on_host(self) -> list[Array]:
        return [state.cpu().numpy() for state in (self.counts, self.total, self.largest)]


class TokenJumps(LogHistogram):
    """Tracks the distances between the hidden states of neighbouring tokens, as a `LogHistogram`.

    Example:
        >>> metric = TokenJumps()
        >>> metric.update(torch.tensor([[[0.0, 0.0], [3.0, 4.0]]]))
        >>> float(metric.compute()["mean"])
        5.0
    """

    def update(self, values: Tensor, mask: Tensor | None = None) -> None:
        """Add hidden states.

        Args:
            values: ``[batch, time, width]`` or ``[layers, batch, time, width]``.
            mask: ``[batch, time]``, false at padding.
        """
        states = values.detach() if values.ndim == 4 else values.detach()[None]
        super().update(token_distances(states), None if mask is None else mask[:, 1:].bool() & mask[:, :-1].bool())
