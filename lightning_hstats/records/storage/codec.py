"""The stored form of a record: one self-contained blob.

    "HSTATS" | version u16 | CRC-32 of the rest u32 | header size u32 | header: deflated JSON | arrays

The header holds the fields by name. An array stands there as its place among the arrays, which are compressed one by
one, so that a reader inflates only those that it wants. The dataclasses' annotations are the schema.
"""

import json
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cache
from math import prod
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import numpy as np
from tensorboard.compat.proto import summary_pb2, types_pb2

from lightning_hstats.records.base import KINDS, Array, Origin, Record
from lightning_hstats.records.storage import arrays

PLUGIN = "hstats"
TAG_PREFIX = "hstats_record/"
VERSION = 1
RELEASE = "0.4"  # in each header, so that a reader can fix what a release got wrong; 0.1 wrote none
MAX_BYTES = 128 << 20  # of a blob, and of its arrays once they are decoded
MAX_HEADER_BYTES = 16 << 20  # of all that is not an array, as JSON

MAGIC = b"HSTATS"
_FRONT = struct.Struct("<6sHI")
_SIZE = struct.Struct("<I")


class RecordError(ValueError):
    """A record is damaged, oversized or too new. The message says which."""


def encode(record: Record, origin: Origin) -> bytes:
    """A record's blob. Raises `RecordError` past the size limit."""
    chunks = bytearray()
    decoded_size = 0

    def plain(value: Any) -> Any:
        nonlocal decoded_size
        if isinstance(value, np.ndarray):
            decoded_size += value.nbytes
            check_size(decoded_size)
            stored, data = arrays.pack(value)
            chunks.extend(data)
            return [value.dtype.str, stored, value.shape, len(chunks) - len(data), len(chunks)]
        if isinstance(value, np.generic):
            return value.item()
        if is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in fields(value)}
        if isinstance(value, Sequence):
            return list(value)
        raise TypeError(f"A record cannot hold a {type(value).__name__}.")

    tree = {"origin": origin, "kind": record.KIND, "series": record.series, "record": record, "release": RELEASE}
    header = json.dumps(tree, default=plain, separators=(",", ":")).encode()
    check_size(len(header), MAX_HEADER_BYTES)
    header = zlib.compress(header, 1)
    body = _SIZE.pack(len(header)) + header + chunks
    check_size(_FRONT.size + len(body))
    return _FRONT.pack(MAGIC, VERSION, zlib.crc32(body)) + body


def record_summary(record: Record, origin: Origin) -> Any:
    """The TensorBoard ``Summary`` that holds a record."""
    summary = summary_pb2.Summary()
    tag = TAG_PREFIX + "/".join(filter(None, [origin.name, record.KIND, record.series, origin.branch]))
    value = summary.value.add(tag=tag)
    value.metadata.plugin_data.plugin_name = PLUGIN
    value.metadata.data_class = summary_pb2.DATA_CLASS_BLOB_SEQUENCE
    value.tensor.dtype = types_pb2.DT_STRING
    value.tensor.tensor_shape.dim.add(size=1)
    value.tensor.string_val.append(encode(record, origin))
    return summary


def check_size(size: int, limit: int = MAX_BYTES) -> None:
    """Refuse what is past a limit."""
    if size > limit:
        raise RecordError(f"the record is oversized: {size:,} bytes, where the limit is {limit >> 20} MiB")


