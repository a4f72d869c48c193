"""What the writing and the drawing thread share."""

import threading
import time

from lightning_hstats.errors import warn


class Losses:
    """Warns once of each kind of loss."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def tell(self, what: str, error: BaseException | None = None) -> None:
        if what not in self._told:
            self._told.add(what)
            cause = "" if error is None else f" Cause: {type(error).__name__}: {error}"
            warn(f"{what}. Training goes on.{cause}")


class Worker:
    """A thread that sleeps until it has work. Subclasses guard their state with `_changed`."""

    def __init__(self, name: str) -> None:
        self.busy_seconds = 0.0
        self._changed = threading.Condition()
        self._closing = False
        # A daemon, so that a stuck file system cannot keep the process from ending.
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def close(self, patience: float) -> bool:
        """Finish the work at hand, and say whether that took less than ``patience`` seconds."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join(patience)
        return not self._thread.is_alive()

    def _due(self) -> float | None:
        """When, on the monotonic clock, `_work` should run; ``None`` if there is nothing to do."""
        raise NotImplementedError

    def _work(self) -> None:
        """Take what is due, and deal with it. It must not raise."""
        raise NotImplementedError

    def _run(self) -> None:
        while self._wait():
            self._work()
            self.busy_seconds = time.thread_time()

    def _wait(self) -> bool:
        with self._changed:
            while True:
                due, now = self._due(), time.monotonic()
                if self._closing or (due is not None and due <= now):
                    return due is not None
                self._changed.wait(None if due is None else due - now)
