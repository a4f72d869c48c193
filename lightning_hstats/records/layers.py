"""The rows of per-layer arrays: a row per block, or per call of a block in a model that loops."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Layers = Sequence[tuple[int, int]] | None  # (block, call) of each row; None where the rows are the blocks


def row_names(rows: int, layers: Layers = None) -> list[str]:
    """Name each row by its block, and by its call where a block runs several times.

    >>> row_names(2), row_names(2, [(0, 0), (0, 1)])
    (['0', '1'], ['0', '0 (call 2)'])
    """
    return [
        f"{block} (call {call + 1})" if call else str(block) for block, call in layers or [(i, 0) for i in range(rows)]
    ]


def shown_layers(layers: int, most: int) -> list[int]:
    """Choose at most ``most`` evenly spread layers with the first and the last, so that a deep model stays readable.

    >>> shown_layers(80, 5)
    [0, 20, 40, 59, 79]
    """
    if layers <= most:
        return list(range(layers))
    return [round(i * (layers - 1) / (most - 1)) for i in range(most)]


def aligned(parts: Sequence[Any], layers: Sequence[Layers] | None = None) -> tuple[Any, list[str]]:
    """Join ``[steps, rows]`` arrays of a model whose depth may change. Return them, with NaN gaps, and row names."""
    shapes = [(part.shape[1], each) for part, each in zip(parts, layers or [None] * len(parts), strict=True)]
    own = {shape: row_names(*shape)[: shape[0]] for shape in dict.fromkeys(shapes)}
    names = list(dict.fromkeys(name for each in sorted(own.values(), key=len, reverse=True) for name in each))
    places = {shape: [names.index(name) for name in each] for shape, each in own.items()}
    joined, start = np.full((sum(map(len, parts)), len(names)), np.nan), 0
    for part, shape in zip(parts, shapes, strict=True):
        joined[start : (start := start + len(part)), places[shape]] = part[:, : len(places[shape])]
    return joined, names
