"""Finds the records in a directory's event files, and follows the files as they grow."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import IO, Any

from fsspec.core import url_to_fs
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

from lightning_hstats.errors import without_credentials
from lightning_hstats.records.base import Origin
from lightning_hstats.records.storage.codec import (
    MAGIC,
    MAX_BYTES,
    TAG_PREFIX,
    VERSION,
    Packed,
    RecordError,
    check_size,
)
from lightning_hstats.records.storage.frames import HEAD, TAIL, masked_crc

# One flipped byte cannot hide both marks of a record.
_TAG_MARK, _BLOB_MARK = TAG_PREFIX.encode(), MAGIC + VERSION.to_bytes(2, "little")
_EVENT_BYTES = 4096  # at most, of an event beside its record
_LIKE_A_FRAME = re.compile(rb"(?=.{4}\0{4}.{4}\x09)", re.DOTALL)  # an Event begins with its time
_SEARCH_BYTES = 1 << 20
_MOST_MESSAGES = 100  # for one file


@dataclass(frozen=True, eq=False, slots=True)
class Entry:
    """A record on disk."""

    origin: Origin
    kind: str
    series: str
    step: int
    checksum: int
    release: str
    time: float  # seconds since 1970
    file: "ScannedFile"
    start: int  # of the blob in the file
    stop: int
    blob: bytes | None  # if it is kept in memory

    def packed(self, stream: IO[bytes] | None = None) -> Packed:
        """Read the record's header. ``stream`` is its file, if that is open already."""
        if self.blob or stream is None:
            return Packed(self.blob or self.file.fs.cat_file(self.file.path, self.start, self.stop))
        stream.seek(self.start)
        return Packed(stream.read(self.stop - self.start))

    def load(self) -> Any:
        """Decode the whole record. Raises `RecordError` or `OSError`."""
        return self.packed().get()

    def skip(self, error: Exception) -> None:
        """Note that this record turned out to be unreadable."""
        self.file.skip(f"step {self.step}", error)


@dataclass(eq=False)
class ScannedFile:
    """What has been read of one event file."""

    fs: Any
    path: str
    name: str  # relative to the log directory
    keep: bool
    entries: list[Entry] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    offset: int = 0  # of the first frame that was not whole
    size: int = 0

    def skip(self, where: str, cause: object) -> None:
        message = f"Skipped in {self.name}, {where}: {cause}."
        if len(self.skipped) >= _MOST_MESSAGES:
            message = f"Skipped in {self.name}: more than {_MOST_MESSAGES} records."
        if message not in self.skipped:
            self.skipped.append(message)

    def read(self, size: int) -> None:
        """Take in the whole frames up to ``size``."""
        with self.fs.open(self.path, "rb") as stream:
            for start, data in self._our_events(stream, size):
                try:
                    self._take(start, data)
                except RecordError as error:
                    self.skip(f"byte {start:,}", error)
        self.size = size

    def _take(self, start: int, data: bytes) -> None:
        data, tail = data[: -TAIL.size], data[-TAIL.size :]
        if TAIL.unpack(tail)[0] != masked_crc(data):
            raise RecordError("the record is damaged: its event's checksum does not match")
        try:
            event = Event.FromString(data)
        except DecodeError as error:
            raise RecordError("the record is damaged: its event cannot be parsed") from error
        for value in event.summary.value:
            if str(value.tag).startswith(TAG_PREFIX):
                blob = b"".join(value.tensor.string_val[:1])
                packed = Packed(blob)
                at = start + data.index(blob[:64])
                entry = Entry(
                    origin=packed.origin,
                    kind=packed.kind,
                    series=packed.series,
                    step=packed.step,
                    checksum=packed.checksum,
                    release=packed.release,
                    time=event.wall_time,
                    file=self,
                    start=at,
                    stop=at + len(blob),
                    blob=blob if self.keep else None,
                )
                self.entries.append(entry)

    def _our_events(self, stream: IO[bytes], size: int) -> Iterator[tuple[int, bytes]]:
        stream.seek(self.offset)
        while self.offset + HEAD.size <= size:
            length = _length(stream.read(HEAD.size))
            if length is None:
                self.skip(f"byte {self.offset:,}", "the file is damaged there")
                self.offset = stream.seek(_next_frame(stream, self.offset + 1, size))
                continue
            start = self.offset + HEAD.size
            end = start + length + TAIL.size
            if end > size:
                return  # cut off, or still being written
            if length > MAX_BYTES + _EVENT_BYTES:
                try:
                    if _TAG_MARK in stream.read(_EVENT_BYTES):
                        check_size(length)
                except RecordError as error:
                    self.skip(f"byte {start:,}", error)
                stream.seek(end)
            else:
                data = stream.read(end - start)
                if _TAG_MARK in data or _BLOB_MARK in data:
                    yield start, data
            self.offset = end


