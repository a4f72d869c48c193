"""Per-step signals, and the alerts raised on them."""

from dataclasses import dataclass

import numpy as np

from lightning_hstats.records.base import Array, Record
from lightning_hstats.records.signals import Signal

ARMED_AT = 100  # from this judged step on, all rules apply; before it, only gross changes raise an alert


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """One signal that supports an alert's cause, before the onset and after it.

    >>> print(Evidence(signal="loss", before=2.5, after=4), Evidence(signal="norm", layer=1), sep="; ")
    loss 2.5 → 4; norm of block 1 not finite
    """

    signal: str
    layer: int | None = None  # the block, for a signal per block
    before: float | None = None
    after: float | None = None  # None if it is NaN or infinite

    def __str__(self) -> str:
        where = "" if self.layer is None else f" of block {self.layer}"
        before = "" if self.before is None else f"{self.before:.4g} → "
        return f"{self.signal}{where} {before}{'not finite' if self.after is None else f'{self.after:.4g}'}"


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
    sample: int | None = None  # the row in that batch
    position: int | None = None  # the column in that row
    token_id: int | None = None
    raised_at: int | None = None  # the step whose signals decided it
    host: str | None = None
    text: tuple[str, str, str] | None = None  # before the token, the token, after it
    learning_rate: float | None = None
    checkpoint: str | None = None  # the last one from before the onset that still exists
    batch_file: str | None = None
    summary: str = ""  # one plain sentence, without training text
    # The likely cause: "data", "rank", "attention", "learning_rate", "optimizer", "weights", "router" or "resume".
    cause: str | None = None  # None where the evidence singles out none
    evidence: tuple[Evidence, ...] = ()
    advice: str = ""  # one or two sentences
    call: int | None = None  # which call of that block within a pass, from 0, in a model that loops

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

    def scalars(self) -> dict[str, float]:
        values: dict[str, float] = (
            {"hstats_alerts/count": self.alerts} if self.judged is None or self.judged.any() else {}
        )
        measured = self.per_layer | {name: each[:, None] for name, each in self.per_step.items()}
        for signal in self.declared:
            if signal.scalar_tag and (rows := [row for row in measured[signal.name] if not np.isnan(row).all()]):
                values[signal.scalar_tag] = float((np.nanmin if signal.bad == "low" else np.nanmax)(rows[-1]))
        return values


@dataclass(frozen=True, kw_only=True, eq=False)
class Incident(Record):
    """An alert with the signals around its onset. ``step`` is when it was raised."""

    KIND = "incident"
    alert: Alert
    signals: Signals


def plain(text: str) -> str:
    r"""Text from outside, on one line and with every control or invisible character spelled out.

    >>> print(plain("a\x1b[31m\n\u202eb é"))
    a\x1b[31m\n\u202eb é
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def headline(alert: Alert) -> str:
    """What happened and when, in a few words.

    >>> headline(Alert(step=120, kind="spike", signal="norm", layer=2))
    'spike at step 120: norm of block 2'
    """
    where = "" if alert.layer is None else f" of block {alert.layer}"
    return plain(f"{alert.kind} at step {alert.step}: {alert.signal}{where}")


def place(alert: Alert) -> dict[str, int | str | None]:
    """Where it happened, from the rank down to the token, under the names that users see."""
    return {
        "rank": alert.rank,
        "host": alert.host,
        "epoch": alert.epoch,
        "batch": alert.batch_idx,
        "row": alert.sample,
        "position": alert.position,
        "token id": alert.token_id,
    }


def describe(alert: Alert, *, text: bool = True) -> str:
    """An alert as a few lines of plain text. ``text=False`` leaves out the training text and the token.

    It holds no control character but the line ends. It is not escaped for Markdown or HTML: show it verbatim.
    """
    first = headline(alert)
    if alert.value is not None and alert.kind not in ("non_finite", "resume"):
        first += f" is {alert.value:.4g}" + ("" if alert.baseline is None else f", against {alert.baseline:.4g} before")
    places = place(alert) | {
        "token id": alert.token_id if text else None,
        "learning rate": None if alert.learning_rate is None else f"{alert.learning_rate:.3g}",
    }
    lines = [
        first,
        alert.summary,
        f"likely cause: {alert.cause}"
        if alert.cause
        else "likely cause: the evidence singles out none" * bool(alert.advice),
        f"evidence: {'; '.join(map(str, alert.evidence))}" if alert.evidence else "",
        f"advice: {alert.advice}" if alert.advice else "",
        ", ".join(f"{name} {value}" for name, value in places.items() if value is not None),
        "text: {}⟦{}⟧{}".format(*alert.text) if text and alert.text else "",
        f"batch saved in {alert.batch_file}" if alert.batch_file else "",
        f"last checkpoint before it: {alert.checkpoint}" if alert.checkpoint else "no checkpoint from before it exists",
    ]
    return "\n".join(plain(line) for line in lines if line)
