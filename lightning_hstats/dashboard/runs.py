"""The runs on show, and quick access to their records."""

import os
import re
import threading
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from lightning_hstats.figures.style import distinct_colour
from lightning_hstats.records.alerts import Alert, Incident, Signals, plain
from lightning_hstats.records.base import Record
from lightning_hstats.records.reading.names import short_names
from lightning_hstats.records.reading.runs import History, Run, join_runs, no_runs
from lightning_hstats.records.reading.verdict import Verdict, judge
from lightning_hstats.records.storage.events import Entry, LogDirectory
from lightning_hstats.records.storage.fields import fields
from lightning_hstats.records.views.cards import RunRecords


@dataclass(frozen=True, eq=False)
class Shown:
    """A run's main history, a branch that it abandoned, or an inspection beside it."""

    key: str
    label: str  # where it is
    name: str  # short, for legends
    colour: str
    history: History
    state: str  # `Run.status`, "abandoned" or "inspected"
    run: Run | None = None  # of a main history

    def renamed(self, name: str | None) -> "Shown":
        return replace(self, name=plain(name[:40])) if name else self

    def snapshots(self, kind: type[Record], named: bool = False) -> RunRecords:
        return self.history.snapshots(kind, key=self.key, name=self.name * named, colour=self.colour)

    @cached_property
    def alerts(self) -> list[tuple[Entry, Alert, bool]]:
        """Every alert by onset, with its record and whether a rollback abandoned it."""
        histories = [self.history, *(self.run.abandoned.values() if self.run else ())]
        found = [(e, a, each is not self.run) for each in histories for e, a in fields(each.of(Incident), "alert")]
        return sorted(found, key=lambda item: item[1].step)

    @cached_property
    def verdict(self) -> Verdict:
        return judge(self.history)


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
            files = [file for directory in self._directories for file in directory.files]
            if (sizes := [(file, len(file.entries), len(file.skipped)) for file in files]) != self._sizes:
                found = [
                    (run, number, plain(prefix + run.label))
                    for number, (directory, prefix) in enumerate(self._directories.items())
                    for run in join_runs(directory.files)
                ]
                names = short_names([label for _, _, label in found])
                self.runs = [s for each, name in zip(found, names, strict=True) for s in self._histories(*each, name)]
                self._sizes = sizes
                self.revision += 1

    @property
    def skipped(self) -> list[str]:
        return [plain(text) for directory in self._directories for file in directory.files for text in file.skipped]

    @property
    def why_empty(self) -> str:
        return plain(" ".join(no_runs(directory) for directory in self._directories))

    def _histories(self, run: Run, directory: int, label: str, name: str) -> Iterable[Shown]:
        def shown(branch: str, history: History, state: str, suffix: str = "") -> Shown:
            # Links hold the key, so it is short and lasts.
            key = f"{zlib.crc32(ascii((directory, run.run_id, run.name, run.first_branch, branch)).encode()):08x}"
            return Shown(key, label + suffix, name + suffix, self._colour(key), history, state, None if suffix else run)

        yield shown("", run, run.status)
        for branch, left in run.abandoned.items():
            yield shown(branch, left, "abandoned", f", abandoned {_first_step(left):,}–{left.entries[-1].step:,}")
        for branch, inspected in run.inspections.items():
            stage = run.branches[branch].stage
            yield shown(branch, inspected, "inspected", plain(f", {stage} at {inspected.entries[-1].step:,}"))

    def _colour(self, key: str) -> str:
        return self._colours.setdefault(key, distinct_colour(len(self._colours)))


def _first_step(history: History) -> int:
    steps = [int(at[0]) for _, at in fields(history.of(Signals)[:1], "steps") if at.size]
    return min([history.entries[0].step, *steps])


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
