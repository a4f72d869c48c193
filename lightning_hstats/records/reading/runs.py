"""A run's records, with its restarts joined into one history."""

import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from math import inf
from typing import Any, TypeVar, overload

import numpy as np

from lightning_hstats.errors import SetupError, without_credentials
from lightning_hstats.figures.style import BLUE, distinct_colour
from lightning_hstats.records.alerts import Incident, Signals
from lightning_hstats.records.base import Array, Chart, End, Record, Saved, Start
from lightning_hstats.records.data import DataWindow, Row, TokenCounts, worst_rows
from lightning_hstats.records.decoding import Decoding
from lightning_hstats.records.jsd import JSDSnapshot
from lightning_hstats.records.jumps import Jumps
from lightning_hstats.records.layers import RowCalls
from lightning_hstats.records.loss import LossCurve
from lightning_hstats.records.reading import restarts, sweeps, tables
from lightning_hstats.records.reading.names import numbered, short_names
from lightning_hstats.records.reading.objective import has_other_objective
from lightning_hstats.records.reading.outcomes import Outcomes
from lightning_hstats.records.reading.validation import Validation, ValidationLog
from lightning_hstats.records.rewinds import Rewound
from lightning_hstats.records.storage.events import Entry, LogDirectory, ScannedFile
from lightning_hstats.records.storage.fields import WHOLE, field, fields
from lightning_hstats.records.trajectories import Paths
from lightning_hstats.records.views.cards import RunRecords
from lightning_hstats.records.views.catalogue import VIEWS, plotly_figures

R = TypeVar("R", bound=Record)
_LISTED_RUNS, _LISTED_HYPERPARAMETERS = 20, 6  # in a repr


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
        if isinstance(other, Records):
            return self._entries == other._entries
        return len(self) == 0 and other == []

    def __repr__(self) -> str:
        return f"<{len(self)} records, steps {self._entries[0].step} to {self._entries[-1].step}>" if self else "[]"


