"""Reads the state of `SpikeAlerts` that earlier releases saved."""

from dataclasses import asdict
from typing import Any

import numpy as np

from lightning_hstats.health.signals.builtin import BUILT_IN

_PER_STEP = ("loss", "grad_norm")
_PER_BLOCK = ("norm", "jump", "norm_max", "jump_max", "first_norm", "gain")


VERSION = 4


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """Return a state of any earlier version as one of `VERSION`."""
    if "version" not in state:
        state = _from_version_1(state)
    if state["version"] == 2:
        state = _from_version_2(state)
    if state["version"] == 3:  # it did not keep the ids of loud tokens apart
        state = state | {"version": 4, "private": state["judge"]["loud"]}
    return state


def _from_version_2(state: dict[str, Any]) -> dict[str, Any]:
    """Version 2 told each alert at once, and did not follow it to its end."""
    incidents = dict(state["judge"]["incidents"])
    incidents["has_calmed"] = incidents.pop("rested", False)
    return state | {
        "version": 3,
        "judge": state["judge"] | {"incidents": incidents},
        "pending": [],
        "followed": [],
        "suspect_since": incidents.get("onset", 0) if incidents["kinds"] else None,
    }


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """In version 1, which stored no version, a signal was a column number."""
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
