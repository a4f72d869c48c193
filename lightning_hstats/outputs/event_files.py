"""Event files of our own. They hold whole events only, also after a failed write."""

import itertools
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from tensorboard.compat.proto.event_pb2 import Event

from lightning_hstats.records.storage.frames import framed

_PART_BYTES = 2 << 20
_numbers = itertools.count()


class EventFile(Protocol):
    """Where the writer puts events. Both methods may raise, and may be called again afterwards."""

    patience: float  # seconds for which events should gather between two flushes

    def append(self, frame: bytes) -> None:
        """Add one framed event, or nothing of it."""

    def flush(self) -> None:
        """Make what was added visible to readers."""


class LocalFile:
    """A file that grows at its end."""

    patience = 0.0

    def __init__(self, folder: str, sorts_first: bool = False) -> None:
        self._path = _new_path(folder, sorts_first)

    def append(self, frame: bytes) -> None:
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        with all_or_nothing(self._path), open(self._path, "ab") as file:
            file.write(frame if file.tell() else _header() + frame)

    def flush(self) -> None:
        """Each event is flushed as it is added."""


class RemoteFile:
    """Object stores cannot append, so each flush stores the current part anew, and a full part is left for good."""

    patience = 30.0

    def __init__(self, filesystem: Any, folder: str, sorts_first: bool) -> None:
        self._filesystem, self._folder, self._sorts_first = filesystem, folder, sorts_first
        self._path, self._part, self._stored = "", b"", 0

    def append(self, frame: bytes) -> None:
        if not 0 < len(self._part) < _PART_BYTES:
            self.flush()
            self._filesystem.makedirs(self._folder, exist_ok=True)
            self._path, self._part, self._stored = _new_path(self._folder, self._sorts_first), _header(), 0
        self._part += frame

    def flush(self) -> None:
        if len(self._part) > self._stored:
            self._filesystem.pipe_file(self._path, self._part)
            self._stored = len(self._part)


def open_event_file(directory: str, sorts_first: bool = False) -> EventFile:
    """Make a new event file under a path or an fsspec URL.

    TensorBoard's Python loader follows only the file whose name sorts last. ``sorts_first`` leaves that place to a
    logger's file, by putting a time of 0 in the name.
    """
    filesystem, folder = url_to_fs(directory)
    if isinstance(filesystem, LocalFileSystem):
        return LocalFile(folder, sorts_first)
    return RemoteFile(filesystem, folder, sorts_first)


@contextmanager
def all_or_nothing(path: str) -> Iterator[None]:
    """Cut off what a failed append leaves in a local file: nobody reads past half an event."""
    size = os.path.getsize(path) if os.path.isfile(path) else 0
    try:
        yield
    except Exception:
        with suppress(OSError):
            os.truncate(path, size)
        raise


def _new_path(folder: str, sorts_first: bool = False) -> str:
    maker = f"{socket.gethostname()}.{os.getpid()}.hstats{next(_numbers):05d}"
    prefix = "0." if sorts_first else ""
    return f"{folder}/events.out.tfevents.{prefix}{int(time.time()):010d}.{maker}"


def _header() -> bytes:
    return framed(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
