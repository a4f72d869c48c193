"""Turns a table of a run's loss, from any training log, into signals that can be judged."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightning_hstats.errors import SetupError
from lightning_hstats.records.alerts import Signals
from lightning_hstats.records.base import Array

_COLUMNS = {"loss": "loss", "grad_norm": "grad_norm", "lr": "learning_rate", "learning_rate": "learning_rate"}
_LARGEST_STEP = 2**53  # that a float holds exactly
_LEAST_MISSING = 3  # losses that were due, for a log to count as ending in NaN
_BY_CHANCE = 1e-3  # the chance, at most, that the log's scattered gaps would leave so many out


def from_table(table: Any) -> Signals:
    """Return the signals in a table, in step order. Of a step's values, the last one counts.

    Args:
        table: A mapping of columns, a DataFrame, or a list of rows such as a Hugging Face Trainer's ``log_history``.
    """
    written_nan: dict[str, Array] = {}
    if isinstance(table, Sequence) and table and all(isinstance(row, Mapping) for row in table):
        rows, names = table, dict.fromkeys(name for row in table for name in row)
        table = {name: [row.get(name) for row in rows] for name in names}
        # A row leaves out what was not logged, so here a NaN is one.
        for name in _COLUMNS.keys() & names.keys():
            written_nan[name] = np.isnan(_numbers(table, name)) & [value not in (None, "") for value in table[name]]
    table = _checked(table)
    given = _numbers(table, "step")
    known = np.isfinite(given)
    if (given[known] % 1).any() or (np.abs(given[known]) > _LARGEST_STEP).any():
        raise SetupError("The column `step` must hold whole numbers: the optimizer steps, not epochs or times.")
    steps, places = np.unique(given[known].astype(np.int64), return_inverse=True)
    per_step = {}
    for column, signal in _COLUMNS.items():
        if column in table:
            values = _numbers(table, column)
            if len(values) != len(given):
                raise SetupError(f"The column `{column}` has {len(values):,} values, and `step` has {len(given):,}.")
            values = np.where(np.isinf(values) | written_nan.get(column, False), np.inf, values)[known]
            logged = ~np.isnan(values)
            per_step[signal] = np.full(len(steps), np.nan)
            per_step[signal][places[logged]] = values[logged]
    if np.isnan(per_step["loss"]).all():
        raise SetupError("The column `loss` holds no number on any step.")
    _mark_non_finite(steps, per_step)
    return Signals(step=int(steps[-1]), steps=steps, per_layer={}, per_step=per_step)


def _checked(table: Any) -> Any:
    if not hasattr(table, "keys"):
        raise SetupError(
            "`replay` takes a run from `read_run`, or a mapping, DataFrame or list of rows with `step` and `loss`, "
            f"but got a {type(table).__name__}."
        )
    if "step" not in table and getattr(getattr(table, "index", None), "name", None) == "step":
        table = table.reset_index()
    for name in ("step", "loss"):
        if name not in table:
            raise SetupError(f"`replay` needs a column `{name}`, and found {list(table.keys())!r:.200}.")
    return table


def _mark_non_finite(steps: Array, per_step: dict[str, Array]) -> None:
    """Tell the values that were not finite from those that are missing, and set them to +inf as `Signals` has it."""
    loss, norm = per_step["loss"], per_step.get("grad_norm")
    if norm is not None:
        if not np.isnan(norm).all():
            # The Hugging Face Trainer leaves non-finite losses out of its mean, and so logs 0.
            loss[(loss == 0) & ~np.isfinite(norm)] = np.inf
        # A loss scaler's routine overflow leaves the loss finite, and later norms too.
        finite = np.flatnonzero(np.isfinite(norm))
        if len(finite):
            norm[np.isinf(norm) & np.isfinite(loss) & (np.arange(len(norm)) < finite[-1])] = np.nan
    logged = np.flatnonzero(~np.isnan(loss))
    if len(logged) < 2:
        return
    # A loss was due on the rows that keep its rhythm. The others hold something else, such as a validation.
    period, last = int(np.median(np.diff(steps[logged]))), logged[-1]
    due = (steps - steps[last]) % period == 0
    missing = due & (steps > steps[last])
    gaps = np.isnan(loss[logged[0] : last + 1][due[logged[0] : last + 1]]).mean()
    has_other_values = any(not np.isnan(values[missing]).all() for values in per_step.values())
    least = 1 if has_other_values else _LEAST_MISSING
    if missing.sum() >= least and gaps ** missing.sum() < _BY_CHANCE:
        loss[missing] = np.inf


def _numbers(table: Any, name: str) -> Array:
    column = table[name]
    try:
        if hasattr(column, "to_numpy") and hasattr(column, "isna"):
            column = column.astype(object).where(~column.isna(), None)
        return np.array([np.nan if value is None or value == "" else float(value) for value in column])
    except (TypeError, ValueError) as error:
        raise SetupError(f"The column `{name}` must be a sequence of numbers: {error!s:.100}") from error
