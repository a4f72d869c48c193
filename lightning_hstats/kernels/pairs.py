"""Pairing each token that ends a segment with the one before it in its document, and measuring across the pairs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from lightning_hstats.functional import jumps

Segments = tuple[Tensor, Tensor, Tensor]  # distances and norm changes, [layers, pairs]; which pairs count, [pairs]


class Boundaries(NamedTuple):
    """What tells where the segments of a pass end. The first three are ``[batch, time]``."""

    ids: Tensor
    token_mask: Tensor
    position: Tensor  # in the document
    table: Tensor  # by id, whether it ends a segment; the last entry serves all later ids


def boundary_table(ids: Sequence[int], device: torch.device) -> Tensor | None:
    """Return a table by token id that is true at ``ids``, or None if there are none."""
    if not ids:
        return None
    table = torch.zeros(max(ids) + 2, dtype=torch.bool, device="cpu")
    table[list(ids)] = True
    return table.to(device)


class PickedPairs:
    """Just the pairs that exist. Only a CPU can pick them out without a sync."""

    def __init__(self, boundaries: Boundaries) -> None:
        ids, token_mask, position, table = (each.numpy() for each in boundaries)
        places = np.flatnonzero(table.take(ids, mode="clip") & token_mask)
        document = np.flatnonzero(token_mask & (position == 0)).searchsorted(places, "right")
        self._places, self._paired = torch.from_numpy(places), torch.from_numpy(document[:-1] == document[1:])

    def measure(self, states: Tensor) -> Tensor:
        """Return the distances in some blocks, from their ``[layers, batch * time, width]`` states."""
        return jumps.token_distances(states.index_select(1, self._places))

    def segments(self, measured: Tensor, norms: Tensor, distances: Tensor) -> Segments:
        """Finish a pass, from each block's `measure` and its ``[layers, batch * time]`` norms and token distances."""
        return measured, norms.index_select(1, self._places).diff().abs_(), self._paired


class SlottedPairs:
    """A slot for every two places, so that no shape depends on the data.

    That is enough: a pair of neighbours has its token distance already, and no two other pairs end side by side.
    """

    def __init__(self, boundaries: Boundaries) -> None:
        ids, token_mask, position, table = boundaries
        ends, later = table[ids.clamp(0, len(table) - 1)] & token_mask, position != 0
        places = torch.arange(ids.numel(), device=ids.device).view_as(ids)
        # The latest mark before a place is odd if it is a boundary, and even if it is the start of a document.
        marks = torch.where(ends | (token_mask & ~later), 2 * places + ends, 0)
        latest = pad(marks.cummax(1).values[:, :-1], (1, 0))
        self._paired = (ends & later & (latest % 2 == 1)).flatten()
        self._before, places = (latest // 2).flatten(), places.flatten()
        self._apart = self._paired & (self._before < places - 1)
        rows = pad(torch.stack([self._before, places]) * self._apart, (0, len(places) % 2))
        self._slots = rows.view(2, -1, 2).sum(2).T.contiguous()  # an empty slot reads row 0, which stays in the cache
        self._signs: Tensor | None = None

    def measure(self, states: Tensor) -> Tensor:
        """As `PickedPairs.measure`, for one block. One operator gathers and subtracts, and writes only the result."""
        (states,) = states
        if self._signs is None or self._signs.dtype != states.dtype:
            self._signs = torch.arange(-1, 2, 2, device=states.device).to(states.dtype).repeat(len(self._slots), 1)
        return jumps.norms(embedding_bag(self._slots, states, per_sample_weights=self._signs, mode="sum"))[None]

    def segments(self, measured: Tensor, norms: Tensor, distances: Tensor) -> Segments:
        """As `PickedPairs.segments`."""
        by_place = measured[:, :, None].expand(-1, -1, 2).flatten(1)[:, : norms.shape[1]]
        changes = norms.index_select(1, self._before).sub_(norms).abs_()
        return torch.where(self._apart, by_place, distances), changes, self._paired
