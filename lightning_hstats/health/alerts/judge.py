"""Applies the rules to each step's signals. Its findings are the same on every rank, however steps are batched."""

import math
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from lightning_hstats.health.alerts.builtin import BUILT_IN, FACTS, GAIN, LOSS, STATES
from lightning_hstats.health.alerts.columns import Columns
from lightning_hstats.health.alerts.drift import Trend
from lightning_hstats.health.alerts.incidents import Finding, Incidents, Persists
from lightning_hstats.health.alerts.loss_rise import LossRise
from lightning_hstats.health.alerts.loud_tokens import LoudTokens
from lightning_hstats.health.alerts.resume import ResumeCheck
from lightning_hstats.health.alerts.sudden import Baseline
from lightning_hstats.records.alerts import ARMED_AT, Signals
from lightning_hstats.records.base import Array
from lightning_hstats.records.signals import Signal

KINDS = ("spike", "drop", "drift", "non_finite", "resume")
_MOST_OVERFLOWS = 32  # in a row; a loss scaler halves its scale on each
_LONGEST_RUN_UP = 4  # steps
_MOVED = 0.6  # of its limit: enough for an earlier block to count as the first that moved
_EARLY_GROWTH = math.log(5000)  # of a norm within the first steps; healthy warm-ups stay below a thousandfold
_EARLY_TOLERANCE = 3  # multiplies the limits of a lasting rise of the loss within the first steps
_PERIODIC_SIZE = 4  # the most that a periodic signal adds to the size of an incident
_LONGEST_WAIT = 1000  # steps for which an incident stays open until a periodic signal is measured again
# Ignoring a signal ignores its parts too.
_PART_OF = {"gain": "norm"} | {f"{part}_grad_norm": "grad_norm" for part in ("block", "embedding", "head")}
_FACTS = ("learning_rate", *(signal.name for signal in FACTS if signal.per == "step"))


@dataclass
class _Course:
    """What is remembered of the run as a whole."""

    age: int = 0  # steps since the first that was judged, with that one
    step: int | None = None  # the latest
    tokens: float = 0.0  # in a usual step
    rate: float = -1.0  # the latest learning rate, while it has risen on every step; then infinity
    peak_rate: float = 0.0
    overflows: int = 0