class LogDirectory:
    """The event files at or below a path or fsspec URL. ``keep`` holds the blobs in memory, not only their places."""

    def __init__(self, logdir: str | os.PathLike[str], *, keep: bool = False) -> None:
        self.fs, self.root = url_to_fs(os.fspath(logdir))
        self.name = without_credentials(str(logdir)) if "://" in str(logdir) else self.root  #: for messages
        self._keep = keep
        self._files: dict[str, ScannedFile] = {}

    @property
    def files(self) -> Sequence[ScannedFile]:
        return list(self._files.values())

    def refresh(self) -> None:
        """Read what is new."""
        self.fs.invalidate_cache()
        files = {}
        for path in self._distinct_files():
            fresh = ScannedFile(self.fs, path, posixpath.relpath(path, self.root), self._keep)
            files[path] = self._files.get(path, fresh)
            try:
                size = self.fs.size(path)
                if size < files[path].size:  # replaced
                    files[path] = fresh
                if size != files[path].size:
                    files[path].read(size)
            except OSError as error:
                files[path].skip("the whole file", f"it cannot be read ({error.strerror or error})")
        self._files = files

    def _distinct_files(self) -> list[str]:
        """List each file once. Of several paths to it, take the one that has no link, or else the first."""
        real_root = os.path.realpath(self.root)
        chosen: dict[str, str] = {}  # by real path
        for path in sorted(self._event_files(self.root, ())):
            real = os.path.realpath(path)
            has_no_link = os.path.relpath(real, real_root) == os.path.relpath(path, self.root)
            if has_no_link or real not in chosen:
                chosen[real] = path
        return sorted(chosen.values())

    def _event_files(self, directory: str, above: tuple[str, ...]) -> Iterator[str]:
        # fsspec's `find` does not follow links, and linking runs into one directory is a usual way to compare them.
        real = os.path.realpath(directory)
        if real in above:
            return
        try:
            listing = self.fs.ls(directory, detail=True)
        except (FileNotFoundError, PermissionError):
            return
        for item in listing:
            path = item["name"].rstrip("/")
            if item["type"] == "directory" or (item.get("islink") and self.fs.isdir(path)):
                yield from self._event_files(path, (*above, real))
            elif "tfevents" in posixpath.basename(path):
                yield path


@lru_cache(maxsize=4096)
def _length(head: bytes) -> int | None:
    """The size that a frame's head states, if its masked CRC-32C holds."""
    if len(head) < HEAD.size:
        return None
    length, stated = HEAD.unpack(head)
    return int(length) if masked_crc(head[:8]) == stated else None


def _next_frame(stream: IO[bytes], start: int, size: int) -> int:
    """Where the first frame after some damage begins, or ``size``."""
    for base in range(start, size, _SEARCH_BYTES):
        stream.seek(base)
        data = stream.read(_SEARCH_BYTES + HEAD.size)
        for match in _LIKE_A_FRAME.finditer(data):
            if _length(data[match.start() : match.start() + HEAD.size]) is not None:
                return base + match.start()
    return size
