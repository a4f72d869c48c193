"""The thread that draws figures, and how often it does.

All drawing goes through `draw`. A test that looks at no figure can skip it:
``monkeypatch.setattr("lightning_hstats.outputs.stills.draw", lambda subject: None)``.
"""

import time
from collections.abc import Callable
from importlib import import_module

from lightning_hstats.errors import WarnOnce
from lightning_hstats.outputs.gallery import Gallery, Subject
from lightning_hstats.outputs.summaries import alert_tag
from lightning_hstats.outputs.worker import Worker
from lightning_hstats.records.alerts import Incident
from lightning_hstats.records.base import Record

_SHORTEST_PAUSE = 60.0  # seconds
_PAUSE_PER_CPU_SECOND = 200  # so drawing takes 0.5% of the time at most
_ALERTS_WAITING = 8
_ALERTS_IN_ALL = 200


def draw(subject: Subject) -> bytes | None:
    """One figure as a PNG file."""
    figures = import_module("lightning_hstats.outputs.figures")  # matplotlib loads slowly, and may never be needed
    return bytes(getattr(figures, subject.figure)(subject.data).png())


def pause(cpu_seconds: float, age: float) -> float:
    """Seconds between two drawings. It grows with the run's age, so that the images' bytes grow only as its logarithm.

    >>> pause(0.1, 60), pause(1, 60), pause(1, 86400)
    (60.0, 200.0, 8640.0)
    """
    return float(max(_SHORTEST_PAUSE, _PAUSE_PER_CPU_SECOND * cpu_seconds, age / 10))


class Stills(Worker):
    """Draws the figures whose data changed: now and then, and when it is closed. Alerts have a faster lane."""

    def __init__(self, deliver: Callable[[str, int, bytes], None], warn_once: WarnOnce) -> None:
        self._deliver = deliver
        self._gallery = Gallery()
        self._stale: dict[str, Subject] = {}
        self._alerts: list[Subject] = []
        self._alerts_left = _ALERTS_IN_ALL
        self._born = time.monotonic()
        self._next_figures, self._next_alerts = self._born + _SHORTEST_PAUSE, self._born
        super().__init__("hstats-stills", warn_once)

    def add(self, record: Record) -> None:
        """Note what a record changes."""
        subjects = self._gallery.add(record)
        with self._changed:
            self._stale |= {subject.tag: subject for subject in subjects}
            if isinstance(record, Incident) and self._alerts_left and len(self._alerts) < _ALERTS_WAITING:
                self._alerts_left -= 1
                self._alerts.append(Subject(alert_tag(record.alert), record.step, "alert_signals", record))
            self._changed.notify_all()

    def _due(self) -> float | None:
        lanes = (self._next_figures, self._stale), (self._next_alerts, self._alerts)
        return min((due for due, subjects in lanes if subjects), default=None)

    def _work(self) -> None:
        alerts, figures = [], []
        with self._changed:
            now = time.monotonic()
            if self._closing or now >= self._next_alerts:
                alerts, self._alerts = self._alerts, []
            if self._closing or now >= self._next_figures:
                figures, self._stale = list(self._stale.values()), {}
        if alerts:
            self._next_alerts = now + _PAUSE_PER_CPU_SECOND * self._draw(alerts)
        if figures:
            self._next_figures = now + pause(self._draw(figures), now - self._born)

    def _draw(self, subjects: list[Subject]) -> float:
        """Returns the CPU time that it took."""
        start = time.thread_time()
        for subject in subjects:
            try:
                if png := draw(subject):
                    self._deliver(subject.tag, subject.step, png)
            except Exception as error:
                self._warn_once(f"The figure {subject.figure} could not be drawn; its record is kept", error)
        return time.thread_time() - start
