"""Stable rows for the states of a pass, also where blocks are skipped or repeated."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

Layer = tuple[int, int]  # a block, and which of its calls within the pass, from 0


def layers_of(order: Iterable[int]) -> list[Layer]:
    """Number the calls of each block.

    >>> layers_of([0, 1, 1, 2])
    [(0, 0), (1, 0), (1, 1), (2, 0)]
    """
    calls: Counter[int] = Counter()
    layers = []
    for block in order:
        layers.append((block, calls[block]))
        calls[block] += 1
    return layers


def unusual_layers(order: Sequence[int]) -> tuple[Layer, ...] | None:
    """Return the layers of a pass as records store them: ``None`` if blocks 0, 1, 2, ... each ran once."""
    return None if list(order) == list(range(len(order))) else tuple(layers_of(order))


@dataclass(frozen=True)
class Layers:
    """Gives each call of each block a row, the same on every rank.

    The rows of ``usual`` come first. A call that the first pass did not make gets a row after those, by a formula, so
    that ranks agree on it without a collective.

    >>> layers = Layers.of(3, [0, 2])
    >>> layers.rows([0, 2]), layers.rows([0, 1, 1, 2]), layers.label(4)
    ((0, 2), (0, 1, 4, 2), (1, 1))
    """

    blocks: int
    usual: tuple[Layer, ...]  # in running order; the first call of every block is among them

    @classmethod
    def of(cls, blocks: int, order: Sequence[int] = ()) -> "Layers":
        """Take the order of one pass, and put each block that it skipped after the block before it."""
        usual = layers_of(order)
        for block in range(blocks):
            if (block, 0) not in usual:
                usual.insert(usual.index((block - 1, 0)) + 1 if block else 0, (block, 0))
        return cls(blocks, tuple(usual))

    @cached_property
    def _row_of(self) -> dict[Layer, int]:
        return {layer: row for row, layer in enumerate(self.usual)}

    @cached_property
    def _usual_order(self) -> tuple[int, ...]:
        return tuple(block for block, _ in self.usual)

    def rows(self, order: Sequence[int]) -> tuple[int, ...]:
        """Return the row of each block call of a pass."""
        if order == self._usual_order:
            return tuple(range(len(order)))
        extra = len(self.usual) - self.blocks
        return tuple(self._row_of.get(layer, extra + layer[1] * self.blocks + layer[0]) for layer in layers_of(order))

    def label(self, row: int) -> Layer:
        """Return the block and the call that a row stands for."""
        if row < len(self.usual):
            return self.usual[row]
        call, block = divmod(row - len(self.usual) + self.blocks, self.blocks)
        return block, call

    def in_running_order(self, used: Iterable[int]) -> list[int]:
        """Return the usual rows, with the other ``used`` rows placed at the end of the loop that made them."""
        extra = sorted(row for row in used if row >= len(self.usual))
        looped = {self.label(row)[0] for row in extra}
        end = max((row + 1 for row, (block, _) in enumerate(self.usual) if block in looped), default=0)
        return [*range(end), *extra, *range(end, len(self.usual))]
