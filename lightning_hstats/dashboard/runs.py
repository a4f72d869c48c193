"""The runs on show, and quick access to their records."""

import os
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from lightning_hstats.dashboard.plots import RUN_COLOURS
from lightning_hstats.records.alerts import Incident, plain
from lightning_hstats.records.base import Record
from lightning_hstats.records.codec import RecordError
from lightning_hstats.records.events import Entry, LogDirectory
from lightning_hstats.records.reading import History, Run, join_runs, no_runs

_CACHE_BYTES = 256 << 20


@dataclass(frozen=True, eq=False)
class Shown:
    """A run's main history, or a branch that it abandoned."""

    key: str
    label: str
    colour: str
    history: History
    run: Run | None = None  # of a main history

    def of(self, kind: type[Record], series: str | None = None) -> list[Entry]:
        return [entry for entry in self.history.of(kind) if series in (None, entry.series)]

    @cached_property
    def alert_count(self) -> int:
        """Kept, since the tab asks on every poll."""
        return len(self.history.of(Incident))


class Logs:
    """The runs in some log directories, each with a prefix for its runs' labels."""

    def __init__(self, prefixes: Mapping[str, str]) -> None:
        self._directories = {LogDirectory(logdir): prefix for logdir, prefix in prefixes.items()}
        self._colours: dict[str, str] = {}  # a run keeps its colour when others appear
        self._sizes: object = None
        self._lock = threading.Lock()
        self.runs: list[Shown] = []
        self.revision = 0

    def refresh(self) -> None:
        """Read what is new, and count up `revision` if there was any."""
        with self._lock:
            for directory in self._directories:
                directory.refresh()
            sizes = [(file, len(file.entries)) for directory in self._directories for file in directory.files]
            if sizes != self._sizes:
                self.runs = [
                    shown
                    for number, (directory, prefix) in enumerate(self._directories.items())
                    for run in join_runs(directory.files)
                    for shown in self._histories(run, f"{number}:{run.run_id}:{run.name}", plain(prefix + run.label))
                ]
                self._sizes = sizes
                self.revision += 1

    @property
    def skipped(self) -> list[str]:
        return [plain(text) for directory in self._directories for file in directory.files for text in file.skipped]

    @property
    def why_empty(self) -> str:
        return plain(" ".join(no_runs(directory) for directory in self._directories))

    def _histories(self, run: Run, key: str, label: str) -> Iterable[Shown]:
        yield Shown(key, label, self._colour(key), run, run)
        for branch, history in run.abandoned.items():
            steps = f"{history.entries[0].step:,}–{history.entries[-1].step:,}"
            yield Shown(f"{key}:{branch}", f"{label}, abandoned {steps}", self._colour(f"{key}:{branch}"), history)

    def _colour(self, key: str) -> str:
        return self._colours.setdefault(key, RUN_COLOURS[len(self._colours) % len(RUN_COLOURS)])


def parse_spec(spec: str) -> dict[str, str]:
    """TensorBoard's ``--logdir_spec`` as prefixes by directory.

    >>> parse_spec("small:/logs/a,s3://bucket/b")
    {'/logs/a': 'small/', 's3://bucket/b': ''}
    """
    prefixes = {}
    for part in filter(None, spec.split(",")):
        named = None if os.path.splitdrive(part)[0] else re.fullmatch(r"([^/:]+):(?!//)(.+)", part)
        prefixes[named[2] if named else part] = f"{named[1]}/" if named else ""
    return prefixes


class _Cache(dict[Any, tuple[Any, ...]]):
    """Forgets everything when it is full: what is on screen comes back with the next page."""

    size = 0

    def add(self, key: Any, values: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.size > _CACHE_BYTES:
            self.clear()
            self.size = 0
        self.size += sum(getattr(value, "nbytes", 0) + 512 for value in values)
        self[key] = values
        return values


_cache = _Cache()


def fields(entries: Iterable[Entry], *paths: str) -> list[tuple[Any, ...]]:
    """A row per readable record: its entry, then its values at dotted paths. Nothing else is decoded."""
    rows = []
    for file, together in groupby(entries, lambda entry: entry.file):
        with ExitStack() as streams:
            stream = None
            for entry in together:
                values = _cache.get((entry, paths))
                if values is None:
                    try:
                        # Opening a file costs more than reading a record. Read-ahead would fetch a remote one whole.
                        stream = stream or streams.enter_context(file.fs.open(file.path, "rb", cache_type="none"))
                        packed = entry.packed(stream)
                        values = _cache.add((entry, paths), tuple(packed.get(*path.split(".")) for path in paths))
                    except (RecordError, OSError) as error:
                        entry.skip(error)
                        continue
                rows.append((entry, *values))
    return rows


def record_at(entries: Sequence[Entry], step: int) -> Any:
    """The last record up to ``step``, or else the first."""
    return next((entry for entry in reversed(entries) if entry.step <= step), entries[0]).packed().get()


def thinned(entries: Sequence[Entry], most: int = 400) -> list[Entry]:
    """Every 2nd, 4th, … record and the last. As a run grows the choice stays the same, and so stays cached."""
    stride = 1
    while len(entries) > most * stride:
        stride *= 2
    return [*entries[:-1:stride], *entries[-1:]]
