"""Reads the detector state that release 0.1.0 saved, in which a signal was a column number."""

from dataclasses import asdict
from typing import Any

import numpy as np

from lightning_hstats.health.alerts.builtin import BUILT_IN

_PER_STEP = ("loss", "grad_norm")
_PER_BLOCK = ("norm", "jump", "norm_max", "jump_max", "first_norm", "gain")


def from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """Return a state of `SpikeAlerts` that has no version as a state of version 2."""
    judge = state["judge"]
    columns = {name: slice(i, i + 1) for i, name in enumerate(_PER_STEP)}
    columns |= {name: slice(len(_PER_STEP) + i, None, len(_PER_BLOCK)) for i, name in enumerate(_PER_BLOCK)}
    arrays = {"near_limit" if key == "stirring" else key: np.array(each) for key, each in judge["arrays"].items()}
    signals = {name: {key: array[..., at].tolist() for key, array in arrays.items()} for name, at in columns.items()}
    course = dict(judge["course"])
    incidents = {name: course.pop(name) for name in ("kinds", "unusual", "drifting", "calm")}
    judge = {
        "layers": judge["layers"],
        "declared": [asdict(signal) for signal in BUILT_IN],
        "signals": signals,
        "loud": judge["loud"],
        "course": course,
        "incidents": incidents,
        "loss": {},
        "resume": {},
    }
    return state | {"version": 2, "judge": judge, "optimizer": None, "alert": None, "recent": {}}
