"""The stage of a step in which the merged signals are judged, and the ranks agree on where an incident came from."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from lightning_hstats.distributed import Ranks
from lightning_hstats.health.alerts.detector import Detector, News
from lightning_hstats.health.signals.culprit import Culprit
from lightning_hstats.monitors.base import Monitor
from lightning_hstats.monitors.signal_log import SignalLog
from lightning_hstats.monitors.spike_alerts import AlertKey, SpikeAlerts
from lightning_hstats.recorder.monitor_group import MonitorGroup
from lightning_hstats.records.base import Record

_ALONE_FACTOR = 3  # a rank is alone to blame if it moved so many times as far as any other


def judge(monitors: MonitorGroup, due: list[Monitor]) -> list[Record]:
    """Judge if `SpikeAlerts` is ``due``, and return the records of that. Every rank must call it, after the merge."""
    alerts = next((monitor for monitor in due if isinstance(monitor, SpikeAlerts)), None)
    if alerts is None or alerts not in monitors.active:
        return []
    candidates = monitors.call(alerts, alerts.judge_steps) or {}
    culprits = _elect_culprits(candidates, monitors.context.ranks)
    return monitors.call(alerts, lambda: alerts.raise_alerts(culprits)) or []


def active_alerts(monitors: MonitorGroup) -> SpikeAlerts | None:
    return next((monitor for monitor in monitors.active if isinstance(monitor, SpikeAlerts)), None)


def tell(monitors: MonitorGroup, news: Callable[[Detector], Iterable[News]]) -> list[Record]:
    """Tell of what the detector gives without a further step, and return its records."""
    alerts = active_alerts(monitors)
    if alerts is None:
        return []
    return monitors.call(alerts, lambda: alerts.tell(news(alerts.detector))) or []


def judge_alone(monitors: MonitorGroup, step: int) -> list[Record]:
    """After an exception, return what this rank's own signals say. No other rank is waited for."""
    log = next((monitor for monitor in monitors.active if isinstance(monitor, SignalLog)), None)
    if log is None:
        return []
    return monitors.call(log, lambda: log.report_after_error(step)) or []


def _elect_culprits(candidates: dict[AlertKey, Culprit], ranks: Ranks) -> dict[AlertKey, Culprit]:
    """Return for each alert the candidate of the rank that moved most. Without any, it costs one small collective."""
    culprits: dict[AlertKey, Culprit] = {}
    (any_candidate,) = ranks.any(bool(candidates))
    while any_candidate:
        key = ranks.elect(next(iter(candidates), None))
        if key is None:
            break
        own = candidates.pop(key, None)
        moved = 0.0 if own is None else own.moved
        winner = ranks.elect(own, moved)
        assert winner is not None
        has_lost = own is not None and winner.rank != ranks.rank
        runner_up = ranks.elect(moved if has_lost else None, moved)
        culprits[key] = replace(winner, alone=runner_up is not None and runner_up < winner.moved / _ALONE_FACTOR)
    return culprits
