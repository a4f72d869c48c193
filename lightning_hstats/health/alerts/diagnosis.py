"""Names the likely cause of a finding from the signals around it. A wrong cause is worse than none."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lightning_hstats.health.alerts.builtin import LARGEST, STATES
from lightning_hstats.health.alerts.incidents import Finding
from lightning_hstats.records.alerts import Evidence, Signals
from lightning_hstats.records.base import Array

HISTORY = 300  # steps before the onset that are looked at
_LEVEL_STEPS = 25  # before the onset, which give a signal's usual value
_LARGE_LOGIT, _HUGE_LOGIT = 100, 1000  # where QK-clip acts, and where training is known to degrade
_LARGE_UPDATE, _HUGE_UPDATE = 0.02, 0.04  # of a block's weights, in one step


class Diagnosis(NamedTuple):
    """A cause, or None, and what supports it. Its layers are columns of `Signals.per_layer`."""

    cause: str | None
    evidence: tuple[Evidence, ...]


class _Case:
    """A finding with the signals around it."""

    def __init__(self, finding: Finding, signals: Signals, alone: bool) -> None:
        self.finding, self.steps, self.alone = finding, signals.steps, alone
        self.onset, self.end = finding.step, finding.raised_at
        self.sudden = finding.kind != "drift"
        self._series = signals.per_layer | {name: values[:, None] for name, values in signals.per_step.items()}
        self._per_layer = signals.per_layer.keys()
        earlier, _ = self.values(finding.signal, -np.inf, self.onset - 1)
        self.since = int(earlier[-1]) + 1 if len(earlier) else self.onset  # a periodic signal shows a change late

    def values(self, name: str, first: float, last: float) -> tuple[Array, Array]:
        """Return the steps from ``first`` to ``last`` on which a signal is finite somewhere, and its values on them."""
        values = self._series.get(name, np.zeros((len(self.steps), 0))).astype(float)
        kept = (self.steps >= first) & (self.steps <= last) & np.isfinite(values).any(1)
        return self.steps[kept], np.where(np.isfinite(values), values, np.nan)[kept]

    def usual(self, name: str, step: int) -> Array | None:
        """Return a signal's median in each layer shortly before ``step``."""
        _, values = self.values(name, step - _LEVEL_STEPS, step - 1)
        return np.ma.median(np.ma.masked_invalid(values), axis=0).filled(np.nan) if len(values) > 2 else None

    def factor(self, name: str, step: int) -> Array:
        """Return a signal's value on ``step`` over its usual one, in the layers where both are known."""
        usual, (_, values) = self.usual(name, step), self.values(name, step, step)
        return np.full(1, np.nan) if usual is None or not len(values) else values[0] / usual

    def evidence(self, name: str, before: Array, after: Array, by: Array | None = None) -> Evidence:
        """Return the change of a signal in the layer where ``by`` is highest; by default, where it ends highest."""
        layer = int(np.nan_to_num(after if by is None else by, nan=-np.inf).argmax())
        before_, after_ = (float(each[layer]) if np.isfinite(each[layer]) else None for each in (before, after))
        return Evidence(signal=name, layer=layer if name in self._per_layer else None, before=before_, after=after_)

    def at(self, name: str, step: int) -> list[Evidence]:
        """Return the change of a signal on one step, if it is known."""
        usual, (_, values) = self.usual(name, step), self.values(name, step, step)
        return [] if usual is None or not len(values) else [self.evidence(name, usual, values[0], values[0] / usual)]

    def growth(self, name: str, *, low: bool = False) -> list[Evidence]:
        """Return the change of a periodic signal from its best value to its latest."""
        _, values = self.values(name, -np.inf, np.inf)
        if not len(values):
            return []
        return [
            self.evidence(name, (np.fmax if low else np.fmin).reduce(values), values[-1], -values[-1] if low else None)
        ]


