"""Rewinds: a run's weights went back to a snapshot, while its step count continued."""

from collections.abc import Iterable
from dataclasses import dataclass

from lightning_hstats.errors import without_credentials
from lightning_hstats.figures.style import visible
from lightning_hstats.records.alerts import Alert, Ending, headline, with_ending
from lightning_hstats.records.base import Record

_MOST_PATHS = 8  # in a message


@dataclass(frozen=True, kw_only=True)
class RewindEvent:
    """One rewind. Step ``step`` begins on the weights that step ``to_step`` began on.

    Attributes:
        step: The first step after the rewind, which is how many steps had run.
        to_step: The snapshot's step. The updates from this step to the one before ``step`` are undone.
        alert: The alert that triggered it.
        lr_factor: What the schedule's learning rate is multiplied by from now on, over all rewinds so far.
        onset: The incident's first unusual step.
        spoiled_checkpoints: The paths of the checkpoints that were saved between the onset and the rewind.
        stop_reason: Why training stopped here instead of continuing; None for an ordinary rewind.
        restored: False if restoring failed. Training then stops, and its weights must not be saved.
        max_lr: The upper limit on the learning rate from now on, if a high learning rate was the cause.

    >>> alert = Alert(step=200, kind="non_finite", signal="loss")
    >>> print(RewindEvent(step=225, to_step=150, alert=alert, lr_factor=1.0, onset=200))
    at step 225, back to step 150, after non-finite value at step 200: loss
    """

    step: int
    to_step: int
    alert: Alert
    lr_factor: float
    onset: int
    spoiled_checkpoints: tuple[str, ...] = ()
    stop_reason: str | None = None
    restored: bool = True
    max_lr: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "spoiled_checkpoints", tuple(map(without_credentials, self.spoiled_checkpoints)))

    @property
    def title(self) -> str:
        """What happened and when, in a few words."""
        title = f"at step {self.step}, back to step {self.to_step}"
        return f"{title}, and stopped" if self.stop_reason else title

    def undoes(self, alert: Alert) -> bool:
        """Whether the weights went back to before an alert."""
        went_back = self.stop_reason is None or (self.restored and self.to_step < self.onset)
        raised_at = alert.step if alert.raised_at is None else alert.raised_at
        return went_back and self.onset <= raised_at < self.step

    def __str__(self) -> str:
        """A few lines of plain text, without any training text."""
        lines = [f"{self.title}, after {headline(self.alert)}"]
        if self.stop_reason:
            lines.append(f"training stops, since {self.stop_reason}")
        if self.lr_factor != 1:
            lines.append(f"the learning rate is {self.lr_factor:.3g} times the schedule's")
        if self.max_lr is not None:
            lines.append(f"the learning rate stays at or below {self.max_lr:.3g}, its last healthy value")
        for path in self.spoiled_checkpoints[:_MOST_PATHS]:
            lines.append(f"saved after the onset, so do not resume from it: {path}")
        return "\n".join(visible(line) for line in lines)


@dataclass(frozen=True, kw_only=True, eq=False)
class Rewound(Record):
    """Stores a `RewindEvent`. ``step`` is the last step that ended before it."""

    KIND = "rewind"
    event: RewindEvent

    def scalars(self) -> dict[str, float]:
        event = self.event
        return {"hstats_rewind/steps_undone": event.step - event.to_step, "hstats_rewind/lr_factor": event.lr_factor}


def as_ended(alert: Alert, endings: Iterable[Ending], events: Iterable[RewindEvent]) -> Alert:
    """Return an alert with how it ended, from a run's endings and what recovery did, both in step order."""
    for event in events:
        if event.undoes(alert):
            return with_ending(alert, "undone", event.step - alert.step)
    own = [each for each in endings if (each.raised_at, each.kind) == alert.key]
    return with_ending(alert, own[-1].ended, own[-1].ended_after) if own else alert
