"""From signals to incidents. It gives the same on every rank, however the steps are cut into windows."""

import math
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from lightning_hstats.alerts import features
from lightning_hstats.alerts.drift import Trend
from lightning_hstats.alerts.loud_tokens import LoudTokens
from lightning_hstats.alerts.sudden import ARMED_AFTER, LASTING, Baseline
from lightning_hstats.records.alerts import ARMED_AT, Signals
from lightning_hstats.records.base import Array

KINDS = ("spike", "drop", "drift", "non_finite")
PERSISTS_AFTER = 8  # unusual steps in one incident
_OVER_AFTER = (10, 100)  # usual steps in a row that end a passing and a persistent incident
_MOST_OVERFLOWS = 32  # in a row; a loss scaler halves its scale on each
_STIRRING, _LONGEST_RUN_UP = 0.4, 4  # of its limit; steps
_MOVED = 0.6  # of its limit: enough for an earlier block to count as the first that moved


@dataclass(frozen=True)
class Finding:
    """The start of an incident."""

    step: int
    raised_at: int
    kind: str
    signal: str
    layer: int | None
    value: float
    baseline: float | None
    lasts: bool | None = None  # whether the next step is unusual too, if it is known yet


class Persists:
    """The latest incident has not passed by itself."""


@dataclass
class _Course:
    """What is remembered beside the baselines."""

    age: int = 0
    tokens: float = 0.0  # in a usual step
    rate: float = -1.0  # the latest learning rate, while it has risen on every step; then infinity
    overflows: int = 0
    kinds: tuple[str, ...] = ()  # raised in the open incident
    unusual: int = 0  # its steps that were
    drifting: bool = False
    calm: int = 0  # steps since the last of them


