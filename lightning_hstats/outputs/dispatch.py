"""Hands each record to the event file, to the other loggers and to the figures."""

import io
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from PIL import Image

from lightning_hstats.errors import WarnOnce
from lightning_hstats.outputs.closing import Closing
from lightning_hstats.outputs.event_files import EventFile, open_event_file
from lightning_hstats.outputs.images import ImageWriter
from lightning_hstats.outputs.loggers import LoggerFile, is_a, log_metrics, store_appends
from lightning_hstats.outputs.summaries import image_summary, stock_summary
from lightning_hstats.outputs.writer import Item, Writer
from lightning_hstats.records.alerts import Ending, Incident
from lightning_hstats.records.base import End, Origin, Record, Start
from lightning_hstats.records.findings import Checked, Found
from lightning_hstats.records.rewinds import Rewound
from lightning_hstats.records.storage.codec import record_summary

_CLOSING_PATIENCE = 120.0  # seconds, for each thread


class Outputs:
    """All outputs of one run, on rank 0. No method raises: what fails is told in one warning, and the rest goes on.

    Args:
        directory: A path or an fsspec URL.
        origin: The run that the records come from.
        loggers: Lightning or Fabric loggers. They need not be thread-safe: only `emit` and `close` call them.
    """

    def __init__(self, directory: str, origin: Origin, *, loggers: Sequence[Any] = ()) -> None:
        self._directory, self._origin = str(directory), origin
        self._prefix = f"{origin.name}/" if origin.name else ""
        self._warn_once = WarnOnce()
        self._loggers = list(loggers)  # those that are handed scalars
        self._boards = [
            (each, LoggerFile(each, self._warn_once)) for each in loggers if is_a(each, "TensorBoardLogger")
        ]
        self._image_loggers = [logger for logger in loggers if callable(getattr(logger, "log_image", None))]
        self._images: dict[str, tuple[int, bytes]] = {}  # drawn, and not yet given to those loggers
        self._writes_scalars, self._closed = True, False
        self._closing = Closing()
        self._writer = Writer(self._directory, self._choose_file(), self._warn_once)
        self._image_writer = ImageWriter(self._take_image, self._warn_once)

    @property
    def busy_seconds(self) -> float:
        """The CPU time that writing and drawing have used so far, on their own threads."""
        return self._writer.busy_seconds + self._image_writer.busy_seconds

    def emit(self, records: Sequence[Record]) -> None:
        """Give the records' scalars to the loggers, and queue the rest. Their arrays must not change afterwards."""
        if self._closed:
            return
        for _, file in self._boards:
            with self._warn_once.guard("The TensorBoardLogger's file cannot be opened"):
                file.attach()
        scalars: dict[int, dict[str, float]] = {}
        for record in records:
            with self._warn_once.guard(f"A monitor's {type(record).__name__} is lost"):
                self._queue(record)
                self._closing.add(record)
                values = record.scalars()
                if self._loggers and values:
                    scalars.setdefault(record.step, {}).update({self._prefix + k: float(v) for k, v in values.items()})
        for logger in self._loggers:
            for step, values in scalars.items():
                with self._warn_once.guard(f"{type(logger).__name__} did not take some scalars"):
                    log_metrics(logger, values, step)
        self._log_images()

    def close(self) -> None:
        """Draw the last figures, write what is left, end both threads, and let go of the loggers."""
        if self._closed:
            return
        self._closed = True
        try:
            if not self._image_writer.close(_CLOSING_PATIENCE):
                self._warn_once("Drawing does not end: the last figures are lost")
        finally:  # also after a second Ctrl+C
            if self._writer.close(_CLOSING_PATIENCE):
                for _, file in self._boards:
                    file.detach()
            else:
                self._warn_once(f"Writing to {self._directory} does not end: the last records are lost")
        self._log_images()

    def closing_lines(self) -> str:
        """Give the verdict on the steps that were emitted, and how to open the run."""
        return self._closing.lines(self._directory)

    def _choose_file(self) -> Callable[[], EventFile]:
        """TensorBoard's Python loader follows one file per directory, so a logger's file there must stay that one."""
        for logger, file in self._boards:
            with self._warn_once.guard("The TensorBoardLogger's file cannot be opened"):
                filesystem, folder = url_to_fs(self._directory)
                if (filesystem, folder) != url_to_fs(logger.log_dir):
                    continue
                if isinstance(filesystem, LocalFileSystem):
                    file.attach()
                    self._loggers.remove(logger)
                    return lambda file=file: file  # type: ignore[misc]
                # Records would make each of the logger's uploads large, so on a store it only gets the scalars.
                if store_appends(self._directory):
                    self._writes_scalars = False
                    return partial(open_event_file, self._directory, sorts_first=True)
                self._loggers.remove(logger)
        return partial(open_event_file, self._directory)

    def _queue(self, record: Record) -> None:
        if not isinstance(record, Record):
            raise TypeError("`report` must return records, such as `Scalars` or `Chart`; declare a `Signal` for alerts")
        # Alerts and findings are why one looks, and without its `Start` a resumed run cannot be joined to its past.
        vital = isinstance(record, Incident | Ending | Found | Checked | Rewound | Start | End)
        name = type(record).__name__
        for what, make in (
            (f"A {name} record", partial(record_summary, record, self._origin)),
            (f"The charts of a {name} record", partial(stock_summary, record, self._prefix, self._writes_scalars)),
        ):
            self._writer.put(Item(what, make, record.step, time.time(), vital))
        self._image_writer.add(record)

    def _take_image(self, tag: str, step: int, png: bytes) -> None:
        self._writer.put(Item("A figure", partial(image_summary, self._prefix + tag, png), step, time.time()))
        if self._image_loggers:
            self._images[self._prefix + tag] = step, png

    def _log_images(self) -> None:
        for tag in list(self._images):
            step, png = self._images.pop(tag)
            for logger in self._image_loggers:
                with self._warn_once.guard(f"{type(logger).__name__} did not take some figures"):
                    logger.log_image(tag, [Image.open(io.BytesIO(png))], step)
