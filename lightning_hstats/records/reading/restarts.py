"""Sorts the starts of one run id into restarts, rollbacks and forks.

Each start opens a branch, which goes on from a checkpoint of its parent.
"""

import dataclasses
import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import dropwhile
from math import inf
from typing import Any

from lightning_hstats.records.alerts import Incident, Signals
from lightning_hstats.records.base import Chart, End, Record, Scalars, Start
from lightning_hstats.records.loss import LossCurve
from lightning_hstats.records.storage.codec import encode
from lightning_hstats.records.storage.events import Entry
from lightning_hstats.records.storage.fields import field, fields

_RESTART_FOLDER = re.compile(r"/(version_\d+|\d{8}-\d{6})$")  # Lightning's, and ours without a logger
_EVALUATED = {kind.KIND for kind in (Start, End, Scalars, Chart, LossCurve)}  # what any validation logs
_CLOCK_SLACK = 60.0  # seconds by which two machines may disagree


@dataclass(eq=False)
class Branch:
    """The records of one start, in the order of their steps."""

    name: str
    entries: list[Entry]
    start: Start | None  # None if it was lost

    def of(self, kind: type[Record]) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind == kind.KIND]

    @cached_property
    def end(self) -> End | None:
        return next(iter(field(self.of(End)[-1:])), None)

    @property
    def parent(self) -> str | None:
        return self.start.parent if self.start else None

    @property
    def finished(self) -> bool:
        return self.end is not None and self.end.status == "finished"

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.entries[0].file.path)

    @property
    def job(self) -> str:
        """The folder that all restarts of a job share."""
        return _RESTART_FOLDER.sub("", self.folder)


@dataclass(eq=False)
class RunBranches:
    """The branches of one run, oldest first."""

    fits: dict[Branch, Start] = dataclasses.field(default_factory=dict)
    others: list[Branch] = dataclasses.field(default_factory=list)  # validations, tests, and branches without a `Start`
    borrowed: set[Branch] = dataclasses.field(default_factory=set)  # ancestors whose later records are another run's

    def lineage(self, last: Branch | None = None) -> list[Branch]:
        """List the branches that lead to ``last``, by default the latest, oldest first."""
        earlier = list(self.fits)
        if last is not None:
            earlier = earlier[: earlier.index(last) + 1]
        lineage: list[Branch] = []
        while earlier:
            lineage.insert(0, earlier.pop())
            names, parent = [branch.name for branch in earlier], self.fits[lineage[0]].parent
            if parent in names:  # otherwise it goes on from the start before it, as a second call of `fit` does
                earlier = earlier[: names.index(parent) + 1]
        return lineage

    def divide(self) -> tuple[list[Entry], dict[str, list[Entry]]]:
        """Return the records of the updates that are in the latest weights, and by branch those that are not."""
        ends, end = dict.fromkeys(self.fits, -inf), inf
        for branch in reversed(self.lineage()):
            ends[branch], end = end, min(end, self.fits[branch].step)
        kept: list[Entry] = []
        left = {}
        for branch in reversed(self.fits):
            before, after = _cut(branch, ends[branch], kept)
            kept = before + kept
            if after and branch not in self.borrowed:
                left[branch.name] = after
        apart = self.inspections()
        for branch in self.others:
            kept += [entry for entry in branch.entries if branch.name not in apart or entry.kind in _EVALUATED]
        return kept, dict(reversed(left.items()))

    def inspections(self) -> dict[str, list[Entry]]:
        """Give the validations and tests that took snapshots beside a fit. Those are no part of its curves."""
        beside = [branch for branch in self.others if branch.start and self.fits]
        return {b.name: b.entries for b in beside if any(entry.kind not in _EVALUATED for entry in b.entries)}


def runs_of(entries: Iterable[Entry]) -> list[RunBranches]:
    """Sort the records of one run id and callback name into runs."""
    by_name: dict[str, list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: entry.step):
        by_name.setdefault(entry.origin.branch, []).append(entry)
    branches = {name: Branch(name, own, None) for name, own in by_name.items()}
    for branch in branches.values():
        branch.start = next(iter(field(branch.of(Start))), None)
    runs, others = [RunBranches()], []
    for branch in sorted(branches.values(), key=lambda branch: branch.start.time if branch.start else inf):
        if branch.start and branch.start.stage == "fit":
            parent = branches.get(branch.start.parent or "")
            branch.start = _mended(branch.start, branch, parent)
            _place(branch, branch.start, parent, runs)
        else:
            others.append(branch)
    for run in list(runs):
        _split_off_forked_parents(run, runs)
    for branch in others:
        _nearest(branch, runs)[0].others.append(branch)
    return runs


