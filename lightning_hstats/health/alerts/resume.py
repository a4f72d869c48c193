"""Checks that a resumed run goes on where it left off: its optimizer's state, its learning rate and its data."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from lightning_hstats.health.alerts.incidents import Anomaly
from lightning_hstats.records.alerts import Evidence

RESUME_SIGNALS = ("optimizer_state", "data_position")  # what its anomalies name, beside "learning_rate"
_RATE_STEPS = 3  # a scheduler that was not restored overwrites the restored rate only after its first step
_RATE_TOLERANCE = 0.15  # of the rate
_RATE_CHANGES = 3  # a rate may also move by this many of its latest change, as in a warm-up
_SEEN_LATE = 4  # steps by which an onset may be misdated
_AFTERMATH = 10  # steps in which a lost state does its harm


@dataclass
class ResumeCheck:
    """Remembers what the steps after a resume are compared with. The facts are those of `builtin.FACTS`."""

    resumed_at: int | None = None
    told: bool = False  # an alert was raised for the latest resume
    rate: float = math.nan
    rate_change: float = 0.0  # from the step before
    epoch: float = math.nan
    openings: list[tuple[int, float]] = field(default_factory=list)  # first steps of the run and the epoch; checksums
    period: int = 0  # steps after which the run's first batches came again

    def explains(self, anomaly: Anomaly) -> bool:
        """Return whether a change began with the latest resume, or soon after one that has lost something."""
        if self.resumed_at is None:
            return False
        late = 0
        if self.told:
            late = _AFTERMATH
        elif anomaly.lasts or "weight_norm" in anomaly.signal:
            late = _SEEN_LATE
        return self.resumed_at - _SEEN_LATE <= anomaly.step <= self.resumed_at + late

    def add(self, step: int, facts: Mapping[str, float], ignore: Collection[str]) -> Anomaly | None:
        """Take in a step, and return what did not go on as it should have."""
        new_epoch = facts["epoch"] > self.epoch and facts["mid_epoch"] != 1
        self.epoch = facts["epoch"]
        found = []
        if facts["resumed"] == 1:
            self.resumed_at, self.told = step, False
            if facts["optimizer_lost"] > 0:
                found.append(Evidence(signal="optimizer_state", before=1.0, after=0.0))
        found += self._check_rate(step, facts, new_epoch)
        found += self._check_data(step, facts["checksum"], new_epoch)
        found = [each for each in found if each.signal not in ignore]
        if "resume" in ignore or not found:
            return None
        self.told, lead = True, found[0]
        return Anomaly(step, step, "resume", lead.signal, None, lead.after or 0.0, lead.before, evidence=tuple(found))

    def _check_rate(self, step: int, facts: Mapping[str, float], new_epoch: bool) -> list[Evidence]:
        rate, before, slack = facts["learning_rate"], self.rate, _RATE_CHANGES * self.rate_change
        self.rate_change = abs(rate - before) if math.isfinite(rate - before) else abs(rate)
        self.rate = rate
        if self.resumed_at is None or step - self.resumed_at >= _RATE_STEPS or self.told:
            return []
        # A schedule may take a step of any size between epochs, which the saved optimizer then holds already.
        if step == self.resumed_at:
            expected = [before, facts["saved_rate"]]
        elif new_epoch:
            return []
        else:
            expected = [before]
        known = [each for each in expected if math.isfinite(each)]
        if known and all(abs(rate - each) > _RATE_TOLERANCE * each + slack for each in known):
            return [Evidence(signal="learning_rate", before=known[-1], after=rate)]
        return []

    def _check_data(self, step: int, checksum: float, new_epoch: bool) -> list[Evidence]:
        found = []
        first = next((at for at, opening in reversed(self.openings) if opening == checksum), None)
        if step == self.resumed_at and first is not None and step - first > 1 and not new_epoch:
            if not self.period or (step - first) % self.period:
                found.append(Evidence(signal="data_position", before=float(step - first), after=0.0))
        elif self.openings and checksum == self.openings[0][1] and not self.period:
            self.period = step - self.openings[0][0]
        if math.isfinite(checksum) and (new_epoch or not self.openings):
            self.openings = [*self.openings[:1], (step, checksum)]
        return found
