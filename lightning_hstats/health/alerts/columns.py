"""The judged signals of a step as one row of numbers, each on its own scale, so that a rule treats all at once."""

from collections.abc import Callable, Sequence

import numpy as np

from lightning_hstats.health.alerts.builtin import GAIN
from lightning_hstats.records.alerts import Signals
from lightning_hstats.records.base import Array
from lightning_hstats.records.signals import Signal


class Columns:
    """A column for each signal per step, then for each layer a column for each signal per block."""

    def __init__(self, declared: Sequence[Signal], layers: int) -> None:
        self.declared, self.layers = tuple(declared), layers
        judged = [*(signal for signal in declared if signal.bad), GAIN]
        per_step, per_block = ([signal for signal in judged if signal.per == per] for per in ("step", "block"))
        self.signals = per_step + per_block * layers  #: of each column
        self.layer = np.array([-1] * len(per_step) + [layer for layer in range(layers) for _ in per_block], int)
        self.of = {signal.name: slice(i, i + 1) for i, signal in enumerate(per_step)}  #: the columns of each signal
        self.of |= {s.name: slice(len(per_step) + i, None, len(per_block)) for i, s in enumerate(per_block)}
        self.sign = self.each(lambda signal: -1 if signal.bad == "low" else 1)
        self.limit = self.each(lambda s: np.nan if s.limit is None else float(s.scaled(np.array(s.limit))))  #: scaled
        self.has_limits = any(signal.limit is not None for signal in self.signals)

    def named(self, column: int) -> tuple[str, int | None]:
        """Return a column's signal and layer."""
        return self.signals[column].name, None if self.layer[column] < 0 else int(self.layer[column])

    def each(self, value: Callable[[Signal], float]) -> Array:
        """Return a row that holds ``value(signal)`` in each signal's columns."""
        return np.array([value(signal) for signal in self.signals])

    def least(self, field: str) -> Array:
        """Return ``[2, columns]``: a ``least_*`` change upwards and downwards; infinite where that way is not bad."""
        bad = [self.each(lambda s, way=way: s.bad in (way, "either")) for way in ("high", "low")]  # type: ignore[misc]
        return np.where(bad, self.each(lambda signal: signal.distance(getattr(signal, field))), np.inf)

    def table(self, signals: Signals) -> tuple[Array, Array]:
        """Return the values, with NaN and +inf as in `Signals`, and each block's depth, both ``[steps, columns]``."""
        table = np.full((len(signals.steps), len(self.signals)), np.nan)
        measured = signals.per_layer | {name: values[:, None] for name, values in signals.per_step.items()}
        for signal in self.declared:
            if signal.bad and (values := measured.get(signal.name)) is not None:
                # Zero has no logarithm, and is harmless where only a rise is bad: a batch with nothing to learn.
                values = np.where((values <= 0) & (signal.scale == "log") & (signal.bad == "high"), np.nan, values)
                table[:, self.of[signal.name]][:, : values.shape[1]] = signal.scaled(values.astype(float))
        depths = np.tile(np.arange(self.layers, dtype=float), (len(table), 1))
        if signals.depths is not None:
            depths[:, : signals.depths.shape[1]] = signals.depths
        if (same := signals.per_step.get("same_layers")) is not None:  # 0.1.0 stored where the order of blocks changed
            depths += 0.5 * (depths >= same[:, None]) * (1 + signals.steps[:, None] % 2) / 2
        if self.layers:
            norms = table[:, self.of["norm"]]
            order = np.argsort(np.where(np.isnan(norms), np.inf, depths), 1, kind="stable")
            in_order = np.take_along_axis(np.where(np.isfinite(norms), norms, np.nan), order, 1)
            np.put_along_axis(table[:, self.of["gain"]], order[:, 1:], np.diff(in_order), 1)
            depths[np.isnan(norms)] = np.nan
        return table, np.pad(depths, ((0, 0), (0, 1)), constant_values=np.nan)[:, self.layer]