class Packed:
    """A blob whose checksum holds and whose header is read. Its arrays stay compressed until they are asked for."""

    def __init__(self, blob: bytes) -> None:
        check_size(len(blob))
        with _as_damage():
            magic, version, checksum = _FRONT.unpack_from(blob)
            if magic != MAGIC:
                raise ValueError("it does not begin like a record")
            if version > VERSION:
                raise RecordError(
                    f"the record is of a newer format, version {version}, and this lightning-hstats reads up to "
                    f"version {VERSION}: upgrade it"
                )
            body = memoryview(blob)[_FRONT.size :]
            if zlib.crc32(body) != checksum:
                raise ValueError("its checksum does not match")
            end = _SIZE.size + _SIZE.unpack_from(body)[0]
            header = json.loads(arrays.inflate(body[_SIZE.size : end], MAX_HEADER_BYTES))
            self._chunks, self._tree, self._decoded_size = body[end:], header["record"], 0
            self.checksum, self.release = int(checksum), str(header.get("release", ""))
            self.origin: Origin = self._build(header["origin"], Origin)
            self.kind, self.series, self.step = str(header["kind"]), str(header["series"]), int(self._tree["step"])
        if self.kind not in KINDS:
            raise RecordError(f"the record is of the unknown kind {self.kind!r:.40}: a newer version may read it")

    def get(self, *path: str) -> Any:
        """The record, or only what lies at a path of field names and keys: ``get("norm", "p50")``.

        `None` if the record has nothing there.
        """
        with _as_damage():
            value: Any = self._tree
            hint: Any = KINDS[self.kind]
            for key in path:
                if value is None or key not in value:
                    return None
                hint = _required(hint)
                container, inner = _parts(hint)
                value, hint = value[key], inner[1] if container else _hints(hint)[key]
            self._decoded_size = 0
            return self._build(value, hint)

    def _build(self, value: Any, hint: Any) -> Any:
        if hint is Any or (value is None and NoneType in get_args(hint)):
            return value
        hint = _required(hint)
        if get_origin(hint) in (Union, UnionType):
            hint = _best_option(value, hint)
        if get_origin(hint) is Annotated or hint == Array:
            return self._array(*value)
        container, inner = _parts(hint)
        if container in (dict, Mapping):
            return {inner[0](key): self._build(item, inner[1]) for key, item in value.items()}
        if container in (tuple, list, Sequence):
            has_fixed_length = container is tuple and inner[-1] is not ...
            hints = inner if has_fixed_length else [inner[0]] * len(value)
            items = [self._build(item, kind) for item, kind in zip(value, hints, strict=True)]
            return items if container is list else tuple(items)
        if isinstance(hint, type) and is_dataclass(hint):
            # A field that this version does not know is left out, and one that the blob lacks takes its default.
            known = _hints(hint)
            return hint(**{key: self._build(item, known[key]) for key, item in value.items() if key in known})
        if not isinstance(value, int | float if hint in (int, float) else hint):
            raise TypeError(f"{value!r:.40} stands where {hint} should")
        return value

    def _array(self, dtype: str, stored: str, shape: list[int], start: int, stop: int) -> Array:
        types = np.dtype(dtype), np.dtype(stored)
        if any(kind.kind not in "biuf" for kind in types) or any(type(n) is not int or n < 0 for n in shape):
            raise TypeError("an array's type or shape is not valid")
        self._decoded_size += prod(shape) * max(kind.itemsize for kind in types)
        check_size(self._decoded_size)
        return arrays.unpack(self._chunks[start:stop], dtype, stored, shape)


def _best_option(value: Any, union: Any) -> Any:
    """Choose of a union's types the dataclass that has most of a value's fields, or else a plain type."""
    keys = set(value) if isinstance(value, dict) else set()

    def fit(option: Any) -> float:
        """A plain type fits better than a dataclass with none of the fields, and worse than one with any."""
        return len(keys & {field.name for field in fields(option)}) if is_dataclass(option) else 0.5

    return max(get_args(union), key=fit)


@cache
def _hints(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind, include_extras=True)
    return {field.name: hints[field.name] for field in fields(kind)}


@cache
def _parts(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(hint), get_args(hint)


@cache
def _required(hint: Any) -> Any:
    """``X`` for ``X | None``."""
    options = [option for option in get_args(hint) if option is not NoneType]
    return options[0] if get_origin(hint) in (Union, UnionType) and len(options) == 1 else hint


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except RecordError:
        raise
    except Exception as error:  # a blob can be wrong in any way
        raise RecordError(f"the record is damaged: {error!s:.200}") from error
