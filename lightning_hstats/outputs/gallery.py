"""Which figures there are, and the bounded history that they are drawn from."""

from collections.abc import Callable
from dataclasses import replace
from math import log1p
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lightning_hstats.records.base import Array, Record
from lightning_hstats.records.decoding import Decoding
from lightning_hstats.records.jsd import JSDSnapshot
from lightning_hstats.records.jumps import Jumps
from lightning_hstats.records.loss import LossCurve
from lightning_hstats.records.trajectories import Paths

R = TypeVar("R", bound=Record)

SNAPSHOTS = 96  # kept per figure
# Where each group of positions starts: single ones at first, then four groups to a doubling.
_GROUP_STARTS: Array = np.unique(np.round(2 ** (np.arange(129) / 4))).astype(np.int64)


class Subject(NamedTuple):
    """A figure that is yet to be drawn."""

    tag: str
    step: int
    figure: str  # a function of `outputs.figures`
    data: Any  # its argument


class Gallery:
    """Takes in records, and says which figures they change."""

    def __init__(self) -> None:
        self._curves: dict[str, tuple[LossCurve, ...]] = {}
        self._jsd: tuple[JSDSnapshot, ...] = ()

    def add(self, record: Record) -> list[Subject]:
        figures: dict[str, tuple[str, Any]] = {}
        if isinstance(record, Jumps):
            figures["hstats_jump/cdf"] = "jump_cdf", record
        elif isinstance(record, LossCurve):
            curves = self._curves[record.split] = _extended(self._curves.get(record.split, ()), _grouped(record), log1p)
            figures[f"hstats_loss/{record.split}/by_position"] = "loss_by_position", curves
            if len(curves) > 1:
                figures[f"hstats_loss/{record.split}/by_step"] = "loss_by_step", curves
        elif isinstance(record, JSDSnapshot):
            means_only = replace(record, jsd=np.empty((len(record.mean), 0)), text=())
            self._jsd = _extended(self._jsd, means_only, float)
            figures["hstats_jsd/by_block"] = "jsd_by_block", record
            figures["hstats_jsd/by_token"] = "jsd_by_token", record
            figures["hstats_jsd/by_step"] = "jsd_by_step", self._jsd
        elif isinstance(record, Paths):
            figures["hstats_path/grid"] = "path_grid", record
            figures["hstats_path/distance"] = "path_distance", record
        elif isinstance(record, Decoding):
            figures["hstats_decoding/trace"] = "decoding_trace", record
        return [Subject(tag, record.step, *figure) for tag, figure in figures.items()]


def position_group(positions: Array) -> Array:
    """The group of neighbours that each position belongs to."""
    return np.searchsorted(_GROUP_STARTS, positions, side="right")


def _extended(history: tuple[R, ...], record: R, scale: Callable[[int], float]) -> tuple[R, ...]:
    """Past the limit, drop the snapshot that leaves the smallest gap on the figure's own step axis."""
    kept = [*(old for old in history if old.step < record.step), record]
    if len(kept) > SNAPSHOTS:
        places = np.array([scale(old.step) for old in kept])
        del kept[1 + int(np.argmin(places[2:] - places[:-2]))]
    return tuple(kept)


def _grouped(curve: LossCurve) -> LossCurve:
    """Count-weighted means over neighbouring positions: a log axis has no room for more, and they are less noisy."""
    group = position_group(curve.positions)
    counts = np.bincount(group, curve.counts)
    used = counts > 0
    positions = np.bincount(group, curve.counts * curve.positions.astype(float))[used] / counts[used]
    loss = np.bincount(group, curve.counts * curve.loss)[used] / counts[used]
    return replace(curve, positions=positions, loss=loss, counts=counts[used])
