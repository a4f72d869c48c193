"""Turns a table of a run's loss, from any training log, into signals that can be judged."""

from typing import Any

import numpy as np

from lightning_hstats.errors import SetupError
from lightning_hstats.records.alerts import Signals
from lightning_hstats.records.base import Array

_COLUMNS = {"loss": "loss", "grad_norm": "grad_norm", "lr": "learning_rate", "learning_rate": "learning_rate"}


def from_table(table: Any) -> Signals:
    """Return the signals in a mapping or a DataFrame, in step order. Of a step's values, the last one counts."""
    if not hasattr(table, "keys"):
        raise SetupError(
            "`replay` takes a run from `read_run`, or a mapping or DataFrame with `step` and `loss`, "
            f"but got a {type(table).__name__}."
        )
    if "step" not in table and getattr(getattr(table, "index", None), "name", None) == "step":
        table = table.reset_index()
    if missing := [name for name in ("step", "loss") if name not in table]:
        raise SetupError(f"`replay` needs a column `{missing[0]}`, and found {list(table.keys())!r:.200}.")
    given = _numbers(table, "step")
    known = np.isfinite(given)
    if (given[known] % 1).any() or (np.abs(given[known]) > 2**53).any():
        raise SetupError("The column `step` must hold whole numbers: the optimizer steps, not epochs or times.")
    steps, places = np.unique(given[known].astype(np.int64), return_inverse=True)
    per_step = {}
    for column in filter(table.__contains__, _COLUMNS):
        if len(values := _numbers(table, column)) != len(given):
            raise SetupError(f"The column `{column}` has {len(values):,} values, and `step` has {len(given):,}.")
        logged = ~np.isnan(values := values[known])
        per_step[_COLUMNS[column]] = merged = np.full(len(steps), np.nan)
        merged[places[logged]] = np.where(np.isinf(values), np.inf, values)[logged]
    if np.isnan(per_step["loss"]).all():
        raise SetupError("The column `loss` holds no number on any step.")
    return Signals(step=int(steps[-1]), steps=steps, per_layer={}, per_step=per_step)


def _numbers(table: Any, name: str) -> Array:
    column = table[name]
    try:
        if hasattr(column, "to_numpy") and hasattr(column, "isna"):
            column = column.astype(object).where(~column.isna(), None)
        return np.array([np.nan if value is None or value == "" else float(value) for value in column])
    except (TypeError, ValueError) as error:
        raise SetupError(f"The column `{name}` must be a sequence of numbers: {error!s:.100}") from error