class Judge:
    """The detector: baselines for all declared signals, and the open incident. `copy.deepcopy` snapshots it.

    An incident raises one alert. It raises another only for a far worse change, a passed `Signal.limit`, non-finite
    values, or a kind in ``always``.
    """

    def __init__(self, sensitivity: float = 1.0, ignore: Collection[str] = (), always: Collection[str] = ()) -> None:
        self.sensitivity, self._ignore, self._always = sensitivity, ignore, {"non_finite", *always}
        self.incidents, self._course, self._loud = Incidents(), _Course(), LoudTokens()
        self._loss_rise, self._resume = LossRise(), ResumeCheck()
        self._unusual = False  # the latest step was
        self._resize(Columns(BUILT_IN, 0), {})

    @property
    def age(self) -> int:
        """How many steps have been judged."""
        return self._course.age

    def judge(self, signals: Signals) -> list[Finding | Persists]:
        """Take in the steps that follow those already judged, and return what is to be told."""
        declared = signals.declared or BUILT_IN
        layers = max([self._columns.layers, *(values.shape[1] for values in signals.per_layer.values())])
        if (declared, layers) != (self._columns.declared, self._columns.layers):
            same = {(s.name, s.per, s.scale) for s in (*declared, GAIN)}
            kept = {s.name for s in self._columns.signals if (s.name, s.per, s.scale) in same}
            self._resize(Columns(declared, layers), {n: each for n, each in self._by_name().items() if n in kept})
        table, depths = self._columns.table(signals)
        unknown = np.full(len(table), np.nan)
        facts = zip(*(signals.per_step.get(name, unknown).tolist() for name in _FACTS), strict=True)
        found: list[Finding | Persists] = []
        for index, (step, known) in enumerate(zip(signals.steps.tolist(), facts, strict=True)):
            if layers:
                self._baseline.move(step, depths[index])
            ids = None if signals.largest_ids is None else signals.largest_ids[index]
            told = list(self._step(step, table[index], ids, dict(zip(_FACTS, known, strict=True))))
            if found and isinstance(last := found[-1], Finding) and last.raised_at == step - 1:
                found[-1] = replace(last, lasts=last.lasts or self._unusual)
            found += told
        return found

    def state_dict(self) -> dict[str, Any]:
        """Return the state as plain containers. Baselines are keyed by their signal's name."""
        return {
            "course": asdict(self._course),
            "incidents": asdict(self.incidents),
            "loss": self._loss_rise.state_dict(),
            "resume": asdict(self._resume),
            "layers": self._columns.layers,
            "declared": [asdict(signal) for signal in self._columns.declared],
            "signals": self._by_name(),
            "loud": dict(self._loud.heights),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Undo `state_dict`. A signal that the run no longer has is dropped, and a new one starts afresh."""
        self._resize(Columns([Signal(**each) for each in state["declared"]], state["layers"]), state["signals"])
        self._course, self.incidents = _Course(**state["course"]), Incidents(**state["incidents"])
        self._loss_rise, self._resume = LossRise.restored(state["loss"]), ResumeCheck(**state["resume"])
        self._loud.heights = dict(state["loud"])

    def _arrays(self) -> dict[str, Array]:
        return {name: getattr(part, name) for part in (self._baseline, self._trend) for name in part.ARRAYS}

    def _by_name(self) -> dict[str, dict[str, Any]]:
        """Return the arrays of each signal that has been measured. Only some signals need a trend."""
        arrays, by_name = self._arrays(), {}
        for signal in dict.fromkeys(self._columns.signals):
            at, keys = self._columns.of[signal.name], Baseline.ARRAYS + Trend.ARRAYS * bool(signal.least_drift)
            if not np.isnan(self._baseline.previous[-1, at]).all():
                by_name[signal.name] = {key: arrays[key][..., at].tolist() for key in keys}
        return by_name

    def _resize(self, columns: Columns, by_name: dict[str, dict[str, Any]]) -> None:
        """Start afresh, but for the signals in ``by_name``."""
        self._columns, self._baseline, self._trend = columns, Baseline(columns), Trend(columns)
        arrays = self._arrays()
        for name in by_name.keys() & columns.of.keys():
            for key, values in by_name[name].items():
                arrays[key][..., columns.of[name]][..., : np.shape(values)[-1]] = values
        self._heeded = columns.each(lambda s: not {s.name, _PART_OF.get(s.name)} & set(self._ignore))
        self._of_states = columns.each(lambda signal: signal.name in {each.name for each in (*STATES, GAIN)})
        self._offset = np.zeros(len(columns.signals))

    def _step(self, step: int, row: Array, ids: Array | None, facts: dict[str, float]) -> Iterator[Finding | Persists]:
        course, baseline = self._course, self._baseline
        steps = 1 if course.step is None else max(1, step - course.step)  # more than one in a thinned log
        course.age, course.step = course.age + steps, step
        if broken := self._resume.add(step, facts, self._ignore):
            harmless = broken.signal == "data_position"  # otherwise, what the next steps show is the same incident
            yield from [broken] if harmless else self.incidents.add(replace(broken, size=3), (), ())
        finding = self._non_finite(step, row, facts) or self._examine(step, row, ids, facts)
        self._unusual = finding is not None
        if finding is not None:
            finding = replace(finding, after_resume=self._resume.explains(finding))
            yield from self.incidents.add(finding, self._ignore, self._always)
        elif not (baseline.beyond & (step - baseline.when[-1] < _LONGEST_WAIT)).any():
            self.incidents.add_usual(step, steps)

    def _non_finite(self, step: int, row: Array, facts: dict[str, float]) -> Finding | None:
        """Blank what is not finite, and return a finding unless it is a loss scaler's routine overflow."""
        course, broken, of = self._course, row == np.inf, self._columns.of
        row[broken] = np.nan
        course.overflows = course.overflows + 1 if broken[of["grad_norm"]][0] else 0
        if not broken.any():
            return None
        forward = self._of_states.copy()
        forward[of["loss"]] = True
        if facts["loss_scaled"] == 1 and 0 < course.overflows <= _MOST_OVERFLOWS:
            broken &= forward
        forward[of["grad_norm"]] = True  # what comes later in a step only follows from these
        if not (broken := broken & self._heeded).any():
            return None
        column = self._first(broken & forward if (broken & forward).any() else broken)
        return Finding(step, step, "non_finite", *self._columns.named(column), math.inf, None)

    def _examine(self, step: int, row: Array, ids: Array | None, facts: dict[str, float]) -> Finding | None:
        """Return what is unusual about a step of finite values, which the baselines then take in."""
        course, baseline, trend, incidents = self._course, self._baseline, self._trend, self.incidents
        noisier = self._follow_course(row, facts)
        armed = course.age >= ARMED_AT
        limits = baseline.limits(step, armed=armed or facts["resumed"] == 1)
        change = row - baseline.level
        scores = np.fmax(np.maximum(change / limits[0], -change / limits[1]), 0)
        scores *= self._heeded * (self.sensitivity / noisier)
        loss = float(row[self._columns.of["loss"]][0])
        if ids is not None and course.age > 1:
            # Where the whole batch is loud, the token is not to blame.
            as_usual = not ((scores > 1) & (change > 0))[self._columns.of["norm"]].any()
            level = np.where(baseline.count > 0, baseline.level, np.inf)
            self._loud.excuse(self._columns, row, level, ids, learn=as_usual)
            scores[np.isnan(row)] = 0
        rise = self._rise(step, loss, noisier * (1 if armed else _EARLY_TOLERANCE))
        finding = self._sudden(step, row, scores) if scores.max() > 1 else self._lasting(step, row) if armed else None
        finding = finding or rise
        shifted = incidents.persists and not incidents.drifting
        baseline.note(step, row, limits, scores)
        if finding is None or incidents.persists:
            baseline.follow(row, limits[0], at_once=shifted)
            trend.add(step, row, course.age, warming_up=course.rate < math.inf)
        if not armed or shifted:
            trend.forget(step, baseline.level if shifted else None)
        slow = self._past_limit(step, row) or (None if armed or finding else self._early_growth(step, row))
        if slow and (finding is None or finding.size <= _PERIODIC_SIZE):
            return slow
        if finding is None:
            return self._drift(step, 1.0)
        # A small jolt in the course of a drift belongs to it.
        return (finding is not rise and scores.max() < 2 and self._drift(step, 0.5)) or finding

    def _follow_course(self, row: Array, facts: dict[str, float]) -> float:
        """Take in the rate and the batch's size. Return how much noisier than usual the step may be."""
        course, rate, tokens = self._course, facts["learning_rate"], facts["tokens"]
        course.rate = rate if rate > course.rate else math.inf
        if 0 < rate < math.inf and (updates := self._columns.of.get("update_ratio")):
            # A schedule may return to its peak at once, so updates are judged as they would be at that rate.
            course.peak_rate = max(course.peak_rate, rate)
            self._offset[updates] = math.log(course.peak_rate / rate)
            row[updates] += self._offset[updates]
        if not tokens >= 0:
            return 1.0
        course.tokens += (tokens - course.tokens) / min(course.age, 64)
        return math.sqrt(max(1.0, course.tokens / max(tokens, 1.0)))  # as an epoch's short last batch is

    def _sudden(self, step: int, row: Array, scores: Array) -> Finding:
        baseline, over = self._baseline, scores > 1
        change, periodic = np.abs(row - baseline.level), step - baseline.when[-1] > 1
        # A periodic signal may show a change late, which makes it no worse.
        sizes = np.where(
            over, np.minimum(change / baseline.least.min(0), np.where(periodic, _PERIODIC_SIZE, np.inf)), 0
        )
        if self.incidents.kinds:  # what the open incident has moved already is not the news
            column = self._first(sizes > sizes.max() / 2, change)
        elif self._of_states[column := self._first(over, change)]:
            earlier = self._first(scores > _MOVED)
            column = earlier if self._columns.layer[earlier] != self._columns.layer[column] else column
        # What only just passes its limit may have been on its way for a few steps.
        onset = step - (min(int(baseline.near_limit[column]), _LONGEST_RUN_UP) if scores.max() < 3 else 0)
        lasts = True if (over & periodic & baseline.beyond).any() else None
        return replace(self._finding(onset, step, column, row, baseline.level), size=float(sizes.max()), lasts=lasts)

    def _lasting(self, step: int, row: Array) -> Finding | None:
        level, scores = self._baseline.lasting(row)
        if not (over := (scores * self.sensitivity > 1) & self._heeded & self._baseline.settled(step)).any():
            return None
        column = self._first(over, np.abs(row - level))
        onset = int(np.nan_to_num(self._baseline.when[0, column], nan=step))
        return replace(self._finding(onset, step, column, row, level), lasts=True)

    def _rise(self, step: int, loss: float, tolerance: float) -> Finding | None:
        rise = None if math.isnan(loss) else self._loss_rise.add(step, loss, tolerance / self.sensitivity)
        if rise is None or "loss" in self._ignore:
            return None
        value, level = LOSS.unscaled(rise.value), LOSS.unscaled(rise.level)
        size = (rise.value - rise.level) / LOSS.distance(LOSS.least_change)
        return Finding(rise.onset, step, "spike", "loss", None, value, level, lasts=True, size=size)

    def _past_limit(self, step: int, row: Array) -> Finding | None:
        """Return a finding when a signal passes its `Signal.limit`."""
        if (column := self._baseline.passed_limit(row, self._heeded)) is None:
            return None
        before = self._baseline.previous[-2]  # the last row is this step
        # After a gross fault in a run that was under way, a passed limit is one more symptom.
        incidents, under_way = self.incidents, self.incidents.onset > step - self._course.age + _LONGEST_RUN_UP + 1
        symptom = incidents.kinds and "drift" not in incidents.kinds and incidents.size > _PERIODIC_SIZE and under_way
        return replace(self._finding(step, step, column, row, before), kind="drift", past_limit=not symptom)

    def _early_growth(self, step: int, row: Array) -> Finding | None:
        over = np.zeros(len(row), bool)
        over[self._columns.of["norm"]] = True
        over &= ((row - self._baseline.best) * self.sensitivity > _EARLY_GROWTH) & self._heeded
        if not over.any():
            return None
        onset = step - self._course.age + 1
        return replace(self._finding(onset, step, self._first(over), row, self._baseline.best), kind="drift")

    def _drift(self, step: int, share: float) -> Finding | None:
        trend, baseline = self._trend, self._baseline
        over = trend.excess * self.sensitivity > share * trend.limits(baseline.variance)
        if "drift" in self._ignore or not (over := over & self._heeded & baseline.settled(step)).any():
            return None
        column = self._first(over[0] | over[1])
        side = int(over[:, column].argmax())
        finding = self._finding(int(trend.since[side, column]) + 1, step, column, trend.smooth, trend.start[side])
        trend.forget(step)
        return replace(finding, kind="drift")

    def _finding(self, onset: int, step: int, column: int, row: Array, levels: Array) -> Finding:
        (name, layer), change = self._columns.named(column), row[column] - levels[column]
        value = row[column] - self._offset[column]
        if name == "gain" and layer is not None:  # told as the norm, against what the block before it led to expect
            name, value = "norm", row[self._columns.of["norm"]][layer]
        value, level = map(self._columns.signals[column].unscaled, (value, value - change))
        return Finding(onset, step, "spike" if change > 0 else "drop", name, layer, value, level)

    def _first(self, marked: Array, change: Array | None = None) -> int:
        """Return the column to name: of the states before other signals per block, and of the block that ran first."""
        states, in_blocks = marked & self._of_states, marked & (self._columns.layer >= 0)
        if not in_blocks.any():
            return int(marked.argmax())
        if not states.any() and change is not None:  # a change need not pass from block to block in other signals
            in_blocks &= change >= 0.8 * change[in_blocks].max()
        depths = np.where(states if states.any() else in_blocks, np.nan_to_num(self._baseline.depth), np.inf)
        return int(depths.argmin())
