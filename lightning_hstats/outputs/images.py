"""The thread that draws figures, and how often it does.

All drawing goes through `draw`. A test that looks at no figure can skip it:
``monkeypatch.setattr("lightning_hstats.outputs.images.draw", lambda subject: None)``.
"""

import io
import time
from collections.abc import Callable
from functools import partial

from PIL import Image

from lightning_hstats.errors import WarnOnce
from lightning_hstats.figures.static import render
from lightning_hstats.outputs.gallery import Subject, extended, subjects
from lightning_hstats.outputs.summaries import alert_tag
from lightning_hstats.outputs.text import alert_title
from lightning_hstats.outputs.worker import Worker
from lightning_hstats.records.alerts import Incident
from lightning_hstats.records.base import Record, Start
from lightning_hstats.records.views.cards import Card
from lightning_hstats.records.views.catalogue import VIEWS
from lightning_hstats.records.views.incident import incident_figure

# Drawing holds the interpreter's lock, so training waits for it. A first round takes a few seconds.
_SHORTEST_PAUSE = 600.0  # seconds
_PAUSE_PER_CPU_SECOND = 500  # so later rounds take 0.2% of the time at most
_PAUSE_PER_ALERT_SECOND = 200
_ALERTS_WAITING = 8
_ALERTS_IN_ALL = 200

Deliver = Callable[[str, int, bytes], None]  # takes a tag, a step and a PNG file


def draw(subject: Subject) -> bytes | None:
    """Draw a subject's cards as one PNG file; ``None`` if they are empty."""
    figures = [card.figure() for card in subject.cards]
    files = [render(figure) for figure in figures if figure.panels]
    if len(files) < 2:
        return next(iter(files), None)
    images = [Image.open(io.BytesIO(file)) for file in files]
    stacked, file = Image.new("RGB", (images[0].width, sum(image.height for image in images))), io.BytesIO()
    for index, image in enumerate(images):
        stacked.paste(image, (0, sum(above.height for above in images[:index])))
    stacked.save(file, "png")
    return file.getvalue()


def pause(cpu_seconds: float, age: float) -> float:
    """Seconds between two drawings. It grows with the run's age, so that the images' bytes grow only as its logarithm.

    >>> pause(0.1, 600), pause(3, 600), pause(3, 86400)
    (600.0, 1500.0, 8640.0)
    """
    return float(max(_SHORTEST_PAUSE, _PAUSE_PER_CPU_SECOND * cpu_seconds, age / 10))


class ImageWriter(Worker):
    """Draws the figures whose data changed: now and then, and when it is closed. Alerts have a faster lane.

    Args:
        store: Takes each image for the log directory.
        send: Takes each image for the trackers.
        hides_text: Whether figures that show tokens are drawn again for ``send``, with positions in their place.
    """

    def __init__(self, store: Deliver, send: Deliver, warn_once: WarnOnce, *, hides_text: bool) -> None:
        self._store, self._send, self._hides_text = store, send, hides_text
        self._histories: dict[tuple[type, str], list[Record]] = {}  # by kind and series
        self._stale: dict[tuple[type, str], list[Record]] = {}
        self._alerts: list[Subject] = []
        self._alerts_left = _ALERTS_IN_ALL
        self._trained = True
        self._born = time.monotonic()
        self._next_figures, self._next_alerts = self._born + _SHORTEST_PAUSE, self._born
        super().__init__("hstats-images", warn_once)

    def add(self, record: Record) -> None:
        """Note what a record changes."""
        with self._changed:
            due = self._due()
            if isinstance(record, Start):
                self._trained = record.stage == "fit"
            elif type(record) in VIEWS:
                key = type(record), record.series
                self._stale[key] = self._histories[key] = extended(self._histories.get(key, ()), record)
            elif isinstance(record, Incident) and self._alerts_left and len(self._alerts) < _ALERTS_WAITING:
                self._alerts_left -= 1
                card = Card(alert_title(record.alert), partial(incident_figure, record))
                self._alerts.append(Subject(alert_tag(record.alert), record.step, [card]))
            self._wake_if_changed(due)

    def _due(self) -> float | None:
        lanes = (self._next_figures, self._stale), (self._next_alerts, self._alerts)
        return min((due for due, waiting in lanes if waiting), default=None)

    def _work(self) -> None:
        alerts, figures = [], []
        with self._changed:
            now = time.monotonic()
            if self._closing or now >= self._next_alerts:
                alerts, self._alerts = self._alerts, []
            if self._closing or now >= self._next_figures:
                figures, self._stale = list(self._stale.values()), {}
        if alerts:
            self._next_alerts = now + _PAUSE_PER_ALERT_SECOND * self._draw(alerts, self._store, self._send)
        if figures:
            self._next_figures = now + pause(sum(map(self._draw_history, figures)), now - self._born)

    def _draw_history(self, history: list[Record]) -> float:
        with self._warn_once.guard(f"The figures of a {type(history[-1]).__name__} could not be drawn; it is kept"):
            waiting = subjects(history, self._trained)
            if not self._hides_text or history[-1].without_text() is history[-1]:
                return self._draw(waiting, self._store, self._send)
            seconds = self._draw(waiting, self._store)
            return seconds + self._draw(subjects([each.without_text() for each in history], self._trained), self._send)
        return 0.0

    def _draw(self, waiting: list[Subject], *takers: Deliver) -> float:
        """Return the CPU time that it took."""
        start = time.thread_time()
        for subject in waiting:
            with self._warn_once.guard(f"The figure {subject.tag} could not be drawn; its record is kept"):
                png = draw(subject)
                if png:
                    for take in takers:
                        take(subject.tag, subject.step, png)
        return time.thread_time() - start
