"""A run's hyperparameters as they are stored: flat, plain, and without secrets."""

import math
import os
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import fields, is_dataclass
from enum import Enum
from itertools import islice
from numbers import Integral, Real
from typing import Any

_MOST, _LONGEST, _DEEPEST = 2000, 200, 6  # values, characters of one, and levels of nesting
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET = re.compile(r"secret|passw(or)?d|passphrase|credential|(api|access|private)key|^(pwd|auth|authorization)$")
# These also name ordinary numbers, such as `pad_token_id` and `num_key_value_heads`.
_SECRET_IF_TEXT = re.compile(r"token$|^(keys?|pass|cookie|dsn|webhook|notify|bearer|jwt)$")
_PRIVATE_IN_URL = re.compile(r"(?<=://)[^/\s]*@|(?<=[?&])[^\s&=]+=[^\s&]*")


def stored_form(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return numbers, flags, texts and None by dotted key. Other objects are left out, since a repr may hold anything.

    >>> stored_form({"adam": {"betas": (0.9, 0.95)}, "hub_token": "hf_abc", "pad_token_id": 0, "model": object()})
    {'adam.betas': '[0.9, 0.95]', 'pad_token_id': 0}
    >>> stored_form({"data": "s3://me:word@bucket/x", "wandb": {"apiKey": "abc"}})
    {'data': 's3://…bucket/x'}
    """
    return dict(islice(((key, value) for key, value in _flat("", given, 0) if not _is_secret(key, value)), _MOST))


def _flat(key: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Namespace):
        value = vars(value)
    elif is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in fields(value)}
    elif isinstance(value, Set):
        value = sorted(value, key=str)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        items = list(islice(value, _LONGEST))
        value = str([_plain(item) for item in items]) if all(map(_is_plain, items)) else dict(enumerate(items))
    if _is_plain(value):
        yield key, _plain(value)
    elif isinstance(value, Mapping) and depth < _DEEPEST:
        for name, item in islice(value.items(), _LONGEST if depth else _MOST):
            yield from _flat(f"{key}.{name}" if key else str(name), item, depth + 1)


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, Real | str | Enum | os.PathLike)


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value if type(value.value) is str else value.name
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    return _PRIVATE_IN_URL.sub("…", str(value))[:_LONGEST]


def _is_secret(key: str, value: Any) -> bool:
    words = [word.lower() for word in _WORDS.findall(key)]
    if any(map(_SECRET.search, words)) or words[-1:] in (["token"], ["key"]):
        return True
    return isinstance(value, str) and any(map(_SECRET_IF_TEXT.search, words))
