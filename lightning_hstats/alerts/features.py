"""A step's signals as one row of numbers, on scales where noise does not depend on size."""

from collections.abc import Mapping

import numpy as np

from lightning_hstats.records.alerts import Signals
from lightning_hstats.records.base import Array

PER_STEP = ("loss", "grad_norm")
SIGNALS = (*PER_STEP, "norm", "jump", "norm_max", "jump_max", "first_norm")
# A block's gain is its typical norm over that of the block before it. What a batch does to all blocks cancels in it.
PER_LAYER = (*SIGNALS[len(PER_STEP) :], "gain")
_LOSS_UNIT = 0.5  # below it the loss's scale is linear, since a loss may be near zero or negative


def scaled(signal: str, values: Array) -> Array:
    """Logarithms, more or less."""
    result: Array = np.arcsinh(values / _LOSS_UNIT) if signal == "loss" else np.log(np.maximum(values, 1e-30))
    return result


def unscaled(signal: str, value: float) -> float:
    return float(np.sinh(value) * _LOSS_UNIT if signal == "loss" else np.exp(value))


def rows(signals: Signals, layers: int) -> Array:
    """``[steps, features]``: `PER_STEP`, then `PER_LAYER` for each layer. NaN and +inf mean what they do in signals."""
    table = np.full((len(signals.steps), len(PER_STEP) + layers * len(PER_LAYER)), np.nan)
    for column, name in enumerate(PER_STEP):
        table[:, column] = scaled(name, signals.per_step[name].astype(float))
    table[signals.per_step["grad_norm"] == 0, 1] = np.nan  # a batch with nothing to learn
    blocks = by_layer(table)[:, : signals.per_layer["norm"].shape[1]]
    for offset, name in enumerate(PER_LAYER[:-1]):
        blocks[..., offset] = scaled(name, signals.per_layer[name].astype(float))
    blocks[:, 1:, -1] = np.diff(np.where(np.isfinite(blocks[..., 0]), blocks[..., 0], np.nan))
    return table


def by_layer(values: Array) -> Array:
    """A ``[..., layers, PER_LAYER]`` view of ``[..., features]``."""
    return values[..., len(PER_STEP) :].reshape(*values.shape[:-1], -1, len(PER_LAYER))


def first_of(layer: int) -> int:
    """The column at which a layer's features start."""
    return len(PER_STEP) + layer * len(PER_LAYER)


def named(column: int) -> tuple[str, int | None]:
    """The signal and the layer of a column.

    >>> named(0), named(9)
    (('loss', None), ('jump', 1))
    """
    if column < len(PER_STEP):
        return PER_STEP[column], None
    layer, offset = divmod(column - len(PER_STEP), len(PER_LAYER))
    return PER_LAYER[offset], layer


def by_signal(values: Mapping[str, float], layers: int) -> Array:
    """A row that holds each signal's value in its columns, and infinity for a signal that has none."""
    return np.array([values.get(name, np.inf) for name in PER_STEP + PER_LAYER * layers])
