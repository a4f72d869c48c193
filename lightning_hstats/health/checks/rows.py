"""A number for each row of tokens and for each span in it, the same however the row is padded.

Nothing here waits for the device.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from lightning_hstats.functional.devices import on_host
from lightning_hstats.model.capture.backlog import joined
from lightning_hstats.model.discovery.tokens import TokenLayout, on_device

SHORTEST = 8  # tokens; shorter rows come again in any text
NO_HASH = 2**63 - 1  # stands for a row or span that is too short. All other hashes lie from 0 up to it
OTHER_INPUTS = "the samples have inputs other than tokens, such as images or an encoder's text"
_HELD_TOKENS_ON_HOST, _HELD_TOKENS, _HELD_PASSES = 2**16, 2**20, 256  # a CPU wants the work to stay in its cache
_MIXERS = (6364136223846793005, 1442695040888963407)  # odd, with well spread bits; products wrap around


def row_hashes(batches: Sequence[TokenLayout]) -> Tensor:
    """Return ``[rows of all batches]``.

    >>> from lightning_hstats.model.probe.batch import ProbeBatch
    >>> ids = torch.arange(10)[None]
    >>> padded = ProbeBatch.of_ids(ids.roll(1), ids > 0).tokens
    >>> first, second, third = row_hashes([ProbeBatch.of_ids(ids[:, :9]).tokens, padded, ProbeBatch.of_ids(ids).tokens])
    >>> bool(first == second), bool(first == third)
    (True, False)
    """
    token_mask = joined(batch.token_mask for batch in batches)
    mixed = _mixed(joined(batch.ids for batch in batches) + (joined(batch.position for batch in batches) << 32))
    sums = torch.stack([mixed * token_mask, token_mask]).cumsum(1)
    lengths = (batch.ids.shape[1] for batch in batches for _ in range(len(batch.ids)))
    ends = on_device(torch.tensor(list(accumulate(lengths)), device="cpu") - 1, sums.device)
    hashes, counts = sums.index_select(1, ends).diff(prepend=sums.new_zeros(2, 1))
    return torch.where(counts >= SHORTEST, hashes & NO_HASH, NO_HASH)


def span_hashes(batches: Sequence[TokenLayout], length: int) -> Tensor:
    """Return ``[tokens of all batches]``: for the span of ``length`` tokens of one document that ends at each.

    >>> from lightning_hstats.model.probe.batch import ProbeBatch
    >>> hashes = span_hashes([ProbeBatch.of_ids(torch.tensor([[5, 6, 7, 8], [6, 7, 8, 9]])).tokens], 3)
    >>> [int(hashes[3] == each) for each in hashes]
    [0, 0, 0, 1, 0, 0, 1, 0]
    """
    hashes, covered = _mixed(joined(batch.ids for batch in batches)), 1
    while covered < length:
        step = min(covered, length - covered)
        hashes = hashes * _MIXERS[0] + hashes.roll(step)
        hashes, covered = hashes ^ (hashes >> 29), covered + step
    is_whole = joined(batch.token_mask for batch in batches) & (joined(b.position for b in batches) >= length - 1)
    return torch.where(is_whole, _mixed(hashes) & NO_HASH, NO_HASH)


def _mixed(values: Tensor) -> Tensor:
    mixed = (values + 1) * _MIXERS[0]
    mixed = (mixed ^ (mixed >> 31)) * _MIXERS[1]
    return mixed ^ (mixed >> 29)


class HeldRows:
    """Collects the tokens of many passes, and gives them to ``work`` together, which takes few launches."""

    def __init__(self, work: Callable[[list[TokenLayout]], None]) -> None:
        self._work = work
        self._held: list[TokenLayout] = []
        self._tokens = 0

    def add(self, tokens: TokenLayout) -> None:
        self._held.append(tokens)
        self._tokens += tokens.ids.numel()
        most = _HELD_TOKENS_ON_HOST if on_host(tokens.ids) else _HELD_TOKENS
        if self._tokens >= most or len(self._held) >= _HELD_PASSES:
            self.flush()

    def flush(self) -> None:
        held, self._held, self._tokens = self._held, [], 0
        if held:
            self._work(held)
