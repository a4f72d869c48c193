"""Rewinds: a run's weights went back to a snapshot, while its steps went on."""

from collections.abc import Sequence
from dataclasses import dataclass

from lightning_hstats.records.alerts import Alert, headline, plain
from lightning_hstats.records.base import Record


@dataclass(frozen=True, kw_only=True)
class RewindEvent:
    """One rewind. Step ``step`` begins on the weights that step ``to_step`` began on.

    Attributes:
        step: The first step after the rewind, which is how many steps had run.
        to_step: The snapshot's step. The updates from this step to the one before ``step`` are undone.
        alert: The alert that called for it.
        lr_factor: What the schedule's learning rate is multiplied by from now on, over all rewinds so far.
        onset: The incident's first unusual step.
        spoiled_checkpoints: The paths of the checkpoints that were saved between the onset and the rewind.
        stop_reason: Why training stopped here instead of going on; None for an ordinary rewind.
        restored: False if restoring failed. Training then stops, and its weights must not be saved.

    >>> alert = Alert(step=200, kind="non_finite", signal="loss")
    >>> print(RewindEvent(step=225, to_step=150, alert=alert, lr_factor=1.0, onset=200))
    at step 225, back to step 150, after non_finite at step 200: loss
    """

    step: int
    to_step: int
    alert: Alert
    lr_factor: float
    onset: int
    spoiled_checkpoints: tuple[str, ...] = ()
    stop_reason: str | None = None
    restored: bool = True

    @property
    def title(self) -> str:
        """What happened and when, in a few words."""
        return f"at step {self.step}, back to step {self.to_step}{', and stopped' * bool(self.stop_reason)}"

    def __str__(self) -> str:
        """A few lines of plain text, without any training text."""
        lines = [
            f"{self.title}, after {headline(self.alert)}",
            f"training stops, since {self.stop_reason}" if self.stop_reason else "",
            f"the learning rate is {self.lr_factor:.3g} times the schedule's" if self.lr_factor != 1 else "",
            *(f"saved since the onset, so do not resume from it: {path}" for path in self.spoiled_checkpoints[:8]),
        ]
        return "\n".join(plain(line) for line in lines if line)


@dataclass(frozen=True, kw_only=True, eq=False)
class Rewound(Record):
    """Stores a `RewindEvent`. ``step`` is the last step that ended before it."""

    KIND = "rewind"
    event: RewindEvent

    def scalars(self) -> dict[str, float]:
        event = self.event
        return {"hstats_rewind/steps_undone": event.step - event.to_step, "hstats_rewind/lr_factor": event.lr_factor}


def outcome(events: Sequence[RewindEvent]) -> str:
    """Say in a few words what recovery did; nothing if it never acted.

    >>> outcome([RewindEvent(step=225, to_step=150, alert=Alert(step=200, kind="spike", signal="loss"), lr_factor=1,
    ...                      onset=200)])
    'rewound at step 225 to step 150'
    """
    done, said = [event for event in events if event.stop_reason is None], []
    if done:
        times = f"{len(done):,} times, last " * (len(done) > 1)
        rate = f", with the rate × {done[-1].lr_factor:.3g}" * (done[-1].lr_factor != 1)
        said.append(f"rewound {times}at step {done[-1].step:,} to step {done[-1].to_step:,}{rate}")
    if events and (last := events[-1]).stop_reason:
        restored = f"restored step {last.to_step:,} and " * last.restored
        said.append(f"recovery {restored}stopped the run, since {last.stop_reason}")
    return plain("; ".join(said))
