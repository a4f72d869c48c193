"""The two lines that end a fit: the verdict on its steps, and how to open the run."""

import shlex

import numpy as np

from lightning_hstats.records.alerts import ARMED_AT, Alert, Incident, Signals, headline, plain
from lightning_hstats.records.base import End, Record, Start
from lightning_hstats.records.reading.verdict import severity
from lightning_hstats.records.rewinds import RewindEvent, Rewound, outcome


class Closing:
    """Keeps what those lines need of the records as they pass. Reading a long run back would take minutes."""

    def __init__(self) -> None:
        self._first = self._alerts = self._judged = 0
        self._end: End | None = None
        self._worst: Alert | None = None
        self._broken: int | None = None  # the step by which a value was not finite
        self._all_rules = False
        self._rewinds: list[RewindEvent] = []
        self._ignored: tuple[str, ...] = ()

    def add(self, record: Record, scalars: dict[str, float]) -> None:
        broken = any(tag.startswith("hstats_") and tag.endswith("/non_finite") for tag in scalars)
        if isinstance(record, Start):
            self._first = record.step
        elif isinstance(record, End):
            self._end = record
        elif isinstance(record, Rewound):
            self._rewinds.append(record.event)
        elif isinstance(record, Incident):
            self._alerts, self._worst = self._alerts + 1, max(record.alert, self._worst or record.alert, key=severity)
        elif isinstance(record, Signals) and record.judged is not None:
            self._judged, self._ignored = self._judged + int(np.count_nonzero(record.judged)), record.ignored
            self._all_rules |= bool((record.judged == 2).any())
            broken |= any(np.isinf(each).any() for each in (record.per_step.get("loss", 0), *record.per_layer.values()))
        if broken and self._broken is None:
            self._broken = record.step

    def lines(self, directory: str) -> str:
        last, error = (self._end.step, self._end.error) if self._end else (self._first, None)
        worst, missed = self._worst, last + 1 - self._first - self._judged
        count = "1 alert" if self._alerts == 1 else f"{self._alerts:,} alerts, of which the worst"
        found = {
            f"failed with {error}": error,
            f"values were not finite by step {self._broken}": self._broken is not None,
            f"{count}: {worst and headline(worst)}": worst,
            outcome(self._rewinds): self._rewinds,
            "not judged, since SpikeAlerts logged nothing": not self._judged,
            f"{missed:,} steps were not judged": self._judged and missed > 0,
            f"too short for a verdict, which takes {ARMED_AT} steps": self._judged and not (self._all_rules or worst),
            f"ignored: {', '.join(self._ignored)}": self._ignored,
        }
        verdict, place = (
            "; ".join(text for text, holds in found.items() if holds) or "no alerts",
            shlex.quote(directory),
        )
        opening = f"HStats: to see the run: tensorboard --logdir {place}  (or: lightning-hstats report {place})"
        return plain(f"HStats: steps {self._first:,}–{max(last, self._first):,}: {verdict}.") + "\n" + plain(opening)