def _split_off_forked_parents(run: RunBranches, runs: list[RunBranches]) -> None:
    """What a branch trained past the point where it was forked is a run too, unless its own job went back."""
    forked = [branch for branch in run.fits if any(branch in other.borrowed for other in runs)]
    for parent in forked:
        heirs = {heir: start for each in runs for heir, start in each.fits.items() if start.parent == parent.name}
        restarted = not parent.finished and any(heir.job == parent.job for heir in heirs)
        if restarted or parent in run.borrowed or parent is run.lineage()[-1]:
            continue
        run.borrowed.add(parent)
        if parent.entries[-1].step >= max((start.step for start in heirs.values()), default=inf):
            fits = {branch: run.fits[branch] for branch in run.lineage(parent)}
            runs.insert(0, RunBranches(fits, borrowed=set(fits) - {parent}))


def _place(branch: Branch, start: Start, parent: Branch | None, runs: list[RunBranches]) -> None:
    """Add a training branch to the run that it goes on with, or else open a new run."""
    candidates = _nearest(branch, [run for run in runs if parent in run.fits] or runs)
    for run in candidates:
        lineage = run.lineage()
        if parent in run.fits:
            shared = run.lineage(parent)
            rivals = [each for each in lineage if each not in shared]
        else:  # the parent's folder is not being read
            rivals = list(dropwhile(lambda each: not start.parent or each.parent != start.parent, lineage))
        if not lineage or _takes_over(branch, start, lineage[-1], rivals):
            run.fits[branch] = start
            return
    run = candidates[0]
    ancestors = {each: run.fits[each] for each in run.lineage(parent)} if parent in run.fits else {}
    runs.append(RunBranches(ancestors | {branch: start}, borrowed=set(ancestors)))


def _takes_over(branch: Branch, start: Start, latest: Branch, rivals: Sequence[Branch]) -> bool:
    """Decide whether a branch continues a run, in which ``rivals`` already went on from the same parent."""
    if branch.folder == latest.folder:
        return True
    if max(entry.time for entry in latest.entries) > start.time + _CLOCK_SLACK:  # both ran at once
        return False
    if not rivals:
        return True
    repeats = latest.finished and rivals[0].start is not None and rivals[0].start.step == start.step
    return branch.job == latest.job and not repeats


def _nearest(branch: Branch, runs: list[RunBranches]) -> list[RunBranches]:
    """Order runs by how likely a branch is theirs: same folder, then its parent's, then same job, then the latest."""

    def closeness(run: RunBranches) -> tuple[bool, bool, bool]:
        own = [each for each in run.fits if each not in run.borrowed]
        same_folder = any(each.folder == branch.folder for each in own)
        ends_with_its_parent = bool(own) and own[-1].name == branch.parent
        same_job = any(each.job == branch.job for each in own)
        return same_folder, ends_with_its_parent, same_job

    return sorted(runs, key=closeness)[::-1]


def _mended(start: Start, branch: Branch, parent: Branch | None) -> Start:
    """Correct a `Start` of 0.1.0, which is one behind after a checkpoint that was saved inside an epoch."""
    if start.parent is None:
        return start
    first_windows = field(branch.of(Signals)[:1], "steps")
    if first_windows:
        behind = first_windows[0][:1].tolist() == [start.step + 1]
    elif parent and not branch.entries[0].release:
        # Signals are logged before each checkpoint; and a step that is trained again logs what it logged before.
        marks = {entry.step for entry in parent.of(Signals) or parent.entries}
        again = any(entry.step == start.step and entry.kind != Start.KIND for entry in branch.entries)
        behind = start.step in marks and start.step - 1 not in marks and not again
    else:
        behind = False
    return replace(start, step=start.step + 1) if behind else start


def _cut(branch: Branch, end: float, later: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Divide a branch's records at the step ``end``. ``later`` are the records that follow it in the run."""
    before = [entry for entry in branch.entries if entry.step < end or entry.kind == Start.KIND]
    after = [entry for entry in branch.entries if entry.step >= end and entry.kind not in (Start.KIND, End.KIND)]
    if end == -inf:
        return [], after
    for entry, signals in fields([entry for entry in after if entry.kind == Signals.KIND][:1], ""):
        kept = signals.steps < end
        if kept.any():
            before.append(_part(entry, signals, kept))
            after[after.index(entry)] = _part(entry, signals, ~kept)
    # An alert belongs to its onset, even if it was raised later; unless the resumed run raised it again.
    later_incidents = [entry for entry in later if entry.kind == Incident.KIND]
    raised_again = {(alert.step, alert.signal) for alert in field(later_incidents, "alert")}
    for entry, alert in fields([entry for entry in after if entry.kind == Incident.KIND], "alert"):
        if alert.step < end and (alert.step, alert.signal) not in raised_again:
            after.remove(entry)
            before.append(entry)
    # One that was still waiting at the checkpoint is told when this branch ends, and in full after the resume.
    told_again = {alert.key for alert in field(later_incidents, "alert")}
    for entry, alert in fields([entry for entry in before if entry.kind == Incident.KIND], "alert"):
        if alert.key in told_again and alert.raised_at is not None and alert.raised_at < end:
            before.remove(entry)
    return before, after


def _part(entry: Entry, signals: Signals, steps: Any) -> Entry:
    """Make the record of some of a record's steps."""
    part = signals.part(steps)
    return replace(entry, step=part.step, blob=encode(part, entry.origin))
