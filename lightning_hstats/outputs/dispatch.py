"""Hands each record to the event file, to the other loggers and to the figures."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_hstats.errors import WarnOnce
from lightning_hstats.outputs.closing import Closing
from lightning_hstats.outputs.event_files import EventFile, open_event_file
from lightning_hstats.outputs.images import ImageWriter
from lightning_hstats.outputs.loggers import LoggerFile, is_a, store_appends
from lightning_hstats.outputs.summaries import histograms, image_summary, stock_summary
from lightning_hstats.outputs.trackers import Tracker, message_of, tracker_for
from lightning_hstats.outputs.uploads import event_files_are_uploaded
from lightning_hstats.outputs.writer import Item, Writer
from lightning_hstats.records.alerts import Ending, Incident
from lightning_hstats.records.base import End, Origin, Record, Start
from lightning_hstats.records.findings import Checked, Found
from lightning_hstats.records.hyperparameters import stored_form
from lightning_hstats.records.rewinds import Rewound
from lightning_hstats.records.storage.codec import record_summary

_CLOSING_PATIENCE = 120.0  # seconds, for each thread


class Outputs:
    """All outputs of one run, on rank 0. No method raises: what fails is told in one warning, and the rest goes on.

    Args:
        directory: A path or an fsspec URL.
        origin: The run that the records come from.
        loggers: Lightning or Fabric loggers, or trackers. They need not be thread-safe.
        share_text: Whether they may get training text.
        validation: From `validation_state`, on a resume.
    """

    def __init__(
        self,
        directory: str,
        origin: Origin,
        *,
        loggers: Sequence[Any] = (),
        share_text: bool = False,
        validation: dict[str, Any] | None = None,
    ) -> None:
        self._directory, self._origin = str(directory), origin
        self._prefix = f"{origin.name}/" if origin.name else ""
        self._warn_once = WarnOnce()
        self._loggers = list(loggers)  # but for one whose file we write to
        self._boards = [
            (each, LoggerFile(each, self._warn_once)) for each in loggers if is_a(each, "TensorBoardLogger")
        ]
        self._images: dict[str, tuple[int, bytes]] = {}  # drawn, and not yet given to the loggers
        self._writes_scalars, self._closed = True, False
        self._closing = Closing(validation)
        self._writer = Writer(self._directory, self._choose_file(share_text), self._warn_once)
        self._trackers: list[Tracker] = []
        for logger in self._loggers:
            with self._warn_once.guard(f"Nothing is sent to {type(logger).__name__}"):
                self._trackers.append(tracker_for(logger))
        hides_text = not share_text and any(tracker.takes_images for tracker in self._trackers)
        self._image_writer = ImageWriter(self._store_image, self._send_image, self._warn_once, hides_text=hides_text)

    def run_name(self) -> str | None:
        """Return what a logger calls the run, if one names its runs."""
        for tracker in self._trackers:
            with self._warn_once.guard(f"{tracker.name} did not give the run's name"):
                if name := tracker.run_name():
                    return name
        return None

    def hyperparameters(self, own: Callable[[], Mapping[str, Any]]) -> dict[str, Any]:
        """Return, in their stored form, the host's ``own`` and what else the loggers hold."""
        found: dict[str, Any] = {}
        for source in (own, *(tracker.hyperparameters for tracker in self._trackers)):
            with self._warn_once.guard("Some hyperparameters are not stored"):
                found |= {key: value for key, value in stored_form(source()).items() if key not in found}
        return found

    @property
    def busy_seconds(self) -> float:
        """The CPU time that writing and drawing have used so far, on their own threads."""
        return self._writer.busy_seconds + self._image_writer.busy_seconds

    def emit(self, records: Sequence[Record]) -> None:
        """Queue the records, and give the loggers their part. Their arrays must not change afterwards."""
        if self._closed:
            return
        for _, file in self._boards:
            with self._warn_once.guard("The TensorBoardLogger's file cannot be opened"):
                file.attach()
        scalars: dict[int, dict[str, float]] = {}  # by step and tag
        bars: dict[int, dict[str, Any]] = {}
        for record in records:
            with self._warn_once.guard(f"A monitor's {type(record).__name__} is lost"):
                self._queue(record)
                self._closing.add(record)
                values = record.scalars()
                if self._trackers and values:
                    scalars.setdefault(record.step, {}).update({self._prefix + k: float(v) for k, v in values.items()})
                if any(tracker.takes_histograms for tracker in self._trackers):
                    bars.setdefault(record.step, {}).update({self._prefix + k: v for k, v in histograms(record)})
                self._tell(record)
        for tracker in self._trackers:
            for step, values in scalars.items():
                with self._warn_once.guard(f"{tracker.name} did not take some scalars"):
                    tracker.log_values(values, bars.get(step, {}), step)
        self._log_images()

    def start_writing(self) -> None:
        """Records wait up to a second for this call, so that they can be written when training does not need Python."""
        self._writer.release()

    def _tell(self, record: Record) -> None:
        message = message_of(record)
        if message is None:
            return
        sender = f"HStats[{self._origin.name}]" if self._origin.name else "HStats"
        message = message._replace(tag=self._prefix + message.tag, title=f"{sender}: {message.title}")
        for tracker in self._trackers:
            with self._warn_once.guard(f"{tracker.name} did not take an alert or a finding"):
                tracker.tell(message)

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

    def print_closing(self) -> None:
        """Print the verdict on the steps that were emitted, and how to open the run."""
        self._closing.print(self._directory)

    def validation_state(self) -> dict[str, Any]:
        """Return what the closing lines of a resumed run need, to know of the evaluations so far."""
        return self._closing.validation.state_dict()

    def _choose_file(self, share_text: bool) -> Callable[[], EventFile]:
        """TensorBoard's Python loader follows one file per directory, so a logger's file there must stay that one."""
        must_stay_apart = event_files_are_uploaded() and not share_text  # our records hold training text
        for logger, file in self._boards:
            with self._warn_once.guard("The TensorBoardLogger's file cannot be opened"):
                filesystem, folder = url_to_fs(self._directory)
                if (filesystem, folder) != url_to_fs(logger.log_dir):
                    continue
                if must_stay_apart:
                    self._writes_scalars = False
                    break
                if isinstance(filesystem, LocalFileSystem):
                    file.attach()
                    self._loggers.remove(logger)
                    return lambda file=file: file  # type: ignore[misc]
                # Records would make each of the logger's uploads large, so on a store it only gets the scalars.
                if store_appends(self._directory):
                    self._writes_scalars = False
                    return partial(open_event_file, self._directory, sorts_first=True)
                self._loggers.remove(logger)
        return partial(open_event_file, self._directory, sorts_first=must_stay_apart)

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

    def _store_image(self, tag: str, step: int, png: bytes) -> None:
        self._writer.put(Item("A figure", partial(image_summary, self._prefix + tag, png), step, time.time()))

    def _send_image(self, tag: str, step: int, png: bytes) -> None:
        self._log_image(self._prefix + tag, step, png, thread_safe=True)
        self._images[self._prefix + tag] = step, png

    def _log_images(self) -> None:
        for tag in list(self._images):
            self._log_image(tag, *self._images.pop(tag), thread_safe=False)

    def _log_image(self, tag: str, step: int, png: bytes, *, thread_safe: bool) -> None:
        for tracker in self._trackers:
            if tracker.takes_images and tracker.is_thread_safe == thread_safe:
                with self._warn_once.guard(f"{tracker.name} did not take some figures"):
                    tracker.log_image(tag, png, step)
