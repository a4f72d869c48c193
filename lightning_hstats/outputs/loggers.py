"""Writes to the user's loggers so that a failure of ours cannot break them."""

import os
import shutil
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from fsspec.core import url_to_fs

from lightning_hstats.errors import WarnOnce
from lightning_hstats.outputs.event_files import all_or_nothing
from lightning_hstats.tensorboard_private import WriterThread, open_file


def is_a(logger: Any, name: str) -> bool:
    """Test for a logger class by name: Lightning, its older package and Fabric each have their own."""
    return any(kind.__name__ == name for kind in type(logger).__mro__)


def store_appends(directory: str) -> bool:
    """Try whether a store really appends. On one that overwrites, a TensorBoardLogger keeps its last event only."""
    filesystem, folder = url_to_fs(directory)
    path = f"{folder}/.hstats-append-test"
    filesystem.pipe_file(path, b"a")
    try:
        with filesystem.open(path, "ab") as file:
            file.write(b"b")
        return bool(filesystem.cat_file(path) == b"ab")
    finally:
        filesystem.rm_file(path)


class _Shield:
    """Stands between a TensorBoard writer's thread and its file.

    That thread ends at its first error, and each later `self.log` raises it. Here a failed event is dropped instead.
    """

    def __init__(self, thread: WriterThread, warn_once: WarnOnce) -> None:
        self.thread, self.records, self.file, self.users = thread, thread.records, open_file(thread.records), 0
        self._path, self._warn_once, self._lock = thread.path, warn_once, threading.Lock()

    def run(self, action: Callable[..., None], *arguments: bytes) -> None:
        with self._lock, all_or_nothing(self._path):
            action(*arguments)

    def write(self, event: bytes) -> None:
        self._try(self.records.write, event)

    def flush(self) -> None:
        self._try(self.records.flush)

    def close(self) -> None:
        self._try(self.records.close)

    def _try(self, action: Callable[..., None], *arguments: bytes) -> None:
        try:
            self.run(action, *arguments)
        except Exception as error:
            self._warn_once(f"The TensorBoardLogger cannot write to {self._path}, so some scalars are lost", error)


class LoggerFile:
    """The event file of a TensorBoardLogger, shielded from `attach` until `detach`. We can append to it too."""

    patience = 0.0

    def __init__(self, logger: Any, warn_once: WarnOnce) -> None:
        self._logger, self._warn_once = logger, warn_once
        self._shield: _Shield | None = None

    def attach(self) -> None:
        """Shield the logger's current file. It opens a new one after it was closed."""
        thread = WriterThread(self._logger.experiment)
        current = thread.records
        if current is not self._shield:
            self.detach()
            self._shield = current if isinstance(current, _Shield) else _Shield(thread, self._warn_once)
            self._shield.users += 1  # two callbacks may share a logger
            thread.send_to(self._shield)

    def detach(self) -> None:
        shield, self._shield = self._shield, None
        if shield is not None:
            shield.users -= 1
            if not shield.users:
                with suppress(Exception):  # it may be closed already
                    shield.thread.flush()  # our scalars may still wait there
                shield.thread.send_to(shield.records)

    def append(self, frame: bytes) -> None:
        if (shield := self._shield) is None:
            raise OSError("the TensorBoardLogger has no open file")
        shield.run(shield.file.write, frame)

    def flush(self) -> None:
        if (shield := self._shield) is not None:
            shield.run(shield.records.flush)


def log_metrics(logger: Any, values: Mapping[str, float], step: int) -> None:
    """Give a logger some scalars. If a CSVLogger saves on that occasion and fails, its file stays as it was."""
    if not is_a(logger, "CSVLogger") or "://" in logger.log_dir:
        logger.log_metrics(dict(values), step)
        return
    table = logger.experiment
    save = table.save
    table.save = lambda: _save_table(table, save)
    try:
        logger.log_metrics(dict(values), step)
    finally:
        del table.save


def _save_table(table: Any, save: Callable[[], None]) -> None:
    path, columns = table.metrics_file_path, list(table.metrics_keys)
    if set().union(*table.metrics) <= set(columns):
        with all_or_nothing(path):
            return save()
    # For a new column it rewrites the file in place, which on a full disk would lose the user's rows.
    table.metrics_file_path = copy = f"{path}.hstats"
    try:
        if os.path.exists(path):
            shutil.copy(path, copy)
        save()
        os.replace(copy, path)
    except Exception:
        table.metrics_keys = columns
        with suppress(OSError):
            os.remove(copy)
        raise
    finally:
        table.metrics_file_path = path
