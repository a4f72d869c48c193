"""`JumpNorms`: how far hidden states move between tokens, steps and segments."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby

import torch
from torch import Tensor

from lightning_hstats.errors import SetupError, warn, whole_number
from lightning_hstats.functional import jumps
from lightning_hstats.metrics import LogHistogram
from lightning_hstats.metrics.mergeable import Mergeable
from lightning_hstats.model.backlog import Backlog, joined
from lightning_hstats.model.probe import ProbeLost
from lightning_hstats.model.seen import Pass, States
from lightning_hstats.monitors.base import Context, Monitor
from lightning_hstats.records.base import Record
from lightning_hstats.records.jumps import Jumps

_MEASURES = ("distance", "norm_change")


class JumpNorms(Monitor):
    """Distributions of the distance and the norm change, per block, at token, step and segment level.

    Args:
        every_n_steps: the length of a window. Every token in it counts; step jumps are those of its last update.
        boundary_ids: the tokens that end a segment. By default, the tokenizer's that end a sentence or a line.
    """

    wants = frozenset({"norms", "probe"})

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
            raise SetupError(f"`boundary_ids` holds {max(self.boundary_ids or [])}, but the model has {size} tokens.")
        names = ["norm", *(f"{measure}/{level}" for measure in _MEASURES for level in ("token", "segment"))]
        self._windows = {name: LogHistogram(len(context.blocks)).to(context.device) for name in names}
        self._before: States | None = None
        self._backlog = Backlog()

    def boundaries(self) -> Sequence[int]:
        return self.context.vocabulary.segment_ends() if self.boundary_ids is None else self.boundary_ids

    def check(self) -> None:
        if (problem := self.context.probe.problem) and self.context.ranks.rank == 0:
            warn(f"JumpNorms logs no step jumps. {problem}")

    def before_step(self, step: int) -> None:
        self._before = self.context.probe.states() if self.context.probe.usable else None

    def observe(self, seen: Pass) -> None:
        if self._backlog.add(seen):
            self.flush()

    def flush(self) -> None:
        for _, as_deep in groupby(self._backlog.take(), lambda seen: len(seen.order)):
            self._count(list(as_deep))

    def _count(self, passes: list[Pass]) -> None:
        windows = self._windows
        norms, follows = joined((seen.norms for seen in passes), 1), joined(seen.tokens.follows for seen in passes)
        windows["norm"].update(norms, joined(seen.tokens.real for seen in passes))
        windows["distance/token"].update(joined((seen.distances for seen in passes), 1), follows)
        windows["norm_change/token"].update(norms.diff().abs_(), follows[1:])  # a row's first place follows nothing
        if segments := [seen.segments for seen in passes if seen.segments is not None]:
            distances, changes, masks = zip(*segments, strict=True)
            paired = joined(masks)
            windows["distance/segment"].update(joined(distances, 1), paired)
            windows["norm_change/segment"].update(joined(changes, 1), paired)

    def windows(self) -> Mapping[str, Mergeable]:
        return self._windows

    def report(self, step: int) -> Iterable[Record]:
        histograms, floor = dict(self._windows), None
        before, self._before = self._before, None
        with suppress(ProbeLost):
            if before is not None:
                after = self.context.probe.states()
                pairs = list(zip(before.values, after.values, strict=False))  # a looped model's depth may change
                measured = {
                    "distance": [jumps.distances(old, new) for old, new in pairs],
                    "norm_change": [(jumps.norms(new) - jumps.norms(old)).abs() for old, new in pairs],
                }
                for measure, values in measured.items():
                    histograms[f"{measure}/step"] = histogram = LogHistogram(len(pairs))
                    histogram.update(torch.stack(values).cpu())
                if (rerounded := self.context.probe.rerounded_states()) is not None:
                    floor = jumps.distances(after.values, rerounded.values).median(1).values.cpu().numpy()
        if self.context.ranks.rank:
            return []
        found = {name: histogram.distribution() for name, histogram in histograms.items()}
        distance, norm_change = (
            {
                level: each
                for level in ("token", "step", "segment")
                if (each := found.get(f"{measure}/{level}")) and each.last_layer is not None
            }
            for measure in _MEASURES
        )
        return [Jumps(step=step, distance=distance, norm_change=norm_change, norm=found["norm"], rounding_floor=floor)]
