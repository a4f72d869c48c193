"""What a user asks for. It is the same under every host, and is checked when it is given."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any, TypeVar

from lightning_hstats.errors import SetupError, whole_number
from lightning_hstats.health.recovery.settings import Rewind
from lightning_hstats.model.discovery.options import Options
from lightning_hstats.monitors.base import Monitor, check_declarations, name_of
from lightning_hstats.monitors.checks import Checks
from lightning_hstats.monitors.data_loss import DataLoss
from lightning_hstats.monitors.jump_norms import JumpNorms
from lightning_hstats.monitors.layer_jsd import LayerJSD
from lightning_hstats.monitors.position_loss import PositionLoss
from lightning_hstats.monitors.spike_alerts import SignalLog, SpikeAlerts
from lightning_hstats.monitors.stability import Stability
from lightning_hstats.monitors.trajectories import Trajectories

M = TypeVar("M", bound=Monitor)
Defaults = Callable[[dict[str, int]], list[Monitor]]  # makes monitors, given `every_n_steps` as a keyword or nothing

_LONGEST_SIGNAL_WINDOW = 50  # steps, where no `SpikeAlerts` sets the period
_SHARED_ARGUMENTS = ("monitors", "extra", "every_n_steps", "name", "log_dir", "recovery", "share_text")


def training_defaults(period: dict[str, Any]) -> list[Monitor]:
    jsd, every = LayerJSD(), period.get("every_n_steps")
    if every is not None and not JumpNorms().every_n_steps < every < jsd.every_n_steps:
        jsd = LayerJSD(**period)  # a period that is meant to cut the cost must not make snapshots more frequent
    measuring = [JumpNorms(**period), PositionLoss(**period), jsd]
    return [*measuring, SpikeAlerts(), Stability(**period), Checks(), DataLoss(**period)]


def inspection_defaults(period: dict[str, Any]) -> list[Monitor]:
    return [JumpNorms(**period), PositionLoss(**period), LayerJSD(**period), Trajectories(**period), Checks()]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """See `HStats` for the meaning of each. Making one raises `SetupError` for an argument that cannot be used."""

    monitors: Sequence[Monitor] | None = None
    extra: Sequence[Monitor] = ()
    every_n_steps: int | None = None
    name: str | None = None
    recovery: Rewind | None = None
    share_text: bool = False
    options: Options
    defaults: Defaults = training_defaults

    def __post_init__(self) -> None:
        if self.monitors is not None:
            _check_list("monitors", self.monitors, may_be_empty=False)
        _check_list("extra", self.extra, may_be_empty=True)
        if self.every_n_steps is not None:
            whole_number("every_n_steps", self.every_n_steps)
        if self.name and not (isinstance(self.name, str) and re.fullmatch(r"\w[\w.-]*", self.name)):
            raise SetupError(
                "`name` is used in tags and file names, so it may contain only letters, digits, _ . and -, not "
                f"{self.name!r}."
            )
        if not isinstance(self.share_text, bool):
            raise SetupError(f"`share_text` must be True or False, but is {self.share_text!r:.60}.")
        monitors = self.monitors_of_run()
        _refuse_repeats("monitors", monitors)
        if self.recovery is None:
            return
        if not isinstance(self.recovery, Rewind):
            raise SetupError(f"`recovery` must be `Rewind(...)` or None, but is {self.recovery!r:.60}.")
        if first_of(monitors, SpikeAlerts) is None:
            raise SetupError("`recovery` needs `SpikeAlerts`. Add `SpikeAlerts()` to `monitors`.")

    @property
    def chosen(self) -> list[Monitor]:
        """The monitors that the user has named, as opposed to the defaults."""
        return [*(self.monitors or ()), *self.extra]

    def monitors_of_run(self) -> list[Monitor]:
        """Return the listed monitors or fresh defaults, then the extra ones, and one to store signals if none does."""
        period = {} if self.every_n_steps is None else {"every_n_steps": self.every_n_steps}
        base = self.defaults(period) if self.monitors is None else self.monitors
        unplaced, monitors = list(self.extra), []
        for monitor in base:
            replacement = next((extra for extra in unplaced if isinstance(extra, type(monitor))), None)
            if replacement is None:
                monitors.append(monitor)
            else:
                monitors.append(replacement)
                unplaced.remove(replacement)
        monitors += unplaced
        periods = [monitor.every_n_steps for monitor in monitors if monitor.signals]
        if periods and first_of(monitors, SignalLog) is None:
            monitors.append(SignalLog(every_n_steps=min(*periods, _LONGEST_SIGNAL_WINDOW)))
        return monitors


def first_of(monitors: Sequence[Monitor], kind: type[M]) -> M | None:
    return next((monitor for monitor in monitors if isinstance(monitor, kind)), None)


def options_from(keywords: Mapping[str, Any]) -> Options:
    """Return the options among a host's keyword arguments, or raise `SetupError` for one that does not exist."""
    known = [field.name for field in fields(Options)]
    for keyword in keywords:
        if keyword not in known:
            close = get_close_matches(keyword, [*known, *_SHARED_ARGUMENTS], n=1)
            hint = f"Did you mean `{close[0]}`?" if close and close[0] != keyword else f"Options: {', '.join(known)}."
            raise SetupError(f"There is no argument `{keyword}`. {hint}")
    return Options(**keywords)


def _check_list(argument: str, monitors: Any, *, may_be_empty: bool) -> None:
    is_list = isinstance(monitors, list | tuple) and all(isinstance(monitor, Monitor) for monitor in monitors)
    if not is_list or not (monitors or may_be_empty):
        raise SetupError(
            f"`{argument}` must be a list of monitors, such as [JumpNorms(), SpikeAlerts()], but is {monitors!r:.100}."
        )
    for monitor in monitors:
        check_declarations(monitor)
    _refuse_repeats(argument, monitors)


def _refuse_repeats(argument: str, monitors: Sequence[Monitor]) -> None:
    names = [name_of(monitor) for monitor in monitors]
    names += [f"the signal {signal.name!r}" for monitor in monitors for signal in monitor.signals]
    for name, count in Counter(names).items():
        if count > 1:
            raise SetupError(
                f"`{argument}` lists {name} twice, and both would log under the same tags. "
                "Put the second in another HStats, with a `name`."
            )
