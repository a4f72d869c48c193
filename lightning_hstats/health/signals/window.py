"""The steps that wait to be judged, in a form that merges over ranks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_hstats.health.signals.collector import LOG_UNIT, PassSummary, StepSummary
from lightning_hstats.metrics.mergeable import Mergeable
from lightning_hstats.records.base import Array
from lightning_hstats.records.signals import Signal

_ID_BITS = 31
_Passes = tuple[list[int], list[PassSummary]]  # of one layout, and the step of each


def finish(merge: str, totals: Any, weights: Any) -> Array:
    """Turn sums into a signal's values: NaN where nothing was added, and +inf where a term was not finite."""
    with np.errstate(all="ignore"):
        if merge == "sum":
            values = totals
        elif merge == "root_of_sum":
            values = np.sqrt(totals)
        elif merge == "norm_ratio":
            values = np.sqrt(totals / weights)
        elif merge == "geometric_mean":
            values = np.expm1(totals / weights) * LOG_UNIT
        else:
            values = totals / weights
    return np.where(weights == 0, np.nan, np.where(np.isfinite(values), values, np.inf))


class SignalWindow(Mergeable):
    """Signals that are all per step (in row 0) or all per block, for any ``slots`` consecutive steps."""

    steps: torch.Tensor  # [slots]: the step plus one; step `s` lives in slot `s % slots`
    sums: torch.Tensor  # [rows, slots, signals that add up, 2]: a total and its weight
    peaks: torch.Tensor  # [rows, slots, maxima and minima]: see `_keys`; 0 where nothing was measured

    def __init__(self, signals: Sequence[Signal], slots: int) -> None:
        super().__init__()
        self._extremes = [signal for signal in signals if signal.merge in ("max", "min")]
        self._additive = [signal for signal in signals if signal not in self._extremes]
        self.declare("steps", (slots,), "max", torch.int64)
        self.declare("sums", (0, slots, len(self._additive), 2), "sum")
        self.declare("peaks", (0, slots, len(self._extremes)), "max", torch.int64)

    def update(self, steps: Sequence[StepSummary], rows: int) -> None:
        """Add steps of this rank, which hold no row from ``rows`` on."""
        self.grow(rows, "sums", "peaks")
        numbers, sums = np.zeros(self.steps.shape, np.int64), np.zeros(self.sums.shape)
        peaks = np.zeros(self.peaks.shape, np.int64)
        passes = _alike_passes(steps)
        for step in steps:
            numbers[step.index % len(numbers)] = step.index + 1
        cells, values, weights = _gathered(self._additive, steps, passes, len(numbers))
        np.add.at(sums.reshape(-1), 2 * cells, values)
        np.add.at(sums.reshape(-1), 2 * cells + 1, weights)
        cells, values, ids = _gathered(self._extremes, steps, passes, len(numbers))
        np.maximum.at(peaks.reshape(-1), cells, _keys(values, ids))
        self.sums += torch.from_numpy(sums).to(self.device)
        for state, new in ((self.steps, numbers), (self.peaks, peaks)):
            torch.maximum(state, torch.from_numpy(new).to(self.device), out=state)

    def compute(self) -> dict[str, Any]:
        return dict(zip(("steps", "values", "ids"), self.read(), strict=True))

    def read(self) -> tuple[Array, dict[str, Array], dict[str, Array]]:
        """Return the steps in order, each signal's ``[steps, rows]`` values, and the token ids behind the extremes."""
        numbers = self.steps.cpu().numpy()
        slots = np.argsort(numbers)[np.count_nonzero(numbers == 0) :]
        sums, peaks = (state.cpu().numpy()[:, slots].T for state in (self.sums, self.peaks))
        values: dict[str, Any] = dict.fromkeys(signal.name for signal in self._additive)
        bits = (peaks >> _ID_BITS) - 2**31
        found = np.where(bits < 0, bits ^ 0x7FFFFFFF, bits).astype(np.int32).view(np.float32)
        found[[signal.merge == "min" for signal in self._extremes]] *= -1
        found = np.where(peaks > 0, np.where(np.isfinite(found), found, np.inf), np.nan).astype(np.float32)
        with np.errstate(over="ignore"):
            for merge in {signal.merge for signal in self._additive}:
                alike = {signal.name: column for column, signal in enumerate(self._additive) if signal.merge == merge}
                values.update(zip(alike, finish(merge, *sums[:, list(alike.values())]).astype(np.float32), strict=True))
        names = [signal.name for signal in self._extremes]
        values.update(zip(names, found, strict=True))
        return numbers[slots] - 1, values, dict(zip(names, peaks % 2**_ID_BITS, strict=True))


