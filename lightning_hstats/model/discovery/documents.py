"""Where the documents of a packed row start. Nothing here waits for the device."""

import re
from contextlib import suppress
from functools import reduce
from operator import and_, or_
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_hstats.functional.layout import follows_and_position
from lightning_hstats.model.discovery.nested import last_name
from lightning_hstats.model.discovery.tokens import could_be_ids, find_positions, on_device

_DOCUMENT_IDS = re.compile(r"^doc(ument)?_ids$|^seq_idx$")
_BLOCKED = -1e3  # added to a score, it hides the key; a bias by distance is far smaller


def restarts_in(tensors: dict[str, Tensor], ids: Tensor, flex_mask: Any) -> Tensor | None:
    """Return ``[batch, time]``, true where a document starts after another, if any of ``tensors`` tells.

    Args:
        flex_mask: A `BlockMask` of FlexAttention that came with them, or None.
    """
    positions = find_positions(tensors, ids)
    found = [] if positions is None else [restarts_of_positions(on_device(positions[1], ids.device))]
    for name, tensor in tensors.items():
        if _DOCUMENT_IDS.match(last_name(name)) and could_be_ids(tensor) and tensor.shape == ids.shape:
            found.append(pad(tensor[:, 1:] != tensor[:, :-1], (1, 0)))
    masks = [tensor for name, tensor in tensors.items() if "mask" in name and _is_attention_mask(tensor, ids)]
    if masks:  # with one for each kind of layer, a chunk's start is no document's
        found.append(reduce(and_, map(_restarts_of_mask, masks)))
    if flex_mask is not None and tuple(flex_mask.seq_lengths) == (ids.shape[1],) * 2:
        with suppress(Exception):  # a function that only runs on one index at a time
            found.append(_restarts_of_function(flex_mask.mask_mod, ids))
    return reduce(or_, (on_device(each, ids.device).expand_as(ids) for each in found)) if found else None


def is_block_mask(value: Any) -> bool:
    """Whether it is FlexAttention's `BlockMask`, without the cost of importing that class."""
    return type(value).__name__ == "BlockMask"


def restarts_of_positions(positions: Tensor) -> Tensor:
    return pad(positions[:, 1:] <= positions[:, :-1], (1, 0))


def _is_attention_mask(tensor: Tensor, ids: Tensor) -> bool:
    rows, time = ids.shape
    if tensor.shape[-2:] != (time, time) or time < 2:
        return False
    if tensor.ndim == 2:
        return rows == 1  # with more rows it is the same for all, or a padding mask of as many rows as tokens
    return tensor.ndim in (3, 4) and len(tensor) == rows


def _restarts_of_mask(mask: Tensor) -> Tensor:
    """A document starts at a token that sees itself, and not the one before it."""
    by_row = mask[:, 0] if mask.ndim == 4 else mask.view(-1, *mask.shape[-2:])
    itself, before = by_row.diagonal(0, 1, 2)[:, 1:], by_row.diagonal(-1, 1, 2)
    if mask.is_floating_point():  # either 0 and 1, or added to the attention scores
        return pad((before < _BLOCKED) | ((itself == 1) & (before == 0)), (1, 0))
    return pad(before != itself, (1, 0))  # true may mean either


def _restarts_of_function(mask_mod: Any, ids: Tensor) -> Tensor:
    rows = torch.arange(len(ids), device=ids.device)[:, None]
    later = torch.arange(1, ids.shape[1], device=ids.device)[None]
    sees_before = mask_mod(rows, torch.zeros_like(rows), later, later - 1)
    return pad(~sees_before.expand(len(ids), later.shape[1]), (1, 0))


def whole_rows(shape: torch.Size, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """`TokenLayout.token_mask`, `follows` and `position` where each row is one document without padding."""
    with torch.inference_mode(False):
        token_mask = torch.ones(shape, dtype=torch.bool, device=device)
        return token_mask, *follows_and_position(token_mask, token_mask, None, None)
