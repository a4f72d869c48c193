"""`JumpNorms`: how far hidden states move between tokens, steps and segments."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_hstats.errors import SetupError, warn, whole_number
from lightning_hstats.functional import jumps
from lightning_hstats.metrics import LogHistogram
from lightning_hstats.metrics.mergeable import Mergeable
from lightning_hstats.model.capture.backlog import Backlog, joined
from lightning_hstats.model.capture.passes import Pass, Step
from lightning_hstats.model.probe.probe import NoProbe
from lightning_hstats.model.probe.runner import States
from lightning_hstats.monitors.base import Context, Monitor
from lightning_hstats.records.base import Array, Record
from lightning_hstats.records.jumps import Distribution, Jumps

_MEASURES = ("distance", "norm_change")
_MOST_VALUES = 2**22  # of states that are subtracted at once


class _StepJumps(NamedTuple):
    step: int
    rounding_floor: dict[int, float]  # by row


class _Pairs(NamedTuple):
    """The probe's states in two passes, both ``[rows, tokens, width]``."""

    rows: list[int]
    old: Tensor
    new: Tensor

    def distances(self) -> Tensor:
        layers = max(1, _MOST_VALUES // max(1, self.old.shape[1] * self.old.shape[2]))
        chunks = zip(self.old.split(layers), self.new.split(layers), strict=True)
        return torch.cat([jumps.distances(old, new) for old, new in chunks])


class _Start(NamedTuple):
    step: int  # the first on which the probe ran
    states: States  # before its update; they are kept on rank 0's host alone


class JumpNorms(Monitor):
    """Logs how far each block's hidden states move between tokens, between segments, and in one update.

    Args:
        every_n_steps: How often to log. Token and segment jumps cover every token since the last log. Step jumps cover
            only the last update.
        boundary_ids: The tokens that end a segment. By default, the tokens that end a sentence or a line.

    Example:
        >>> from lightning_hstats import HStats
        >>> callback = HStats(extra=[JumpNorms(every_n_steps=10)])
    """

    wants = frozenset({"norms", "probe"})
    may_be_late = True

    def __init__(self, *, every_n_steps: int = 50, boundary_ids: Iterable[int] | None = None) -> None:
        super().__init__(every_n_steps=every_n_steps)
        if boundary_ids is not None and (isinstance(boundary_ids, str) or not isinstance(boundary_ids, Iterable)):
            raise SetupError(f"`boundary_ids` must be a list of token ids, but is {boundary_ids!r}.")
        listed = boundary_ids.tolist() if isinstance(boundary_ids, Tensor) else boundary_ids
        self.boundary_ids = None if listed is None else [whole_number("boundary_ids", i, least=0) for i in listed]

    def start(self, context: Context) -> None:
        super().start(context)
        size = context.vocabulary.size
        if size and max(self.boundary_ids or [0]) >= size:
            raise SetupError(
                f"`boundary_ids` contains {max(self.boundary_ids or [])}, but the model has {size} tokens."
            )
        # Pairs with a document's first token are counted apart, and joined with the other token pairs in a report.
        names = [
            "norm",
            "first_pairs",
            *(f"{measure}/{level}" for measure in _MEASURES for level in ("token", "segment")),
        ]
        self._windows = {name: LogHistogram(len(context.blocks)).to(context.device) for name in names}
        # Of the latest update that was measured. They are this rank's own, so they are no windows.
        self._of_update = {f"{each}/step": LogHistogram(len(context.blocks)).to(context.device) for each in _MEASURES}
        self._all_pairs = LogHistogram().to(context.device)  # made once: only the garbage collector frees a metric
        self._backlog = Backlog()
        self._before: States | None = None  # the probe's states before the update of the step in progress
        self._update: _StepJumps | None = None  # the latest that was measured in this window
        self._start: _Start | None = None
        context.boundary_ids += context.vocabulary.segment_ends() if self.boundary_ids is None else self.boundary_ids

    def check(self) -> None:
        context = self.context
        if context.description.divided_by:
            raise NoProbe
        if context.probe.problem and context.ranks.rank == 0 and not context.inspecting:
            warn(f"JumpNorms logs no step jumps. {context.probe.problem}")

    def before_step(self, step: int) -> None:
        self._before = self.context.probe.states()
        self._remember_start(step, self._before)

    def _remember_start(self, step: int, states: States) -> None:
        if self._start is None:
            kept = states.values[:, :0] if self.context.ranks.rank else states.values
            self._start = _Start(step, States(kept.to("cpu", copy=True), states.order))

    def end_step(self, step: Step) -> None:
        before, self._before = self._before, None
        if before is None:
            return
        # A loss scaler skips the update after an overflow.
        if not (step.loss_scaled and before.values.equal(self.context.probe.states().values)):
            self._update = self._step_jumps(step.index, before)

    def state_dict(self) -> dict[str, Any]:
        # The first states are too large for a checkpoint, but a series of inspected ones hands them on in memory.
        return {"start": self._start} if self.context.inspecting else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start = state.get("start")

    def close(self) -> None:
        self._start = self._before = None

    def observe(self, seen: Pass) -> None:
        if self._backlog.add(seen):
            self.flush()

    def flush(self) -> None:
        for rows, alike in groupby(self._backlog.take(), lambda seen: seen.rows):
            self._count(list(alike), rows)

    def _count(self, passes: list[Pass], rows: Sequence[int]) -> None:
        add = {name: partial(each.add, rows=rows, kernels=self.context.kernels) for name, each in self._windows.items()}
        norms, follows = joined((seen.norms for seen in passes), 1), joined(seen.tokens.follows for seen in passes)
        add["norm"](norms, joined(seen.tokens.token_mask for seen in passes))
        first = self._windows["first_pairs"], joined(seen.tokens.position for seen in passes) == 1
        add["distance/token"](joined((seen.distances for seen in passes), 1), follows, apart=first)
        add["norm_change/token"](norms.diff().abs_(), follows[1:])  # a row's first token follows nothing
        if segments := [seen.segments for seen in passes if seen.segments is not None]:
            distances, changes, masks = zip(*segments, strict=True)
            paired = joined(masks)
            add["distance/segment"](joined(distances, 1), paired)
            add["norm_change/segment"](joined(changes, 1), paired)

    def windows(self) -> Mapping[str, Mergeable]:
        return self._windows

    def report(self, step: int) -> Iterable[Record]:
        update = None if self.context.probe.lost else self._update  # it may have been lost on another rank
        self._update = None
        since_start = self._since_start()
        if self.context.inspecting:
            with suppress(NoProbe):
                self._remember_start(step, self.context.probe.states())
        if self.context.ranks.rank:
            return []
        histograms, layers = self._windows | (self._of_update if update else {}), self.context.layers
        histograms["later_pairs"] = histograms["distance/token"]
        self._all_pairs.join(histograms["later_pairs"], histograms["first_pairs"])
        histograms["distance/token"] = self._all_pairs
        rows = layers.in_running_order({row for each in histograms.values() for row in each.used_rows()})
        found = {name: histogram.distribution(rows) for name, histogram in histograms.items()}
        labels = tuple(map(layers.label, rows))
        record = Jumps(
            step=step,
            distance=_by_level(found, "distance"),
            norm_change=_by_level(found, "norm_change"),
            norm=found["norm"],
            rounding_floor=_by_row(update.rounding_floor, rows) if update else None,
            first_pairs=found["first_pairs"],
            later_pairs=found["later_pairs"],
            update_step=update.step if update else None,
            since_start=_by_row(since_start, rows),
            start_step=self._start.step if self._start and since_start else None,
            layers=None if labels == tuple((row, 0) for row in range(len(rows))) else labels,
        )
        return [record]

    def _step_jumps(self, step: int, before: States) -> _StepJumps:
        """Measure the update of ``step`` on the probe."""
        after, rerounded = self.context.probe.states(), self.context.probe.rerounded_states()
        pairs = self._paired(before, after)
        changes = (jumps.norms(pairs.new) - jumps.norms(pairs.old)).abs()
        for histogram, values in zip(self._of_update.values(), (pairs.distances(), changes), strict=True):
            histogram.reset()
            histogram.add(values.to(self.context.device), None, pairs.rows, kernels=self.context.kernels)
        floor = {}
        if rerounded is not None:
            pairs = self._paired(after, rerounded)
            floor = dict(zip(pairs.rows, pairs.distances().cpu().median(1).values.tolist(), strict=True))
        return _StepJumps(step, floor)

    def _since_start(self) -> dict[int, float]:
        """Return by row the median distance of the probe's states from their first, relative to their norm then."""
        if self._start is None:
            return {}
        try:
            now = self.context.probe.states()  # on every rank, since a sharded model's pass is collective
        except NoProbe:
            return {}
        if self.context.ranks.rank > 0:
            return {}
        pairs = self._paired(self._start.states, States(now.values.cpu(), now.order))
        shares = (pairs.distances() / jumps.norms(pairs.old)).quantile(0.5, dim=1) if pairs.rows else torch.zeros(0)
        return dict(zip(pairs.rows, shares.tolist(), strict=True))

    def _paired(self, first: States, second: States) -> _Pairs:
        """A looped model's depth may change, so only the rows that both passes have are kept."""
        one, other = self.context.layers.rows(first.order), self.context.layers.rows(second.order)
        if one == other:
            return _Pairs(list(one), first.values, second.values)
        rows = [row for row in one if row in other]
        old, new = [one.index(row) for row in rows], [other.index(row) for row in rows]
        return _Pairs(rows, first.values[old], second.values[new])


def _by_level(found: Mapping[str, Distribution], measure: str) -> dict[str, Distribution]:
    """Return the distributions of one measure, at the levels at which anything was counted."""
    levels = {level: found.get(f"{measure}/{level}") for level in ("token", "step", "segment")}
    return {level: each for level, each in levels.items() if each is not None and each.last_layer is not None}


def _by_row(values: Mapping[int, float], rows: Sequence[int]) -> Array | None:
    return np.array([values.get(row, np.nan) for row in rows], np.float32) if values else None
