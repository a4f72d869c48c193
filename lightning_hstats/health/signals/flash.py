"""Reading the attention logits off a call of one of FlashAttention's registered operators."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_hstats.functional.attention import sdpa_logits
from lightning_hstats.torch_private import named_arguments


def flash_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Return a call's arguments by name, if it is the forward pass of FlashAttention."""
    name = str(func) if type(func).__name__.startswith("OpOverload") else ""
    if not ("flash_attn" in name or "varlen_attn" in name) or "backward" in name or "bwd" in name:
        return None
    given = named_arguments(func, args, kwargs)
    given |= {"q": given.get("q", given.get("query")), "k": given.get("k", given.get("key"))}
    is_paged = any(given.get(each) is not None for each in ("block_table", "page_table"))
    return given if isinstance(given["q"], Tensor) and isinstance(given["k"], Tensor) and not is_paged else None


def flash_logits(given: dict[str, Any]) -> Iterator[Tensor]:
    """Yield ``[batch, heads, some queries, keys]`` logits. Rows that are laid end to end come as a batch of one."""
    query, key = (each if each.ndim == 4 else each[None] for each in (given["q"], given["k"]))
    places = torch.arange(key.shape[1], device=key.device)
    starts = _first(given, "cu_seqlens_q", "cu_seq_q")
    documents = None if starts is None else torch.searchsorted(starts.long(), places, right=True)
    left, right = given.get("window_size") or (given.get("window_size_left", -1), given.get("window_size_right", -1))
    right = 0 if _first(given, "causal", "is_causal") else right
    scale, cap, slopes = _first(given, "softmax_scale", "scale"), given.get("softcap"), given.get("alibi_slopes")
    done = 0
    for logits in sdpa_logits(query.transpose(1, 2), key.transpose(1, 2), None, False, scale):
        rows = slice(done, done + logits.shape[2])
        ahead, done = places - places[rows, None], rows.stop  # how far a key lies after the query
        if cap:
            logits = torch.tanh(logits / cap) * cap
        if slopes is not None and slopes.ndim == 1:
            logits = logits - slopes[:, None, None] * ahead.abs()
        hidden = torch.zeros_like(ahead, dtype=torch.bool) if documents is None else documents != documents[rows, None]
        if left is not None and left >= 0:
            hidden |= ahead < -left
        if right is not None and right >= 0:
            hidden |= ahead > right
        yield logits.masked_fill_(hidden, -math.inf)


def _first(given: dict[str, Any], *names: str) -> Any:
    return next((given[name] for name in names if given.get(name) is not None), None)
