"""draft"""

from dataclasses import dataclass

KINDS = ("spike", "drop", "drift", "non_finite")


@dataclass(frozen=True)
class Finding:
    step: int
    raised_at: int
    kind: str
    signal: str
    layer: int | None
    value: float
    baseline: float | None
    margin: float
    lasts: bool | None = None


@dataclass(frozen=True)
class Lasting:
    step: int


class Judge:
    def __init__(self, sensitivity=1.0, ignore=(), always=()):
        pass

    def judge(self, signals):
        return []

    def state_dict(self):
        return {}

    def load_state_dict(self, s):
        pass
