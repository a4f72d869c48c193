"""Measuring states with torch's own operators, on any device."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_hstats.functional import jumps
from lightning_hstats.functional.devices import on_host
from lightning_hstats.kernels.pairs import Boundaries, PickedPairs, Segments, SlottedPairs


class Measures(NamedTuple):
    """The measures of all blocks of a pass, as `Pass` holds them."""

    norms: Tensor
    distances: Tensor
    segments: Segments | None


class TorchMeter:
    """Measures the blocks of one pass, and its segments if there are ``boundaries``."""

    def __init__(self, boundaries: Boundaries | None) -> None:
        self._pairs: PickedPairs | SlottedPairs | None = None
        if boundaries is not None and boundaries.ids.numel():
            self._pairs = PickedPairs(boundaries) if on_host(boundaries.ids) else SlottedPairs(boundaries)
        self._blocks: list[list[Tensor]] = []

    def add(self, states: Tensor) -> None:
        """Measure a block's ``[batch, time, width]`` states."""
        # A wider copy would double an accelerator's traffic. Differences in bfloat16 keep float32's range.
        if on_host(states) or states.dtype != torch.bfloat16:
            states = jumps.widened(states)
        self._shape, flat = states.shape[:2], states.flatten(0, 1)
        measures = [jumps.norms(flat), jumps.norms(flat[1:] - flat[:-1])]
        self._blocks.append(measures if self._pairs is None else [*measures, self._pairs.measure(flat)])

    def result(self) -> Measures:
        """Return what `add` has measured, in the order of its calls."""
        norms, distances, *across = map(torch.stack, zip(*self._blocks, strict=True))
        distances = pad(distances, (norms.shape[1] - distances.shape[1], 0))
        segments = None if self._pairs is None else self._pairs.segments(across[0], norms, distances)
        return Measures(norms.view(len(norms), *self._shape), distances.view(len(norms), *self._shape), segments)
