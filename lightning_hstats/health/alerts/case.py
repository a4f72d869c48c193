"""An anomaly with the signals around it, and the questions that the rules of `diagnosis` ask of those."""

import math
from typing import NamedTuple

import numpy as np

from lightning_hstats.health.alerts.incidents import Anomaly
from lightning_hstats.health.signals.builtin import BUILT_IN
from lightning_hstats.records.alerts import Evidence, Signals
from lightning_hstats.records.base import Array
from lightning_hstats.records.signals import Signal, source_of

LEVEL_STEPS = 25  # before a step, which give a signal's usual value
_LEVEL_VALUES = 3  # at least
_SOURCE_RISE, _OTHER_SOURCES = (
    1.5,
    0.25,
)  # a source's loss stands out by this factor, if others' rise by this share of it
_OUTSIDE_BLOCKS = ("learning_rate", "embedding_grad_norm", "head_grad_norm", "outer_weight_norm")


class Series(NamedTuple):
    """A signal on the steps on which it is finite somewhere."""

    steps: Array  # [steps]
    values: Array  # [steps] or [steps, layers], NaN where not finite


class Case:
    """What is known when an alert is worded. Layers are columns of `Signals.per_layer`.

    Args:
        signals: Up to the last step that the alert takes into account.
        rank: The rank that moved while the others did not, if there is one.
    """

    def __init__(self, anomaly: Anomaly, signals: Signals, rank: int | None = None) -> None:
        self.anomaly, self.signals, self.rank = anomaly, signals, rank
        self.onset, self.end = anomaly.step, anomaly.raised_at
        self.sudden = anomaly.kind != "drift"
        self._by_name = signals.by_name()
        earlier = self.series(anomaly.signal, last=self.onset - 1).steps
        #: The first step on which the change may have begun: a periodic signal shows it late.
        self.since = int(earlier[-1]) + 1 if len(earlier) else self.onset

    def declaration(self, name: str) -> Signal:
        return next((each for each in (*BUILT_IN, *self.signals.declared) if each.name == name), Signal(name))

    def series(self, name: str, first: float = -np.inf, last: float = np.inf) -> Series:
        """Return a signal from step ``first`` to ``last``."""
        steps = self.signals.steps
        values = self._by_name.get(name, np.zeros((len(steps), 0))).astype(float)
        kept = (steps >= first) & (steps <= last) & np.isfinite(values).any(1)
        return Series(steps[kept], np.where(np.isfinite(values), values, np.nan)[kept])

    def is_broken(self, name: str) -> bool:
        """Tell whether a signal was not finite, in any layer, on the step that raised the anomaly."""
        return name in self._by_name and bool(np.isinf(self._by_name[name][self.signals.steps == self.end]).any())

    def rate_signals(self) -> list[tuple[str, int | None]]:
        """Return the learning rates that act on what moved, each as a signal and its layer; the nearest first.

        The run's own is that of its fastest group, which under Muon and AdamW is the embedding's.
        """
        own, of_blocks = self.series("learning_rate").values, self.series("block_learning_rate").values
        layer = self.anomaly.layer
        if layer is None and len(of_blocks) and self.anomaly.signal not in _OUTSIDE_BLOCKS:
            layer = int(np.nanargmax(of_blocks[-1]))
        if layer is None or layer >= of_blocks.shape[1] or np.isnan(of_blocks[:, layer]).all():
            return [("learning_rate", None)]
        if len(own) == len(of_blocks) and np.allclose(own[:, 0], of_blocks[:, layer], atol=0):
            return [("learning_rate", None)]
        return [("block_learning_rate", layer), ("learning_rate", None)]

    def rates(self, name: str, layer: int | None, first: float = -np.inf, last: float = np.inf) -> Series:
        """Return one of `rate_signals` as ``[steps]`` values."""
        steps, values = self.series(name, first, last)
        rates = values[:, layer or 0] if len(steps) else np.zeros(0)
        return Series(steps[~np.isnan(rates)], rates[~np.isnan(rates)])

    def afterwards(self) -> Array:
        """Return the values of the anomaly's own signal after the step that raised it, also those not finite."""
        if self.anomaly.signal not in self._by_name:
            return np.zeros(0)
        values: Array = self._by_name[self.anomaly.signal][self.signals.steps > self.end, self.anomaly.layer or 0]
        return values

    def usual(self, name: str, step: int) -> Array | None:
        """Return a signal's median in each layer shortly before ``step``."""
        values = self.series(name, step - LEVEL_STEPS, step - 1).values
        if len(values) < _LEVEL_VALUES:
            return None
        return np.asarray(np.ma.median(np.ma.masked_invalid(values), axis=0).filled(np.nan))

    def factor(self, name: str, step: int) -> Array:
        """Return a signal's value on ``step`` over its usual one, in the layers where both are known."""
        usual, values = self.usual(name, step), self.series(name, step, step).values
        return np.full(1, np.nan) if usual is None or not len(values) else values[0] / usual

    def evidence(self, name: str, before: Array, after: Array, by: Array | None = None) -> Evidence:
        """Return the change of a signal in the layer where ``by`` is highest; by default, where it ends highest."""
        layer = int(np.nan_to_num(after if by is None else by, nan=-np.inf).argmax())
        return Evidence(
            signal=name,
            layer=layer if name in self.signals.per_layer else None,
            before=_finite(before[layer]),
            after=_finite(after[layer]),
        )

    def at(self, name: str, step: int) -> list[Evidence]:
        """Return the change of a signal on one step, if it is known."""
        usual, values = self.usual(name, step), self.series(name, step, step).values
        return [] if usual is None or not len(values) else [self.evidence(name, usual, values[0], values[0] / usual)]

    def growth(self, name: str) -> list[Evidence]:
        """Return the change of a periodic signal from its lowest value to its latest."""
        values = self.series(name).values
        return [self.evidence(name, np.fmin.reduce(values), values[-1])] if len(values) else []

    def decline(self, name: str) -> list[Evidence]:
        """Return the change of a periodic signal from its highest value to its latest."""
        values = self.series(name).values
        return [self.evidence(name, np.fmax.reduce(values), values[-1], -values[-1])] if len(values) else []

    def lone_source(self) -> Evidence | None:
        """Return the change of one source's loss, if it has risen with the anomaly and no other source's has."""
        names = [name for name in self._by_name if source_of(name)] if self.sudden else []
        changes = [change for name in names for change in self.at(name, self.end)]
        if source_of(self.anomaly.signal):
            changes = [self.own_evidence(), *(each for each in changes if each.signal != self.anomaly.signal)]
        rises = sorted(
            ((math.log(each.after / each.before), each) for each in changes if each.before and each.after),
            key=lambda pair: -pair[0],
        )
        if not rises or (rises[0][0] < math.log(_SOURCE_RISE) and rises[0][1].signal != self.anomaly.signal):
            return None
        if len(rises) == 1:  # a step may hold a single source. Then the steps that follow must tell
            is_alone = len(names) > 1 and self.anomaly.lasts is False
        else:
            is_alone = rises[1][0] < _OTHER_SOURCES * rises[0][0]
        return rises[0][1] if is_alone else None

    def own_evidence(self) -> Evidence:
        anomaly = self.anomaly
        return Evidence(
            signal=anomaly.signal, layer=anomaly.layer, before=anomaly.baseline, after=_finite(anomaly.value)
        )


def _finite(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