class History(Outcomes):
    """Records by kind, in step order.

    Attributes:
        end: How the last start of these records ended, if it said so.
    """

    def __init__(self, entries: Iterable[Entry], end: End | None = None) -> None:
        self.entries = sorted(entries, key=lambda entry: entry.step)
        self.end = end
        self._by_kind: dict[str, list[Entry]] = {}
        for entry in self.entries:
            self._by_kind.setdefault(entry.kind, []).append(entry)
        self.charts: Sequence[Chart] = Records(self.of(Chart))
        self.jumps: Sequence[Jumps] = Records(self.of(Jumps))
        self.losses: Sequence[LossCurve] = Records(self.of(LossCurve))
        self.data: Sequence[DataWindow] = Records(self.of(DataWindow))
        self.jsd: Sequence[JSDSnapshot] = Records(self.of(JSDSnapshot))
        self.signals: Sequence[Signals] = Records(self.of(Signals))
        self.paths: Sequence[Paths] = Records(self.of(Paths))
        self.decoding: Sequence[Decoding] = Records(self.of(Decoding))

    def of(self, kind: type[Record]) -> list[Entry]:
        """Where the records of one kind are."""
        return self._by_kind.get(kind.KIND, [])

    def values(self, kind: type[Record], path: str = WHOLE) -> list[tuple[str, Any]]:
        return [(entry.origin.branch, value) for entry, value in fields(self.of(kind), path)]

    def snapshots(self, kind: type[Record], *, key: str = "", name: str = "", colour: str = BLUE) -> RunRecords:
        """Give one kind's records as figures take them."""
        begins_with_start = bool(self.entries) and self.entries[0].kind == Start.KIND
        return RunRecords(
            self.of(kind),
            fields,
            key=key,
            name=name,
            colour=colour,
            first_step=self.entries[0].step if begins_with_start else None,
            trained=self.trained,
            has_steps=self.has_steps,
            layers=self._layers,
            has_other_objective=kind is LossCurve and self.has_other_objective,
        )

    @property
    def has_steps(self) -> bool:
        """False for one inspected model, whose step 0 says nothing about its training."""
        return self.trained or self.entries[-1].step > 0

    @cached_property
    def has_other_objective(self) -> bool:
        """Whether the steps' own loss, the signal "loss", differs from the training curves' cross-entropy."""
        return has_other_objective(self.of(LossCurve), self.of(Signals))

    @cached_property
    def validation(self) -> dict[str, Validation]:
        """By split, the state of each set that was evaluated during the fit. Other evaluations are left out."""
        beside = {branch for branch, stage in self.values(Start, "stage") if stage != "fit"}
        curves = [entry for entry in self.of(LossCurve) if entry.origin.branch not in beside]
        evaluations = [entry for entry in curves if entry.series != "train"]
        if not evaluations:
            return {}
        log = ValidationLog()
        for entry, mean in fields([entry for entry in curves if entry.series == "train"], "mean"):
            log.add_training(entry.step, mean)
        entries = [*evaluations, *self.of(Saved), *self.of(Rewound)]
        for record in field(sorted(entries, key=lambda entry: (entry.step, entry.time))):
            log.add(record)
        return log.judge(has_other_objective=self.has_other_objective, data_changed=self.data_changed)

    @cached_property
    def rows(self) -> list[Row]:
        """The samples whose loss was highest compared with those around them in training, worst first."""
        return worst_rows(row for rows in field(self.of(DataWindow), "rows") for row in rows)

    @cached_property
    def counts(self) -> TokenCounts:
        """How many tokens were trained or padding, and how many samples had no target or were truncated."""
        return sum(field(self.of(DataWindow), "counts"), TokenCounts())

    @cached_property
    def _layers(self) -> RowCalls:
        return next(iter(field(self.of(Jumps)[-1:] or self.of(Signals)[-1:], "layers")), None)

    @cached_property
    def incidents(self) -> list[Incident]:
        return [replace(each, alert=self.as_ended(each.alert)) for each in field(self.of(Incident))]

    @cached_property
    def scalars(self) -> dict[str, tuple[Array, Array]]:
        """Steps and values by tag. The tags lack the callback's name."""
        points = defaultdict(list)
        for record in self._records():
            for tag, value in record.scalars().items():
                points[tag].append((record.step, value))
        return {
            tag: (np.array([step for step, _ in pairs]), np.array([value for _, value in pairs], dtype=float))
            for tag, pairs in points.items()
        }

    def to_pandas(self, values: str = "scalars") -> Any:
        """Make a `pandas.DataFrame`, with NaN where a value was not logged. It needs pandas.

        Args:
            values: "scalars" for a row per step and a column per tag. "blocks" for a row per step and block, with
                every block's jumps, norms and mean JSD. "signals" for a row per step, with a column per signal and,
                as in ``norm/block_3``, per block; and the step's ``tokens`` and ``epoch``. "findings" for a row per
                finding. "rows" for the worst samples of the data, worst first.
        """
        if values == "scalars":
            return tables.scalars(self._records())
        if values == "blocks":
            return tables.blocks(self._records())
        if values == "signals":
            return tables.signals(field(self.of(Signals)))
        if values == "findings":
            return tables.findings(self.findings)
        if values == "rows":
            return tables.rows(self.rows)
        raise SetupError(f"`values` takes 'scalars', 'blocks', 'signals', 'findings' or 'rows', but is {values!r:.60}.")

    def figures(self, view: str, **choices: object) -> list[Any]:
        """Draw a view of the tab as Plotly figures.

        Args:
            view: "signals", "jumps", "loss", "data", "layers", "trajectories", "decoding" or "charts".
            choices: The view's controls, such as ``step=499``, ``block=3`` or ``split="val"``.
        """
        return _figures({"": self}, view, choices)

    def _records(self) -> Iterator[Record]:
        return (record for entry in self.entries for record in field([entry]))


