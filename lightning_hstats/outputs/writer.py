"""The thread that turns records into events and stores them."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from lightning_hstats.outputs.event_files import EventFile, LoggerFile, open_event_file
from lightning_hstats.outputs.summaries import stock_summary
from lightning_hstats.outputs.worker import Losses, Worker
from lightning_hstats.records.alerts import Incident
from lightning_hstats.records.base import Origin, Record, Start
from lightning_hstats.records.codec import record_summary

_ROOM = 128  # records that may wait
_LONGEST_WAIT = 2.0  # seconds that training waits for room, once per stall
_FIRST_RETRY = 30.0  # seconds; it doubles with each failure
_LONGEST_RETRY = 3600.0


class _Item(NamedTuple):
    content: Record | Summary
    step: int
    time: float

    @property
    def vital(self) -> bool:
        """Alerts are why one looks, and without its `Start` a resumed run cannot be joined to its past."""
        return isinstance(self.content, Incident | Start)


class Writer(Worker):
    """Stores what it is given, in order. After a failure it tries a new file, at growing intervals."""

    def __init__(self, directory: str, origin: Origin, prefix: str, file_writer: Any, losses: Losses) -> None:
        self._directory, self._origin, self._prefix, self._losses = directory, origin, prefix, losses
        self._file: EventFile | None = None if file_writer is None else LoggerFile(file_writer)
        self._waiting: list[_Item] = []
        self._owed: list[_Item] = []  # vital, and lost to a failure
        self._stalled = False
        self._next_write = 0.0
        self._next_try, self._retry = 0.0, _FIRST_RETRY
        super().__init__("hstats-writer")

    def put(self, content: Record | Summary, step: int) -> None:
        """Queue a record or a finished summary. When the queue stays full, all but vital records are dropped."""
        item = _Item(content, step, time.time())
        with self._changed:
            if not item.vital:
                patience = 0 if self._stalled else _LONGEST_WAIT
                self._stalled = not self._changed.wait_for(lambda: len(self._waiting) < _ROOM, patience)
                if self._stalled:
                    self._losses.tell(f"Writing to {self._directory} is too slow: some records are lost, but no alert")
                    return
            self._waiting.append(item)
            self._changed.notify_all()

    def _due(self) -> float | None:
        if not self._waiting:
            return self._next_try if self._owed else None
        urgent = len(self._waiting) >= _ROOM // 2 or any(item.vital for item in self._waiting)
        return 0.0 if urgent else self._next_write

    def _work(self) -> None:
        with self._changed:
            items, self._owed, self._waiting, last = self._owed + self._waiting, [], [], self._closing
            self._changed.notify_all()
        may_try = last or time.monotonic() >= self._next_try
        if not (may_try and self._store(items)) and not last:
            self._owed = [item for item in items if item.vital][:_ROOM]

    def _store(self, items: list[_Item]) -> bool:
        events = [event for item in items for event in self._events(item)]
        try:
            self._file = self._file or open_event_file(self._directory)
            self._file.write(events)
        except Exception as error:
            self._file = None  # it may end in half an event, past which nobody reads
            self._next_try, self._retry = time.monotonic() + self._retry, min(2 * self._retry, _LONGEST_RETRY)
            self._losses.tell(
                f"Cannot write to {self._directory}: records, charts and figures are lost until that works again", error
            )
            return False
        self._next_write = time.monotonic() + self._file.patience
        return True

    def _events(self, item: _Item) -> Iterator[Event]:
        if not isinstance(item.content, Record):
            yield Event(wall_time=item.time, step=item.step, summary=item.content)
            return
        record = item.content
        for part, make in (
            ("stored form", lambda: record_summary(record, self._origin)),
            ("charts", lambda: stock_summary(record, self._prefix)),
        ):
            try:
                summary = make()  # type: ignore[no-untyped-call]
                if summary.value:
                    yield Event(wall_time=item.time, step=item.step, summary=summary)
            except Exception as error:
                self._losses.tell(f"The {part} of a {type(record).__name__} record could not be made", error)
