"""What the team's logger is given beside the event file: scalars, and whatever else it has a place for."""

import io
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import HistogramProto

from lightning_hstats.outputs.loggers import is_a, log_metrics
from lightning_hstats.outputs.summaries import text_tag
from lightning_hstats.records.alerts import Incident, describe, headline
from lightning_hstats.records.base import Record
from lightning_hstats.records.findings import Found
from lightning_hstats.records.rewinds import Rewound

LogValues = Callable[[Mapping[str, Any], int], None]  # takes values by tag, and our step
_WANDB_TITLE, _WANDB_TEXT = 63, 4095  # characters; its server refuses a longer alert


class Message(NamedTuple):
    """An alert, a finding or a rewind. It leaves the machine, so it holds no training text."""

    tag: str
    title: str
    text: str
    is_error: bool


def message_of(record: Record) -> Message | None:
    if isinstance(record, Incident):
        alert = record.alert
        return Message(text_tag(record), headline(alert), describe(alert, text=False), alert.kind == "non_finite")
    if isinstance(record, Found):
        finding = record.finding
        return Message(text_tag(record), finding.title, str(finding), finding.severity == "error")
    if isinstance(record, Rewound):
        event = record.event
        return Message(text_tag(record), f"rewind {event.title}", str(event), event.stop_reason is not None)
    return None


class Tracker:
    """A logger that takes scalars. Subclasses take more. Any method may raise."""

    takes_histograms = takes_images = False
    is_thread_safe = False  #: the drawing thread may call `log_image`

    def __init__(self, name: str, log: LogValues) -> None:
        self.name, self._log = name, log

    def run_name(self) -> str | None:
        """Return what the logger calls the run, if that is not its folder."""
        return None

    def hyperparameters(self) -> Mapping[str, Any]:
        """Return those that the logger has been given, as by a sweep."""
        return {}

    def log_values(self, scalars: Mapping[str, float], histograms: Mapping[str, HistogramProto], step: int) -> None:
        if scalars:
            self._log(scalars, step)

    def log_image(self, tag: str, png: bytes, step: int) -> None:
        raise NotImplementedError

    def tell(self, message: Message) -> None:
        pass


class LightningLogger(Tracker):
    """Any logger of Lightning or Fabric."""

    def __init__(self, logger: Any) -> None:
        super().__init__(type(logger).__name__, lambda values, step: log_metrics(logger, values, step))
        self._logger, self.takes_images = logger, callable(getattr(logger, "log_image", None))

    def log_image(self, tag: str, png: bytes, step: int) -> None:
        self._logger.log_image(tag, [_picture(png)], step)


class Wandb(Tracker):
    """Weights & Biases.

    Args:
        run: Gives its current run.
    """

    takes_histograms = takes_images = True

    def __init__(self, name: str, log: LogValues, run: Callable[[], Any]) -> None:
        super().__init__(name, log)
        self._run = run

    def run_name(self) -> str | None:
        return str(self._run().name or self._run().id)  # offline, it makes up no name

    def hyperparameters(self) -> Mapping[str, Any]:
        return dict(self._run().config.items())

    def log_values(self, scalars: Mapping[str, float], histograms: Mapping[str, HistogramProto], step: int) -> None:
        import wandb

        values: dict[str, Any] = dict(scalars)
        for tag, histogram in histograms.items():
            edges = [histogram.min, *histogram.bucket_limit]
            values[tag] = wandb.Histogram(np_histogram=(np.array(histogram.bucket), np.array(edges)))
        self._log(values, step)

    def log_image(self, tag: str, png: bytes, step: int) -> None:
        import wandb

        self._log({tag: [wandb.Image(_picture(png))]}, step)

    def tell(self, message: Message) -> None:
        self._run().alert(
            message.title[:_WANDB_TITLE], message.text[:_WANDB_TEXT], "ERROR" if message.is_error else "WARN"
        )


class MLflow(Tracker):
    """MLflow, which keeps figures and texts among a run's artifacts.

    Args:
        client: An ``MlflowClient``.
        step_of: Turns our step into the one on its axis.
    """

    takes_images = is_thread_safe = True  # an upload would stall training

    def __init__(
        self, name: str, log: LogValues, client: Any, run_id: str, step_of: Callable[[int], int] = int
    ) -> None:
        super().__init__(name, log)
        self._client, self._run_id, self._step_of = client, run_id, step_of

    def run_name(self) -> str | None:
        return str(self._client.get_run(self._run_id).info.run_name)

    def log_values(self, scalars: Mapping[str, float], histograms: Mapping[str, HistogramProto], step: int) -> None:
        # MLflow refuses all values if one name has a character that it does not take, or is no plain path.
        names = (re.sub(r"[^\w./ -]|(?<=/)[./]", "_", tag) for tag in scalars)
        super().log_values(dict(zip(names, scalars.values(), strict=True)), histograms, step)

    def log_image(self, tag: str, png: bytes, step: int) -> None:
        key = _mlflow_name(tag)
        self._client.log_image(self._run_id, _picture(png), key=key, step=self._step_of(step), synchronous=True)

    def tell(self, message: Message) -> None:
        self._client.log_text(self._run_id, message.text + "\n", f"{_mlflow_name(message.tag)}.txt")


def tracker_for(logger: Any) -> Tracker:
    """Return the tracker for a logger of Lightning or Fabric, and a tracker as it is."""
    if isinstance(logger, Tracker):
        return logger
    name = type(logger).__name__

    def log(values: Mapping[str, Any], step: int) -> None:
        logger.log_metrics(dict(values), step)

    if is_a(logger, "WandbLogger"):
        return Wandb(name, log, lambda: logger.experiment)
    if is_a(logger, "MLFlowLogger"):
        return MLflow(name, log, logger.experiment, logger.run_id)
    return LightningLogger(logger)


def _picture(png: bytes) -> Image.Image:
    return Image.open(io.BytesIO(png))


def _mlflow_name(tag: str) -> str:
    return re.sub(r"[^\w./ -]", "_", tag, flags=re.ASCII)
