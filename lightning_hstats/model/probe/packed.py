"""Cutting a packed call down to the probe's tokens, with the offsets or the `BlockMask` that mark its documents."""

import re
from itertools import pairwise
from typing import Any

from torch import Tensor

from lightning_hstats.model.discovery.documents import is_block_mask
from lightning_hstats.model.discovery.nested import last_name, leaves, rebuilt
from lightning_hstats.model.probe.batch import ProbeBatch
from lightning_hstats.model.probe.template import Template

_OFFSETS, _LONGEST = re.compile(r"^cu_?seq"), re.compile(r"^max_(seq_?)?len(gth)?(_[qk])?$")


def start_of_packed(template: Template, source: str, unit: int) -> ProbeBatch | None:
    """Return the start of the first rows as a whole call, unless another argument could point past it.

    Args:
        unit: The length must be a multiple of it.
    """
    arguments = leaves(template.call.arguments)
    offsets = [name for name in template.unknown if _OFFSETS.search(last_name(name))]
    longest = [name for name in template.unknown if _LONGEST.search(name)] if offsets else []
    masks = [name for name in template.unknown if _is_mask_of(arguments[name], template.time)]
    if {*offsets, *longest, *masks} != set(template.unknown):
        return None
    starts = []
    if offsets:
        if template.rows != 1 or not all(_are_offsets(arguments[name], template.time) for name in offsets):
            return None
        starts = arguments[offsets[0]].tolist()
        if any(arguments[name].tolist() != starts for name in offsets):
            return None
    whole = ProbeBatch(template.layout, template.per_row())
    rows, length = whole.default_part(unit)
    part = whole.sliced(slice(len(rows)), length)  # a mask's function knows the rows by their numbers
    if not part.tokens.token_mask.any():
        return None
    length = part.tokens.ids.shape[1]
    starts = [*(start for start in starts if start < length), length]

    def cut(name: str, value: Any) -> Any:
        if name in masks:
            return _cut_mask(value, len(rows), length)
        if name in offsets:
            return value.new_tensor(starts)
        if name in longest:
            most = max(end - start for start, end in pairwise(starts))
            return value.new_tensor(most) if isinstance(value, Tensor) else most
        if any(each.startswith(f"{name}.") for each in template.unknown):
            return rebuilt(value, lambda key, item: cut(f"{name}.{key}", item))
        return value

    call = template.filled(part.tokens, part.arguments, labels=True)
    return ProbeBatch(part.tokens, rebuilt(call.arguments, cut), source, replays_whole_call=True)


def _is_mask_of(value: Any, tokens: int) -> bool:
    return is_block_mask(value) and tuple(value.seq_lengths) == (tokens, tokens)


def _cut_mask(mask: Any, rows: int, length: int) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    blocks, (query_block, key_block) = mask.to_dense().bool(), mask.BLOCK_SIZE
    held_rows, heads = blocks.shape[:2]

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
        """A mask that was made from tables of blocks may hide more than its function does."""
        in_block = blocks[row % held_rows, head % heads, query // query_block, key // key_block]
        return in_block & mask.mask_mod(row, head, query, key)

    return create_block_mask(sees, min(rows, held_rows), heads, length, length, blocks.device, mask.BLOCK_SIZE)


def _are_offsets(value: Any, tokens: int) -> bool:
    if not isinstance(value, Tensor) or value.ndim != 1 or value.is_floating_point() or len(value) < 2:
        return False
    return int(value[0]) == 0 and int(value[-1]) == tokens and bool((value.diff() >= 0).all())
