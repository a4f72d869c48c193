"""The base of all metrics: state that merges by sums and maxima, and may grow along its first dimension."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_hstats.distributed import Ranks, Share, with_rows


class Mergeable(Metric):
    """A metric whose states start at zero, are int64 or float64, and under "max" are not NaN."""

    full_state_update = True
    is_differentiable = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._ops: dict[str, str] = {}
        self._agreed_rows: dict[str, int] = {}

    def declare(self, name: str, shape: Sequence[int], op: str, dtype: torch.dtype = torch.float64) -> None:
        """Add a state that merges by ``op``, "sum" or "max"."""
        self.add_state(name, torch.zeros(*shape, dtype=dtype), dist_reduce_fx=op)
        self._ops[name] = op
        self._agreed_rows[name] = shape[0]

    def grow(self, rows: int, *names: str) -> None:
        """Lengthen the named states, or all, to at least ``rows``."""
        for name in names or self._ops:
            if len(getattr(self, name)) < rows:
                with torch.inference_mode(False):  # or the state could not be updated after a validation run
                    setattr(self, name, with_rows(getattr(self, name), rows))

    def reset(self) -> None:
        with torch.inference_mode(False):
            super().reset()

    def before_merge(self) -> None:
        """Bring the states up to date."""

    def after_merge(self) -> None:
        """Act on the merged states."""

    @property
    def has_rest(self) -> bool:
        """Whether this rank holds something that sums and maxima cannot merge, such as names."""
        return False

    def merge_rest(self, ranks: Ranks) -> None:
        """Merge that. It is called on all ranks, after the states have been merged, if any rank `has_rest`."""

    def stored(self) -> dict[str, Any]:
        """The states as a checkpoint holds them: only what is not zero."""
        if self.has_rest:  # several ranks have always merged before
            self.merge_rest(Ranks(self.device, alone=True))
        states = {}
        for name in self._ops:
            value = getattr(self, name).cpu()
            index = value.flatten().nonzero()[:, 0]
            if len(index):
                states[name] = {"rows": len(value), "index": index.int(), "values": value.flatten()[index]}
        return states

    def restore(self, states: dict[str, Any]) -> None:
        """Undo `stored`."""
        self.reset()
        for name, state in states.items():
            self.grow(state["rows"], name)
            value = getattr(self, name)
            value.view(-1)[state["index"].to(value.device).long()] = state["values"].to(value)

    def _apply(self, fn: Any, exclude_state: Any = "") -> Any:
        # A module that is cast to 16 bits must only move its metrics.
        return super()._apply(lambda state: state.to(fn(state.new_zeros(0)).device), exclude_state)

    def _sync_dist(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        # The inherited way costs three collectives per state, and needs the same lengths on all ranks.
        merge([self], Ranks(self.device, process_group or self.process_group))


def merge(metrics: Iterable[Mergeable], ranks: Ranks, flags: Sequence[bool] = ()) -> list[bool]:
    """Give each metric the totals of all ranks, on all ranks; return which flags any rank set."""
    metrics = list(metrics)
    for metric in metrics:
        metric.before_merge()
    places = [(metric, name) for metric in metrics for name in metric._ops]
    shares = [Share(getattr(metric, name), metric._ops[name], metric._agreed_rows[name]) for metric, name in places]
    raised = ranks.merge(shares, [*flags, *(metric.has_rest for metric in metrics)])
    for (metric, name), share in zip(places, shares, strict=True):
        value: Tensor = share.value
        setattr(metric, name, value)
        metric._agreed_rows[name] = share.rows
    for metric, has_rest in zip(metrics, raised[len(flags) :], strict=True):
        if has_rest:
            metric.merge_rest(ranks)
        metric.after_merge()
    return raised[: len(flags)]
