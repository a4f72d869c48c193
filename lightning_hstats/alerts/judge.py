"""From signals to incidents. It gives the same on every rank, however the steps are cut into windows."""

import math
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from lightning_hstats.alerts.builtin import BUILT_IN
from lightning_hstats.alerts.columns import Columns
from lightning_hstats.alerts.drift import Trend
from lightning_hstats.alerts.loud_tokens import LoudTokens
from lightning_hstats.alerts.sudden import ARMED_AFTER, LASTING, Baseline
from lightning_hstats.records.alerts import ARMED_AT, Signals
from lightning_hstats.records.base import Array
from lightning_hstats.records.signals import Signal

KINDS = ("spike", "drop", "drift", "non_finite")
PERSISTS_AFTER = 8  # unusual steps in one incident
_OVER_AFTER = (10, 100)  # usual steps in a row that end a passing and a persistent incident
_MOST_OVERFLOWS = 32  # in a row; a loss scaler halves its scale on each
_NEAR, _LONGEST_RUN_UP = 0.4, 4  # of its limit; steps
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
        self._resize(Columns(BUILT_IN, 0), {})

    def judge(self, signals: Signals) -> list[Finding | Persists]:
        """Take in the steps that follow those already judged."""
        declared = signals.declared or BUILT_IN
        layers = max([self._columns.layers, *(values.shape[1] for values in signals.per_layer.values())])
        if (declared, layers) != (self._columns.declared, self._columns.layers):
            self._resize(Columns(declared, layers), self._by_name())
        facts = (signals.per_step[name].tolist() for name in ("tokens", "learning_rate", "loss_scaled"))
        found: list[Finding | Persists] = []
        table, _ = self._columns.table(signals)
        for index, (step, tokens, rate, scaled) in enumerate(zip(signals.steps.tolist(), *facts, strict=True)):
            ids = None if signals.largest_ids is None else signals.largest_ids[index]
            finding = self._examine(step, table[index], ids, tokens, rate, bool(scaled))
            if found and isinstance(last := found[-1], Finding) and last.raised_at == step - 1:
                found[-1] = replace(last, lasts=last.lasts or finding is not None)
            found.extend(self._follow(finding))
        return found

    def state_dict(self) -> dict[str, Any]:
        return {
            "layers": self._columns.layers,
            "declared": [asdict(signal) for signal in self._columns.declared],
            "signals": self._by_name(),
            "course": asdict(self._course),
            "loud": dict(self._loud.heights),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._resize(Columns([Signal(**each) for each in state["declared"]], state["layers"]), state["signals"])
        self._course, self._loud.heights = _Course(**state["course"]), dict(state["loud"])

    def _arrays(self) -> dict[str, Array]:
        return {name: getattr(part, name) for part in (self._baseline, self._trend) for name in part.ARRAYS}

    def _by_name(self) -> dict[str, dict[str, Any]]:
        return {n: {k: a[..., at].tolist() for k, a in self._arrays().items()} for n, at in self._columns.of.items()}

    def _resize(self, columns: Columns, by_name: dict[str, dict[str, Any]]) -> None:
        """Start afresh, but for the signals in ``by_name``."""
        self._columns, self._baseline, self._trend = columns, Baseline(columns), Trend(columns)
        for name in by_name.keys() & columns.of.keys():
            for key, fresh in self._arrays().items():
                old = np.array(by_name[name][key])
                fresh[..., columns.of[name]][..., : old.shape[-1]] = old
        self._heeded = columns.each(lambda s: ("norm" if s.name == "gain" else s.name) not in self._ignore)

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
            return Finding(step, step, "non_finite", *self._named(self._earliest(broken)), math.inf, None)

        limits = baseline.limits()
        course.tokens += (tokens - course.tokens) / min(course.age, 64)
        noisier = math.sqrt(max(1.0, course.tokens / max(tokens, 1.0)))  # as an epoch's short last batch is
        change = row - baseline.level
        scores = np.array([change, -change]) / limits * (self._heeded * (self.sensitivity / noisier))
        if ids is not None and course.age > 1:
            # Where the whole batch is loud, the token is not to blame.
            as_usual = not (scores[0, self._columns.of["norm"]] > 1).any()
            level = np.where(baseline.count > 0, baseline.level, np.inf)
            self._loud.excuse(self._columns, row, level, ids, learn=as_usual)
        scores = np.where(np.isnan(row) | (course.age < ARMED_AT), 0.0, scores)
        finding = self._sudden(step, row, scores) if scores.max() > 1 else self._lasting(step, row)
        baseline.near_limit = (baseline.near_limit + 1) * (scores.max(0) > _NEAR)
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
        column = self._earliest(best > 1)
        if self._columns.layer[column] >= 0:
            earlier = self._earliest(best > _MOVED)
            column = earlier if self._named(earlier)[1] != self._named(column)[1] else column
        # What only just passes its limit may have been on its way for a few steps.
        onset = step - (min(int(self._baseline.near_limit[column]), _LONGEST_RUN_UP) if best.max() < 3 else 0)
        return self._finding(onset, step, column, row, self._baseline.level)

    def _lasting(self, step: int, row: Array) -> Finding | None:
        level, scores = self._baseline.lasting(row)
        over = (scores.max(0) * self.sensitivity > 1) & self._heeded
        if self._course.age < ARMED_AT or not over.any():
            return None
        return replace(self._finding(step - LASTING + 1, step, self._earliest(over), row, level), lasts=True)

    def _drift(self, step: int, share: float) -> Finding | None:
        trend, baseline = self._trend, self._baseline
        over = trend.excess * self.sensitivity > share * trend.limits(baseline.variance)
        over &= self._heeded & (baseline.count >= ARMED_AFTER)
        if not over.any() or "drift" in self._ignore:
            return None
        column = self._earliest(over[0] | over[1])
        side, (signal, layer) = int(over[:, column].argmax()), self._named(column)
        value, start = (
            self._columns.signals[column].unscaled(each[column]) for each in (trend.smooth, trend.start[side])
        )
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

    def _finding(self, onset: int, step: int, column: int, row: Array, levels: Array) -> Finding:
        (name, layer), value, change = self._named(column), row[column], row[column] - levels[column]
        if name == "gain" and layer is not None:  # told as the norm, against what the block before it led to expect
            name, value = "norm", row[self._columns.of["norm"]][layer]
        value, level = map(self._columns.signals[column].unscaled, (value, value - change))
        return Finding(onset, step, "spike" if change > 0 else "drop", name, layer, value, level)

    def _named(self, column: int) -> tuple[str, int | None]:
        layer = int(self._columns.layer[column])
        return self._columns.signals[column].name, None if layer < 0 else layer

    def _earliest(self, marked: Array) -> int:
        """The first marked column of the first block that has one; the loss and the gradients come after all blocks."""
        in_blocks = marked & (self._columns.layer >= 0)
        return int((in_blocks if in_blocks.any() else marked).argmax())
