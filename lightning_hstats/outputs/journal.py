"""The files that outlive a run: one line per alert, rewind or finding, and the batches that were blamed."""

import json
import os
from dataclasses import asdict
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_hstats.errors import without_credentials
from lightning_hstats.records.alerts import Alert
from lightning_hstats.records.base import Origin, for_json
from lightning_hstats.records.findings import Finding
from lightning_hstats.records.rewinds import RewindEvent

VERSION = 1
MOST_BATCHES = 20


class Journal:
    """Writes ``alerts.jsonl`` and ``alert_batches/`` in a directory, or in its subdirectory for a named callback."""

    def __init__(self, directory: str, origin: Origin) -> None:
        self._directory = "/".join(filter(None, [directory.rstrip("/"), origin.name]))
        self._origin = origin

    def add(self, news: Alert | RewindEvent | Finding, kind: str = "alert") -> None:
        """Append a line. It is on the disk when this returns. An alert has a ``kind`` of its own, such as "spike"."""
        fields = {"kind": kind} | for_json(asdict(news))
        line = json.dumps({"version": VERSION, **asdict(self._origin), **fields}).encode() + b"\n"
        files, path = url_to_fs(f"{self._directory}/alerts.jsonl")
        if not isinstance(files, LocalFileSystem):  # some object stores overwrite when they are asked to append
            earlier = files.cat_file(path) if files.exists(path) else b""
            files.pipe_file(path, earlier + _line_end(earlier) + line)
            return
        files.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "a+b") as file:
            file.seek(max(0, file.tell() - 1))
            file.write(_line_end(file.read()) + line)
            file.flush()
            os.fsync(file.fileno())

    def save_batches(self, step: int, rank: int, batches: list[dict[str, Any]]) -> str | None:
        """Save a step's micro-batches and return the path, unless `MOST_BATCHES` files are there already."""
        folder = f"{self._directory}/alert_batches"
        files, path = url_to_fs(folder)
        files.makedirs(path, exist_ok=True)
        if len(files.find(path)) >= MOST_BATCHES:
            return None
        name = f"step-{step}-rank-{rank}-{self._origin.branch}.json"
        content = {"version": VERSION, "step": step, "rank": rank, "batches": batches}
        files.pipe_file(f"{path}/{name}", json.dumps(content, separators=(",", ":")).encode())
        return without_credentials(f"{folder}/{name}")


def _line_end(earlier: bytes) -> bytes:
    """Return the newline that the file lacks if a kill or a full disk cut its last line short."""
    return b"" if earlier[-1:] in (b"", b"\n") else b"\n"
