"""A run's records, with its restarts joined into one history."""

import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from math import inf
from typing import Any, TypeVar, overload

import numpy as np

from lightning_hstats.errors import SetupError
from lightning_hstats.records.alerts import Alert, Incident, Signals
from lightning_hstats.records.base import Array, Chart, Record, Start
from lightning_hstats.records.decoding import Decoding
from lightning_hstats.records.events import Entry, EventFile, LogDirectory
from lightning_hstats.records.fields import fields
from lightning_hstats.records.jsd import JSDSnapshot
from lightning_hstats.records.jumps import Jumps
from lightning_hstats.records.loss import LossCurve
from lightning_hstats.records.trajectories import Paths
from lightning_hstats.records.views import Snapshots

R = TypeVar("R", bound=Record)


class Records(Sequence[R]):
    """A read-only list that decodes a record when it is asked for: a long run's histograms would fill the memory."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, index: int) -> R: ...
    @overload
    def __getitem__(self, index: slice) -> "Records[R]": ...
    def __getitem__(self, index: int | slice) -> Any:
        return Records(self._entries[index]) if isinstance(index, slice) else self._entries[index].load()

    def __eq__(self, other: object) -> bool:
        # Records compare by identity, so only an empty list can be equal.
        return self._entries == other._entries if isinstance(other, Records) else not self and other == []

    def __repr__(self) -> str:
        return f"<{len(self)} records, steps {self._entries[0].step} to {self._entries[-1].step}>" if self else "[]"


class History:
    """Records by kind, in step order."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries = sorted(entries, key=lambda entry: entry.step)
        self._by_kind: dict[str, list[Entry]] = {}
        for entry in self.entries:
            self._by_kind.setdefault(entry.kind, []).append(entry)
        self.charts: Sequence[Chart] = Records(self.of(Chart))
        self.jumps: Sequence[Jumps] = Records(self.of(Jumps))
        self.losses: Sequence[LossCurve] = Records(self.of(LossCurve))
        self.jsd: Sequence[JSDSnapshot] = Records(self.of(JSDSnapshot))
        self.signals: Sequence[Signals] = Records(self.of(Signals))
        self.paths: Sequence[Paths] = Records(self.of(Paths))
        self.decoding: Sequence[Decoding] = Records(self.of(Decoding))

    def of(self, kind: type[Record]) -> list[Entry]:
        """Where the records of one kind are."""
        return self._by_kind.get(kind.KIND, [])

    def snapshots(self, kind: type[Record], **shown: str) -> Snapshots:
        """Give one kind's records as figures take them. ``shown`` is the run's ``key``, ``name`` and ``colour``."""
        first = self.entries[0].step if self.entries and self.entries[0].kind == Start.KIND else None
        return Snapshots(self.of(kind), fields, first_step=first, **shown)

    @cached_property
    def incidents(self) -> list[Incident]:
        return [record for _, record in fields(self.of(Incident), "")]

    @property
    def alerts(self) -> list[Alert]:
        return sorted((incident.alert for incident in self.incidents), key=lambda alert: alert.step)

    @cached_property
    def scalars(self) -> dict[str, tuple[Array, Array]]:
        """Steps and values by tag. The tags lack the callback's name."""
        points = defaultdict(list)
        for _, record in (row for entry in self.entries for row in fields([entry], "")):
            for tag, value in record.scalars().items():
                points[tag].append((record.step, value))
        return {
            tag: (np.array([step for step, _ in pairs]), np.array([value for _, value in pairs], dtype=float))
            for tag, pairs in points.items()
        }


