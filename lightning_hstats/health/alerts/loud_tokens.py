"""Tokens whose states are far larger than the others' each time that they occur. That is healthy."""

import math

import numpy as np

from lightning_hstats.health.alerts.columns import Columns
from lightning_hstats.records.base import Array

_LOUD = math.log(2.5)  # above the level of the largest norm
_MOST = 256  # tokens that are remembered


class LoudTokens:
    """Remembers how far above the usual largest norm each such token has been."""

    def __init__(self) -> None:
        self.heights: dict[int, float] = {}  # by id, the most recently seen last

    def excuse(self, columns: Columns, row: Array, level: Array, ids: Array, *, learn: bool) -> None:
        """Blank the largest values of ``row`` that are a known token's, and no larger than it has been.

        ``ids`` is ``[3, layers]``, as in `Signals.largest_ids`.
        """
        seen: dict[int, float] = {}
        # The largest jump leads to the loud token or away from it.
        for kind, names in ((0, ("norm_max", "jump_max")), (2, ("first_norm",))):
            # Any token may come first, so it is measured from the same level there, unless first tokens are larger.
            own = columns.of[names[0]]
            heights = row[own] - np.fmax(level[own], level[columns.of["norm_max"]])
            for layer in (heights > _LOUD).nonzero()[0]:
                token, height = int(ids[kind, layer]), float(heights[layer])
                if height < self.heights.get(token, -math.inf) + _LOUD:
                    for name in names:
                        row[columns.of[name]][layer] = np.nan
                seen[token] = max(height, seen.get(token, 0.0))
        if not learn:
            return
        for token, height in seen.items():
            self.heights[token] = max(height, self.heights.pop(token, 0.0))
        while len(self.heights) > _MOST:
            del self.heights[next(iter(self.heights))]
