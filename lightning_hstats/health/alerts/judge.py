"""Applies the rules to each step's signals. Its anomalies are the same on every rank, however steps are batched."""

import math
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from lightning_hstats.health.alerts.columns import Columns
from lightning_hstats.health.alerts.drift import Trend
from lightning_hstats.health.alerts.incidents import LARGE, Anomaly, Incidents
from lightning_hstats.health.alerts.loss_rise import LossRise
from lightning_hstats.health.alerts.loud_tokens import LoudTokens
from lightning_hstats.health.alerts.resume import ResumeCheck
from lightning_hstats.health.alerts.sudden import Baseline
from lightning_hstats.health.signals.builtin import BUILT_IN, FACTS, GAIN, LOSS, STATES, names
from lightning_hstats.records.alerts import ARMED_AT, Signals
from lightning_hstats.records.base import Array
from lightning_hstats.records.signals import SOURCE_LOSS, Signal, source_of

KINDS = ("spike", "drop", "drift", "non_finite", "resume")
_MOST_OVERFLOWS = 32  # in a row; a loss scaler halves its scale on each
_LONGEST_RUN_UP = 4  # steps
_MOVED = 0.6  # of its limit: enough for an earlier block to count as the first that moved
_JOLT = 2  # limits: a change below this is small
_ABRUPT = 3  # limits: a change below this may have been on its way for a few steps
_DRIFT_UNDER_WAY = 0.5  # of the limit for a drift
_NEARLY_LARGEST = 0.8  # of the largest change among the blocks
_TOKEN_STEPS = 64  # over which the usual size of a batch is taken
_EARLY_GROWTH = math.log(5000)  # of a norm within the first steps; healthy warm-ups stay below a thousandfold
_EARLY_TOLERANCE = 3  # multiplies the limits of a lasting rise of the loss within the first steps
_PERIODIC_SIZE = 4  # the most that a periodic signal adds to the size of an incident
_SOURCE_GAP = 50  # steps without a source, after which its loss may have another level, and is learnt anew
_LONGEST_WAIT = 1000  # steps for which an incident stays open until a periodic signal is measured again
# Ignoring a signal ignores its parts too.
_PART_OF = {"gain": "norm"} | {f"{part}_grad_norm": "grad_norm" for part in ("block", "embedding", "head")}
# Learning makes a model sure and right. Its entropy has collapsed only if it is so much surer than it is right.
_OVERCONFIDENCE = 1.0  # nats by which the loss on the probe lies above the entropy
_FACTS = ("learning_rate", "output_entropy", "probe_loss", *(signal.name for signal in FACTS if signal.per == "step"))


def _wholes(signal: str) -> set[str]:
    """Return the names in ``ignore`` that stand for a signal."""
    return {signal, SOURCE_LOSS, "loss"} if source_of(signal) else {signal, _PART_OF.get(signal, signal)}


@dataclass
class _Progress:
    """What is remembered of the run as a whole."""

    age: int = 0  # steps since the first that was judged, with that one
    step: int | None = None  # the latest
    tokens: float = 0.0  # in a usual step
    rate: float = -1.0  # the latest learning rate, while it has risen on every step; then infinity
    peak_rate: float = 0.0
    overflows: int = 0


@dataclass(frozen=True, kw_only=True)
class JudgedStep:
    """What was found on one step."""

    step: int
    raised: tuple[Anomaly, ...]  # those that become alerts
    is_unusual: bool
    is_finite: bool
    in_incident: bool
    persists: bool  # that incident has not passed by itself