def diagnose(finding: Finding, signals: Signals, *, alone: bool = False) -> Diagnosis:
    """Return the first cause whose rule holds. ``alone`` says that one rank moved and the others did not."""
    case = _Case(finding, signals, alone)
    value = finding.value if np.isfinite(finding.value) else None
    own = Evidence(signal=finding.signal, layer=finding.layer, before=finding.baseline, after=value)
    with np.errstate(all="ignore"):
        for cause, rule in _RULES:
            if (evidence := rule(case)) is not None:
                return Diagnosis(cause, (*evidence, *[own][: all(e.signal != own.signal for e in evidence)]))
        return Diagnosis(None, (own, *(each for each in case.at("loss", case.end) if own.signal != "loss")))


def _resume(case: _Case) -> list[Evidence] | None:
    return list(case.finding.evidence) if case.finding.kind == "resume" or case.finding.after_resume else None


def _one_rank(case: _Case) -> list[Evidence] | None:
    """One odd batch also falls on one rank, but it passes, and it moves the first block too."""
    return [] if case.alone and (case.finding.lasts or case.finding.layer) and _odd_tokens(case) is None else None


def _rate_jump(case: _Case) -> list[Evidence] | None:
    steps, rates = case.values("learning_rate", case.since - 12, case.end)
    if len(steps) < 2:
        return None
    # A warm-up doubles the rate on its second step.
    factors = np.where((steps[1:] > case.steps[0] + 2) & (rates[:-1, 0] > 0), rates[1:, 0] / rates[:-1, 0], 0)
    if factors[at := int(factors.argmax())] < 2:
        return None
    return [case.evidence("learning_rate", rates[at], rates[at + 1]), *case.at("update_ratio", steps[at + 1])]


def _collapsed_router(case: _Case) -> list[Evidence] | None:
    idle = case.growth("idle_experts")
    collapsed = idle and (idle[0].after or 0) >= max(0.5, (idle[0].before or 0) + 0.25)
    return (
        [*case.growth("max_load"), *idle] if collapsed or case.finding.signal in ("max_load", "idle_experts") else None
    )


def _changed_weights(case: _Case) -> list[Evidence] | None:
    """A norm of weights has changed by more than all the updates since its last value add up to."""
    if case.finding.signal in ("max_logit", "min_entropy"):  # it is the attention, unless the states have jumped too
        _, norms = case.values("norm", case.since - 1, case.end)
        if not (norms[1:] > 3 * norms[:-1]).any():
            return None
    for name in ("weight_norm", "outer_weight_norm") if case.sudden or case.finding.past_limit else ():
        steps, norms = case.values(name, case.since - 12, case.end + 5)
        changes = np.abs(norms[1:] / norms[:-1] - 1)
        for index in np.flatnonzero(steps[1:] >= case.since - 5):
            _, updates = case.values("update_ratio", steps[index] + 1, steps[index + 1])
            explained = np.nanmax(updates, axis=1).sum() if len(updates) else 0.0
            if (changes[index] > max(0.03, 2 * explained)).any():
                return [case.evidence(name, norms[index], norms[index + 1], changes[index])]
    return None


def _odd_tokens(case: _Case) -> list[Evidence] | None:
    """The batch holds far more or far fewer different tokens than those before it."""
    _, earlier = case.values("distinct_tokens", case.onset - 100, case.onset - 1)
    if case.sudden and len(earlier) >= 8:
        usual = np.median(earlier, axis=0)
        for value in case.values("distinct_tokens", case.onset, min(case.end, case.onset + 4))[1]:
            if np.abs(value - usual)[0] > max(6 * 1.48 * np.median(np.abs(earlier - usual)), 0.1 * usual[0]):
                return [case.evidence("distinct_tokens", usual, value), *case.at("loss", case.end)]
    return None


