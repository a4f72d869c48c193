"""The runs on show, and quick access to their records."""

import math
import os
import re
import threading
import time
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from lightning_hstats.figures.style import distinct_colour, visible
from lightning_hstats.records.alerts import Alert, Incident, Signals, headline
from lightning_hstats.records.base import Record, Start
from lightning_hstats.records.hyperparameters import without_secrets
from lightning_hstats.records.reading.endings import InferredEndings
from lightning_hstats.records.reading.facts import silent_from
from lightning_hstats.records.reading.names import short_names
from lightning_hstats.records.reading.runs import History, Run, join_runs, no_runs
from lightning_hstats.records.reading.sweeps import Departure, departures
from lightning_hstats.records.reading.verdict import Verdict, judge
from lightning_hstats.records.rewinds import RewindEvent
from lightning_hstats.records.storage.events import Entry, LogDirectory
from lightning_hstats.records.storage.fields import fields
from lightning_hstats.records.views.cards import RunRecords

_LONGEST_NAME = 40  # that a user may type


@dataclass(frozen=True, eq=False)
class ShownAlert:
    """An alert with how it ended, and where it is stored."""

    entry: Entry
    alert: Alert
    abandoned: bool  # by a rollback
    rewind: RewindEvent | None  # that followed it

    @cached_property
    def key(self) -> str:
        """Its name in links, the same wherever its logs are moved, and however alerts are worded."""
        alert, where = self.alert, "" if self.alert.layer is None else f" of block {self.alert.layer}"
        what = f"{alert.kind} at step {alert.step}: {alert.signal}{where}"
        identity = ascii((self.entry.origin, self.entry.step, what))
        return f"{self.alert.step}-{zlib.crc32(identity.encode()):x}"


@dataclass(frozen=True, eq=False)
class Shown:
    """A run's main history, a branch that it abandoned, or an inspection beside it."""

    key: str
    label: str  # where it is, or what its logger calls it
    name: str  # short, for legends
    colour: str
    history: History
    state: str  # `Run.status`, "abandoned" or "inspected"
    run: Run | None = None  # of a main history
    departures: Sequence[Departure] = ()  # from the other runs' hyperparameters

    def renamed(self, name: str | None) -> "Shown":
        return replace(self, name=visible(name[:_LONGEST_NAME])) if name else self

    def snapshots(self, kind: type[Record], named: bool = False) -> RunRecords:
        return self.history.snapshots(kind, key=self.key, name=self.name if named else "", colour=self.colour)

    @property
    def abandoned(self) -> list[History]:
        return list(self.run.abandoned.values()) if self.run else []

    @property
    def fits(self) -> list[Start]:
        return [start for start in self.run.starts if start.stage == "fit"] if self.run else []

    @property
    def last_time(self) -> float:
        return self.run.last_time if self.run else self.history.entries[-1].time

    @cached_property
    def alerts(self) -> list[ShownAlert]:
        """Every alert by onset, also those that a rollback abandoned."""
        found = []
        for history in (self.history, *self.abandoned):
            endings = InferredEndings(history)
            for entry, stored in fields(history.of(Incident), "alert"):
                events = (e for e in history.recovery_events if e.undoes(stored) or _same(e.alert, stored))
                alert = endings.fill_in(history.as_ended(stored))
                found.append(ShownAlert(entry, alert, abandoned=history is not self.run, rewind=next(events, None)))
        return sorted(found, key=lambda shown: shown.alert.step)

    @cached_property
    def verdict(self) -> Verdict:
        return judge(self.history)

    @property
    def order(self) -> tuple[float, ...]:
        """Sorts the worst run first, and what is no run of its own last."""
        return self.run is None, *self.verdict.order


def _same(first: Alert, second: Alert) -> bool:
    return (first.raised_at, headline(first)) == (second.raised_at, headline(second))


class Logs:
    """The runs in some log directories, each with a prefix for its runs' labels."""

    def __init__(self, prefixes: Mapping[str, str]) -> None:
        self._directories = {LogDirectory(logdir): prefix for logdir, prefix in prefixes.items()}
        self._colours: dict[str, str] = {}  # a run keeps its colour when others appear
        self._sizes: object = None
        self._next_silence = math.inf  # when a verdict changes, though no record comes
        self._lock = threading.Lock()
        self.runs: list[Shown] = []
        self.revision = 0

    def refresh(self) -> None:
        """Read what is new, and count up `revision` if there was any."""
        with self._lock:
            for directory in self._directories:
                directory.refresh()
            files = [file for directory in self._directories for file in directory.files]
            sizes = [(file, len(file.entries), len(file.skipped)) for file in files]
            if sizes != self._sizes or time.time() > self._next_silence:
                self._join()
                self._sizes = sizes
                self.revision += 1

    def _join(self) -> None:
        runs, numbers, labels = [], [], []
        for number, (directory, prefix) in enumerate(self._directories.items()):
            for run in join_runs(directory.files):
                runs.append(run)
                numbers.append(number)
                labels.append(visible(prefix + run.label))
        differing = departures([without_secrets(run.hyperparameters) for run in runs])
        described = zip(runs, numbers, labels, short_names(labels), differing, strict=True)
        self.runs = [shown for each in described for shown in self._histories(*each)]
        now = time.time()
        self._next_silence = min((at for at in map(silent_from, runs) if at >= now), default=math.inf)

    @property
    def skipped(self) -> list[str]:
        return [visible(text) for directory in self._directories for file in directory.files for text in file.skipped]

    @property
    def why_empty(self) -> str:
        return visible(" ".join(no_runs(directory) for directory in self._directories))

    def _histories(
        self, run: Run, directory: int, label: str, name: str, differing: list[Departure]
    ) -> Iterable[Shown]:
        def shown(branch: str, history: History, state: str, suffix: str = "") -> Shown:
            # Links hold the key, so it is short and lasts.
            key = f"{zlib.crc32(ascii((directory, run.run_id, run.name, run.first_branch, branch)).encode()):08x}"
            return Shown(key, label + suffix, name + suffix, self._colour(key), history, state, None if suffix else run)

        yield replace(shown("", run, run.status), departures=differing)
        for branch, left in run.abandoned.items():
            yield shown(branch, left, "abandoned", f", abandoned {_first_step(left):,}–{left.entries[-1].step:,}")
        for branch, inspected in run.inspections.items():
            stage = run.branches[branch].stage
            yield shown(branch, inspected, "inspected", visible(f", {stage} at {inspected.entries[-1].step:,}"))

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