class Judge:
    """An incident raises one alert. Only non-finite values and the kinds in ``always`` raise another during it."""

    def __init__(self, sensitivity: float = 1.0, ignore: Collection[str] = (), always: Collection[str] = ()) -> None:
        self.sensitivity, self._ignore, self._always = sensitivity, ignore, {"non_finite", *always}
        self._course, self._loud = _Course(), LoudTokens()
        self._resize(0)

    def judge(self, signals: Signals) -> list[Finding | Persists]:
        """Take in the steps that follow those already judged."""
        if (layers := signals.per_layer["norm"].shape[1]) > self._layers:
            self._resize(layers, self._arrays())
        facts = (signals.per_step[name].tolist() for name in ("tokens", "learning_rate", "loss_scaled", "same_layers"))
        found: list[Finding | Persists] = []
        table = features.rows(signals, self._layers)
        for index, (step, tokens, rate, scaled, same) in enumerate(zip(signals.steps.tolist(), *facts, strict=True)):
            if not math.isnan(same):  # from there on, a layer is no longer the block that it was
                self._resize(self._layers, self._arrays(), keep=features.first_of(int(same)))
            ids = None if signals.largest_ids is None else signals.largest_ids[index]
            finding = self._examine(step, table[index], ids, tokens, rate, bool(scaled))
            if found and isinstance(last := found[-1], Finding) and last.raised_at == step - 1:
                found[-1] = replace(last, lasts=last.lasts or finding is not None)
            found.extend(self._follow(finding))
        return found

    def state_dict(self) -> dict[str, Any]:
        arrays = {name: array.tolist() for name, array in self._arrays().items()}
        return {
            "layers": self._layers,
            "arrays": arrays,
            "course": asdict(self._course),
            "loud": dict(self._loud.heights),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._resize(state["layers"], {name: np.array(values) for name, values in state["arrays"].items()})
        self._course, self._loud.heights = _Course(**state["course"]), dict(state["loud"])

    def _arrays(self) -> dict[str, Array]:
        return {name: getattr(part, name) for part in (self._baseline, self._trend) for name in part.ARRAYS}

    def _resize(self, layers: int, arrays: dict[str, Array] | None = None, keep: int | None = None) -> None:
        """Start afresh, but for the first ``keep`` features of ``arrays``, or all of them."""
        self._layers, self._baseline, self._trend = layers, Baseline(layers), Trend(layers)
        for name, fresh in self._arrays().items() if arrays else ():
            old = (arrays or {})[name][..., :keep]
            fresh[..., : old.shape[-1]] = old
        ignored = [*self._ignore, *["gain"] * ("norm" in self._ignore)]
        self._heeded = features.by_signal(dict.fromkeys(ignored, 0.0), layers) > 0

    def _examine(
        self, step: int, row: Array, ids: Array | None, tokens: float, rate: float, scaled: bool
    ) -> Finding | None:
        """What is unusual about one step, which the baselines then take in."""
        course, baseline, trend = self._course, self._baseline, self._trend
        course.age += 1
        course.rate = rate if rate > course.rate else math.inf
        broken = row == np.inf
        row[broken] = np.nan
        course.overflows = course.overflows + 1 if broken[1] else 0
        broken[1] &= not scaled or course.overflows > _MOST_OVERFLOWS
        if (broken := broken & self._heeded).any():
            return Finding(step, step, "non_finite", *features.named(_earliest(broken)), math.inf, None)

        limits = baseline.limits()
        course.tokens += (tokens - course.tokens) / min(course.age, 64)
        noisier = math.sqrt(max(1.0, course.tokens / max(tokens, 1.0)))  # as an epoch's short last batch is
        change = row - baseline.level
        scores = np.array([change, -change]) / limits * (self._heeded * (self.sensitivity / noisier))
        if ids is not None and course.age > 1:
            # Where the whole batch is loud, the token is not to blame.
            as_usual = not (features.by_layer(scores[0])[:, 0] > 1).any()
            self._loud.excuse(row, np.where(baseline.count > 0, baseline.level, np.inf), ids, learn=as_usual)
        scores = np.where(np.isnan(row) | (course.age < ARMED_AT), 0.0, scores)
        finding = self._sudden(step, row, scores) if scores.max() > 1 else self._lasting(step, row)
        baseline.stirring = (baseline.stirring + 1) * (scores.max(0) > _STIRRING)
        shifted = course.unusual >= PERSISTS_AFTER and not course.drifting
        baseline.note(row, limits)
        if finding is None or course.unusual >= PERSISTS_AFTER:
            baseline.follow(row, limits[0], at_once=shifted)
            trend.add(step, row, course.age, warming_up=course.rate < math.inf)
        if course.age < ARMED_AT or shifted:
            trend.forget(step)
        if finding is None:
            return self._drift(step, 1.0)
        # A small jolt in the course of a drift belongs to it.
        return (scores.max() < 2 and self._drift(step, 0.5)) or finding

    def _sudden(self, step: int, row: Array, scores: Array) -> Finding:
        best = scores.max(0)
        column = _earliest(best > 1)
        if column >= features.first_of(0):
            earlier = _earliest(best > _MOVED)
            column = earlier if features.named(earlier)[1] != features.named(column)[1] else column
        # What only just passes its limit may have been on its way for a few steps.
        onset = step - (min(int(self._baseline.stirring[column]), _LONGEST_RUN_UP) if best.max() < 3 else 0)
        return _finding(onset, step, column, row, self._baseline.level)

    def _lasting(self, step: int, row: Array) -> Finding | None:
        level, scores = self._baseline.lasting(row)
        over = (scores.max(0) * self.sensitivity > 1) & self._heeded
        if self._course.age < ARMED_AT or not over.any():
            return None
        return replace(_finding(step - LASTING + 1, step, _earliest(over), row, level), lasts=True)

    def _drift(self, step: int, share: float) -> Finding | None:
        trend, baseline = self._trend, self._baseline
        over = trend.excess * self.sensitivity > share * trend.limits(baseline.variance)
        over &= self._heeded & (baseline.count >= ARMED_AFTER)
        if not over.any() or "drift" in self._ignore:
            return None
        column = _earliest(over[0] | over[1])
        side, (signal, layer) = int(over[:, column].argmax()), features.named(column)
        value, start = (features.unscaled(signal, each[column]) for each in (trend.smooth, trend.start[side]))
        onset = int(trend.since[side, column]) + 1
        trend.forget(step)
        return Finding(onset, step, "drift", signal, layer, value, start)

    def _follow(self, finding: Finding | None) -> Iterator[Finding | Persists]:
        """Open, continue or close the incident."""
        course = self._course
        if finding is None:
            course.calm += 1
            if course.calm >= _OVER_AFTER[course.unusual >= PERSISTS_AFTER]:
                course.kinds, course.unusual, course.drifting = (), 0, False
            return
        before = course.unusual
        course.drifting |= finding.kind == "drift"
        course.calm, course.unusual = 0, before + (PERSISTS_AFTER if finding.kind == "drift" or finding.lasts else 1)
        new = not course.kinds or (finding.kind in self._always and finding.kind not in course.kinds)
        if raised := new and finding.kind not in self._ignore:
            course.kinds = (*course.kinds, finding.kind)
            yield finding
        if course.kinds and course.unusual >= PERSISTS_AFTER and (raised or before < PERSISTS_AFTER):
            yield Persists()


def _finding(onset: int, step: int, column: int, row: Array, levels: Array) -> Finding:
    (signal, layer), value, change = features.named(column), row[column], row[column] - levels[column]
    if signal == "gain" and layer is not None:  # told as the norm, against what the block before it led to expect
        signal, value = "norm", row[features.first_of(layer)]
    value, level = features.unscaled(signal, value), features.unscaled(signal, value - change)
    return Finding(onset, step, "spike" if change > 0 else "drop", signal, layer, value, level)


def _earliest(marked: Array) -> int:
    """The first marked feature of the first block that has one; the loss and the gradients come after all blocks."""
    start = features.first_of(0)
    return start + int(marked[start:].argmax()) if marked[start:].any() else int(marked.argmax())
