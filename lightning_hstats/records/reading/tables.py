"""A run's records as pandas tables. pandas is optional, and loads on first use."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from lightning_hstats.errors import SetupError
from lightning_hstats.records.alerts import Signals
from lightning_hstats.records.base import Record
from lightning_hstats.records.layers import aligned


def load_pandas() -> Any:
    try:
        import pandas
    except ImportError as error:
        raise ImportError("Tables need pandas: pip install pandas") from error
    return pandas


def table(values: str, records: Iterable[Record]) -> Any:
    """Make one of the tables that `History.to_pandas` describes."""
    if values not in _TABLES:
        raise SetupError(f"`values` takes one of {', '.join(map(repr, _TABLES))}, but is {values!r:.60}.")
    return _TABLES[values](load_pandas(), records)


def _scalars(pandas: Any, records: Iterable[Record]) -> Any:
    rows: dict[int, dict[str, float]] = {}
    for record in records:
        if scalars := record.scalars():
            rows.setdefault(record.step, {}).update(scalars)
    return pandas.DataFrame(list(rows.values()), pandas.Index(list(rows), int, name="step"), dtype=float)


def _blocks(pandas: Any, records: Iterable[Record]) -> Any:
    rows: dict[tuple[int, ...], dict[str, float]] = {}
    for record in records:
        layers = getattr(record, "layers", None)
        for name, values in record.block_values().items():
            for place, value in zip(layers or [(i, 0) for i in range(len(values))], values.tolist(), strict=False):
                rows.setdefault((record.step, *place), {})[name] = value
    index = pandas.MultiIndex.from_tuples(list(rows), names=["step", "block", "call"])
    found = pandas.DataFrame(list(rows.values()), index, dtype=float).sort_index()
    return found if any(call for _, _, call in rows) else found.droplevel("call")


def _signals(pandas: Any, records: Iterable[Record]) -> Any:
    windows = [record for record in records if isinstance(record, Signals)]
    columns = {}
    for name in dict.fromkeys(name for each in windows for name in each.per_step):
        columns[name] = np.concatenate([each.per_step.get(name, np.full(len(each.steps), np.nan)) for each in windows])
    for name in dict.fromkeys(name for each in windows for name in each.per_layer):
        parts = [each.per_layer.get(name, np.empty((len(each.steps), 0))) for each in windows]
        values, blocks = aligned(parts, [each.layers for each in windows])
        columns |= {f"{name}/block_{block}": column for block, column in zip(blocks, values.T, strict=True)}
    return pandas.DataFrame(columns, pandas.Index([s for each in windows for s in each.steps], int, name="step"))


_TABLES = {"scalars": _scalars, "blocks": _blocks, "signals": _signals}
