"""Monitors the training of language models: checks for mistakes, alerts on instabilities, and logs diagnostics.

Names are imported lazily, because TensorBoard imports this package for its tab and should not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_hstats.callback import HStats
    from lightning_hstats.errors import HStatsWarning, SetupError
    from lightning_hstats.health.recovery.settings import Rewind
    from lightning_hstats.inspection import inspect_model
    from lightning_hstats.model.discovery.tokens import Tokens
    from lightning_hstats.monitors.base import Monitor
    from lightning_hstats.monitors.checks import Checks
    from lightning_hstats.monitors.data_loss import DataLoss
    from lightning_hstats.monitors.decoding_trace import DecodingTrace
    from lightning_hstats.monitors.jump_norms import JumpNorms
    from lightning_hstats.monitors.layer_jsd import LayerJSD
    from lightning_hstats.monitors.position_loss import PositionLoss
    from lightning_hstats.monitors.spike_alerts import SpikeAlerts
    from lightning_hstats.monitors.stability import Stability
    from lightning_hstats.monitors.trajectories import Trajectories
    from lightning_hstats.recorder import Recorder, watch
    from lightning_hstats.records.alerts import Alert
    from lightning_hstats.records.base import Chart, Scalars
    from lightning_hstats.records.findings import Finding
    from lightning_hstats.records.reading import Run, Runs, read_run, read_runs
    from lightning_hstats.records.rewinds import RewindEvent
    from lightning_hstats.records.signals import Signal

__all__ = [
    "Alert",
    "Chart",
    "Checks",
    "DataLoss",
    "DecodingTrace",
    "Finding",
    "HStats",
    "HStatsWarning",
    "JumpNorms",
    "LayerJSD",
    "Monitor",
    "PositionLoss",
    "Recorder",
    "Rewind",
    "RewindEvent",
    "Run",
    "Runs",
    "Scalars",
    "SetupError",
    "Signal",
    "SpikeAlerts",
    "Stability",
    "Tokens",
    "Trajectories",
    "inspect_model",
    "read_run",
    "read_runs",
    "watch",
]

_HOMES = {
    "Alert": "records.alerts",
    "Chart": "records.base",
    "Checks": "monitors.checks",
    "DataLoss": "monitors.data_loss",
    "DecodingTrace": "monitors.decoding_trace",
    "Finding": "records.findings",
    "HStats": "callback",
    "HStatsWarning": "errors",
    "JumpNorms": "monitors.jump_norms",
    "LayerJSD": "monitors.layer_jsd",
    "Monitor": "monitors.base",
    "PositionLoss": "monitors.position_loss",
    "Recorder": "recorder",
    "Rewind": "health.recovery.settings",
    "RewindEvent": "records.rewinds",
    "Run": "records.reading",
    "Runs": "records.reading",
    "Scalars": "records.base",
    "SetupError": "errors",
    "Signal": "records.signals",
    "SpikeAlerts": "monitors.spike_alerts",
    "Stability": "monitors.stability",
    "Tokens": "model.discovery.tokens",
    "Trajectories": "monitors.trajectories",
    "inspect_model": "inspection",
    "read_run": "records.reading",
    "read_runs": "records.reading",
    "watch": "recorder",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
