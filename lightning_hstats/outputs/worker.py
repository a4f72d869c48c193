"""What the writing and the drawing thread share."""

import threading
import time

from lightning_hstats.errors import WarnOnce


class Worker:
    """A thread that sleeps until it has work. Subclasses guard their state with `_changed`."""

    def __init__(self, name: str, warn_once: WarnOnce) -> None:
        self.busy_seconds, self._warn_once = 0.0, warn_once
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

    def _wake_if_changed(self, due: float | None) -> None:
        """Call it with the lock, and what `_due` was before. Waking the thread takes the interpreter from training."""
        if self._due() != due:
            self._changed.notify_all()

    def _work(self) -> None:
        """Take what is due, and deal with it. It takes its items first, so that one which raises is gone."""
        raise NotImplementedError

    def _run(self) -> None:
        while self._wait():
            with self._warn_once.guard(f"Some work of the thread {self._thread.name} is lost"):
                self._work()
            self.busy_seconds = time.thread_time()

    def _wait(self) -> bool:
        with self._changed:
            while True:
                due, now = self._due(), time.monotonic()
                if self._closing or (due is not None and due <= now):
                    return due is not None
                self._changed.wait(None if due is None else due - now)