class Run(History):
    """The history that led to a run's latest start. What a rollback left behind is in `abandoned`, by branch.

    Attributes:
        key: Its key in `Runs`: the folder in which it began.
        label: Its name in Weights & Biases or MLflow, or else its `key`.
        hyperparameters: Those of its latest fit, by dotted key.
        status: How its latest fit ended: "finished", "stopped" early, "failed", or "open" for a run that
            is still running, was killed, or was stored by 0.1.0.
        inspections: By branch, what `validate` and `test` logged outside the fit.
        earlier_failures: The `End` of each start that failed and was resumed.
        error: The type of the exception, if it failed.
        last_time: When its last record was written, in seconds since 1970.
    """

    def __init__(self, branches: restarts.RunBranches, files: Sequence[ScannedFile]) -> None:
        kept, abandoned = branches.divide()
        every = [*branches.fits, *branches.others]
        own = [branch for branch in every if branch not in branches.borrowed]
        latest = list(branches.fits)[-1] if branches.fits else branches.others[-1]
        super().__init__(kept, latest.end)
        ends = {branch.name: branch.end for branch in every}
        self.abandoned = {name: History(entries, ends[name]) for name, entries in abandoned.items()}
        self.inspections = {name: History(entries, ends[name]) for name, entries in branches.inspections().items()}
        # A start that logged nothing, as while a batch size is sought, is no part of the run's story.
        logged = [branch for branch in own if any(each.kind not in (Start.KIND, End.KIND) for each in branch.entries)]
        earlier = [branch.end for branch in branches.fits if branch in logged and branch is not latest]
        self.earlier_failures = [end for end in earlier if end is not None and end.status == "failed"]
        started = [(branch.name, branch.start) for branch in every if branch.start]
        #: The `Start` of each branch, oldest first.
        self.branches: dict[str, Start] = dict(sorted(started, key=lambda pair: pair[1].time))
        self.starts = sorted(self.branches.values(), key=lambda start: start.step)
        first = own[0].entries[0]
        self.run_id, self.name, self.first_branch = first.origin.run_id, first.origin.name, own[0].name
        folder = posixpath.dirname(first.file.name) or posixpath.basename(own[0].folder)
        self.key = self.label = self._with_name(folder)
        self.hyperparameters: dict[str, Any] = latest.start.hyperparameters if latest.start else {}
        if latest.start and latest.start.label:
            self.label = self._with_name(latest.start.label)
        self.status: str = self.end.status if self.end else "open"
        self.error: str | None = self.end.error if self.end else None
        self.last_time = max(entry.time for branch in own for entry in branch.entries)
        used = {entry.file for branch in every for entry in branch.entries}
        folders = {branch.folder for branch in every}
        # A file in which nothing can be read may be anyone's in its folder.
        unread = {file for file in files if not file.entries and posixpath.dirname(file.path) in folders}
        self._files = [file for file in files if file in used or file in unread]

    def _with_name(self, text: str) -> str:
        return f"{text} ({self.name})" if self.name else text

    @property
    def skipped(self) -> list[str]:
        """A message for each record in this run's files that could not be read."""
        return [message for file in self._files for message in file.skipped]

    def __repr__(self) -> str:
        kinds = Counter(entry.kind for entry in self.entries)
        return f"<Run {self.label!r}, {self.status}: {', '.join(f'{count} {kind}' for kind, count in kinds.items())}>"


class Runs(dict[str, Run]):
    """Several runs by name, oldest first. Make one from any runs to compare them: ``Runs(small=a, large=b)``."""

    def __missing__(self, label: str) -> Run:
        """A run is also found by its label."""
        for run in self.values():
            if run.label == label:
                return run
        raise KeyError(label)

    @property
    def hyperparameters(self) -> dict[str, dict[str, Any]]:
        """By run, those in which the runs differ."""
        return dict(zip(self, sweeps.differences([run.hyperparameters for run in self.values()]), strict=True))

    def figures(self, view: str, **choices: object) -> list[Any]:
        """Draw a view with all runs overlaid. The arguments are those of `Run.figures`."""
        labels = [run.label if key == run.key else key for key, run in self.items()]
        return _figures(dict(zip(short_names(labels), self.values(), strict=True)), view, choices)

    def to_pandas(self, values: str = "scalars") -> Any:
        """Join the tables of `Run.to_pandas`, with the run's name as the first level of the index."""
        return tables.load_pandas().concat({name: run.to_pandas(values) for name, run in self.items()}, names=["run"])

    def __repr__(self) -> str:
        rows = []
        departures = sweeps.departures([run.hyperparameters for run in self.values()])
        for (key, run), differing in zip(self.items(), departures, strict=True):
            row = f"  {key}" if run.label == run.key else f"  {key} ({run.label})"
            row += f": {run.status}, {len(run.of(Incident))} alerts"
            rows.append(f"{row}; {sweeps.short_list(differing, _LISTED_HYPERPARAMETERS)}" if differing else row)
        if len(rows) > _LISTED_RUNS:
            rows = [*rows[:_LISTED_RUNS], "  …"]
        return "\n".join([f"<{len(self)} runs>", *rows])


