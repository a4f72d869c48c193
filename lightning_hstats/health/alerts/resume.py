"""Checks that a resumed run goes on where it left off: its optimizer's state, its learning rate and its data."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_hstats.health.alerts.incidents import Finding
from lightning_hstats.records.alerts import Evidence

RESUME_SIGNALS = ("optimizer_state", "data_position")  # what its findings name, beside "learning_rate"
_RATE_STEPS = 3  # a scheduler that was not restored overwrites the restored rate only after its first step
_RATE_TOLERANCE = 0.15
_SEEN_LATE, _AFTERMATH = 4, 10  # steps by which an onset may be misdated; in which a lost state does its harm


def optimizer_facts(optimizers: Iterable[Optimizer]) -> dict[str, Any]:
    """Return how many optimizers hold state from earlier steps, and the last one's rate. It may wait for the device."""
    with_state, rates = 0, []
    for optimizer in optimizers:
        # Some optimizers fill their state at once, and then their step count tells.
        counts = (entry.get("step", 1) for entry in optimizer.state.values() if isinstance(entry, Mapping) and entry)
        with_state += any(not isinstance(count, Tensor | int) or float(count) > 0 for count in counts)
        rates = [float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
    return {"with_state": with_state, "rate": max(rates, default=math.nan)}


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

    def explains(self, finding: Finding) -> bool:
        """Return whether a change began with the latest resume, or soon after one that has lost something."""
        if self.resumed_at is None:
            return False
        late = _AFTERMATH if self.told else _SEEN_LATE if finding.lasts or "weight_norm" in finding.signal else 0
        return self.resumed_at - _SEEN_LATE <= finding.step <= self.resumed_at + late

    def add(self, step: int, facts: Mapping[str, float], ignore: Collection[str]) -> Finding | None:
        """Take in a step, and return what did not go on as it should have."""
        rate, epoch, checksum = facts["learning_rate"], facts["epoch"], facts["checksum"]
        new_epoch, resumed = epoch > self.epoch and facts["mid_epoch"] != 1, facts["resumed"] == 1
        found = []
        if resumed:
            self.resumed_at, self.told = step, False
            if facts["optimizer_lost"] > 0:
                found.append(Evidence(signal="optimizer_state", before=1.0, after=0.0))
        if self.resumed_at is not None and step - self.resumed_at < _RATE_STEPS and not self.told:
            # A schedule may take a step of any size between epochs, which the saved optimizer then holds already.
            expected = [self.rate, facts["saved_rate"]] if resumed else [] if new_epoch else [self.rate]
            known = [each for each in expected if math.isfinite(each)]
            if known and all(abs(rate - each) > _RATE_TOLERANCE * each + 3 * self.rate_change for each in known):
                found.append(Evidence(signal="learning_rate", before=known[-1], after=rate))
        first = next((at for at, opening in self.openings[::-1] if opening == checksum), None)
        if resumed and first is not None and step - first > 1 and not new_epoch:
            if not self.period or (step - first) % self.period:
                found.append(Evidence(signal="data_position", before=float(step - first), after=0.0))
        elif self.openings and checksum == self.openings[0][1] and not self.period:
            self.period = step - self.openings[0][0]
        if math.isfinite(checksum) and (new_epoch or not self.openings):
            self.openings = [*self.openings[:1], (step, checksum)]
        self.rate_change = abs(rate - self.rate) if math.isfinite(rate - self.rate) else abs(rate)
        self.rate, self.epoch = rate, epoch
        if "resume" in ignore or not (found := [each for each in found if each.signal not in ignore]):
            return None
        self.told, lead = True, found[0]
        return Finding(step, step, "resume", lead.signal, None, lead.after or 0.0, lead.before, evidence=tuple(found))