def _large_update(case: _Case) -> list[Evidence] | None:
    """An update is far larger than usual, though its rate, its batch and its gradient were not."""
    for step in range(max(case.onset, case.end - 25) - 4, case.end + 1) if case.sudden else ():
        if (case.factor("grad_norm", step) > 3).any() or (case.factor("loss", step) > 1.25).any():
            break
        factors = case.factor("update_ratio", step) / np.fmax(case.factor("learning_rate", step), 1)
        if (factors > 2.5).sum() > np.isfinite(factors).sum() / 2:
            return [*case.at("update_ratio", step), *case.at("grad_norm", step)]
    return None


def _one_batch(case: _Case) -> list[Evidence] | None:
    """The next step ran on nearly the same weights and was as usual, and no later block stands out."""
    finding = case.finding
    if finding.lasts is not False or finding.signal not in ("loss", "grad_norm", *(s.name for s in STATES)):
        return None
    if finding.signal in (signal.name for signal in LARGEST) and not len(
        case.values("weight_norm", case.end, np.inf)[0]
    ):
        return None  # a damaged embedding also shows only in the batches that hold its token
    if finding.layer and not abs(np.log(case.factor(finding.signal, case.end)[0])) > 0.1:
        return None
    return case.at("loss", case.end)


def _large_logits(case: _Case) -> list[Evidence] | None:
    logits = case.growth("max_logit")
    if not logits:
        return None
    before, after = logits[0].before or 0, logits[0].after or 0
    grown = after >= max(_LARGE_LOGIT, 3 * before) or after >= max(_HUGE_LOGIT, 1.5 * before)
    own = case.finding.signal in ("max_logit", "min_entropy")
    return [*logits, *case.growth("min_entropy", low=True)] if grown or own else None


def _one_block(case: _Case) -> list[Evidence] | None:
    """A block's output changes at once and for good, while its input and the updates before were as usual."""
    finding = case.finding
    if not case.sudden or not finding.lasts or finding.layer is None or finding.signal not in ("norm", "jump"):
        return None
    last, now = (np.abs(np.log(case.factor("norm", step))) for step in (case.onset - 1, case.onset))
    if len(now) <= finding.layer or len(last) <= finding.layer or not last[finding.layer] < 0.3:
        return None
    if finding.kind == "non_finite":  # an overflow strikes a few large tokens, and a NaN among the weights all of them
        return [] if not np.isfinite(case.factor("first_norm", case.onset)[finding.layer :][:1]).any() else None
    earlier = np.nan_to_num(now[: finding.layer]).max(initial=0)
    return [] if now[finding.layer] > max(0.3, 4 * last[finding.layer], 4 * earlier) and finding.layer else None


def _high_rate(case: _Case) -> list[Evidence] | None:
    """A change has built up under updates that are huge, or large under a rate that has been climbing."""
    _, rates = case.values("learning_rate", -np.inf, case.end)
    _, updates = case.values("update_ratio", -np.inf, case.end)
    if not len(rates) or not len(updates) or (case.sudden and case.finding.size > 3 and len(rates) > 10):
        return None
    climbing = rates[-1, 0] >= max(1.5 * rates[-100:].min(), 0.9 * rates.max())
    if np.median(np.nanmax(updates[-8:], axis=1)) < (_LARGE_UPDATE if climbing else _HUGE_UPDATE):
        return None
    evidence = [
        case.evidence(name, values[-100:][0], values[-1])
        for name, values in (("learning_rate", rates), ("update_ratio", updates))
    ]
    # Where they were high from the start, their level is the evidence and not their change.
    return [each if (each.after or 0) > (each.before or 0) else replace(each, before=None) for each in evidence]


# What happened on one step is surer evidence than what has built up.
_RULES: tuple[tuple[str, Callable[[_Case], list[Evidence] | None]], ...] = (
    ("resume", _resume),
    ("rank", _one_rank),
    ("learning_rate", _rate_jump),
    ("router", _collapsed_router),
    ("optimizer", _large_update),
    ("weights", _changed_weights),
    ("data", _odd_tokens),
    ("data", _one_batch),
    ("attention", _large_logits),
    ("weights", _one_block),
    ("learning_rate", _high_rate),
)
