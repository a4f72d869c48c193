"""FlexAttention in a probe pass, which is not compiled and would otherwise hold all its scores at once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lightning_hstats import torch_private
from lightning_hstats.functional.attention import queries_per_chunk
from lightning_hstats.wrapping import wrapped_method


def flex_in_chunks() -> AbstractContextManager[None]:
    """While this is open, eager FlexAttention works on a few queries at a time."""
    module = torch_private.eager_flex_attention()
    return nullcontext() if module is None else wrapped_method(module, "math_attention", _attend)


def flex_logits(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Iterator[Tensor]:
    """Yield in chunks what FlexAttention takes the softmax of, from the arguments of its operator."""
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1).expand(len(query), -1, -1, -1)
    for arguments in _chunks(query, key, value, *rest):
        yield torch_private.flex_scores(*arguments)


def _attend(attend: Callable[..., Sequence[Tensor]], *arguments: Any) -> tuple[Tensor, ...]:
    results = [attend(*chunk) for chunk in _chunks(*arguments)]
    return tuple(torch.cat(parts, dim=2) for parts in zip(*results, strict=True))


def _chunks(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Any, block_mask: Any, *rest: Any
) -> Iterator[tuple[Any, ...]]:
    """Yield the operator's arguments for some queries each. Its two functions must still see their true indices."""
    size = queries_per_chunk(query.shape[0] * query.shape[1] * key.shape[2])
    for start in range(0, query.shape[2], size):

        def shifted_score(score: Any, row: Any, head: Any, index: Any, *others: Any, start: int = start) -> Any:
            return score_mod(score, row, head, index + start, *others)

        def shifted_mask(row: Any, head: Any, index: Any, *others: Any, start: int = start) -> Any:
            return block_mask[-1](row, head, index + start, *others)

        yield query[:, :, start : start + size], key, value, shifted_score, (*block_mask[:-1], shifted_mask), *rest
