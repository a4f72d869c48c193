"""Keeping ranks together through probe passes that are collectives, when code on one rank may fail before them."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning_hstats.distributed import Ranks
from lightning_hstats.model.probe.probe import NoProbe


class Lockstep:
    """Inside a `section`, ranks vote before each pass. One that has left votes against, until all have left.

    Args:
        needed: Whether the model's forward pass waits for other ranks. If not, nothing is sent.
    """

    def __init__(self, ranks: Ranks, *, needed: bool) -> None:
        self._ranks, self._needed, self._inside = ranks, needed, False

    @contextmanager
    def section(self) -> Iterator[None]:
        """Enclose code that may run probe passes. Every rank must enter it."""
        self._inside = self._needed
        try:
            yield
        finally:
            self._inside = False
        while self._needed and self._ranks.any(True, False, False)[1]:
            pass

    def join(self, objects: bool = False) -> bool:
        """Wait until all ranks are here, and return whether any ``objects``. Raises `NoProbe` if one has left."""
        if not self._inside:
            return objects
        some_left, _, some_object = self._ranks.any(False, True, objects)
        if some_left:
            raise NoProbe
        return some_object