def read_runs(folder: str | os.PathLike[str]) -> Runs:
    """Read every run at or below a folder, such as a sweep's.

    Args:
        folder: A path or an fsspec URL.

    Returns:
        A dict of `Run` by name: the folder in which each began, relative to ``folder``.
    """
    directory = LogDirectory(folder, keep=True)
    directory.refresh()
    if not (runs := join_runs(directory.files)):
        raise SetupError(no_runs(directory))
    return Runs({run.key: run for run in runs})


def read_run(logdir: str | os.PathLike[str], *, name: str | None = None, run_id: str | None = None) -> Run:
    """Read the one run at or below ``logdir``, a path or an fsspec URL.

    Args:
        logdir: The run's own directory, or one above its restarts.
        name: The callback's ``name``. By default the callback that had none, or the only one.
        run_id: Chooses among several runs.
    """
    runs = read_runs(logdir).values()
    chosen = [run for run in runs if name in (None, run.name) and run_id in (None, run.run_id)]
    chosen = [run for run in chosen if not run.name] or chosen
    if len(chosen) != 1:
        found = "".join(f"\n  {run.key}: name={run.name!r}, run_id={run.run_id!r}" for run in runs)
        kind = "forks of one run" if len({(run.run_id, run.name) for run in chosen}) == 1 else "unrelated runs"
        trouble = f"{len(chosen)} {kind}" if chosen else f"no run with name={name!r}, run_id={run_id!r}"
        advice = "Pass one run's directory, or its `name` and `run_id`, or use `read_runs`"
        raise SetupError(f"{without_credentials(str(logdir))} holds {trouble}. {advice}:{found}")
    return chosen[0]


def join_runs(files: Sequence[ScannedFile]) -> list[Run]:
    """Find the runs in some event files, oldest first, with keys and labels that differ."""
    groups: defaultdict[tuple[str, str], dict[object, Entry]] = defaultdict(dict)
    # A record counts once, however often it was copied. The fullest file is the likeliest original.
    for file in sorted(files, key=lambda file: (-len(file.entries), len(file.name))):
        for entry in file.entries:
            same = entry.origin.branch, entry.kind, entry.step, entry.checksum
            groups[entry.origin.run_id, entry.origin.name].setdefault(same, entry)
    runs = [Run(each, files) for entries in groups.values() for each in restarts.runs_of(entries.values())]
    runs.sort(key=lambda run: (getattr(run.branches.get(run.first_branch), "time", inf), run.key))
    keys, labels = numbered([run.key for run in runs]), numbered([run.label for run in runs])
    for run, key, label in zip(runs, keys, labels, strict=True):
        run.key, run.label = key, label
    return runs


def no_runs(directory: LogDirectory) -> str:
    """Why a directory gave no run, and how to get one."""
    if not directory.fs.exists(directory.root):
        return f"{directory.name} does not exist. Pass the directory that the Trainer logs to."
    skipped = [message for file in directory.files for message in file.skipped]
    advice = "Train with `Trainer(callbacks=[HStats()])`, or try `lightning-hstats demo`."
    return " ".join([f"No HStats runs were found in {directory.name}.", *(skipped[:3] or [advice])])


def _figures(runs: dict[str, History], view: str, choices: dict[str, Any]) -> list[Any]:
    kinds = {each.name: kind for kind, each in VIEWS.items()}
    if view not in kinds:
        raise SetupError(f"`view` takes one of {', '.join(map(repr, kinds))}, but is {view!r:.60}.")
    every = [
        run.snapshots(kinds[view], key=name, name=name, colour=distinct_colour(index))
        for index, (name, run) in enumerate(runs.items())
    ]
    return plotly_figures(kinds[view], every, choices, one_record=False)
