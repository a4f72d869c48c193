"""Every private API of TensorBoard and of torch's `SummaryWriter` that the package uses.

Neither has a public way to append bytes to a writer's file, or to keep its thread alive after a failed write.
"""

from typing import Any


class WriterThread:
    """The thread behind a `SummaryWriter`. Making one reads every private name, before anything is changed.

    Attributes:
        path: Of the event file.
        records: What the thread gives its events to, as found. It has ``write``, ``flush`` and ``close``.
    """

    def __init__(self, summary_writer: Any) -> None:
        events = summary_writer._get_file_writer().event_writer
        self._queue, self.path = events._async_writer, str(events._file_name)
        self.records = self._queue._worker._record_writer
        if self.records is not self._queue._writer:
            raise TypeError("this version of TensorBoard writes its events in an unknown way")

    def send_to(self, records: Any) -> None:
        """Give all later events to ``records``."""
        self._queue._writer = self._queue._worker._record_writer = records

    def flush(self) -> None:
        """Wait until the queued events are written."""
        self._queue.flush()


def open_file(records: Any) -> Any:
    """Return the file to which TensorBoard's `RecordWriter` writes its frames."""
    return records._writer
