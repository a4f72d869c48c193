"""The monitors of a run, kept from harming it: one that fails is switched off on all ranks together."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import compress
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from lightning_hstats.distributed import Ranks
from lightning_hstats.errors import SetupError, warn
from lightning_hstats.functional.jumps import widened
from lightning_hstats.metrics.mergeable import Mergeable, merge
from lightning_hstats.metrics.stock import as_window
from lightning_hstats.model.capture.passes import Step
from lightning_hstats.model.probe.probe import NoProbe
from lightning_hstats.monitors.base import Context, Monitor, defining, name_of
from lightning_hstats.recorder.stop import Stop
from lightning_hstats.records.base import Record

T = TypeVar("T")


class Lockstep:
    """Keeps ranks together through probe passes that are collectives, when code on one rank may fail before them.

    Inside a `section`, ranks vote before each pass. One that has left votes against, until all have left.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._inside = ranks, False
        self.is_needed = ranks.size > 1  #: until a pass has been seen not to wait for other ranks

    @contextmanager
    def section(self) -> Iterator[None]:
        """Enclose code that may run probe passes. Every rank must enter it."""
        self._inside = self.is_needed
        try:
            yield
        finally:
            self._inside = False
        while self.is_needed and self._ranks.any(True, False, False)[1]:
            pass

    def join(self, objects: bool = False) -> bool:
        """Wait until all ranks are here, and return whether any ``objects``. Raises `NoProbe` if one has left."""
        if not self._inside:
            return objects
        some_left, _, some_object = self._ranks.any(False, True, objects)
        if some_left:
            raise NoProbe
        return some_object


