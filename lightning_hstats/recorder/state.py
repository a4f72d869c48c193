"""The callback's state in a checkpoint: plain containers and tensors, with a version.

Version 2 adds "layers", "recovery", and the probe's "as_it_was". All may be absent, so version 1 reads as it is.
Version 3 adds "replaced", and its optimizers no longer hold recovery's cut of the rate; `RateCut` undoes an older one.
Version 4 holds no training text. Its "probe" names a file among the logs, which also holds the monitors' "private"
entries; see `probe_file`, which takes an older probe as it is. It adds "validation", which may be absent.
Each monitor migrates its own state.
"""

from typing import Any

from lightning_hstats.errors import warn
from lightning_hstats.monitors.base import Monitor, name_of
from lightning_hstats.recorder.monitor_group import MonitorGroup

VERSION = 4


def readable(state: dict[str, Any] | None) -> dict[str, Any]:
    """Return ``state``, or nothing if this release cannot read it."""
    if state and "version" not in state:
        warn(
            f"`state` is not from `recorder.state_dict()`: it contains {', '.join(map(str, list(state)[:3])):.80}, "
            "like a model's state or a whole checkpoint. Monitoring starts from scratch."
        )
        return {}
    if state and state.get("version") not in range(1, VERSION + 1):
        warn(
            f"The checkpoint's state has version {state.get('version')}, but this release reads up to {VERSION}. "
            "Monitoring starts from scratch. Upgrade lightning-hstats to resume it."
        )
        return {}
    return state or {}


def shareable(state: dict[str, Any]) -> dict[str, Any]:
    """Return a loaded state to be saved again, though no training has brought it up to date."""
    if state.get("version", VERSION) == VERSION:
        return state
    # An older one has token ids in its probe and in its monitors' states.
    kept = {key: value for key, value in state.items() if key != "monitors"}
    return kept | {"version": VERSION, "probe": state["probe"] if "file" in (state.get("probe") or {}) else None}


def stored_windows(monitors: MonitorGroup) -> dict[str, Any]:
    """Return the unfinished windows of this rank, by monitor."""

    def store(monitor: Monitor) -> tuple[str, Any]:
        monitor.flush()
        return name_of(monitor), {name: window.stored() for name, window in monitors.windows[monitor].items()}

    return dict(monitors.each(store, [monitor for monitor in monitors.active if not monitor.reports_before_saving]))


def restore_monitors(monitors: MonitorGroup, state: dict[str, Any]) -> None:
    def restore(monitor: Monitor) -> None:
        name, windows = name_of(monitor), monitors.windows[monitor]
        if name in state.get("monitors", {}):
            monitor.load_state_dict(state["monitors"][name])
        # A saved window is the total of all ranks, however many there are now.
        if monitors.context.ranks.rank == 0 and not monitor.reports_before_saving:
            for key, window in state.get("windows", {}).get(name, {}).items():
                windows[key].restore(window)

    monitors.each(restore)
