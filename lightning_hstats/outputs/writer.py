"""The thread that turns records into events and stores them."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from lightning_hstats.errors import WarnOnce
from lightning_hstats.outputs.event_files import EventFile
from lightning_hstats.outputs.worker import Worker
from lightning_hstats.records.storage.frames import framed

_ROOM = 256  # items that may wait, and as many that are kept while writing fails
_KEPT_BYTES = 64 << 20
_LONGEST_WAIT = 2.0  # seconds that training waits for room, once per stall
_LONGEST_HOLD = 1.0  # seconds for which items wait for `release`
_FIRST_RETRY = 1.0  # seconds; it doubles with each failure
_LONGEST_RETRY = 60.0


class Item(NamedTuple):
    """One event that is yet to be made."""

    name: str  # for a warning
    make: Callable[[], Summary]
    step: int
    time: float
    vital: bool = False  # never dropped for lack of room


class Writer(Worker):
    """Stores what it is given, in order. What cannot be written is kept, within limits, and tried again."""

    def __init__(self, directory: str, open_file: Callable[[], EventFile], warn_once: WarnOnce) -> None:
        self._directory, self._open_file = directory, open_file
        self._file: EventFile | None = None
        self._waiting: list[Item] = []
        self._unwritten: deque[tuple[bytes, bool]] = deque()  # frames, and whether each is vital
        self._stalled = False
        self._next_write = self._held_until = 0.0
        self._next_try: float | None = None  # after a failure
        self._retry = _FIRST_RETRY
        super().__init__("hstats-writer", warn_once)

    def put(self, item: Item) -> None:
        """Queue an event. When the queue stays full, all but vital ones are dropped."""
        with self._changed:
            if not item.vital:
                patience = 0 if self._stalled else _LONGEST_WAIT
                self._stalled = not self._changed.wait_for(lambda: len(self._waiting) < _ROOM, patience)
                if self._stalled:
                    self._warn_once(f"Writing to {self._directory} is too slow: some records are lost, but no alert")
                    return
            due = self._due()
            if not self._waiting:
                self._held_until = time.monotonic() + _LONGEST_HOLD
            self._waiting.append(item)
            self._wake_if_changed(due)

    def release(self) -> None:
        """Start on the waiting items now."""
        if self._waiting:
            with self._changed:
                self._held_until = 0.0
                self._changed.notify_all()

    def _due(self) -> float | None:
        if not self._waiting:
            return self._next_try
        urgent = len(self._waiting) >= _ROOM // 2 or any(item.vital for item in self._waiting)
        return 0.0 if urgent else max(self._next_write, self._held_until)

    def _work(self) -> None:
        with self._changed:
            items, self._waiting, last = self._waiting, [], self._closing
            self._changed.notify_all()
        for item in items:
            with self._warn_once.guard(f"{item.name} could not be stored"):
                summary = item.make()
                if summary.value:
                    event = Event(wall_time=item.time, step=item.step, summary=summary)
                    self._unwritten.append((framed(event.SerializeToString()), item.vital))
        if last or time.monotonic() >= (self._next_try or 0):
            self._store()
        if last:
            self._next_try = None
        while len(self._unwritten) > _ROOM or sum(len(frame) for frame, _ in self._unwritten) > _KEPT_BYTES:
            oldest_not_vital = (index for index, (_, vital) in enumerate(self._unwritten) if not vital)
            del self._unwritten[next(oldest_not_vital, -1)]

    def _store(self) -> None:
        try:
            self._file = self._file or self._open_file()
            while self._unwritten:
                self._file.append(self._unwritten[0][0])
                self._unwritten.popleft()
            self._file.flush()
        except Exception as error:
            self._next_try, self._retry = time.monotonic() + self._retry, min(2 * self._retry, _LONGEST_RETRY)
            self._warn_once(f"Cannot write to {self._directory}; the latest records are kept until that works", error)
        else:
            self._next_write, self._next_try, self._retry = time.monotonic() + self._file.patience, None, _FIRST_RETRY
