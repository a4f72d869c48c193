"""Reads single fields of many stored records, and remembers them: a long run has too much to decode it all."""

from collections.abc import Iterable
from contextlib import ExitStack
from itertools import groupby
from typing import Any

from lightning_hstats.records.storage.codec import RecordError
from lightning_hstats.records.storage.events import Entry

_CACHE_BYTES = 256 << 20


class _Cache(dict[Any, tuple[Any, ...]]):
    """Forgets everything when it is full: what is on screen comes back with the next page."""

    size = 0

    def add(self, key: Any, values: tuple[Any, ...]) -> None:
        if self.size > _CACHE_BYTES:
            self.clear()
            self.size = 0
        parts = (part for value in values for part in (value.values() if isinstance(value, dict) else [value]))
        self.size += sum(getattr(part, "nbytes", 0) + 512 for part in parts)
        self[key] = values


_cache = _Cache()


def fields(entries: Iterable[Entry], *paths: str) -> list[tuple[Any, ...]]:
    """Give a row per readable record: its entry, then its values at dotted paths. The path "" is the whole record."""
    rows = []
    for file, together in groupby(entries, lambda entry: entry.file):
        with ExitStack() as streams:
            stream = None
            for entry in together:
                if (values := _cache.get((entry, paths))) is None:
                    try:
                        if stream is None and entry.blob is None:
                            # Opening costs more than reading a record. Read-ahead would fetch a remote file whole.
                            stream = streams.enter_context(file.fs.open(file.path, "rb", cache_type="none"))
                        packed = entry.packed(stream)
                        values = tuple(packed.get(*filter(None, path.split("."))) for path in paths)
                    except (RecordError, OSError) as error:
                        entry.skip(error)
                        continue
                    if "" not in paths and entry.blob is None:
                        _cache.add((entry, paths), values)
                rows.append((entry, *values))
    return rows
