"""The rows of per-layer arrays: a row per block, or per call of a block in a model that loops."""

from collections.abc import Sequence
from typing import Any

import numpy as np

RowCalls = Sequence[tuple[int, int]] | None  # (block, call) of each row; None where the rows are the blocks


def row_name(block: int, call: int | None) -> str:
    """Name a row by its block, and from the second call on by that too. ``call`` counts from 0, and names from 1."""
    return f"{block} (call {call + 1})" if call else str(block)


def row_names(rows: int, layers: RowCalls = None) -> list[str]:
    """Name the first ``rows`` rows.

    >>> row_names(2), row_names(2, [(0, 0), (0, 1)])
    (['0', '1'], ['0', '0 (call 2)'])
    """
    if not layers:
        return [str(block) for block in range(rows)]
    return [row_name(block, call) for block, call in layers[:rows]]


def all_names(each: Sequence[Sequence[str]]) -> list[str]:
    """Join the row names of several records, in the order of the deepest."""
    return list(dict.fromkeys(name for names in sorted(each, key=len, reverse=True) for name in names))


def shown_layers(layers: int, most: int) -> list[int]:
    """Choose at most ``most`` evenly spread layers with the first and the last, so that a deep model stays readable.

    >>> shown_layers(80, 5)
    [0, 20, 40, 59, 79]
    """
    if layers <= most:
        return list(range(layers))
    return [round(i * (layers - 1) / (most - 1)) for i in range(most)]


def aligned(parts: Sequence[Any], layers: Sequence[RowCalls] | None = None) -> tuple[Any, list[str]]:
    """Join ``[steps, rows]`` arrays of a model whose depth may change. Return them, with NaN gaps, and row names."""
    if layers is None:
        layers = [None] * len(parts)
    shapes = [(part.shape[1], each) for part, each in zip(parts, layers, strict=True)]
    names_by_shape = {shape: row_names(*shape) for shape in dict.fromkeys(shapes)}  # a long run has few shapes
    names = all_names(list(names_by_shape.values()))
    columns_by_shape = {shape: [names.index(name) for name in own] for shape, own in names_by_shape.items()}
    joined = np.full((sum(map(len, parts)), len(names)), np.nan)
    start = 0
    for part, shape in zip(parts, shapes, strict=True):
        columns = columns_by_shape[shape]
        joined[start : start + len(part), columns] = part[:, : len(columns)]
        start += len(part)
    return joined, names
