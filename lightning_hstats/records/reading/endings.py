"""How an alert ended, for runs that did not store it: those of 0.1.0 and 0.2.0."""

from functools import cached_property

import numpy as np

from lightning_hstats.records.alerts import Alert, Signals, with_ending
from lightning_hstats.records.base import Array
from lightning_hstats.records.reading.runs import History
from lightning_hstats.records.signals import Signal
from lightning_hstats.records.views.signals import SignalHistory, declarations, signal_history

_CALM_VALUES = 5  # in a row near the baseline: fewer could be the noise of a signal that stays away
_NEAR_BASELINE = 0.25  # of the way from the baseline to the alert's value, on the signal's scale
_LASTING_STEPS = 25  # a signal that has stayed away for fewer may still come back
_LOSS_STEPS = 20  # whose median is the level of the loss
_LOSS_NOISE = 1.1  # the factor by which that level moves in a healthy run


class InferredEndings:
    """Finds how a run's alerts ended from its stored signals. Each signal is read once."""

    def __init__(self, history: History) -> None:
        self._records = history.snapshots(Signals)
        self._signals: dict[str, SignalHistory] = {}

    def fill_in(self, alert: Alert) -> Alert:
        """Return an alert with how it ended, if that is not known yet and its signal shows it."""
        if alert.ended is not None or alert.signal not in self._declared:
            return alert
        signal = self._declared[alert.signal]
        series = self._read(signal)
        later = series.steps >= alert.step
        steps, calm = series.steps[later], _is_calm(alert, signal, series.of_block(alert.layer, alert.call)[later])
        if calm is None or len(steps) < _CALM_VALUES or calm.all():
            return alert
        # A drift's onset lies before its signal is far from the baseline, and those first steps are no recovery.
        calm[: calm.argmin()] = False
        stays_calm = np.lib.stride_tricks.sliding_window_view(calm, _CALM_VALUES).all(1)
        if stays_calm.any() and not self._loss_is_worse(alert.step):
            return with_ending(alert, "passed", int(steps[stays_calm.argmax()]) - alert.step)
        if steps[-1] - alert.step >= _LASTING_STEPS:
            return with_ending(alert, "lasted", int(steps[-1]) - alert.step)
        return alert

    @cached_property
    def _declared(self) -> dict[str, Signal]:
        return declarations([self._records])

    def _read(self, signal: Signal) -> SignalHistory:
        if signal.name not in self._signals:
            self._signals[signal.name] = signal_history(self._records, signal)
        return self._signals[signal.name]

    def _loss_is_worse(self, onset: int) -> bool:
        """Tell whether the latest loss is above that before ``onset``. One signal can calm down in a ruined run."""
        loss = self._read(Signal("loss"))
        before = loss.values[loss.steps < onset][-_LOSS_STEPS:]
        latest = loss.values[loss.steps > onset][-_LOSS_STEPS:]
        return bool(before.size and latest.size and np.median(latest) > _LOSS_NOISE * np.median(before))


def _is_calm(alert: Alert, signal: Signal, values: Array) -> Array | None:
    """Tell at which steps ``[steps, rows]`` values are normal. ``None`` if the alert names no level."""
    calm = ~np.isinf(values)
    if alert.kind != "non_finite":
        if alert.value is None or alert.baseline is None or alert.value == alert.baseline:
            return None
        baseline, extreme = signal.scaled(np.array([alert.baseline, alert.value]))
        calm &= ~((signal.scaled(values) - baseline) / (extreme - baseline) > _NEAR_BASELINE)
    return np.asarray(calm.all(1))