class MonitorGroup:
    """Calls the monitors, and runs all collectives on their behalf.

    Which collectives run depends only on `active`, which is the same on all ranks. A monitor that has failed on this
    rank stays in it, idle, until the ranks next `merge`.
    """

    def __init__(self, monitors: list[Monitor], context: Context) -> None:
        self.context = context
        self.lockstep = Lockstep(context.ranks)
        self.active: list[Monitor] = []
        self.windows: dict[Monitor, dict[str, Mergeable]] = {}
        self.stop: Stop | None = None  #: why training must end; the same on all ranks
        self._failed: set[Monitor] = set()
        problem, cause = None, None
        try:
            for monitor in monitors:
                monitor.start(context)
                self.active.append(monitor)
                self.windows[monitor] = {name: as_window(name, each) for name, each in monitor.windows().items()}
        except Exception as error:
            problem, cause = _explained(error, f"{name_of(monitor)} could not start: "), error
        if problem := context.ranks.elect(problem):
            self.close()
            raise SetupError(problem) from cause
        self._updating, self._measuring = defining("before_update", monitors), defining("measure_step", monitors)
        self._ending = defining("end_step", monitors)
        self._signal_names = {monitor: {signal.name for signal in monitor.signals} for monitor in monitors}

    def each(self, work: Callable[[Monitor], Any], monitors: Iterable[Monitor] | None = None) -> list[Any]:
        """Return the results of ``work`` on the monitors for which it does not fail."""
        results: list[Any] = []
        for monitor in self.active if monitors is None else monitors:
            self.call(monitor, lambda monitor=monitor: results.append(work(monitor)))  # type: ignore[misc]
        return results

    def call(self, monitor: Monitor, work: Callable[[], T]) -> T | None:
        """Return the result of one monitor's ``work``, or None if it fails or has failed."""
        if monitor not in self._failed and monitor in self.active:
            try:
                return work()
            except NoProbe:
                pass
            except Exception as error:
                self._fail(monitor, error)
        return None

    def each_with_probe(self, work: Callable[[Monitor], Any], monitors: Iterable[Monitor]) -> list[Any]:
        """Like `each`, for work that may run probe passes. Every rank must call it, with the same monitors."""
        results = []
        for monitor in [monitor for monitor in monitors if monitor in self.active]:
            with self.lockstep.section() if "probe" in monitor.wants else nullcontext():
                results += self.each(work, [monitor])
        return results

    def _each_some_with_probe(
        self, work: Callable[[Monitor], Any], monitors: Sequence[Monitor], probing: Sequence[Monitor]
    ) -> list[Any]:
        """Like `each`, where only the monitors in ``probing`` may run probe passes."""
        if not probing:
            return self.each(work, monitors)
        results = self.each(work, [monitor for monitor in monitors if monitor not in probing])
        return results + self.each_with_probe(work, [monitor for monitor in monitors if monitor in probing])

    def records(self, report: Callable[[Monitor], Iterable[Record]], monitors: Iterable[Monitor]) -> list[Record]:
        """Return what ``report`` gives for each monitor. Every rank must call it, with the same monitors."""
        return [record for records in self.each_with_probe(lambda m: list(report(m)), monitors) for record in records]

    def measure_block(self, states: Tensor, monitors: Sequence[Monitor]) -> dict[str, Tensor]:
        """Return the monitors' own ``[batch, time]`` measures of one block's states."""
        states = widened(states)

        def measure(monitor: Monitor) -> Mapping[str, Tensor]:
            values = self._declared(monitor, monitor.measure_block(states))
            if wrong := [name for name, value in values.items() if value.shape != states.shape[:2]]:
                raise ValueError(
                    f"`measure_block` must return {wrong[0]!r} as [batch, time], with a value for each token"
                )
            return values

        return {name: value for values in self.each(measure, monitors) for name, value in values.items()}

    def before_update(self, optimizer: Optimizer, scaler: Any) -> None:
        self.each(lambda monitor: monitor.before_update(optimizer, scaler), self._updating)

    def measure_step(self, step: Step, due: Sequence[Monitor]) -> dict[str, Tensor | float]:
        """Return the monitors' signals of a step. Those that are ``due`` may use the probe."""

        def measure(monitor: Monitor) -> Mapping[str, Any]:
            return self._declared(monitor, monitor.measure_step(step))

        found = self._each_some_with_probe(measure, self._measuring, due)
        return {name: value for values in found for name, value in values.items()}

    def end_step(self, step: Step, prepared: Sequence[Monitor]) -> None:
        """Show the monitors a step. Those that were ``prepared`` for it may use the probe."""
        self._each_some_with_probe(lambda monitor: monitor.end_step(step), self._ending, prepared)

    def check(self, monitors: Sequence[Monitor], *, required: Sequence[Monitor]) -> None:
        """Drop the monitors that cannot run. If one of them is ``required``, raise `SetupError` on all ranks."""
        problems: dict[str, str] = {}  # by name; an empty reason means that the user knows why
        causes = []

        def check(monitor: Monitor) -> None:
            try:
                monitor.check()
            except Exception as error:
                problems[name_of(monitor)] = "" if isinstance(error, NoProbe) else _explained(error, "")
                causes.append(error)

        with self.context.probe.checking():
            self.each_with_probe(check, monitors)
        agreed = self.context.ranks.elect(problems or None, score=any(problems.values())) or {}
        refusals = [f"{name} cannot run: {agreed[name]}" for name in map(name_of, required) if agreed.get(name)]
        if refusals:
            raise SetupError(" ".join(dict.fromkeys(refusals))) from (causes[-1] if causes else None)
        for monitor in list(self.active):
            name = name_of(monitor)
            if name in agreed:
                self._drop(monitor)
                if agreed[name] and self.context.ranks.rank == 0:
                    warn(f"{name} is disabled: {agreed[name]}")
            elif problems.get(name):
                self._fail(monitor, SetupError(problems[name]))

    def report(self, step: int, monitors: Sequence[Monitor], windows: Sequence[Mergeable]) -> list[Record]:
        """Return the monitors' records and reset their merged ``windows``. Every rank must call it alike."""
        records = self.records(lambda monitor: monitor.report(step), monitors)
        for window in windows:
            window.reset()
        if self.context.may_stop or self.context.ranks.size == 1:
            self.merge([])
        return records

    def flush(self, monitors: Sequence[Monitor]) -> list[Mergeable]:
        """Bring the monitors' windows up to date, and return them."""
        self.each(lambda monitor: monitor.flush(), monitors)
        return [window for monitor in monitors if monitor in self.active for window in self.windows[monitor].values()]

    def stop_for(self, reason: Stop) -> None:
        """End training for a reason that all ranks have, or that the `merge` which follows gives them."""
        self.stop = max(reason, self.stop or reason)

    def merge(self, windows: Iterable[Mergeable], flag: bool = False) -> bool:
        """Merge windows over ranks, and agree on failures and on a stop. Returns whether any rank set ``flag``."""
        context, first_rank = self.context, self.context.ranks.rank == 0
        stops = [reason is self.stop or (reason is Stop.MONITOR and context.stop) for reason in Stop]
        flags = [flag, context.probe.lost, *stops, *(monitor in self._failed for monitor in self.active)]
        flag, lost, *others = merge(windows, context.ranks, flags)
        self.stop = max(compress(Stop, others), default=None)
        if lost and not context.probe.lost and first_rank:
            warn("A probe pass failed on another rank. Step jumps and snapshots are disabled. Training continues.")
        context.probe.lost = lost
        for monitor, anywhere in zip(list(self.active), others[len(Stop) :], strict=True):
            if anywhere:
                if monitor not in self._failed and first_rank:
                    warn(f"{name_of(monitor)} failed on another rank, and is disabled. Training continues.")
                self._drop(monitor)
        return flag

    def close(self) -> None:
        for monitor in self.active:
            _close(monitor)

    def _declared(self, monitor: Monitor, values: Mapping[str, Any]) -> Mapping[str, Any]:
        if not self._signal_names[monitor].issuperset(values):
            unknown = next(name for name in values if name not in self._signal_names[monitor])
            raise ValueError(f"{unknown!r} is not among its `signals`")
        return values

    def _fail(self, monitor: Monitor, error: Exception) -> None:
        self._failed.add(monitor)
        warn(f"{name_of(monitor)} failed with {error!r:.300}, and is disabled. Training continues.")

    def _drop(self, monitor: Monitor) -> None:
        self.active.remove(monitor)
        _close(monitor)


def _close(monitor: Monitor) -> None:
    try:
        monitor.close()
    except Exception as error:
        warn(f"{name_of(monitor)} did not close: {error!r:.300}")


def _explained(error: Exception, prefix: str) -> str:
    return str(error) if isinstance(error, SetupError) else f"{prefix}{error!r}"
