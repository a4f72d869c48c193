"""How sharp attention is: its largest logit, and the entropy of each head."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hstats.functional.chunks import concat_chunks

_CHUNK = 2**22  # logits at a time
_MASKED = -1e30  # a query whose logits all lie below this sees no key


class ByQuery(NamedTuple):
    """Both are ``[batch, heads, queries]``."""

    top: Tensor  # the largest logit
    entropy: Tensor  # in nats


def by_query(chunks: Iterable[Tensor], queries: int) -> ByQuery:
    """Reduce ``[batch, heads, some queries, keys]`` logits, scaled and masked, that come in the queries' order.

    No chunk is asked for after the first so many ``queries``.
    """

    def reduced() -> Iterator[tuple[Tensor, Tensor]]:
        left = queries
        for chunk in chunks:
            logits = chunk if chunk.shape[2] <= left else chunk[:, :, :left]
            yield logits.amax(-1).float(), torch.special.entr(logits.softmax(-1, dtype=torch.float32)).sum(-1)
            if not (left := left - logits.shape[2]):
                return

    return ByQuery(*concat_chunks(reduced(), queries, dim=2))


def sharpness(calls: Sequence[ByQuery], query_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return for each call the largest logit, and the lowest mean entropy of a head, over the queries that count.

    Args:
        calls: Of attention, all of one shape.
        query_mask: ``[batch, queries]``, true where a query counts.

    >>> calls = [by_query([torch.full((1, 2, 3, 4), 5.0)], queries=3)]
    >>> [round(float(each), 3) for each in sharpness(calls, torch.ones(1, 3, dtype=bool))]
    [5.0, 1.386]
    """
    top, entropy = map(torch.stack, zip(*calls, strict=True))
    counts = query_mask[:, None] & ~(top < _MASKED)
    by_head = entropy.where(counts, 0).sum((1, 3)) / counts.sum((1, 3))
    return top.where(counts, -math.inf).amax((1, 2, 3)), by_head.amin(1)


def queries_per_chunk(logits_per_query: int) -> int:
    return max(1, _CHUNK // logits_per_query)


def in_chunks(logits: Tensor) -> tuple[Tensor, ...]:
    """Split ``[batch, heads, queries, keys]`` logits along the queries, to bound the memory that they need."""
    return torch.split(logits, queries_per_chunk(logits[:, :, 0].numel()), 2)


def sdpa_logits(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Iterator[Tensor]:
    """Yield in chunks the logits that `scaled_dot_product_attention` takes the softmax of.

    Args:
        query: ``[batch, heads, queries, width]``.
        key: ``[batch, heads or fewer, keys, width]``.
        mask: Broadcasts to the logits. True where a key is seen, or added to the logits.
        causal: A query sees the keys up to its own index.
        scale: Multiplies the products; by default one over the root of the width.
    """
    batch, heads, queries, width = query.shape
    keys = key.float().mT
    if key.shape[1] != heads:
        keys = keys.repeat_interleave(heads // key.shape[1], 1)
    size = queries_per_chunk(batch * heads * key.shape[2])
    for start in range(0, queries, size):
        rows = slice(start, start + size)
        logits = (query[:, :, rows].float() * (width**-0.5 if scale is None else scale)) @ keys
        if mask is not None:
            part = mask.expand(batch, heads, queries, key.shape[2])[:, :, rows]
            logits = logits.masked_fill_(~part, -math.inf) if mask.dtype == torch.bool else logits.add_(part)
        if causal:
            logits.masked_fill_(logits.new_ones(logits.shape[2:], dtype=torch.bool).triu_(start + 1), -math.inf)
        yield logits
