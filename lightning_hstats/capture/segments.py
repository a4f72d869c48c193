"""Pairing each boundary token of a pass with the one before it in its document."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_hstats.discovery.tokens import TokenLayout


class Pairs(NamedTuple):
    """Places in the flattened batch."""

    before: Tensor
    after: Tensor | None  # None is every place, in order
    paired: Tensor  # bool: both are boundaries of one document

    def differences(self, values: Tensor, dim: int) -> Tensor:
        """Across each pair, where ``dim`` runs over the places."""
        after = values if self.after is None else values.index_select(dim, self.after)
        return values.index_select(dim, self.before).sub_(after)


def boundary_table(ids: Sequence[int], device: torch.device) -> Tensor | None:
    """Return a table by token id that is true at ``ids``, or None if there are none."""
    if not ids:
        return None
    table = torch.zeros(max(ids) + 2, dtype=torch.bool, device="cpu")
    table[list(ids)] = True
    return table.to(device)


def find_pairs(layout: TokenLayout, is_boundary: Tensor) -> Pairs:
    """``is_boundary`` is a table by id, whose last entry serves all later ids."""
    return _picked(layout, is_boundary) if picks_rows(layout.ids) else _everywhere(layout, is_boundary)


def picks_rows(tensor: Tensor) -> bool:
    """Only a CPU can pick out the few segments without a sync. Other devices measure all places."""
    return tensor.is_cpu


def _picked(layout: TokenLayout, is_boundary: Tensor) -> Pairs:
    token_mask, position = layout.token_mask.numpy(), layout.position.numpy()
    places = np.flatnonzero(is_boundary.numpy().take(layout.ids.numpy(), mode="clip") & token_mask)
    document = np.flatnonzero(token_mask & (position == 0)).searchsorted(places, "right")
    return Pairs(*map(torch.from_numpy, (places[:-1], places[1:], document[:-1] == document[1:])))


def _everywhere(layout: TokenLayout, is_boundary: Tensor) -> Pairs:
    boundary = (is_boundary[layout.ids.clamp(0, len(is_boundary) - 1)] & layout.token_mask).flatten()
    index = torch.arange(len(boundary), device=boundary.device)
    latest = torch.where(boundary, index, -1).cummax(0).values
    previous = torch.cat([latest.new_full((1,), -1), latest[:-1]])
    document_start = torch.where((layout.token_mask & (layout.position == 0)).flatten(), index, 0).cummax(0).values
    return Pairs(previous.clamp_min(0), None, boundary & (previous >= document_start))
