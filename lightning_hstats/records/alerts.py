"""Per-step signals, and the alerts raised on them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lightning_hstats.figures.style import counted, visible
from lightning_hstats.records.base import Array, Record
from lightning_hstats.records.signals import Signal, in_words

ARMED_AT = 100  # from this judged step on, all rules apply; before it, only gross changes raise an alert


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """One signal that supports an alert's cause, before the onset and after it.

    >>> print(Evidence(signal="loss", before=2.5, after=4), Evidence(signal="norm", layer=1), sep="; ")
    loss: 2.5 → 4; typical norm of block 1: not finite
    """

    signal: str
    layer: int | None = None  # the block, for a signal per block
    before: float | None = None
    after: float | None = None  # None if it is NaN or infinite

    def __str__(self) -> str:
        before = "" if self.before is None else f"{self.before:.4g} → "
        after = "not finite" if self.after is None else f"{self.after:.4g}"
        return f"{in_words(self.signal, self.layer)}: {before}{after}"


@dataclass(frozen=True, kw_only=True)
class Alert:
    """One incident. A field is ``None`` where it does not apply."""

    step: int  # the onset
    kind: str  # "spike", "drop", "drift", "non_finite" or "resume"
    signal: str
    layer: int | None = None  # the first block that moved
    rank: int | None = None
    value: float | None = None
    baseline: float | None = None
    epoch: int | None = None
    batch_idx: int | None = None
    sample: int | None = None  # the index of the sequence in that batch
    position: int | None = None  # the index of the token in that sequence
    token_id: int | None = None
    raised_at: int | None = None  # the step whose signals decided it
    host: str | None = None
    text: tuple[str, str, str] | None = None  # before the token, the token, after it
    learning_rate: float | None = None  # of that block, or else of the blocks
    checkpoint: str | None = None  # the last one from before the onset that still exists
    batch_file: str | None = None
    summary: str = ""  # one plain sentence, without training text
    # The likely cause: "data", "rank", "attention", "learning_rate", "optimizer", "weights", "block", "router",
    # "collapse" or "resume"; or for values that are not finite, an operation of the "forward" or "backward" pass.
    cause: str | None = None  # None where the evidence points to no single cause
    evidence: tuple[Evidence, ...] = ()
    advice: str = ""  # one or two sentences
    call: int | None = None  # which call of that block within a pass, from 0, in a model that loops
    # How it ended: it "passed" by itself, it "lasted", it was a change of "data", or a rewind has "undone" it.
    ended: str | None = None  # None while that is not known, as when the alert is first reported
    ended_after: int | None = None  # steps from the onset; for one that lasted, as far as it was followed
    source: str | None = None  # of the data, if that source's loss rose; see `DataLoss`

    @property
    def key(self) -> tuple[int | None, str]:
        """Identifies the alert within its run."""
        return self.raised_at, self.kind

    def __str__(self) -> str:
        return describe(self)


@dataclass(frozen=True, kw_only=True, eq=False)
class Signals(Record):
    """The signals of consecutive steps, merged over ranks. NaN is "not measured"; +inf is "not finite"."""

    KIND = "signals"
    steps: Array  # [steps]
    per_layer: dict[str, Array]  # "norm", "norm_max", "jump", "jump_max", "first_norm": [steps, layers]
    per_step: dict[str, Array]  # "loss", "grad_norm", "learning_rate", ...: [steps]
    alerts: int = 0  # raised so far in this run
    largest_ids: Array | None = None  # [steps, 3, layers]: the tokens behind "norm_max", "jump_max" and "first_norm"
    declared: tuple[Signal, ...] = ()  # empty in records of 0.1.0
    layers: tuple[tuple[int, int], ...] | None = None  # (block, call) of each column; None where they are the blocks
    # [steps]: 0 where the step was not judged, 1 where only gross changes and non-finite values could raise an alert,
    # and 2 where all rules applied. None in records of 0.1.0, which applied all rules from the `ARMED_AT`-th step.
    judged: Array | None = None
    ignored: tuple[str, ...] = ()  # the kinds and signals that could raise no alert
    depths: Array | None = None  # [steps, layers]: how many blocks ran before each; None where that is its column

    def by_name(self) -> dict[str, Array]:
        """Return every signal as ``[steps, columns]``; one per step has a single column."""
        return self.per_layer | {name: values[:, None] for name, values in self.per_step.items()}

    def part(self, kept: Array) -> "Signals":
        """Return the steps at which ``kept`` is true."""

        def cut(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: cut(each) for name, each in value.items()}
            return value[kept] if isinstance(value, np.ndarray) else value

        return replace(self, **cut(vars(self)) | {"step": int(self.steps[kept].max(initial=0))})

    def scalars(self) -> dict[str, float]:
        values: dict[str, float] = {}
        if self.judged is None or self.judged.any():
            values["hstats_alerts/count"] = self.alerts
        measured = self.by_name()
        for signal in self.declared:
            rows = [row for row in measured[signal.name] if not np.isnan(row).all()] if signal.scalar_tag else []
            if rows:
                worst = np.nanmin if signal.bad == "low" else np.nanmax
                values[signal.scalar_tag] = float(worst(rows[-1]))
        return values


@dataclass(frozen=True, kw_only=True, eq=False)
class Incident(Record):
    """An alert with the signals around its onset. ``step`` is the last step that the alert takes into account."""

    KIND = "incident"
    alert: Alert
    signals: Signals


@dataclass(frozen=True, kw_only=True, eq=False)
class Ending(Record):
    """How an alert ended, as known at ``step``. A later one for the same alert replaces it."""

    KIND = "ending"
    onset: int = 0
    raised_at: int  # with `kind`, it tells which alert is meant
    kind: str
    ended: str
    ended_after: int


def with_ending(alert: Alert, ended: str, ended_after: int) -> Alert:
    """Return an alert with how it ended, and with the advice that follows from that.

    >>> with_ending(Alert(step=9, kind="spike", signal="loss"), "passed", 1).advice
    'The run recovered by itself, so training can continue.'
    """
    alert = replace(alert, ended=ended, ended_after=ended_after)
    if ended == "passed":
        advice = "The run recovered by itself, so training can continue."
        if alert.cause is not None:
            advice += f" If it happens again, {_first_sentence(alert.advice)}"
        return replace(alert, advice=advice)
    if ended == "undone":
        advice = "A rewind has undone it."
        if alert.cause is not None:
            advice += f" To prevent it, {_first_sentence(alert.advice)}"
        return replace(alert, advice=advice)
    if ended == "data":
        advice = "If the data change is intended, continue. Otherwise check the dataloader, the mix and the labels."
        return replace(alert, cause="data", advice=advice)
    if alert.cause is None and alert.kind != "non_finite":
        return replace(
            alert, advice="The run did not recover. Compare the signals around the onset, and resume from before it."
        )
    return alert


def _first_sentence(advice: str) -> str:
    """Advice first says what to look into, and then where to resume."""
    first = advice.partition(". ")[0].rstrip(".")
    return f"{first[:1].lower()}{first[1:]}."


def outcome_of(alert: Alert) -> str:
    """Say in a few words how an alert ended; nothing while that is not known.

    >>> outcome_of(Alert(step=9, kind="spike", signal="loss", ended="passed", ended_after=1))
    'passed after 1 step'
    """
    return ending_in_words(alert.ended, alert.ended_after or 0) if alert.ended else ""


def ending_in_words(ended: str, ended_after: int) -> str:
    steps = counted(ended_after, "step")
    words = {
        "passed": f"passed after {steps}",
        "lasted": f"lasted for at least {steps}",
        "data": "was a change of data",
        "undone": f"was undone by a rewind after {steps}",
    }
    return words.get(ended, "")


def headline(alert: Alert) -> str:
    """What happened and when, in a few words.

    >>> headline(Alert(step=120, kind="spike", signal="norm", layer=2))
    'spike at step 120: typical norm of block 2'
    """
    return visible(f"{kind_in_words(alert)} at step {alert.step}: {in_words(alert.signal, alert.layer)}")


def kind_in_words(alert: Alert) -> str:
    return {"non_finite": "non-finite value", "resume": "incomplete resume"}.get(alert.kind, alert.kind)


def cause_in_words(alert: Alert) -> str | None:
    """Name an alert's likely cause, if it has one."""
    if alert.cause in ("forward", "backward"):
        return f"{alert.cause} pass"
    return alert.cause and alert.cause.replace("_", " ")


