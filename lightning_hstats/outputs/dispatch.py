"""Hands each record to the event file, to the other loggers and to the figures."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from PIL import Image

from lightning_hstats.outputs.gallery import Subject
from lightning_hstats.outputs.stills import Stills
from lightning_hstats.outputs.summaries import image_summary
from lightning_hstats.outputs.worker import Losses
from lightning_hstats.outputs.writer import Writer
from lightning_hstats.records.base import Origin, Record

_CLOSING_PATIENCE = 120.0  # seconds, for each thread


class Outputs:
    """All outputs of one run, on rank 0. No method raises: what fails is told in one warning, and the rest goes on.

    Args:
        directory: A path or an fsspec URL.
        origin: The run that the records come from.
        file_writer: The `FileWriter` of a TensorBoardLogger that logs to ``directory``. TensorBoard's Python loader
            follows only a directory's newest event file, so we share the logger's. Without it we write our own.
        loggers: The other Lightning loggers. They need not be thread-safe: only `emit` and `close` call them.
    """

    def __init__(self, directory: str, origin: Origin, *, file_writer: Any = None, loggers: Sequence[Any] = ()) -> None:
        self._directory = str(directory)
        self._prefix = f"{origin.name}/" if origin.name else ""
        self._loggers = tuple(loggers)
        self._image_loggers = [logger for logger in self._loggers if callable(getattr(logger, "log_image", None))]
        self._images: dict[str, tuple[int, bytes]] = {}  # drawn, and not yet given to those loggers
        self._closed = False
        self._losses = Losses()
        self._writer = Writer(self._directory, origin, self._prefix, file_writer, self._losses)
        self._stills = Stills(self._take_image, self._losses)

    @property
    def busy_seconds(self) -> float:
        """The CPU time that writing and drawing have used so far, on their own threads."""
        return self._writer.busy_seconds + self._stills.busy_seconds

    def emit(self, records: Sequence[Record]) -> None:
        """Give the records' scalars to the loggers, and queue the rest. Their arrays must not change afterwards."""
        if self._closed:
            return
        scalars: dict[int, dict[str, float]] = {}
        for record in records:
            with self._guard(f"Some outputs of a {type(record).__name__} record are lost"):
                self._writer.put(record, record.step)
                self._stills.add(record)
                if self._loggers and (values := record.scalars()):
                    scalars.setdefault(record.step, {}).update({self._prefix + k: float(v) for k, v in values.items()})
        for logger in self._loggers:
            for step, values in scalars.items():
                with self._guard(f"{type(logger).__name__} did not take some scalars"):
                    logger.log_metrics(dict(values), step)
        self._log_images()

    def close(self) -> None:
        """Draw the last figures, write what is left, and end both threads."""
        if self._closed:
            return
        self._closed = True
        try:
            if not self._stills.close(_CLOSING_PATIENCE):
                self._losses.tell("Drawing does not end: the last figures are lost")
        finally:  # also after a second Ctrl+C
            if not self._writer.close(_CLOSING_PATIENCE):
                self._losses.tell(f"Writing to {self._directory} does not end: the last records are lost")
        self._log_images()

    def _take_image(self, subject: Subject, png: bytes) -> None:
        tag = self._prefix + subject.tag
        self._writer.put(image_summary(tag, png), subject.step)
        if self._image_loggers:
            self._images[tag] = subject.step, png

    def _log_images(self) -> None:
        for tag in list(self._images):
            step, png = self._images.pop(tag)
            for logger in self._image_loggers:
                with self._guard(f"{type(logger).__name__} did not take some figures"):
                    logger.log_image(tag, [Image.open(io.BytesIO(png))], step)

    @contextmanager
    def _guard(self, loss: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._losses.tell(loss, error)