class _Terms(NamedTuple):
    """What some steps or passes add to a signal."""

    steps: Sequence[int]
    rows: Sequence[int]
    values: Array  # [steps, rows]: totals or extremes
    others: Any  # broadcasts to that: the totals' weights, or the ids of the extremes' tokens


def _gathered(
    signals: Sequence[Signal], steps: Sequence[StepSummary], passes: list[_Passes], slots: int
) -> tuple[Array, Array, Array]:
    """Return all measured terms end to end: their cells in ``[rows, slots, signals]``, values and `_Terms.others`.

    A minimum's values are negated.
    """
    cells, values, others = [np.zeros(0, int)], [np.zeros(0)], [np.zeros(0)]
    first_cells: dict[tuple[Sequence[int], Sequence[int]], Array] = {}  # most signals have the same steps and rows
    for column, signal in enumerate(signals):
        for terms in _terms(signal, steps, passes):
            if (key := (tuple(terms.steps), tuple(terms.rows))) not in first_cells:
                places = np.array(terms.steps)[:, None] % slots + np.array(terms.rows, int) * slots
                first_cells[key] = places.ravel() * len(signals)
            cells.append(first_cells[key] + column)
            values.append(-terms.values.ravel() if signal.merge == "min" else terms.values.ravel())
            others.append(np.full(terms.values.shape, terms.others, float).ravel())
    kept = ~np.isnan(all_values := np.concatenate(values))
    return np.concatenate(cells)[kept], all_values[kept], np.concatenate(others)[kept]


def _alike_passes(steps: Sequence[StepSummary]) -> list[_Passes]:
    groups: dict[tuple[Any, ...], _Passes] = defaultdict(lambda: ([], []))
    for step in steps:
        for each in step.passes:
            indices, passes = groups[tuple(each.rows), each.size // each.time, each.is_partial, *each.signals]
            indices.append(step.index)
            passes.append(each)
    return list(groups.values())


def _terms(signal: Signal, steps: Sequence[StepSummary], passes: list[_Passes]) -> Iterator[_Terms]:
    name = signal.name
    measured = [(step.index, value) for step in steps if (value := step.values.get(name)) is not None]
    for _, alike in groupby(measured, lambda each: getattr(each[1], "shape", type(each[1]))):
        indices, given = zip(*alike, strict=True)
        yield _terms_of_steps(signal, indices, given)
    for indices, summaries in passes:
        if (terms := _terms_of_passes(signal, indices, summaries)) is not None:
            yield terms


def _terms_of_steps(signal: Signal, indices: Sequence[int], given: Sequence[Any]) -> _Terms:
    if signal.merge == "norm_ratio":
        values, weights = np.reshape(given, (len(given), 2, -1)).swapaxes(0, 1)
        return _Terms(indices, range(values.shape[1]), values, weights)
    values = np.array(given, float).reshape(len(given), -1)
    values = np.log1p(values / LOG_UNIT) if signal.merge == "geometric_mean" else values
    return _Terms(indices, range(values.shape[1]), values, float(signal.merge not in ("max", "min")))


def _terms_of_passes(signal: Signal, indices: Sequence[int], passes: Sequence[PassSummary]) -> _Terms | None:
    first = passes[0]
    if signal.name in first.signals:
        totals, counts, peaks, _, ids = map(np.array, zip(*(each.signals[signal.name] for each in passes), strict=True))
        is_extreme, tokens = signal.merge in ("max", "min"), counts.sum(1, keepdims=True)
        values = np.fmin(peaks if is_extreme else totals.sum(2), np.inf)  # NaN becomes +inf
        return _Terms(indices, first.rows, np.where(tokens > 0, values, np.nan), ids if is_extreme else tokens)
    if signal.name == "depth":
        depths = np.arange(len(first.rows), dtype=float) + (first.rows[0] if first.is_partial else 0)
        return _Terms(indices, first.rows, np.tile(depths, (len(passes), 1)), 1.0)
    if signal.name in first.totals:
        pairs = np.array([each.totals[signal.name] for each in passes])
        return _Terms(indices, [0], pairs[:, :1], 1.0 if signal.merge == "sum" else pairs[:, 1:])
    return None


def _keys(values: Array, ids: Array) -> Array:
    """Pack float32 values and ids into positive integers that are ordered as the values are, non-finite ones last."""
    with np.errstate(over="ignore"):
        bits = np.where(np.isfinite(values), values, np.inf).astype(np.float32).view(np.int32).astype(np.int64)
    keys: Array = (np.where(bits < 0, bits ^ 0x7FFFFFFF, bits) + 2**31) << _ID_BITS | ids.astype(int) % 2**_ID_BITS
    return keys
