"""The judged signals of a step as one row of numbers, each on its own scale, so that a rule treats all at once."""

from collections.abc import Callable, Sequence

import numpy as np

from lightning_hstats.health.signals.builtin import GAIN
from lightning_hstats.records.alerts import Signals
from lightning_hstats.records.base import Array
from lightning_hstats.records.signals import Signal


class Columns:
    """A column for each signal per step, then for each layer a column for each signal per block."""

    def __init__(self, declared: Sequence[Signal], layers: int) -> None:
        self.declared, self.layers = tuple(declared), layers
        judged = [*(signal for signal in declared if signal.bad), GAIN]
        per_step = [signal for signal in judged if signal.per == "step"]
        per_block = [signal for signal in judged if signal.per == "block"]
        self.signals = per_step + per_block * layers  #: of each column
        #: The layer of each column, or -1.
        self.layer = np.array([-1] * len(per_step) + [layer for layer in range(layers) for _ in per_block], int)
        self.of = {signal.name: slice(i, i + 1) for i, signal in enumerate(per_step)}  #: the columns of each signal
        self.of |= {s.name: slice(len(per_step) + i, None, len(per_block)) for i, s in enumerate(per_block)}
        self.sign = self.each(lambda signal: -1 if signal.bad == "low" else 1)
        self.limit = self.each(lambda s: np.nan if s.limit is None else float(s.scaled(np.array(s.limit))))  #: scaled
        self.has_limits = any(signal.limit is not None for signal in self.signals)

    def layer_of(self, column: int) -> int | None:
        return None if self.layer[column] < 0 else int(self.layer[column])

    def each(self, value: Callable[[Signal], float]) -> Array:
        """Return a row that holds ``value(signal)`` in each signal's columns."""
        return np.array([value(signal) for signal in self.signals])

    def least(self, field: str) -> Array:
        """Return ``[2, columns]``: a ``least_*`` change upwards and downwards; infinite where that way is not bad."""
        rise_is_bad = self.each(lambda signal: signal.bad in ("high", "either"))
        fall_is_bad = self.each(lambda signal: signal.bad in ("low", "either"))
        change = self.each(lambda signal: signal.distance(getattr(signal, field)))
        return np.where([rise_is_bad, fall_is_bad], change, np.inf)

    def table(self, signals: Signals) -> Array:
        """Return ``[steps, columns]`` values, with NaN and +inf as in `Signals`."""
        table = np.full((len(signals.steps), len(self.signals)), np.nan)
        measured = signals.by_name()
        for signal in self.declared:
            if signal.bad and signal.name in measured:
                values = measured[signal.name].astype(float)
                if signal.scale == "log" and signal.bad == "high":
                    # Zero has no logarithm, and is harmless where only a rise is bad: a batch with nothing to learn.
                    values[values <= 0] = np.nan
                table[:, self.of[signal.name]][:, : values.shape[1]] = signal.scaled(values)
        if self.layers:
            norms = table[:, self.of["norm"]]
            order = np.argsort(np.where(np.isnan(norms), np.inf, self._layer_depths(signals)), 1, kind="stable")
            in_order = np.take_along_axis(np.where(np.isfinite(norms), norms, np.nan), order, 1)
            np.put_along_axis(table[:, self.of["gain"]], order[:, 1:], np.diff(in_order), 1)
        return table

    def depths(self, signals: Signals, table: Array) -> Array:
        """Return ``[steps, columns]``: how many blocks ran before a column's; NaN if it has none that ran."""
        depths = np.where(np.isnan(table[:, self.of["norm"]]), np.nan, self._layer_depths(signals))
        return np.pad(depths, ((0, 0), (0, 1)), constant_values=np.nan)[:, self.layer]

    def _layer_depths(self, signals: Signals) -> Array:
        depths = np.tile(np.arange(self.layers, dtype=float), (len(signals.steps), 1))
        if signals.depths is not None:
            depths[:, : signals.depths.shape[1]] = signals.depths
        if "same_layers" in signals.per_step:
            # 0.1.0 stored only from which layer on the order had changed. A fraction marks that, and keeps the order.
            has_changed = depths >= signals.per_step["same_layers"][:, None]
            depths += has_changed * np.where(signals.steps[:, None] % 2, 0.5, 0.25)
        return depths
