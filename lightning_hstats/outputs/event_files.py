"""Three ways to get events into a directory. Each leaves whole events behind when the process is killed."""

import io
import itertools
import os
import socket
import time
from collections.abc import Sequence
from typing import Any, Protocol

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

_PART_BYTES = 2 << 20
_numbers = itertools.count()


class EventFile(Protocol):
    """Both methods may raise."""

    patience: float  # seconds for which events should gather between two writes

    def write(self, events: Sequence[Event]) -> None:
        """Store the events where a reader can see them."""


class LoggerFile:
    """The event file of the user's TensorBoardLogger, which opens and closes it."""

    patience = 0.0

    def __init__(self, file_writer: Any) -> None:
        self._writer = file_writer

    def write(self, events: Sequence[Event]) -> None:
        for event in events:
            self._writer.add_event(event, walltime=event.wall_time)
        self._writer.flush()


class LocalFile:
    """An event file of our own, which grows at its end."""

    patience = 0.0

    def __init__(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        self._path = _new_path(folder)
        self.write([_header()])

    def write(self, events: Sequence[Event]) -> None:
        with open(self._path, "ab") as file:
            file.write(_framed(events))


class RemoteFile:
    """Object stores cannot append, so each write stores the current part anew, and a full part is left for good."""

    patience = 30.0

    def __init__(self, filesystem: Any, folder: str) -> None:
        filesystem.makedirs(folder, exist_ok=True)
        self._filesystem, self._folder = filesystem, folder
        self._path, self._part = "", b""

    def write(self, events: Sequence[Event]) -> None:
        if not 0 < len(self._part) < _PART_BYTES:
            self._path, self._part = _new_path(self._folder), _framed([_header()])
        self._part += _framed(events)
        self._filesystem.pipe_file(self._path, self._part)


def open_event_file(directory: str) -> EventFile:
    """A new event file under a path or an fsspec URL."""
    filesystem, folder = url_to_fs(directory)
    return LocalFile(folder) if isinstance(filesystem, LocalFileSystem) else RemoteFile(filesystem, folder)


def _new_path(folder: str) -> str:
    """TensorBoard reads files in the order of their names."""
    maker = f"{socket.gethostname()}.{os.getpid()}.hstats{next(_numbers):05d}"
    return f"{folder}/events.out.tfevents.{int(time.time()):010d}.{maker}"


def _header() -> Event:
    return Event(wall_time=time.time(), file_version="brain.Event:2")


def _framed(events: Sequence[Event]) -> bytes:
    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()
