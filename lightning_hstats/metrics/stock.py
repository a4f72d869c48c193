"""Using one of torchmetrics' own classes as a monitor's window."""

from typing import Any

import torch
from torchmetrics import Metric

from lightning_hstats.errors import SetupError
from lightning_hstats.metrics.mergeable import Mergeable

_OPS = {"dim_zero_sum": ("sum", 1), "dim_zero_max": ("max", 1), "dim_zero_min": ("max", -1)}


class StockWindow(Mergeable):
    """Mirrors a metric whose states merge by sum, maximum or minimum, so that it shares the monitors' collectives."""

    def __init__(self, name: str, metric: Any) -> None:
        super().__init__()
        if not isinstance(metric, Metric):
            raise SetupError(f"The window `{name}` must be a torchmetrics Metric, but is {metric!r:.60}.")
        metric.sync_on_compute = metric._to_sync = False  # `report` gets it merged already
        self._metric, self._signs = [metric], {}  # in a list, so that it is no child module
        for state, reduction in metric._reductions.items():
            value = getattr(metric, state)
            if getattr(reduction, "__name__", None) not in _OPS or not isinstance(value, torch.Tensor):
                raise SetupError(
                    f"The window `{name}`, a {type(metric).__name__}, cannot be merged over ranks exactly: its state "
                    f"`{state}` is not a sum, maximum or minimum. Use a metric such as MeanMetric, SumMetric or "
                    "MaxMetric."
                )
            op, self._signs[state] = _OPS[reduction.__name__]  # type: ignore[union-attr]
            self.declare(f"of_{state}", (value.numel(),), op)

    def update(self) -> None:
        """Copy the metric's states."""
        for state, sign in self._signs.items():
            setattr(self, f"of_{state}", getattr(self._metric[0], state).to(self.device).double().flatten() * sign)

    def compute(self) -> None:
        """The monitor computes from its own metric."""

    def before_merge(self) -> None:
        self.update()

    def after_merge(self) -> None:
        (metric,) = self._metric
        for state, sign in self._signs.items():
            own = getattr(metric, state)
            setattr(metric, state, (getattr(self, f"of_{state}") * sign).to(own).view(own.shape))
        metric._computed, metric._update_count = None, max(1, metric._update_count)

    def reset(self) -> None:
        super().reset()
        with torch.inference_mode(False):
            self._metric[0].reset()

    def stored(self) -> dict[str, Any]:
        self.update()
        return super().stored()

    def restore(self, states: dict[str, Any]) -> None:
        super().restore(states)
        self.after_merge()


def as_window(name: str, metric: Any) -> Mergeable:
    """Return what a monitor lists among its windows in a form that merges. Raises `SetupError` if there is none."""
    return metric if isinstance(metric, Mergeable) else StockWindow(name, metric)
