"""FlexAttention in a probe pass, which is not compiled and would otherwise hold a value for each pair of tokens."""

import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_hstats import torch_private
from lightning_hstats.functional.attention import queries_per_chunk
from lightning_hstats.functional.chunks import concat_chunks
from lightning_hstats.wrapping import wrapped_method


@contextmanager
def flex_in_chunks() -> Iterator[None]:
    """While this is open, eager FlexAttention and `create_block_mask` work on a few queries at a time."""
    with ExitStack() as stack:
        if (operator := torch_private.eager_flex_attention()) is not None:
            stack.enter_context(wrapped_method(operator, "math_attention", _attend, this_thread=True))
        if (masks := torch_private.flex_masks()) is not None:
            stack.enter_context(wrapped_method(masks, "create_mask", _put_off_mask, this_thread=True))
            stack.enter_context(wrapped_method(masks, torch_private.MASK_TO_BLOCKS, _to_blocks, this_thread=True))
        yield


def flex_logits(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Iterator[Tensor]:
    """Yield in chunks what FlexAttention takes the softmax of, from the arguments of its operator."""
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1).expand(len(query), -1, -1, -1)
    for arguments in _chunks(query, key, value, *rest):
        yield torch_private.flex_scores(*arguments)


def _attend(attend: Callable[..., Sequence[Tensor]], query: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(concat_chunks((attend(*chunk) for chunk in _chunks(query, *rest)), query.shape[2], dim=2))


def _chunks(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Any, block_mask: Any, *rest: Any
) -> Iterator[tuple[Any, ...]]:
    """Yield the operator's arguments for some queries each, and the keys that they may see.

    Its two functions must still see the true indices.
    """
    for queries, keys in _seen_keys(block_mask, query.shape[2], key.shape[2]):
        size = queries_per_chunk(query.shape[0] * query.shape[1] * len(keys))
        for start in queries[::size]:
            shifted_score = _shifted_score(score_mod, start, keys.start)
            shifted_mask = (*block_mask[:-1], _shifted(block_mask[-1], start, keys.start))
            some, seen = slice(start, min(start + size, queries.stop)), slice(keys.start, keys.stop)
            yield query[:, :, some], key[:, :, seen], value[:, :, seen], shifted_score, shifted_mask, *rest


def _seen_keys(block_mask: Any, queries: int, keys: int) -> Iterator[tuple[range, range]]:
    """Yield each block of queries with the span of the keys that it sees, so that a packed row costs no square."""
    tables, query_block, key_block = torch_private.flex_blocks(block_mask)
    if queries <= query_block or any(counts.shape[-1] * query_block < queries for counts, _ in tables):
        yield range(queries), range(keys)
        return
    indices = torch.cat([each for _, each in tables], -1).transpose(0, 2).flatten(1)
    slots = (torch.arange(each.shape[-1], device=each.device) < counts[..., None] for counts, each in tables)
    is_seen = torch.cat(list(slots), -1).transpose(0, 2).flatten(1)
    firsts, lasts = indices.where(is_seen, keys).amin(1).tolist(), indices.where(is_seen, 0).amax(1).tolist()
    for start, first, last in zip(range(0, queries, query_block), firsts, lasts, strict=False):
        seen = range(keys)[min(first, last) * key_block : (last + 1) * key_block]
        yield range(queries)[start : start + query_block], seen


def _shifted_score(score_mod: Callable[..., Tensor], first_query: int, first_key: int) -> Callable[..., Tensor]:
    return lambda score, row, head, query, key, *captured: score_mod(
        score, row, head, query + first_query, key + first_key, *captured
    )


def _shifted(mask_mod: Callable[..., Tensor], first_query: int, first_key: int = 0) -> Callable[..., Tensor]:
    return lambda row, head, query, key, *captured: mask_mod(row, head, query + first_query, key + first_key, *captured)


class _UnmadeMask(NamedTuple):
    """Stands for the dense mask between the two halves of `create_block_mask`."""

    create: Callable[..., Tensor]
    mask_mod: Callable[..., Tensor]
    rows: int
    heads: int
    queries: int
    keys: int
    device: Any

    def part(self, start: int, size: int) -> Tensor:
        size = min(size, self.queries - start)
        return self.create(_shifted(self.mask_mod, start), self.rows, self.heads, size, self.keys, self.device)


def _put_off_mask(create: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor | _UnmadeMask:
    """A model that calls `create_mask` itself wants the dense mask."""
    callers = {(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None)}
    if (create.__module__, "create_block_mask") in callers:
        return _UnmadeMask(create, *arguments, **keywords)
    return create(*arguments, **keywords)


def _to_blocks(convert: Callable[..., Any], mask: Tensor | _UnmadeMask, *arguments: Any, **keywords: Any) -> Any:
    if not isinstance(mask, _UnmadeMask):
        return convert(mask, *arguments, **keywords)
    block = keywords["Q_BLOCK_SIZE"]
    size = block * queries_per_chunk(mask.rows * mask.heads * mask.keys * block)
    results = (convert(mask.part(start, size), *arguments, **keywords) for start in range(0, mask.queries, size))
    tensors = ([part for part in parts if part is not None] for parts in results)
    partial_blocks, *full_blocks = concat_chunks(tensors, math.ceil(mask.queries / block), dim=2)
    return partial_blocks, full_blocks[0] if full_blocks else None
