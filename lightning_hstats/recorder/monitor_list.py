"""Which monitors a run has."""

import re
from collections import Counter
from collections.abc import Sequence

from lightning_hstats.errors import SetupError
from lightning_hstats.monitors.base import Monitor, check_declarations, name_of
from lightning_hstats.monitors.jump_norms import JumpNorms
from lightning_hstats.monitors.layer_jsd import LayerJSD
from lightning_hstats.monitors.position_loss import PositionLoss
from lightning_hstats.monitors.signal_log import SignalLog
from lightning_hstats.monitors.spike_alerts import SpikeAlerts
from lightning_hstats.monitors.stability import Stability


def checked_monitors(monitors: Sequence[Monitor] | None) -> list[Monitor] | None:
    """Return the user's ``monitors`` argument, or raise `SetupError`."""
    if monitors is None:
        return None
    if not isinstance(monitors, list | tuple) or not monitors or not all(isinstance(m, Monitor) for m in monitors):
        raise SetupError(
            f"`monitors` must be a list of monitors, such as [JumpNorms(), SpikeAlerts()], but is {monitors!r:.100}."
        )
    for monitor in monitors:
        check_declarations(monitor)
    names = [*map(name_of, monitors), *(f"the signal {signal.name!r}" for m in monitors for signal in m.signals)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise SetupError(
            f"`monitors` lists {twice[0]} twice, and both would log under the same tags. "
            "Put the second in another HStats, with a `name`."
        )
    return list(monitors)


def monitors_of_run(listed: list[Monitor] | None) -> list[Monitor]:
    """Return the listed monitors or the defaults, with one that stores their signals if none does."""
    monitors = listed or [JumpNorms(), PositionLoss(), LayerJSD(), SpikeAlerts(), Stability()]
    periods = [monitor.every_n_steps for monitor in monitors if monitor.signals]
    if periods and not any(isinstance(monitor, SignalLog) for monitor in monitors):
        return [*monitors, SignalLog(every_n_steps=min(*periods, 50))]
    return monitors


def checked_name(name: str | None) -> str:
    """Return the user's ``name`` argument, or raise `SetupError`."""
    if name and not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*", name)):
        raise SetupError(f"`name` goes into tags and file names: use letters, digits, _ . and -, not {name!r}.")
    return name or ""
