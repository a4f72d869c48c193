"""A run's records as pandas tables. pandas is optional, and loads on first use."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from lightning_hstats.records.alerts import Signals
from lightning_hstats.records.base import Array, Record
from lightning_hstats.records.data import Row
from lightning_hstats.records.findings import Finding
from lightning_hstats.records.layers import aligned
from lightning_hstats.records.views.signals import ALWAYS_DRAWN

_TELLING_FACTS = ("tokens", "epoch")  # of what is stored beside the signals; the rest serves the alerts' rules alone
_ROW_COLUMNS = ("step", "epoch", "batch_idx", "sample", "position", "rank", "source", "loss", "usual_loss", "tokens")


def load_pandas() -> Any:
    try:
        import pandas
    except ImportError as error:
        raise ImportError("Tables need pandas: pip install pandas") from error
    return pandas


def scalars(records: Iterable[Record]) -> Any:
    """Make a table with a row per step and a column per tag."""
    pandas = load_pandas()
    rows: dict[int, dict[str, float]] = {}
    for record in records:
        if values := record.scalars():
            rows.setdefault(record.step, {}).update(values)
    return pandas.DataFrame(list(rows.values()), pandas.Index(list(rows), int, name="step"), dtype=float)


def blocks(records: Iterable[Record]) -> Any:
    """Make a table with a row per step and block, and per call in a model that loops."""
    pandas = load_pandas()
    rows: dict[tuple[int, ...], dict[str, float]] = {}
    for record in records:
        for name, values in record.block_values().items():
            layers = getattr(record, "layers", None) or [(block, 0) for block in range(len(values))]
            for (block, call), value in zip(layers, values.tolist(), strict=False):
                rows.setdefault((record.step, block, call), {})[name] = value
    index = pandas.MultiIndex.from_tuples(list(rows), names=["step", "block", "call"])
    table = pandas.DataFrame(list(rows.values()), index, dtype=float).sort_index()
    loops = any(call for _, _, call in rows)
    return table if loops else table.droplevel("call")


def signal_columns(
    windows: Sequence[Signals], names: Container[str] | None = None
) -> dict[tuple[str, str | None], Array]:
    """Join the values of the named signals, or of all, over all steps. A key holds the name, and the block or None."""
    columns: dict[tuple[str, str | None], Array] = {}
    for name in dict.fromkeys(name for window in windows for name in window.per_step if names is None or name in names):
        parts = [window.per_step.get(name, np.full(len(window.steps), np.nan)) for window in windows]
        columns[name, None] = np.concatenate(parts)
    for name in dict.fromkeys(
        name for window in windows for name in window.per_layer if names is None or name in names
    ):
        parts = [window.per_layer.get(name, np.empty((len(window.steps), 0))) for window in windows]
        values, blocks = aligned(parts, [window.layers for window in windows])
        columns |= {(name, block): column for block, column in zip(blocks, values.T, strict=True)}
    return columns


def signals(windows: Sequence[Signals]) -> Any:
    """Make a table with a row per step, and a column per signal and block."""
    pandas = load_pandas()
    shown = {*ALWAYS_DRAWN, *_TELLING_FACTS, *(signal.name for window in windows for signal in window.declared)}
    columns = {
        name if block is None else f"{name}/block_{block}": values
        for (name, block), values in signal_columns(windows, shown).items()
    }
    steps = [step for window in windows for step in window.steps]
    return pandas.DataFrame(columns, pandas.Index(steps, int, name="step"))


def findings(found: Sequence[Finding]) -> Any:
    """Make a table with a row per finding."""
    return load_pandas().DataFrame(map(asdict, found), columns=[field.name for field in fields(Finding)])


def rows(worst: Sequence[Row]) -> Any:
    """Make a table of rows of the data."""
    columns = {name: [getattr(row, name) for row in worst] for name in (*_ROW_COLUMNS, "text")}
    for name in dict.fromkeys(row.id_name for row in worst if row.id_name):
        columns[name] = [row.id if row.id_name == name else None for row in worst]
    return load_pandas().DataFrame({name: list(map(_storable, values)) for name, values in columns.items()})


def _storable(value: Any) -> Any:
    """Pandas keeps text as UTF-8, and a name from a file system may not be."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
