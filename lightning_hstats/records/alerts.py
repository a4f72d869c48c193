"""Per-step signals, and the alerts raised on them."""

from dataclasses import dataclass

from lightning_hstats.records.base import Array, Record


@dataclass(frozen=True, kw_only=True)
class Alert:
    """One incident. A field is ``None`` where it does not apply."""

    step: int  # the onset
    kind: str  # "spike", "drop", "drift" or "non_finite"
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


@dataclass(frozen=True, kw_only=True, eq=False)
class Signals(Record):
    """The signals of consecutive steps, merged over ranks. NaN is "not measured"; +inf is "not finite"."""

    KIND = "signals"
    steps: Array  # [steps]
    per_layer: dict[str, Array]  # "norm", "norm_max", "jump", "jump_max", "first_norm": [steps, layers]
    per_step: dict[str, Array]  # "loss", "grad_norm", "learning_rate", ...: [steps]
    alerts: int = 0  # raised so far in this run

    def scalars(self) -> dict[str, float]:
        return {"hstats_alerts/count": self.alerts}


@dataclass(frozen=True, kw_only=True, eq=False)
class Incident(Record):
    """An alert with the signals around its onset. ``step`` is when it was raised."""

    KIND = "incident"
    alert: Alert
    signals: Signals
