"""What a batch says about its rows besides their tokens: their sources and ids."""

import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from enum import Enum
from numbers import Integral
from typing import Any
from uuid import UUID

import numpy as np
import torch
from torch import Tensor

from lightning_hstats.errors import SetupError
from lightning_hstats.model.discovery.nested import items_of, outline
from lightning_hstats.model.discovery.tokens import TokenLayout, on_device
from lightning_hstats.records.base import Array

SOURCE_NAMES, ID_NAMES = ("source", "domain", "channel", "dataset"), ("id", "index")
NO_KEY = -(2**63)
TEXT = ...  # stands for a field that holds training text, which must not get into tags
_LONGEST_NAME = 100
_SENTENCE = re.compile(r"(\s\S+){7}|\s.*[.!?]$|[。！？，]")  # eight words, or the punctuation of one
_OTHER_HALVES = ("target", "translation", "summary")  # beside one of these, `source` is a text


@dataclass(frozen=True)
class RowField:
    """A name or an integer for each token of a pass."""

    name: str  # in the batch
    keys: Tensor  # [batch, time]: an index into `values`, or without them the integer itself; or `NO_KEY`
    values: tuple[str | int, ...] | None


def value_of(key: int, values: Sequence[str | int] | None) -> str | int | None:
    """Return what one of `RowField.keys` stands for."""
    if key == NO_KEY:
        return None
    return key if values is None else values[key]


def source_name(key: int, values: Sequence[str | int] | None) -> str | None:
    """As `value_of`, as text. A name that is too long for a tag is shortened, so that it still differs from others."""
    value = value_of(key, values)
    if value is None or value == "" or (isinstance(value, int) and value < 0):
        return None
    name = str(value)
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[: _LONGEST_NAME - 9]}…{zlib.crc32(ascii(name).encode()):08x}"


def source_names(sources: RowField) -> Array:
    """Return the `source_name` of each token, as ``[batch, time]``. It waits for the device."""
    keys, places = np.unique(sources.keys.cpu().numpy(), return_inverse=True)
    names = np.array([source_name(key, sources.values) for key in keys.tolist()], dtype=object)
    return names[places].reshape(sources.keys.shape)


def fields_in(batch: Any) -> dict[str, Any]:
    """Return the fields of a batch, or of a container inside it, that are named like a source or an id.

    >>> fields_in(([1, 2], {"domain": ["web", "code"], "text": ["a", "b"]}))
    {'domain': ['web', 'code']}
    """
    named: dict[Any, Any] = {}
    for key, item in items_of(batch):
        if type(item) is not Tensor and (isinstance(item, Mapping) or is_dataclass(item) or hasattr(item, "_fields")):
            named = dict(items_of(item)) | named
        named[key] = item
    found = {name: named[name] for name in (*SOURCE_NAMES, *ID_NAMES) if name in named}
    if "source" in found and _texts(found["source"]) and any(_texts(named.get(name)) for name in _OTHER_HALVES):
        found["source"] = TEXT
    return {name: TEXT if any(map(_SENTENCE.search, _texts(value))) else value for name, value in found.items()}


def _texts(value: Any) -> list[str]:
    return [item for item in _items(value) if isinstance(item, str)]


def _items(value: Any) -> Sequence[Any]:
    items = value.tolist() if isinstance(value, np.ndarray) else value
    return items if isinstance(items, list | tuple) else [items]


def find_field(fields: Mapping[str, Any], names: Sequence[str], tokens: TokenLayout, share: slice) -> RowField | None:
    """Return the first of the named fields that has a value for each row, or for each document of a single row.

    Args:
        share: The rows of the batch that the pass is on, if it is on fewer than the batch has.
    """
    for name in names:
        if name in fields and (found := _by_row(name, fields[name], tokens, share)) is not None:
            return found
    return None


def given_sources(sources: Any, tokens: TokenLayout) -> RowField:
    """Read `Tokens.sources`, which may also have a value for each token."""
    shape, found = tokens.ids.shape, _by_row("sources", sources, tokens, slice(None))
    if found is None:
        table = sources if isinstance(sources, Tensor) else np.array(sources, dtype=object)
        if table.shape == shape and (read := _read(table.flatten(), tokens.ids.device)) is not None:
            found = RowField("sources", read[0].view(shape), read[1])
    if found is None:
        raise SetupError(
            f"`Tokens.sources` must hold a name or an integer for each of the {shape[0]} sequences, or for each of "
            f"their {shape[1]} tokens, but is {outline(sources)}."
        )
    return found


def _by_row(name: str, value: Any, tokens: TokenLayout, share: slice) -> RowField | None:
    read = _read(value, tokens.ids.device)
    if read is None:
        return None
    (keys, values), rows = read, len(tokens.ids)
    if len(keys) > rows:
        keys = keys[share]
    if len(keys) in (1, rows):
        return RowField(name, keys[:, None].expand_as(tokens.ids), values)
    if rows > 1 or not len(keys):
        return None
    # A padding-free collator lays the rows end to end.
    count = (tokens.token_mask & (tokens.position == 0)).cumsum(1)
    by_token = keys[(count - 1).clamp(0, len(keys) - 1)]
    # Without a mask, last documents that have no target are taken for padding.
    fits = (count[:, -1:] == len(keys)) | ((count[:, -1:] < len(keys)) & ~tokens.token_mask[:, -1:])
    return RowField(name, by_token.where(fits, NO_KEY), values)


def _read(value: Any, device: torch.device) -> tuple[Tensor, tuple[str | int, ...] | None] | None:
    """Return `RowField.keys` in one dimension and `RowField.values`, or None if these are no names or integers."""
    if isinstance(value, Tensor):
        if value.is_floating_point() or value.dtype == torch.bool or value.shape[1:].numel() != 1:
            return None
        # A copy, since a loader may reuse its buffer.
        return on_device(value, device).to(torch.long, copy=True).flatten(), None
    items = list(map(_plain, _items(value)))
    if not all(item is None or isinstance(item, str | int) for item in items):
        return None
    places = {item: place for place, item in enumerate(dict.fromkeys(each for each in items if each is not None))}
    keys = torch.tensor([places.get(item, NO_KEY) for item in items], dtype=torch.long, device="cpu")
    return on_device(keys, device), tuple(places)


def _plain(item: Any) -> Any:
    if isinstance(item, Enum):
        return item.value if isinstance(item.value, str) else item.name
    if isinstance(item, str | UUID):
        return str(item)
    return int(item) if isinstance(item, Integral) else item
