"""The monitors of a run, kept from harming it: one that fails is switched off on all ranks together."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lightning_hstats.errors import SetupError, warn
from lightning_hstats.metrics.mergeable import Mergeable, merge
from lightning_hstats.model.probe import ProbeLost
from lightning_hstats.monitors.base import Context, Monitor
from lightning_hstats.monitors.jump_norms import JumpNorms
from lightning_hstats.monitors.layer_jsd import LayerJSD
from lightning_hstats.monitors.position_loss import PositionLoss
from lightning_hstats.monitors.spike_alerts import SpikeAlerts
from lightning_hstats.records.base import Record


def listed_monitors(monitors: Sequence[Monitor] | None) -> list[Monitor] | None:
    """The user's ``monitors`` argument, checked."""
    if monitors is None:
        return None
    if not isinstance(monitors, list | tuple) or not monitors or not all(isinstance(m, Monitor) for m in monitors):
        raise SetupError(
            f"`monitors` must be a list of monitors, such as [JumpNorms(), SpikeAlerts()], but is {monitors!r:.100}."
        )
    names = [name_of(monitor) for monitor in monitors]
    if twice := [name for name in names if names.count(name) > 1]:
        raise SetupError(
            f"`monitors` lists {twice[0]} twice, and both would log under the same tags. "
            "Put the second in another HStats, with a `name`."
        )
    return list(monitors)


def checked_name(name: str | None) -> str:
    """The user's ``name`` argument, checked."""
    if name and not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*", name)):
        raise SetupError(f"`name` goes into tags and file names: use letters, digits, _ . and -, not {name!r}.")
    return name or ""


def name_of(monitor: Monitor) -> str:
    return type(monitor).__name__


class Roster:
    """``active`` is the same on all ranks. A monitor that failed here stays in it, idle, until the next merge."""

    def __init__(self, monitors: list[Monitor] | None, context: Context) -> None:
        self.context = context
        self.listed = monitors is not None
        self.active: list[Monitor] = []
        self.windows: dict[Monitor, dict[str, Mergeable]] = {}
        self._failed: set[Monitor] = set()
        for monitor in monitors or [JumpNorms(), PositionLoss(), LayerJSD(), SpikeAlerts()]:
            monitor.start(context)
            self.active.append(monitor)
            self.windows[monitor] = dict(monitor.windows())

    @property
    def wants(self) -> set[str]:
        return {want for monitor in self.active for want in monitor.wants}

    def check(self) -> None:
        """Rehearse. A listed monitor that cannot run raises on all ranks; a default one is dropped."""
        problems: dict[str, str] = {}
        cause = None
        for monitor in self.active:
            try:
                monitor.check()
            except Exception as error:
                problems[name_of(monitor)], cause = str(error) if isinstance(error, SetupError) else repr(error), error
        agreed = self.context.ranks.elect(problems or None) or {}
        if agreed and self.listed:
            raise SetupError(" ".join(f"{name} cannot run: {why}" for name, why in agreed.items())) from cause
        for monitor in list(self.active):
            if why := agreed.get(name_of(monitor)):
                self._drop(monitor)
                if self.context.ranks.rank == 0:
                    warn(f"{name_of(monitor)} is off: {why}")
            elif why := problems.get(name_of(monitor)):
                self._fail(monitor, SetupError(why))

    def each(self, work: Callable[[Monitor], Any], monitors: Iterable[Monitor] | None = None) -> list[Any]:
        """The results of ``work`` on the monitors for which it does not fail."""
        results = []
        for monitor in self.active if monitors is None else monitors:
            if monitor not in self._failed and monitor in self.active:
                try:
                    results.append(work(monitor))
                except Exception as error:
                    self._fail(monitor, error)
        return results

    def records(self, work: Callable[[Monitor], Iterable[Record]], monitors: Iterable[Monitor]) -> list[Record]:
        return [record for records in self.each(lambda m: list(work(m)), monitors) for record in records]

    def merge(self, windows: Iterable[Mergeable]) -> None:
        """Merge over ranks, and agree on what has failed."""
        probe = self.context.probe
        flags = [probe.lost, *(monitor in self._failed for monitor in self.active)]
        lost, *failed = merge(windows, self.context.ranks, flags)
        if lost and not probe.lost and self.context.ranks.rank == 0:
            warn("A probe pass failed on another rank. Step jumps and snapshots are off; training goes on.")
        probe.lost = lost
        for monitor, anywhere in zip(list(self.active), failed, strict=True):
            if anywhere:
                if monitor not in self._failed and self.context.ranks.rank == 0 and not lost:
                    warn(f"{name_of(monitor)} failed on another rank, and is off. Training goes on.")
                self._drop(monitor)

    def close(self) -> None:
        self.each(lambda monitor: monitor.close())

    def _fail(self, monitor: Monitor, error: Exception) -> None:
        self._failed.add(monitor)
        if not isinstance(error, ProbeLost):
            warn(f"{name_of(monitor)} failed with {error!r:.300}, and is off. Training goes on.")

    def _drop(self, monitor: Monitor) -> None:
        self.active.remove(monitor)
        try:
            monitor.close()
        except Exception as error:
            warn(f"{name_of(monitor)} did not close: {error!r:.300}")
