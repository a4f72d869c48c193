"""Judges each validation set against its own best loss and its noise."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from lightning_hstats.records.base import Record, Saved
from lightning_hstats.records.loss import LossCurve
from lightning_hstats.records.reading.non_finite import is_undone
from lightning_hstats.records.rewinds import RewindEvent, Rewound

# A change of a loss counts if it is larger than each of these.
_LEAST_CHANGE, _LEAST_NATS = 0.02, 0.02  # of the loss; in nats
_UNKNOWN_NOISE = 0.4  # of the loss, over the number of evaluations: few of them do not show their noise
_ERROR_SIGMAS = 3  # standard errors of the difference, from the size of the set
_NOISE_SIGMAS = 7  # of the noise between evaluations; the best of many lies several below their level
_REVERSALS = 5  # or, if that is less, times the largest move against the trend

_LEAST_NOISE_VALUES, _NOISE_VALUES = 6, 40
_BEND_PER_SIGMA = 0.6745 * math.sqrt(6)  # the median size of the second differences of normal noise
_LEAST_PAIRED = 24  # groups of documents, for two evaluations to be compared group by group
_SAME_SIZE = 1.5  # evaluations whose numbers of predictions differ by a larger factor were not of the same data
_STEADY = 1.05  # times its lowest value, up to which a loss counts as level
_MOST_KEPT = 200  # values of a series, and checkpoints in a state


class Point(NamedTuple):
    """One evaluation, or one window of training."""

    step: int
    loss: float
    error: float = 0.0  # the standard error of the loss
    predictions: int = 0
    terms: Sequence[float] = ()  # `DocumentErrors.terms`, of a set's best and latest evaluation


@dataclass(frozen=True, kw_only=True)
class Validation:
    """How one validation set stands. Losses are mean cross-entropies in nats."""

    step: int  # of its latest evaluation
    loss: float
    best_step: int
    best_loss: float
    is_worse: bool  # than its best, beyond its noise
    pattern: str | None = None  # "overfitting" or "forgetting", where the curves show which
    checkpoint: str | None = None  # the best one that is left, if it is clearly better than the latest weights
    checkpoint_step: int | None = None


class ValidationLog:
    """Takes a run's mean losses and checkpoints in step order, live or read back."""

    def __init__(self) -> None:
        self._series: dict[str, list[Point]] = {}  # by split
        self._checkpoints: dict[str, int] = {}  # by path, the last step in it

    def add(self, record: Record) -> None:
        """Take a `LossCurve`, a `Saved` or a `Rewound`. Other records are passed over."""
        if isinstance(record, LossCurve) and record.split == "train":
            self.add_training(record.step, record.mean)
        elif isinstance(record, LossCurve) and not record.non_finite and record.counts.size:
            # A set that is too small to show its error is not judged.
            error = float(np.nan_to_num(record.mean_error, nan=math.inf))
            terms = record.errors.terms.tolist() if record.errors else []
            self._add(record.split, Point(record.step, record.mean, error, int(record.counts.sum()), terms))
        elif isinstance(record, Saved):
            self._checkpoints.pop(record.path, None)
            self._checkpoints[record.path] = record.step
        elif isinstance(record, Rewound):
            self._undo(record.event)

    def add_training(self, step: int, loss: float) -> None:
        """Take the mean of a training curve, in place of the whole record."""
        if math.isfinite(loss):
            self._add("train", Point(step, loss))

    def _add(self, split: str, point: Point) -> None:
        points = [each for each in self._series.get(split, []) if each.step != point.step]
        if len(points) >= _MOST_KEPT:  # the older half is thinned; it keeps its first value and its lowest ones
            older, latest = points[1 : _MOST_KEPT // 2 + 1], points[_MOST_KEPT // 2 + 1 :]
            lower = [min(pair, key=_loss) for pair in zip(older[::2], older[1::2], strict=True)]
            points = [points[0], *lower, *latest]
        best = min(points, key=_loss, default=None)
        self._series[split] = [
            *(each._replace(terms=()) if each.terms and each is not best else each for each in points),
            point,
        ]

    def _undo(self, event: RewindEvent) -> None:
        """Forget what was measured on weights that a rewind has undone."""
        for points in self._series.values():
            points[:] = [each for each in points if not is_undone(each.step, [event])]
        self._checkpoints = {path: step for path, step in self._checkpoints.items() if not is_undone(step, [event])}

    def judge(self, *, has_other_objective: bool = False, data_changed: bool = False) -> dict[str, Validation]:
        """Return how each set stands, by split.

        Args:
            has_other_objective: The run trains on another loss, as under DPO, which may raise ours on all data.
            data_changed: The training data became of another kind, so its losses cannot be compared.
        """
        sets, judged = self._sets(), {}
        for split, points in sets.items():
            best, now = min(points, key=_loss), points[-1]
            training = [each.loss for each in self._series.get("train", []) if each.step >= best.step]
            is_meant = has_other_objective and not _fell_steadily(training)
            is_worse = _is_above(now, best, points) and not is_meant
            found = Validation(
                step=now.step, loss=now.loss, best_step=best.step, best_loss=best.loss, is_worse=is_worse
            )
            if is_worse:
                others = [each for name, each in sets.items() if name != split]
                pattern = _pattern(points, others, [] if data_changed else training)
                path = self._best_checkpoint(points)
                found = replace(
                    found, pattern=pattern, checkpoint=path, checkpoint_step=self._checkpoints.get(path or "")
                )
            judged[split] = found
        return judged

    def _sets(self) -> dict[str, list[Point]]:
        """Return each set's evaluations that can be compared with its latest."""
        return {
            split: [
                each for each in points if 1 / _SAME_SIZE <= each.predictions / points[-1].predictions <= _SAME_SIZE
            ]
            for split, points in self._series.items()
            if split != "train" and points
        }

    def _best_checkpoint(self, points: list[Point]) -> str | None:
        """Between two evaluations, a checkpoint's loss is taken to lie on the line that joins them."""
        steps, losses = [each.step for each in points], [each.loss for each in points]
        halfway, paths = (min(losses) + losses[-1]) / 2, list(self._checkpoints)
        guesses = np.interp(list(self._checkpoints.values()), steps, losses, left=math.inf)
        good = (paths[index] for index in np.argsort(guesses, kind="stable") if guesses[index] < halfway)
        # A store is not asked, since reading a log must not reach out to the addresses in it.
        return next((path for path in good if "://" in path or os.path.exists(path)), None)

    def state_dict(self) -> dict[str, Any]:
        """Return plain containers of a bounded size."""
        kept = {*list(self._checkpoints)[-_MOST_KEPT:], *map(self._best_checkpoint, self._sets().values())}
        return {
            "series": {split: list(map(list, points)) for split, points in self._series.items()},
            "checkpoints": {path: step for path, step in self._checkpoints.items() if path in kept},
        }

    @classmethod
    def restored(cls, state: dict[str, Any]) -> Self:
        """Undo `state_dict`. An empty state starts afresh."""
        log = cls()
        log._series = {split: [Point(*each) for each in points] for split, points in state.get("series", {}).items()}
        log._checkpoints = dict(state.get("checkpoints", {}))
        return log


def _loss(point: Point) -> float:
    return point.loss


def _is_above(high: Point, low: Point, points: list[Point]) -> bool:
    """Tell whether one of a set's evaluations lies above another by more than noise."""
    least = max(low.loss * (_LEAST_CHANGE + _UNKNOWN_NOISE / len(points)), _LEAST_NATS)
    error = math.hypot(high.error, low.error)
    if min(np.count_nonzero(high.terms), np.count_nonzero(low.terms)) >= _LEAST_PAIRED:
        error = math.dist(high.terms, low.terms)  # on the same documents, how hard each one is cancels
    return high.loss - low.loss > max(least, _ERROR_SIGMAS * error, _noise_limit(points))


def _noise_limit(points: list[Point]) -> float:
    """Return how far apart two evaluations may lie through the noise that the latest ones show."""
    losses = np.array([each.loss for each in points[-_NOISE_VALUES:]])
    if len(losses) < _LEAST_NOISE_VALUES:
        return 0.0
    sigma = np.median(np.abs(np.diff(losses, 2))) / _BEND_PER_SIGMA  # so a straight trend does not count
    # A smooth curve bends too, but it only falls up to its lowest value, and only rises after it.
    reversals = np.diff(losses) * np.where(np.arange(len(losses) - 1) < losses.argmin(), 1, -1)
    return float(min(_NOISE_SIGMAS * sigma, _REVERSALS * reversals.max(initial=0)))


def _fell_steadily(losses: list[float]) -> bool:
    if not losses or losses[-1] >= losses[0] * (1 - _LEAST_CHANGE):
        return False
    return bool((losses <= _STEADY * np.minimum.accumulate(losses) + _LEAST_NATS).all())


def _pattern(points: list[Point], others: list[list[Point]], training: list[float]) -> str | None:
    """Name why a set got worse, only if the other explanation does not fit the curves.

    Args:
        others: The evaluations of the other sets.
        training: The training losses from the set's best step on.
    """
    best = min(points, key=_loss)
    was_learnt = points[0].loss > _STEADY * best.loss
    improved = []  # the other sets that have improved since, each with its loss at that time
    for other in others:
        then = next((each for each in other if each.step >= best.step), other[-1])
        if _is_above(then, other[-1], other):
            improved.append(then)
    if was_learnt and not improved and _fell_steadily(training) and training[-1] < best.loss:
        return "overfitting"
    # A sample of the training data improves under overfitting too, but it is never the harder of the two.
    if points[0].loss <= (1 + _LEAST_CHANGE) * best.loss and any(_is_above(then, best, points) for then in improved):
        return "forgetting"
    return None
