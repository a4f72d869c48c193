"""Groups unusual steps into incidents, so that one event raises one alert."""

from collections.abc import Collection
from dataclasses import dataclass

from lightning_hstats.records.alerts import Evidence

PERSISTS_AFTER = 8  # unusual steps in one incident
OVER_AFTER, _PERSISTENT_OVER_AFTER = 10, 100  # usual steps in a row that end an incident
# Sizes, as in `Anomaly.size`:
LARGE = 3.0  # plain to see in any chart of the signal
_CLEAR_RISE = 0.33  # a rise of the loss by about 15%
_BUILD_UP = 6.0  # what an event may grow by, beyond doubling, while it is still under way


@dataclass(frozen=True)
class Anomaly:
    """What a rule found on one step. The first anomaly of an incident becomes an alert."""

    step: int  # the onset
    raised_at: int
    kind: str
    signal: str
    layer: int | None  # a column of `Signals.per_layer`
    value: float
    baseline: float | None
    lasts: bool | None = None  # whether the next step is unusual too, if it is known yet
    size: float = 0.0  # of the largest sudden change on that step, as a multiple of its signal's least change
    past_limit: bool = False  # the signal has just passed its `Signal.limit`
    after_resume: bool = False  # it began within the first steps after a resume
    evidence: tuple[Evidence, ...] = ()

    @property
    def key(self) -> tuple[int, str]:
        """What tells it, and its alert, from all others of a run."""
        return self.raised_at, self.kind


@dataclass
class Incidents:
    """Tracks the open incident, and decides which anomalies raise an alert."""

    kinds: tuple[str, ...] = ()  # raised in the open incident; empty if none is open
    onset: int = 0  # of the open incident
    unusual: int = 0  # how many of its steps were
    drifting: bool = False
    calm: int = 0  # steps since the last of them
    size: float = 0.0  # the largest that the latest alert stands for
    slight_rise: bool = False  # the latest alert told of a rise of the loss by a few percent
    layer: int | None = None  # of the latest alert
    has_calmed: bool = False  # the signals have been usual for a while since the latest alert
    last_healthy: int | None = None  # the latest step that came before all that is unusual now

    @property
    def is_open(self) -> bool:
        return bool(self.kinds)

    @property
    def persists(self) -> bool:
        """Whether the open incident has not passed by itself."""
        return self.unusual >= PERSISTS_AFTER

    def add_usual(self, step: int, steps: int) -> None:
        """Count ``steps`` steps without an anomaly, of which ``step`` is the last."""
        self.calm += steps
        self.has_calmed |= self.calm >= OVER_AFTER
        if self.calm >= (_PERSISTENT_OVER_AFTER if self.persists else OVER_AFTER):
            self.kinds, self.unusual, self.drifting = (), 0, False
        if not self.is_open:
            self.last_healthy = step

    def add(self, anomaly: Anomaly, ignore: Collection[str] = (), always: Collection[str] = ()) -> bool:
        """Count an unusual step, and return whether it raises an alert."""
        self.drifting |= anomaly.kind == "drift"
        self.calm = 0
        self.unusual += PERSISTS_AFTER if anomaly.kind == "drift" or anomaly.lasts else 1
        if anomaly.kind in ignore or not self._is_news(anomaly, always):
            if not self.has_calmed:  # an event that builds up step by step is still one event
                self.size = max(self.size, anomaly.size)
            return False
        self.onset = min(self.onset, anomaly.step) if self.is_open else anomaly.step
        self.size = max(anomaly.size, self.size) if self.is_open and not self.has_calmed else anomaly.size
        self.kinds = tuple(sorted({*self.kinds, anomaly.kind}))
        self.layer, self.has_calmed = anomaly.layer, False
        self.slight_rise = anomaly.signal == "loss" and 0 < anomaly.size < _CLEAR_RISE / 2
        if self.last_healthy is not None and self.last_healthy >= self.onset:
            self.last_healthy = self.onset - 1 if self.onset else None
        return True

    def _is_news(self, anomaly: Anomaly, always: Collection[str]) -> bool:
        if not self.is_open or anomaly.past_limit or anomaly.kind == "resume":
            return True
        if anomaly.kind in always and anomaly.kind not in self.kinds:
            return True
        if self.slight_rise and anomaly.size > _CLEAR_RISE:
            return True
        if not self.has_calmed:
            return anomaly.size > 2 * self.size + _BUILD_UP
        if anomaly.size > 2 * self.size > 0:
            return True
        elsewhere = anomaly.layer is not None and anomaly.layer != self.layer
        return anomaly.size > LARGE and (elsewhere or anomaly.size > self.size)