def place(alert: Alert) -> dict[str, int | str | None]:
    """Where it happened, from the rank down to the token, under the names that users see."""
    return {
        "source": alert.source,
        "rank": alert.rank,
        "host": alert.host,
        "epoch": alert.epoch,
        "batch": alert.batch_idx,
        "sample": alert.sample,
        "position": alert.position,
        "token id": alert.token_id,
    }


def describe(alert: Alert, *, text: bool = True) -> str:
    """An alert as a few lines of plain text. ``text=False`` leaves out the training text and the token.

    It holds no control character but the line ends. It is not escaped for Markdown or HTML: show it verbatim.
    """
    first = headline(alert)
    if alert.value is not None and alert.kind not in ("non_finite", "resume"):
        if alert.baseline is None:
            first += f" is {alert.value:.4g}"
        else:
            moved = "rose" if alert.value > alert.baseline else "fell"
            first += f" {moved} from {alert.baseline:.4g} to {alert.value:.4g}"
    lines = [first, alert.summary]
    if alert.ended:
        lines.append(f"It {outcome_of(alert)}.")
    if alert.cause:
        lines.append(f"likely cause: {cause_in_words(alert)}")
    elif alert.advice:  # alerts of 0.1.0 have no advice, and their cause was not looked for
        lines.append("likely cause: unknown")
    if alert.evidence:
        lines.append(f"evidence: {'; '.join(map(str, alert.evidence))}")
    if alert.advice:
        lines.append(f"advice: {alert.advice}")
    places = place(alert)
    if not text:
        del places["token id"]
    if alert.learning_rate is not None:
        places["learning rate"] = f"{alert.learning_rate:.3g}"
    lines.append(", ".join(f"{name} {value}" for name, value in places.items() if value is not None))
    if text and alert.text:
        lines.append("text: {}⟦{}⟧{}".format(*alert.text))
    if alert.batch_file:
        lines.append(f"batch saved in {alert.batch_file}")
    if alert.checkpoint:
        lines.append(f"last checkpoint before it: {alert.checkpoint}")
    return "\n".join(visible(line) for line in lines if line)
