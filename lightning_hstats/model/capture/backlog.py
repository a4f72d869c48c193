"""Small passes are worked on together, since a call to torch costs more than their few values do."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_hstats.functional.devices import on_host
from lightning_hstats.model.capture.passes import Pass

# A CPU wants the work to stay in its cache; an accelerator wants few launches.
# 25 steps of GPT-2 small on 16,384 tokens just fit.
MOST_VALUES_ON_HOST, MOST_VALUES, MOST_PASSES = 2**18, 5 * 2**20, 64


class Backlog:
    """Passes that a monitor has been shown, and has not counted yet.

    Args:
        values_per_token: That the monitor works on. By default, one for each layer.
    """

    def __init__(self, values_per_token: int | None = None) -> None:
        self._values_per_token = values_per_token
        self._passes: list[Pass] = []
        self._values = 0

    def add(self, seen: Pass) -> bool:
        """Whether it is time to `take` them."""
        if tokens := seen.tokens.ids.numel():
            self._passes.append(seen)
        self._values += tokens * (self._values_per_token or len(seen.order))
        most = MOST_VALUES_ON_HOST if on_host(seen.tokens.ids) else MOST_VALUES
        return self._values >= most or len(self._passes) >= MOST_PASSES

    def take(self) -> list[Pass]:
        passes, self._passes, self._values = self._passes, [], 0
        return passes


def joined(parts: Iterable[Tensor | None], dim: int = 0) -> Tensor:
    """One tensor from each pass, flattened from ``dim`` on and laid end to end."""
    present = [part for part in parts if part is not None]
    if len(present) > 1 and len({part.shape[dim + 1 :] for part in present}) == 1:  # then one call flattens them all
        return torch.cat(present, dim).flatten(dim)
    flat = [part.flatten(dim) for part in present]
    return torch.cat(flat, dim) if len(flat) > 1 else flat[0]
