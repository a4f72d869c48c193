"""Groups unusual steps into incidents, so that one event raises one alert."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from lightning_hstats.records.alerts import Evidence

PERSISTS_AFTER = 8  # unusual steps in one incident
_OVER_AFTER = (10, 100)  # usual steps in a row that end a passing and a persistent incident
_CLEAR_RISE = 0.33  # the size of a rise of the loss by about 15%


@dataclass(frozen=True)
class Finding:
    """What a rule found on one step. The first finding of an incident becomes an alert."""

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


class Persists:
    """The latest incident has not passed by itself."""


@dataclass
class Incidents:
    """Tracks the open incident, and decides which findings raise an alert."""

    kinds: tuple[str, ...] = ()  # raised in the open incident; empty if none is open
    onset: int = 0  # of the open incident
    unusual: int = 0  # how many of its steps were
    drifting: bool = False
    calm: int = 0  # steps since the last of them
    size: float = 0.0  # the largest that the latest alert stands for
    slight_rise: bool = False  # the latest alert told of a rise of the loss by a few percent
    layer: int | None = None  # of the latest alert
    rested: bool = False  # the signals have been usual for a while since the latest alert
    last_healthy: int | None = None  # the latest step that came before all that is unusual now

    @property
    def persists(self) -> bool:
        """Whether the open incident has not passed by itself."""
        return self.unusual >= PERSISTS_AFTER

    def add_usual(self, step: int, steps: int) -> None:
        """Count ``steps`` steps without a finding, of which ``step`` is the last."""
        self.calm += steps
        self.rested |= self.calm >= _OVER_AFTER[0]
        if self.calm >= _OVER_AFTER[self.persists]:
            self.kinds, self.unusual, self.drifting = (), 0, False
        if not self.kinds:
            self.last_healthy = step

    def add(self, finding: Finding, ignore: Collection[str], always: Collection[str]) -> Iterator[Finding | Persists]:
        """Count an unusual step. Yield its finding if that raises an alert, and `Persists` once the incident does."""
        persisted = self.persists
        self.drifting |= finding.kind == "drift"
        self.calm = 0
        self.unusual += PERSISTS_AFTER if finding.kind == "drift" or finding.lasts else 1
        new = not self.kinds or finding.past_limit or finding.kind == "resume" or self._is_worse(finding)
        new |= finding.kind in always and finding.kind not in self.kinds
        if raised := new and finding.kind not in ignore:
            self.onset = min(self.onset, finding.step) if self.kinds else finding.step
            self.size = max(finding.size, self.size if self.kinds and not self.rested else 0.0)
            self.kinds, self.layer, self.rested = tuple(sorted({*self.kinds, finding.kind})), finding.layer, False
            self.slight_rise = finding.signal == "loss" and 0 < finding.size < _CLEAR_RISE / 2
            if self.last_healthy is not None and self.last_healthy >= self.onset:
                self.last_healthy = self.onset - 1 if self.onset else None
            yield finding
        elif not self.rested:  # an event that builds up step by step is still one event
            self.size = max(self.size, finding.size)
        if self.kinds and self.persists and (raised or not persisted):
            yield Persists()

    def _is_worse(self, finding: Finding) -> bool:
        if self.slight_rise and finding.size > _CLEAR_RISE:
            return True
        if not self.rested:
            return finding.size > 2 * self.size + 6
        elsewhere = finding.layer is not None and finding.layer != self.layer
        return finding.size > 2 * self.size > 0 or (finding.size > 3 and (elsewhere or finding.size > self.size))
