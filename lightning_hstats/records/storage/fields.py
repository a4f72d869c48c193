"""Reads single fields of many stored records, and remembers them: a long run has too much to decode it all."""

from collections.abc import Iterable
from contextlib import ExitStack
from itertools import groupby
from typing import Any

from lightning_hstats.records.storage.codec import RecordError
from lightning_hstats.records.storage.events import Entry

WHOLE = ""  # the path of the record itself
_CACHE_BYTES = 256 << 20
_BYTES_PER_VALUE = 512  # roughly, beside an array's data


class _Cache:
    """Forgets everything when it is full: what is on screen comes back with the next page."""

    def __init__(self) -> None:
        self.values: dict[tuple[Entry, tuple[str, ...]], tuple[Any, ...]] = {}
        self._bytes = 0

    def add(self, entry: Entry, paths: tuple[str, ...], values: tuple[Any, ...]) -> None:
        if self._bytes > _CACHE_BYTES:
            self.values, self._bytes = {}, 0
        for value in values:
            parts = value.values() if isinstance(value, dict) else [value]
            self._bytes += sum(getattr(part, "nbytes", 0) + _BYTES_PER_VALUE for part in parts)
        self.values[entry, paths] = values


_cache = _Cache()


def fields(entries: Iterable[Entry], *paths: str) -> list[tuple[Any, ...]]:
    """Give a row per readable record: its entry, then its values at dotted paths such as "norm.p50"."""
    rows = []
    for file, together in groupby(entries, lambda entry: entry.file):
        with ExitStack() as streams:
            stream = None
            for entry in together:
                values = _cache.values.get((entry, paths))
                if values is None:
                    try:
                        if stream is None and entry.blob is None:
                            # Opening costs more than reading a record. Read-ahead would fetch a remote file whole.
                            stream = streams.enter_context(file.fs.open(file.path, "rb", cache_type="none"))
                        packed = entry.packed(stream)
                        values = tuple(packed.get(*filter(None, path.split("."))) for path in paths)
                    except (RecordError, OSError) as error:
                        entry.skip(error)
                        continue
                    if WHOLE not in paths and entry.blob is None:
                        _cache.add(entry, paths, values)
                rows.append((entry, *values))
    return rows


def field(entries: Iterable[Entry], path: str = WHOLE) -> list[Any]:
    """Give one value per readable record: by default the record itself."""
    return [value for _, value in fields(entries, path)]
