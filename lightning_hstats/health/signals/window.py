"""The steps that wait to be judged, in a form that merges over ranks."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from lightning_hstats.health.signals.collector import LOG_UNIT, StepSummary
from lightning_hstats.metrics.mergeable import Mergeable
from lightning_hstats.records.base import Array
from lightning_hstats.records.signals import Signal

_ID_BITS = 31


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
        for step in steps:
            numbers[step.index % len(numbers)] = step.index + 1
        for signal in (*self._additive, *self._extremes):
            terms = list(_terms(signal, steps))
            if not terms:
                continue
            indices, *columns = zip(*terms, strict=True)
            layers, values, others = map(np.concatenate, columns)
            slots = np.repeat(indices, [len(each) for each in columns[0]]) % len(numbers)
            kept = ~np.isnan(values)
            at, values, others = (layers[kept].astype(int), slots[kept]), values[kept], others[kept]
            if signal in self._extremes:
                keys = _keys(-values if signal.merge == "min" else values, others)
                np.maximum.at(peaks[..., self._extremes.index(signal)], at, keys)
            else:
                np.add.at(sums[:, :, self._additive.index(signal)], at, np.stack([values, others], 1))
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
        values = {s.name: finish(s.merge, *sums[:, column]) for column, s in enumerate(self._additive)}
        ids = {}
        for signal, keys in zip(self._extremes, peaks, strict=True):
            bits = (keys >> _ID_BITS) - 2**31
            found = np.where(bits < 0, bits ^ 0x7FFFFFFF, bits).astype(np.int32).view(np.float32)
            found = np.where(np.isfinite(found), -found if signal.merge == "min" else found, np.inf)
            values[signal.name], ids[signal.name] = np.where(keys > 0, found, np.nan), keys % 2**_ID_BITS
        with np.errstate(over="ignore"):
            return numbers[slots] - 1, {name: each.astype(np.float32) for name, each in values.items()}, ids


def _terms(signal: Signal, steps: Sequence[StepSummary]) -> Iterator[tuple[int, Any, Any, Any]]:
    """Yield a step, some rows, and for each row a total and its weight, or an extreme and its token's id."""
    extreme = signal.merge in ("max", "min")
    for step in steps:
        if (given := step.values.get(signal.name)) is not None:
            if signal.merge == "norm_ratio":
                values, weights = np.reshape(given, (2, -1))
            else:
                values = np.array(given, float, ndmin=1)
                values = np.log1p(values / LOG_UNIT) if signal.merge == "geometric_mean" else values
                weights = np.full(len(values), float(not extreme))
            yield step.index, np.arange(len(values)), values, weights
        for summary in step.passes:
            tokens = summary.signals.get(signal.name)
            if tokens and tokens.counts.any():
                values = np.fmin(tokens.peaks if extreme else tokens.totals.sum(1), np.inf)  # NaN becomes +inf
                yield (
                    step.index,
                    summary.rows,
                    values,
                    tokens.ids if extreme else np.full(len(values), tokens.counts.sum()),
                )
            elif signal.name == "depth":
                depths = np.arange(len(summary.rows)) + (summary.rows[0] if summary.is_partial else 0)
                yield step.index, summary.rows, depths, np.ones(len(summary.rows))
            elif (pair := summary.totals.get(signal.name)) is not None:
                yield step.index, [0], pair[:1], [1] if signal.merge == "sum" else pair[1:]


def _keys(values: Array, ids: Array) -> Array:
    """Pack float32 values and ids into positive integers that are ordered as the values are, non-finite ones last."""
    with np.errstate(over="ignore"):
        bits = np.where(np.isfinite(values), values, np.inf).astype(np.float32).view(np.int32).astype(np.int64)
    keys: Array = (np.where(bits < 0, bits ^ 0x7FFFFFFF, bits) + 2**31) << _ID_BITS | ids.astype(int) % 2**_ID_BITS
    return keys
