"""Which of the open calls is the model's, and which token ids a block's states belong to."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_hstats.model.discovery.calls import Call
from lightning_hstats.model.discovery.documents import is_block_mask
from lightning_hstats.model.discovery.nested import last_name
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.state_shape import StateShape, find_offset
from lightning_hstats.model.discovery.tokens import (
    LABEL_NAMES,
    UNKNOWN_ID,
    TokenLayout,
    could_be_ids,
    find_ids,
    holds_embeddings,
)
from lightning_hstats.model.discovery.tree import within

_DECODER = re.compile(r"^(decoder|dec|tgt|trg|target)_")
_MEDIA = re.compile(r"pixel|image|video|audio|features")
_ENCODER = re.compile(r"^(encoder|enc|cross|memory|src|source)(_|$)")


def models_call(calls: Mapping[int, Call], parts: Parts) -> int | None:
    """Return the site of the model's call: the innermost that includes the head, but not inside FSDP's gathering."""
    sites = [site for site in sorted(calls) if calls[site].ids_name]
    sites = sites or [site for site in sorted(calls) if holds_embeddings(calls[site].tensors)]
    gathering = [site for site in sites if parts.sharding.gathers_in(calls[site].forward.module)]
    whole = [site for site in sites if parts.head and within(parts.head, parts.callers[site])]
    if len(whole) > 1:  # a wrapper may hand down what it has computed, as PEFT does with a trained prefix
        whole = [site for site in whole if calls[site].is_plain_data] or whole
    return min(gathering + (whole[-1:] or sites[:1]), default=None)


def all_arguments(calls: Mapping[int, Call], site: int | None) -> dict[str, Tensor]:
    """Return the tensors of all open calls: a mask may be made on the way down, and labels kept further up."""
    arguments = dict(calls[site].tensors) if site is not None else {}
    for call in calls.values():
        for name, tensor in call.tensors.items():
            arguments.setdefault(name, tensor)
    return arguments


def flex_mask(calls: Mapping[int, Call]) -> Any:
    """Return the one `BlockMask` of FlexAttention among the open calls' arguments, or None."""
    values = (value for call in calls.values() for value in call.arguments.values())
    masks = {id(value): value for value in values if is_block_mask(value)}
    return next(iter(masks.values())) if len(masks) == 1 else None


def decoder_side(
    calls: Mapping[int, Call], arguments: dict[str, Tensor], embedded: Tensor | None
) -> dict[str, Tensor] | None:
    """If the watched blocks are a decoder that attends to an encoder, return the arguments without the encoder's.

    The plain names, such as ``input_ids`` and ``attention_mask``, are the encoder's until the decoder's own call.
    """
    for _, call in sorted(calls.items()):
        own = call.tensors
        if any(t.ndim == 3 and t.is_floating_point() and _ENCODER.match(name) for name, t in list(own.items())[1:]):
            return decoder_tensors(arguments) | {name: t for name, t in own.items() if not _ENCODER.match(name)}
    is_an_argument = embedded is not None and any(tensor is embedded for tensor in arguments.values())
    if is_an_argument and embedded is not arguments[find_ids(arguments) or ""]:
        return decoder_tensors(arguments)
    return None


def has_media(batch: dict[str, Tensor], arguments: dict[str, Tensor], ids: Tensor) -> bool:
    """Whether the rows come with images, sound or other features. Masks and a number for each token are none."""
    if any(tensor.is_floating_point() and _MEDIA.search(name) for name, tensor in arguments.items()):
        return True
    for name, tensor in batch.items():
        if tensor.ndim < 2 or "mask" in name:
            continue
        is_by_token = tensor.ndim == 2 and abs(tensor.shape[1] - ids.shape[1]) <= 1
        if tensor.ndim > 3 or (tensor.is_floating_point() and not is_by_token):
            return True
    return False


def decoder_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return those of an encoder-decoder's tensors that say by their names that they belong to the decoder."""
    names = (name for name in tensors if _DECODER.match(last_name(name)) or last_name(name) in LABEL_NAMES)
    unnamed = (name for name in tensors if last_name(name).isdigit() or last_name(name) in ("tgt", "trg"))
    return {name: tensors[name] for name in (*names, *unnamed)}


def match_ids(
    options: list[Tensor | None], states: Tensor, shape: StateShape, parts: Parts, *, batch_first: bool
) -> tuple[Tensor, bool, StateShape] | None:
    """Return the first ids that fit the states, whether the model got them time first, and the states' layout."""
    for ids in (ids for ids in options if ids is not None and could_be_ids(ids)):
        rows, time = ids.shape
        if parts.time_first and states.shape[:-1] == ids.shape and not batch_first:
            # Square ids do not show their order; a loader's batch was transposed if it is not contiguous.
            transposed = rows != time or not ids.is_contiguous()
            return ids.T if transposed else ids, transposed, shape
        if (fitted := shape.fitted(states.shape, rows, time, parts.sharding)) is not None:
            return ids, False, fitted
    return None


def is_part_of_sequence(options: list[Tensor | None], states: Tensor) -> bool:
    """Whether ``states`` are one rank's equal share of some ids, as in a model that divides its sequences itself."""
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    tokens = [ids.numel() for ids in options if ids is not None and could_be_ids(ids)]
    held = states.shape[:-1].numel()
    return any(held * shares in tokens for shares in range(2, ranks + 1) if ranks % shares == 0)


def unknown_tokens(states: Tensor) -> TokenLayout:
    """Return a layout in which every position of ``states`` counts, and all ids are `UNKNOWN_ID`."""
    shape = states.shape[:2] if states.ndim > 2 else (1, len(states))
    position = torch.arange(shape[1], device=states.device).expand(shape)
    return TokenLayout(torch.full_like(position, UNKNOWN_ID), position >= 0, position > 0, position, None)


def with_virtual_tokens(
    ids: Tensor | None, embedded: Tensor | None, embeddings: Tensor | None, taken: Tensor | None
) -> StateShape | None:
    """Return the layout of a first block's input that is longer than the ids, if they lie in it in one piece.

    Waits for the device.
    """
    if ids is None or taken is None or taken.ndim != 3 or len(taken) != len(ids) or taken.shape[1] <= ids.shape[1]:
        return None
    extra = taken.shape[1] - ids.shape[1]
    if embedded is not None and embedded.shape == taken.shape[:2]:  # ids were added; a single start token is a real one
        offsets = (offset for offset in (0, extra) if offset != 1)
        found = (offset for offset in offsets if embedded.narrow(1, offset, ids.shape[1]).equal(ids.to(embedded)))
        return next((StateShape(offset=offset) for offset in found), None)
    if embeddings is None or embeddings.shape != (*ids.shape, taken.shape[2]):
        return StateShape(offset=extra)  # as in all kinds of prompt tuning
    offset = find_offset(embeddings, taken)
    return None if offset is None else StateShape(offset=offset)
