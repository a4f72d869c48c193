"""Measuring states with torch's own operators, on any device."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_hstats.functional import jumps
from lightning_hstats.functional.devices import on_host
from lightning_hstats.kernels.pairs import Boundaries, PickedPairs, Segments, SlottedPairs

_SMALL = 2**14  # values of a block's states, below which the calls cost more than the arithmetic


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
        self._shape = torch.Size()  # of the latest states
        self._small: list[Tensor] = []  # copies of states that wait to be measured together
        self._measured: list[list[Tensor]] = []  # each for some blocks, which are the first dimension

    def add(self, states: Tensor) -> None:
        """Measure a block's ``[batch, time, width]`` states."""
        if states.shape != self._shape:
            self._measure_small()
            self._shape = states.shape
        if states.numel() <= _SMALL and on_host(states):
            self._small.append(states.clone())  # the model may go on to change them
        else:
            self._measure(states[None])

    @property
    def unmeasured(self) -> list[Tensor]:
        """Copies of all blocks' states, if `measure_together` is all that they need."""
        return self._small if not self._measured and self._pairs is None else []

    def _measure_small(self) -> None:
        if self._small:
            small, self._small = self._small, []
            self._measure(torch.stack(small))

    def _measure(self, states: Tensor) -> None:
        # A wider copy would double an accelerator's traffic. Differences in bfloat16 keep float32's range.
        if on_host(states) or states.dtype != torch.bfloat16:
            states = jumps.widened(states)
        flat = states.flatten(1, 2)
        measures = [jumps.norms(flat), jumps.norms(flat.diff(dim=1))]
        self._measured.append(measures if self._pairs is None else [*measures, self._pairs.measure(flat)])

    def result(self) -> Measures:
        """Return what `add` has measured, in the order of its calls."""
        self._measure_small()
        is_single = len(self._measured) == 1
        norms, distances, *across = (
            self._measured[0] if is_single else map(torch.cat, zip(*self._measured, strict=True))
        )
        distances = pad(distances, (norms.shape[1] - distances.shape[1], 0))
        segments = None if self._pairs is None else self._pairs.segments(across[0], norms, distances)
        shape = norms.shape[0], *self._shape[:2]
        return Measures(norms.view(shape), distances.view(shape), segments)


def measure_together(*blocks: Tensor) -> dict[str, Tensor]:
    """Return the ``[..., layers, batch, time]`` measures of each block's ``[..., batch, time, width]`` states."""
    states = jumps.widened(torch.stack(blocks, -4))
    return {"norms": jumps.norms(states), "distances": jumps.norms(states - states.roll(1, -2))}
