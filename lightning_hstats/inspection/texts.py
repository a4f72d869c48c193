"""Turning texts into batches that a model takes."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from lightning_hstats.errors import SetupError, whole_number
from lightning_hstats.model.discovery.calls import Forward
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.tokens import Tokens
from lightning_hstats.model.discovery.tree import unwrapped
from lightning_hstats.model.discovery.vocabulary import Vocabulary
from lightning_hstats.model.probe.batch import TOKENS

SHORTEST_POSITION_TABLE = 16  # an embedding with fewer rows is of token types
_USUAL_LENGTH = 1024
_RESERVED_POSITIONS = 2  # RoBERTa's table has 514 rows for 512 tokens


def peek(data: Iterable[Any]) -> tuple[Any, Iterator[Any]]:
    """Return the first item, or None, and an iterator over all items. ``data`` is iterated only once."""
    rest = iter(data)
    first = list(islice(rest, 1))
    return next(iter(first), None), chain(first, rest)


def row_length(parts: Parts, wanted: int | None) -> int:
    """Return the length of a row: the ``wanted`` one if the model takes it, or else a usual one."""
    configs = (getattr(unwrapped(parts.modules[path]), "config", None) for path in parts.callers)
    limits = [getattr(config, "max_position_embeddings", None) for config in configs]
    table = parts.longest_row(SHORTEST_POSITION_TABLE)
    if table is not None:
        has_reserved_rows = _is_power_of_two(table - _RESERVED_POSITIONS)
        limits.append(table - _RESERVED_POSITIONS if has_reserved_rows else table)
    limit = min((each for each in limits if isinstance(each, int) and each > 0), default=None)
    if wanted is None:
        return min(_USUAL_LENGTH, limit or _USUAL_LENGTH)
    return whole_number("length", wanted, least=2, most=limit)


def rows_of(texts: Iterable[str], vocabulary: Vocabulary, length: int) -> list[Tensor]:
    """Return each text as one or more ``[time]`` rows of ids."""
    encoded = (torch.tensor(vocabulary.encode(text, special_tokens=True), dtype=torch.int64) for text in texts)
    rows = [row for ids in encoded for row in ids.split(length) if len(row) > 1]
    if not rows:
        raise SetupError("The text is too short: no part of it has two tokens.")
    return rows


def batch_of(row: Tensor, parts: Parts) -> dict[str, Tensor]:
    """Return a batch of one row. Its mask says that no token is padding, not even the end-of-text token."""
    batch = {"input_ids": row[None], "attention_mask": torch.ones_like(row)[None]}
    return batch | {"labels": row[None].clone()} if _is_encoder_decoder(parts) else batch


def probe_of(rows: list[Tensor], parts: Parts) -> Tokens | None:
    """Return the first `TOKENS` tokens: of several rows if the model takes a mask, and else of the first."""
    if _is_encoder_decoder(parts):
        return None
    takes_mask = any("attention_mask" in Forward(parts.modules[path]).names for path in parts.callers)
    chosen, room = [], TOKENS
    for row in rows if takes_mask else rows[:1]:
        if room > 1:
            chosen.append(row[:room])
            room -= len(row)
    ids = torch.nn.utils.rnn.pad_sequence(chosen, batch_first=True, padding_value=-1)
    return Tokens(ids.clamp_min(0), ids >= 0)


def _is_power_of_two(number: int) -> bool:
    return number.bit_count() == 1


def _is_encoder_decoder(parts: Parts) -> bool:
    configs = (getattr(unwrapped(parts.modules[path]), "config", None) for path in parts.callers)
    return any(getattr(config, "is_encoder_decoder", False) for config in configs)
