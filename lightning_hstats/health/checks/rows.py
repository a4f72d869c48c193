"""A number for each row of tokens, the same however the row is padded."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from lightning_hstats.model.capture.backlog import joined
from lightning_hstats.model.discovery.tokens import TokenLayout, on_device

SHORTEST = 8  # tokens; shorter rows come again in any text
OTHER_INPUTS = "the rows have other inputs than their tokens, such as images or an encoder's text"
_MIXERS = (6364136223846793005, 1442695040888963407)  # odd, with well spread bits; products wrap around


def row_hashes(batches: Sequence[TokenLayout]) -> Tensor:
    """Return ``[rows of all batches]``, with 0 for a row that is too short. It does not wait for the device.

    >>> from lightning_hstats.model.probe.batch import ProbeBatch
    >>> ids = torch.arange(10)[None]
    >>> padded = ProbeBatch.of_ids(ids.roll(1), ids > 0).tokens
    >>> first, second, third = row_hashes([ProbeBatch.of_ids(ids[:, :9]).tokens, padded, ProbeBatch.of_ids(ids).tokens])
    >>> bool(first == second), bool(first == third)
    (True, False)
    """
    token_mask = joined(batch.token_mask for batch in batches)
    mixed = (
        joined(batch.ids for batch in batches) + (joined(batch.position for batch in batches) << 32) + 1
    ) * _MIXERS[0]
    mixed = (mixed ^ (mixed >> 31)) * _MIXERS[1]
    sums = torch.stack([(mixed ^ (mixed >> 29)) * token_mask, token_mask]).cumsum(1)
    lengths = (batch.ids.shape[1] for batch in batches for _ in range(len(batch.ids)))
    ends = on_device(torch.tensor(list(accumulate(lengths)), device="cpu") - 1, sums.device)
    hashes, counts = sums.index_select(1, ends).diff(prepend=sums.new_zeros(2, 1))
    return torch.where(counts >= SHORTEST, hashes, 0)