class Run(History):
    """The history that led to a run's latest start. What a rollback left behind is in `abandoned`, by branch."""

    def __init__(self, entries: Sequence[Entry], label: str) -> None:
        self.label = label
        self.run_id, self.name = entries[0].origin.run_id, entries[0].origin.name
        self._files = list(dict.fromkeys(entry.file for entry in entries))
        opened = sorted(fields((e for e in entries if e.kind == Start.KIND), ""), key=lambda pair: pair[1].time)
        #: The `Start` of each branch, oldest first.
        self.branches: dict[str, Start] = {entry.origin.branch: start for entry, start in opened}
        self.starts = sorted(self.branches.values(), key=lambda start: start.step)
        ends, age = _ends(self.branches), {branch: index for index, branch in enumerate(self.branches)}
        kept, left = [], defaultdict(list)
        for entry in sorted(entries, key=lambda entry: age.get(entry.origin.branch, inf)):
            if entry.step < ends.get(entry.origin.branch, inf):
                kept.append(entry)
            elif entry.kind != Start.KIND:
                left[entry.origin.branch].append(entry)
        super().__init__(kept)
        self.abandoned = {branch: History(entries) for branch, entries in left.items()}

    @property
    def skipped(self) -> list[str]:
        """A message for each record in this run's files that could not be read."""
        return [message for file in self._files for message in file.skipped]

    def __repr__(self) -> str:
        kinds = Counter(entry.kind for entry in self.entries)
        return f"<Run {self.label!r}: {', '.join(f'{count} {kind}' for kind, count in kinds.items())}>"


def read_run(logdir: str | os.PathLike[str], *, name: str | None = None, run_id: str | None = None) -> Run:
    """Read the one run at or below ``logdir``, a path or an fsspec URL.

    Args:
        logdir: The run's own directory, or one above its restarts.
        name: The callback's ``name``. By default the callback that had none, or the only one.
        run_id: Chooses among several runs.
    """
    directory = LogDirectory(logdir, keep=True)
    directory.refresh()
    runs = join_runs(directory.files)
    if not runs:
        raise SetupError(no_runs(directory))
    chosen = [run for run in runs if name in (None, run.name) and run_id in (None, run.run_id)]
    chosen = [run for run in chosen if not run.name] or chosen
    if len(chosen) != 1:
        found = "".join(f"\n  {run.label}: name={run.name!r}, run_id={run.run_id!r}" for run in runs)
        trouble = f"{len(chosen)} unrelated runs" if chosen else f"no run with name={name!r}, run_id={run_id!r}"
        raise SetupError(f"{logdir} holds {trouble}. Pass one run's directory, or its `name` and `run_id`:{found}")
    return chosen[0]


def join_runs(files: Iterable[EventFile]) -> list[Run]:
    """The runs in some event files. Each is labelled with the directory in which it began."""
    groups = defaultdict(list)
    for file in files:
        for entry in file.entries:
            groups[entry.origin.run_id, entry.origin.name].append(entry)
    runs = [Run(entries, "") for entries in groups.values()]
    runs.sort(key=lambda run: min((start.time for start in run.starts), default=inf))
    taken: Counter[str] = Counter()
    for run in runs:
        entries, oldest = groups[run.run_id, run.name], next(iter(run.branches), None)
        file = next((entry for entry in entries if entry.origin.branch == oldest), entries[0]).file
        label = posixpath.dirname(file.name) or posixpath.basename(posixpath.dirname(file.path))
        label += f" ({run.name})" if run.name else ""
        taken[label] += 1
        run.label = label if taken[label] == 1 else f"{label} #{taken[label]}"
    return runs


def no_runs(directory: LogDirectory) -> str:
    """Why a directory gave no run, and how to get one."""
    if not directory.fs.exists(directory.root):
        return f"{directory.root} does not exist. Pass the directory that the Trainer logs to."
    skipped = [message for file in directory.files for message in file.skipped]
    advice = "Train with `Trainer(callbacks=[HStats()])`, or try `lightning-hstats demo`."
    return " ".join([f"No HStats runs were found in {directory.root}.", *(skipped[:3] or [advice])])


def _ends(branches: dict[str, Start]) -> dict[str, float]:
    """The step from which each training branch was abandoned. Validation and test runs neither end nor are ended."""
    fits = [branch for branch, start in branches.items() if start.stage == "fit"]
    ends = dict.fromkeys(fits, -inf)
    end = inf
    while fits:
        branch = fits.pop()
        ends[branch] = end
        end = min(end, branches[branch].step)
        parent = branches[branch].parent
        if parent in fits:  # otherwise it goes on from the start before it, as a second call of `fit` does
            del fits[fits.index(parent) + 1 :]
    return ends