class Judge:
    """Holds baselines for all declared signals, and the open incident.

    An incident raises one alert. It raises another only for a far worse change, a passed `Signal.limit`, non-finite
    values, or a kind in ``always``.
    """

    def __init__(self, sensitivity: float = 1.0, ignore: Collection[str] = (), always: Collection[str] = ()) -> None:
        self.sensitivity, self._ignore, self._always = sensitivity, ignore, {"non_finite", *always}
        self.incidents, self._progress, self._loud = Incidents(), _Progress(), LoudTokens()
        self._loss_rise, self._resume = LossRise(), ResumeCheck()
        self._resize(Columns(BUILT_IN, 0), {})

    @property
    def age(self) -> int:
        """How many steps have been judged."""
        return self._progress.age

    @property
    def step(self) -> int | None:
        """The latest that was judged."""
        return self._progress.step

    @property
    def is_warming_up(self) -> bool:
        """Whether the learning rate has risen on every step."""
        return self._progress.rate < math.inf

    @property
    def peak_rate(self) -> float:
        """The highest learning rate so far."""
        return self._progress.peak_rate

    def judge(self, signals: Signals) -> list[JudgedStep]:
        """Take in the steps that follow those already judged, and return what was found on each."""
        self._fit_columns(signals)
        table = self._columns.table(signals)
        depths = self._columns.depths(signals, table)
        unknown = np.full(len(table), np.nan)
        facts = {name: signals.per_step.get(name, unknown).tolist() for name in _FACTS}
        judged = []
        for index, step in enumerate(signals.steps.tolist()):
            if self._columns.layers:
                self._baseline.move(step, depths[index])
            ids = None if signals.largest_ids is None else signals.largest_ids[index]
            judged.append(self._step(step, table[index], ids, {name: facts[name][index] for name in _FACTS}))
        return judged

    def forget(self, signals: Collection[str]) -> None:
        """Start afresh the baselines of the signals with these names."""
        self._resize(self._columns, {name: each for name, each in self._by_name().items() if name not in signals})

    def go_back(self, earlier: dict[str, Any], step: int) -> None:
        """Judge from ``step`` on as after an earlier `state_dict`, with no incident open."""
        resume = self._resume
        self.load_state_dict(earlier)
        # The data goes on, and the steps that were undone do not age the run.
        self._resume, self._progress.step = resume, step - 1
        self._resume.rate = math.nan  # recovery may have cut it
        self.incidents = Incidents(last_healthy=step - 1)

    def state_dict(self) -> dict[str, Any]:
        """Return the state as plain containers. Baselines are keyed by their signal's name."""
        return {
            "course": asdict(self._progress),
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
        self._progress, self.incidents = _Progress(**state["course"]), Incidents(**state["incidents"])
        self._loss_rise, self._resume = LossRise.restored(state["loss"]), ResumeCheck(**state["resume"])
        self._loud.heights = dict(state["loud"])

    def _fit_columns(self, signals: Signals) -> None:
        """Make room for new signals and layers. A signal keeps its baseline while it is measured on the same scale."""
        declared = signals.declared or BUILT_IN
        layers = max([self._columns.layers, *(values.shape[1] for values in signals.per_layer.values())])
        if (declared, layers) != (self._columns.declared, self._columns.layers):
            same = {(s.name, s.per, s.scale) for s in (*declared, GAIN)}
            kept = {s.name for s in self._columns.signals if (s.name, s.per, s.scale) in same}
            self._resize(Columns(declared, layers), {n: each for n, each in self._by_name().items() if n in kept})

    def _arrays(self) -> dict[str, Array]:
        return {name: getattr(part, name) for part in (self._baseline, self._trend) for name in part.ARRAYS}

    def _by_name(self) -> dict[str, dict[str, Any]]:
        """Return the arrays of each signal that has been measured. Only some signals need a trend."""
        arrays, by_name = self._arrays(), {}
        for signal in dict.fromkeys(self._columns.signals):
            at = self._columns.of[signal.name]
            keys = Baseline.ARRAYS + Trend.ARRAYS if signal.least_drift else Baseline.ARRAYS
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
        self._watched = columns.each(lambda signal: not _wholes(signal.name) & set(self._ignore))
        self._of_sources = np.flatnonzero(columns.each(lambda signal: source_of(signal.name) is not None))
        self._of_states = columns.each(lambda signal: signal.name in names((*STATES, GAIN)))
        self._offset = np.zeros(len(columns.signals))

    def _step(self, step: int, row: Array, ids: Array | None, facts: dict[str, float]) -> JudgedStep:
        progress, baseline, incidents = self._progress, self._baseline, self.incidents
        steps = 1 if progress.step is None else max(1, step - progress.step)  # more than one in a thinned log
        progress.age, progress.step = progress.age + steps, step
        if len(self._of_sources):
            baseline.forget(self._of_sources[step - baseline.when[-1, self._of_sources] > _SOURCE_GAP])
        raised = []
        if lost := self._resume.add(step, facts, self._ignore):
            raised.append(lost)
            if lost.signal != "data_position":  # which harms no weights; otherwise, what follows is the same incident
                incidents.add(replace(lost, size=LARGE))
        anomaly = self._non_finite(step, row, facts) or self._examine(step, row, ids, facts)
        if anomaly is not None:
            anomaly = replace(anomaly, after_resume=self._resume.explains(anomaly))
            if incidents.add(anomaly, self._ignore, self._always):
                raised.append(anomaly)
        elif not (baseline.beyond & (step - baseline.when[-1] < _LONGEST_WAIT)).any():
            incidents.add_usual(step, steps)
        return JudgedStep(
            step=step,
            raised=tuple(raised),
            is_unusual=anomaly is not None,
            is_finite=anomaly is None or anomaly.kind != "non_finite",
            in_incident=incidents.is_open,
            persists=incidents.is_open and incidents.persists,
        )

    def _non_finite(self, step: int, row: Array, facts: dict[str, float]) -> Anomaly | None:
        """Blank what is not finite, and return an anomaly unless it is a loss scaler's routine overflow."""
        progress, broken, of = self._progress, row == np.inf, self._columns.of
        row[broken] = np.nan
        progress.overflows = progress.overflows + 1 if broken[of["grad_norm"]][0] else 0
        if not broken.any():
            return None
        forward = self._of_states.copy()
        forward[of["loss"]] = True
        if facts["loss_scaled"] == 1 and 0 < progress.overflows <= _MOST_OVERFLOWS:
            broken &= forward
        forward[of["grad_norm"]] = True  # what comes later in a step only follows from these
        broken &= self._watched
        if not broken.any():
            return None
        column = self._first(broken & forward if (broken & forward).any() else broken)
        if self._columns.signals[column].name == "grad_norm":
            column = self._backward_origin(broken)
        name, layer = self._columns.signals[column].name, self._columns.layer_of(column)
        return Anomaly(step, step, "non_finite", name, layer, math.inf, None)

    def _backward_origin(self, broken: Array) -> int:
        """Return the column of the first gradient that was not finite, in a backward pass from the head down."""
        columns = np.arange(len(broken))
        for name in ("head_grad_norm", "block_grad_norm", "embedding_grad_norm"):
            if name in self._columns.of and broken[at := self._columns.of[name]].any():
                candidates = columns[at][broken[at]]
                return int(candidates[np.nan_to_num(self._baseline.depth[candidates], nan=-1).argmax()])
        return int(columns[self._columns.of["grad_norm"]][0])

    def _examine(self, step: int, row: Array, ids: Array | None, facts: dict[str, float]) -> Anomaly | None:
        """Return what is unusual about a step of finite values, which the baselines then take in."""
        progress, baseline, trend, incidents = self._progress, self._baseline, self._trend, self.incidents
        if "output_entropy" in self._columns.of and "output_entropy" not in self._ignore:
            is_overconfident = facts["probe_loss"] - facts["output_entropy"] > _OVERCONFIDENCE
            self._watched[self._columns.of["output_entropy"]] = is_overconfident
        noisier = self._follow_progress(row, facts)
        armed = progress.age >= ARMED_AT
        limits = baseline.limits(step, armed=armed or facts["resumed"] == 1)
        change = row - baseline.level
        scores = np.fmax(np.maximum(change / limits[0], -change / limits[1]), 0)
        scores *= self._watched * (self.sensitivity / noisier)
        loss = float(row[self._columns.of["loss"]][0])
        if ids is not None and progress.age > 1:
            # Where the whole batch is loud, the token is not to blame.
            norms = self._columns.of["norm"]
            as_usual = not ((scores[norms] > 1) & (change[norms] > 0)).any()
            level = np.where(baseline.count > 0, baseline.level, np.inf)
            self._loud.excuse(self._columns, row, level, ids, learn=as_usual)
            scores[np.isnan(row)] = 0
        rise = self._rise(step, loss, noisier * (1 if armed else _EARLY_TOLERANCE))
        anomaly = rise
        if scores.max() > 1:
            anomaly = self._sudden(step, row, scores)
        elif armed:
            anomaly = self._lasting(step, row) or rise
        shifted = incidents.persists and not incidents.drifting
        baseline.note(step, row, limits, scores)
        if anomaly is None or incidents.persists:
            baseline.follow(row, limits[0], at_once=shifted)
            trend.add(step, row, progress.age, warming_up=self.is_warming_up)
        if not armed or shifted:
            trend.forget(step, baseline.level if shifted else None)
        slow = self._past_limit(step, row)
        if slow is None and anomaly is None and not armed:
            slow = self._early_growth(step, row)
        if slow and (anomaly is None or anomaly.size <= _PERIODIC_SIZE):
            return slow
        if anomaly is None:
            return self._drift(step, 1.0)
        if anomaly is not rise and scores.max() < _JOLT:  # in the course of a drift, it belongs to that
            return self._drift(step, _DRIFT_UNDER_WAY) or anomaly
        return anomaly

    def _follow_progress(self, row: Array, facts: dict[str, float]) -> float:
        """Take in the rate and the batch's size. Return how much noisier than usual the step may be."""
        progress, rate, tokens = self._progress, facts["learning_rate"], facts["tokens"]
        progress.rate = rate if rate > progress.rate else math.inf
        updates = self._columns.of.get("update_ratio")
        if 0 < rate < math.inf:
            progress.peak_rate = max(progress.peak_rate, rate)
        if updates and 0 < rate < math.inf:
            # A schedule may return to its peak at once, so updates are judged as they would be at that rate.
            self._offset[updates] = math.log(progress.peak_rate / rate)
            row[updates] += self._offset[updates]
        if not tokens >= 0:
            return 1.0
        progress.tokens += (tokens - progress.tokens) / min(progress.age, _TOKEN_STEPS)
        return math.sqrt(max(1.0, progress.tokens / max(tokens, 1.0)))  # as an epoch's short last batch is

    def _sudden(self, step: int, row: Array, scores: Array) -> Anomaly:
        baseline, over = self._baseline, scores > 1
        change, periodic = np.abs(row - baseline.level), step - baseline.when[-1] > 1
        # A periodic signal may show a change late, which makes it no worse.
        sizes = np.where(
            over, np.minimum(change / baseline.least.min(0), np.where(periodic, _PERIODIC_SIZE, np.inf)), 0
        )
        if self.incidents.is_open:  # what the open incident has moved already is not the news
            column = self._first(sizes > sizes.max() / 2, change)
        else:
            column, earlier = self._first(over, change), self._first(scores > _MOVED)
            if self._of_states[column] and self._columns.layer[earlier] != self._columns.layer[column]:
                column = earlier
        onset = step
        if scores.max() < _ABRUPT:
            onset -= min(int(baseline.near_limit[column]), _LONGEST_RUN_UP)
        lasts = True if (over & periodic & baseline.beyond).any() else None
        return replace(self._anomaly(onset, step, column, row, baseline.level), size=float(sizes.max()), lasts=lasts)

    def _lasting(self, step: int, row: Array) -> Anomaly | None:
        if not self._baseline.may_be_lasting(row, self.sensitivity):
            return None
        level, scores = self._baseline.lasting(row)
        over = scores * self.sensitivity > 1
        if over.any():
            over &= self._watched & self._baseline.settled(step)
        if not over.any():
            return None
        column = self._first(over, np.abs(row - level))
        onset = int(np.nan_to_num(self._baseline.when[0, column], nan=step))
        return replace(self._anomaly(onset, step, column, row, level), lasts=True)

    def _rise(self, step: int, loss: float, tolerance: float) -> Anomaly | None:
        rise = None if math.isnan(loss) else self._loss_rise.add(step, loss, tolerance / self.sensitivity)
        if rise is None or "loss" in self._ignore:
            return None
        value, level = LOSS.unscaled(rise.value), LOSS.unscaled(rise.level)
        size = (rise.value - rise.level) / LOSS.distance(LOSS.least_change)
        return Anomaly(rise.onset, step, "spike", "loss", None, value, level, lasts=True, size=size)

    def _past_limit(self, step: int, row: Array) -> Anomaly | None:
        """Return an anomaly when a signal passes its `Signal.limit`."""
        column = self._baseline.passed_limit(row, self._watched)
        if column is None:
            return None
        before = self._baseline.previous[-2]  # the last row is this step
        # After a gross fault in a run that was under way, a passed limit is one more symptom.
        incidents, under_way = self.incidents, self.incidents.onset > step - self._progress.age + _LONGEST_RUN_UP + 1
        symptom = incidents.kinds and "drift" not in incidents.kinds and incidents.size > _PERIODIC_SIZE and under_way
        return replace(self._anomaly(step, step, column, row, before), kind="drift", past_limit=not symptom)

    def _early_growth(self, step: int, row: Array) -> Anomaly | None:
        over = np.zeros(len(row), bool)
        over[self._columns.of["norm"]] = True
        over &= ((row - self._baseline.best) * self.sensitivity > _EARLY_GROWTH) & self._watched
        if not over.any():
            return None
        onset = step - self._progress.age + 1
        return replace(self._anomaly(onset, step, self._first(over), row, self._baseline.best), kind="drift")

    def _drift(self, step: int, share: float) -> Anomaly | None:
        trend, baseline = self._trend, self._baseline
        over = trend.excess * self.sensitivity > share * trend.limits(baseline.variance)
        if not over.any():
            return None
        over &= self._watched & baseline.settled(step)
        # Norms may settle downwards while a model learns, as from a large initialisation under weight decay.
        is_harmless = over[1] & trend.has_learnt(baseline.level)
        over[1] &= ~is_harmless
        if share == 1:
            trend.excuse_fall(is_harmless)
        if "drift" in self._ignore or not over.any():
            return None
        column = self._first(over[0] | over[1])
        side = int(over[:, column].argmax())
        anomaly = self._anomaly(int(trend.since[side, column]) + 1, step, column, trend.smooth, trend.start[side])
        trend.forget(step)
        return replace(anomaly, kind="drift")

    def _anomaly(self, onset: int, step: int, column: int, row: Array, levels: Array) -> Anomaly:
        signal, layer = self._columns.signals[column], self._columns.layer_of(column)
        name, value, change = signal.name, row[column] - self._offset[column], row[column] - levels[column]
        if name == "gain" and layer is not None:  # told as the norm, against what the block before it led to expect
            name, value = "norm", row[self._columns.of["norm"]][layer]
        kind = "spike" if change > 0 else "drop"
        return Anomaly(onset, step, kind, name, layer, signal.unscaled(value), signal.unscaled(value - change))

    def _first(self, marked: Array, change: Array | None = None) -> int:
        """Return the column to name: of the states before other signals per block, and of the block that ran first."""
        states, in_blocks = marked & self._of_states, marked & (self._columns.layer >= 0)
        if not in_blocks.any():
            return int(marked.argmax())
        if not states.any() and change is not None:  # a change need not pass from block to block in other signals
            in_blocks &= change >= _NEARLY_LARGEST * change[in_blocks].max()
        depths = np.where(states if states.any() else in_blocks, np.nan_to_num(self._baseline.depth), np.inf)
        return int(depths.argmin())
