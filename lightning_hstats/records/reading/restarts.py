"""Sorts the starts of one run id into restarts, rollbacks and forks.

Each start opens a branch, which goes on from a checkpoint of its parent. A line is the branches of one run.
"""

import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf
from typing import Any

import numpy as np

from lightning_hstats.records.alerts import Incident, Signals
from lightning_hstats.records.base import Chart, End, Record, Scalars, Start
from lightning_hstats.records.loss import LossCurve
from lightning_hstats.records.storage.codec import encode
from lightning_hstats.records.storage.events import Entry
from lightning_hstats.records.storage.fields import fields

_RESTART_FOLDER = re.compile(r"/(version_\d+|\d{8}-\d{6})$")  # Lightning's, and ours without a logger
_EVALUATED = {kind.KIND for kind in (Start, End, Scalars, Chart, LossCurve)}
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
        return next((record for _, record in fields(self.of(End)[-1:], "")), None)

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

    fits: dict[Branch, Start] = field(default_factory=dict)
    others: list[Branch] = field(default_factory=list)  # validations, tests, and branches without a `Start`
    borrowed: set[Branch] = field(default_factory=set)  # ancestors whose later records are another run's

    def lineage(self, last: Branch | None = None) -> list[Branch]:
        """List the branches that lead to ``last``, by default the latest, oldest first."""
        fits = list(self.fits)
        fits, found = fits[: fits.index(last) + 1] if last else fits, list[Branch]()
        while fits:
            found.insert(0, fits.pop())
            names, parent = [branch.name for branch in fits], self.fits[found[0]].parent
            if parent in names:  # otherwise it goes on from the start before it, as a second call of `fit` does
                del fits[names.index(parent) + 1 :]
        return found

    def divide(self) -> tuple[list[Entry], dict[str, list[Entry]]]:
        """Return the records of the updates that are in the latest weights, and by branch those that are not."""
        ends, end = dict.fromkeys(self.fits, -inf), inf
        for branch in reversed(self.lineage()):
            ends[branch], end = end, min(end, self.fits[branch].step)
        kept: list[Entry] = []
        left = {}
        for branch in reversed(self.fits):
            before, after = _cut(branch, ends[branch], kept)
            kept[:0] = before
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


def lines(entries: Iterable[Entry]) -> list[RunBranches]:
    """Sort the records of one run id and callback name into runs."""
    by_name: dict[str, list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: entry.step):
        by_name.setdefault(entry.origin.branch, []).append(entry)
    branches = {name: Branch(name, own, None) for name, own in by_name.items()}
    for branch in branches.values():
        branch.start = next((start for _, start in fields(branch.of(Start), "")), None)
    found, others = [RunBranches()], []
    for branch in sorted(branches.values(), key=lambda branch: branch.start.time if branch.start else inf):
        if branch.start and branch.start.stage == "fit":
            parent = branches.get(branch.start.parent or "")
            branch.start = _mended(branch.start, branch, parent)
            _place(branch, branch.start, parent, found)
        else:
            others.append(branch)
    for line in list(found):
        # What a branch trained past the point where it was forked is a run too, unless its own job went back.
        for parent in [branch for branch in line.fits if any(branch in other.borrowed for other in found)]:
            heirs = [b for each in found for b, start in each.fits.items() if start.parent == parent.name]
            restarted = not parent.finished and any(heir.job == parent.job for heir in heirs)
            if parent not in line.borrowed and parent is not line.lineage()[-1] and not restarted:
                line.borrowed.add(parent)
                if parent.entries[-1].step >= max((heir.start.step for heir in heirs if heir.start), default=inf):
                    found.insert(0, RunBranches({b: line.fits[b] for b in line.lineage(parent)}))
                    found[0].borrowed = set(found[0].fits) - {parent}
    for branch in others:
        _nearest(branch, found)[0].others.append(branch)
    return found


def _place(branch: Branch, start: Start, parent: Branch | None, found: list[RunBranches]) -> None:
    """Add a training branch to the run that it goes on with, or else open a new run."""
    candidates = _nearest(branch, [line for line in found if parent in line.fits] or found)
    for line in candidates:
        lineage = line.lineage()
        if parent in line.fits:
            shared = line.lineage(parent)
            rivals = [each for each in lineage if each not in shared]
        else:  # the parent's folder is not being read
            first = next(
                (i for i, b in enumerate(lineage) if start.parent and line.fits[b].parent == start.parent), None
            )
            rivals = [] if first is None else lineage[first:]
        if not lineage or _takes_over(branch, start, lineage[-1], rivals):
            line.fits[branch] = start
            return
    line = candidates[0]
    ancestors = {each: line.fits[each] for each in line.lineage(parent)} if parent in line.fits else {}
    found.append(RunBranches(ancestors | {branch: start}, borrowed=set(ancestors)))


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


def _nearest(branch: Branch, found: list[RunBranches]) -> list[RunBranches]:
    """Order runs by how likely a branch is theirs: same folder, then its parent's, then same job, then the latest."""

    def closeness(line: RunBranches) -> tuple[bool, ...]:
        own, parent = [each for each in line.fits if each not in line.borrowed], branch.start and branch.start.parent
        tests = (
            (b.folder == branch.folder for b in own),
            (b.name == parent for b in own[-1:]),
            (b.job == branch.job for b in own),
        )
        return tuple(map(any, tests))

    return sorted(found, key=closeness)[::-1]


def _mended(start: Start, branch: Branch, parent: Branch | None) -> Start:
    """Correct a `Start` of 0.1.0, which is one behind after a checkpoint that was saved inside an epoch."""
    if start.parent is None:
        return start
    if first := fields(branch.of(Signals)[:1], "steps"):
        behind = first[0][1][:1].tolist() == [start.step + 1]
    elif parent and not branch.entries[0].release:
        # Signals are logged before each checkpoint; and a step that is trained again logs what it logged before.
        marks = {entry.step for entry in parent.of(Signals) or parent.entries}
        again = any(entry.step == start.step and entry.kind != Start.KIND for entry in branch.entries)
        behind = start.step in marks and start.step - 1 not in marks and not again
    else:
        behind = False
    return replace(start, step=start.step + behind)


def _cut(branch: Branch, end: float, later: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Divide a branch's records at the step ``end``. ``later`` are the records that follow it in the run."""
    before = [entry for entry in branch.entries if entry.step < end or entry.kind == Start.KIND]
    after = [entry for entry in branch.entries if entry.step >= end and entry.kind not in (Start.KIND, End.KIND)]
    if end == -inf:
        return [], after
    for entry, signals in fields([entry for entry in after if entry.kind == Signals.KIND][:1], ""):
        if (kept := signals.steps < end).any():
            before.append(_part(entry, signals, kept))
            after[after.index(entry)] = _part(entry, signals, ~kept)
    # An alert belongs to its onset, even if it was raised later; unless the resumed run raised it again.
    for entry, alert in fields([entry for entry in after if entry.kind == Incident.KIND], "alert"):
        again = fields([each for each in later if each.kind == Incident.KIND] if alert.step < end else [], "alert")
        if alert.step < end and not any((a.step, a.signal) == (alert.step, alert.signal) for _, a in again):
            before.append(after.pop(after.index(entry)))
    return before, after


def _part(entry: Entry, signals: Signals, steps: Any) -> Entry:
    """Make the record of some of a record's steps."""

    def cut(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: cut(each) for name, each in value.items()}
        return value[steps] if isinstance(value, np.ndarray) else value

    part = replace(signals, **cut(vars(signals)) | {"step": int(signals.steps[steps][-1])})
    return replace(entry, step=part.step, blob=encode(part, entry.origin))
