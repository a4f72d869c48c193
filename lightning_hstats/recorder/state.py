"""The callback's state in a checkpoint: plain containers and tensors, with a version."""

from typing import Any

from lightning_hstats.errors import warn
from lightning_hstats.monitors.base import Monitor
from lightning_hstats.recorder.roster import Roster, name_of

VERSION = 1


def readable(state: dict[str, Any] | None) -> dict[str, Any]:
    """``state``, or nothing if this release cannot read it."""
    if state and state.get("version") != VERSION:
        warn(
            f"The checkpoint's state has version {state.get('version')}, and this release reads {VERSION}. "
            "Monitoring starts afresh; upgrade lightning-hstats to carry it on."
        )
        return {}
    return state or {}


def stored_windows(roster: Roster) -> dict[str, Any]:
    kept = [monitor for monitor in roster.active if not monitor.reports_before_saving]
    return {name_of(m): {name: window.stored() for name, window in roster.windows[m].items()} for m in kept}


def restore_monitors(roster: Roster, state: dict[str, Any]) -> None:
    def restore(monitor: Monitor) -> None:
        name = name_of(monitor)
        if name in state.get("monitors", {}):
            monitor.load_state_dict(state["monitors"][name])
        # A saved window is the total of all ranks, however many there are now.
        if roster.context.ranks.rank == 0 and not monitor.reports_before_saving:
            for key, window in state.get("windows", {}).get(name, {}).items():
                roster.windows[monitor][key].restore(window)

    roster.each(restore)
