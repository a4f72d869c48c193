"""`DataLoss`: the loss of each source of data, the worst rows, and what is trained."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_hstats.errors import whole_number
from lightning_hstats.metrics.data import Counts, RawRow, SourceSums, WorstRows
from lightning_hstats.metrics.mergeable import Mergeable
from lightning_hstats.model.capture.documents import DocumentReader, raw_rows
from lightning_hstats.model.capture.passes import Pass
from lightning_hstats.monitors.base import Context, Monitor
from lightning_hstats.records.base import Record
from lightning_hstats.records.data import GAP, OTHER, DataWindow, Row, TokenCounts


class DataLoss(Monitor):
    """Logs the loss per data source, keeps the samples with the highest loss, and counts the trained tokens.

    To name each sample's source, add a ``source``, ``domain``, ``channel`` or ``dataset`` field to the batch, or use
    `Tokens`. `SpikeAlerts` monitors each source's loss. ``read_run(...).to_pandas("rows")`` lists the worst sequences.

    Args:
        every_n_steps: How often to log the training losses and counts.
        run_head_every_n_steps: The same as in `PositionLoss`. The two monitors share their passes through the head. By
            default, this one requests one pass per window.

    Example:
        >>> from lightning_hstats import HStats
        >>> callback = HStats(extra=[DataLoss(every_n_steps=10)])
    """

    wants = frozenset({"losses"})
    reports_first_step = needs_training = may_be_late = True

    def __init__(self, *, every_n_steps: int = 50, run_head_every_n_steps: int | None = None) -> None:
        super().__init__(every_n_steps=every_n_steps)
        period = every_n_steps if run_head_every_n_steps is None else run_head_every_n_steps
        self.run_head_every_n_steps = whole_number("run_head_every_n_steps", period, most=every_n_steps)

    def start(self, context: Context) -> None:
        super().start(context)
        self._names = [OTHER]
        self._sources = self._new_sums()
        self._by_step: SourceSums | None = None
        self._counts, self._worst = Counts().to(context.device), WorstRows()
        self._reader = DocumentReader("hardest")
        self._example: DocumentReader | None = DocumentReader("first") if context.ranks.rank == 0 else None
        self._evaluation: dict[str, tuple[DocumentReader, SourceSums]] = {}
        self._of_split: dict[str, SourceSums] = {}  # made once: only the garbage collector frees a metric
        self._longest = 0
        self._has_sources = False

    def _new_sums(self, slots: int = 1) -> SourceSums:
        return SourceSums(self._names, slots).to(self.context.device)

    def signal_window(self, steps: int) -> SourceSums:
        """Return a window that also gets each source's loss by step. Its owner merges and resets it."""
        self._by_step = self._new_sums(steps)
        return self._by_step

    def observe(self, seen: Pass) -> None:
        if not seen.tokens.has_targets:
            return
        self._reader.add(seen)
        self._has_sources |= seen.sources is not None
        if self._example is not None and not self._example.has_passes:
            self._example.add(seen)

    def flush_sources(self) -> None:
        """Bring the `signal_window` up to date."""
        if self._has_sources:
            self.flush()

    def flush(self) -> None:
        tables, hardest = self._reader.take()
        for table in tables:
            has_ended = np.isin(table.closing, self.context.special_ids.ends).sum(1) > 0
            self._counts.update(table.length, table.trained, has_ended, table.positions)
            by_source = table.by_source()
            self._sources.update(by_source)
            if self._by_step is not None:
                self._by_step.update(by_source)
        for raw in raw_rows(tables, hardest, self._worst.is_wanted, self.context.ranks.rank, shift=self._shifts):
            self._worst.update(raw)

    @property
    def _shifts(self) -> bool:
        return self.context.description.causal and self.context.description.latest_seen != -1

    def windows(self) -> Mapping[str, Mergeable]:
        return {"sources": self._sources, "counts": self._counts, "rows": self._worst}

    def report(self, step: int) -> Iterable[Record]:
        example = self._take_example()
        if self._reader.has_passes:  # the report after the first step, for which no window is merged
            return [] if example is None else [DataWindow(step=step, split="train", example=example)]
        counts, rows = self._counts.read() + TokenCounts(longest=self._longest), self._take_rows()
        self._longest = counts.longest
        if not counts.rows and not rows:
            return []
        return [replace(_by_source(step, "train", self._sources), counts=counts, rows=rows, example=example)]

    def report_unsaved(self, step: int) -> Iterable[Record]:
        rows = self._take_rows()
        return [DataWindow(step=step, split="train", rows=rows)] if rows else []

    def _take_rows(self) -> tuple[Row, ...]:
        new = self._worst.take_new()
        return tuple(map(self._decoded, new)) if self.context.ranks.rank == 0 else ()

    def _take_example(self) -> Row | None:
        if self._example is None:
            return None
        for raw in raw_rows(*self._example.take(), math.isfinite, 0, shift=self._shifts):
            self._example = None
            return self._decoded(raw)
        return None

    def _decoded(self, raw: RawRow) -> Row:
        each = self.context.vocabulary.each
        if min(raw.ids) >= 0:
            return replace(raw.row, words=each(raw.ids))
        gap = int(np.argmin(raw.ids))
        return replace(raw.row, words=(*each(raw.ids[:gap]), GAP, *each(raw.ids[gap + 1 :])))

    def evaluation_windows(self, splits: Sequence[str]) -> Sequence[Mergeable]:
        self._of_split |= {split: self._new_sums() for split in splits if split not in self._of_split}
        self._evaluation = {split: (DocumentReader("none"), self._of_split[split]) for split in splits}
        for split in splits:
            self._of_split[split].reset()
        return [sums for _, sums in self._evaluation.values()]

    def observe_evaluation(self, seen: Pass) -> None:
        if seen.sources is not None and seen.tokens.targets is not None:
            self._evaluation[seen.split][0].add(seen)

    def flush_evaluation(self) -> None:
        for reader, sums in self._evaluation.values():
            for table in reader.take()[0]:
                sums.update(table.by_source())

    def report_evaluation(self, step: int) -> Iterable[Record]:
        records = [_by_source(step, split, sums) for split, (_, sums) in self._evaluation.items()]
        return [record for record in records if record.sources]

    def state_dict(self) -> dict[str, Any]:
        return {"names": list(self._names), "worst": dict(self._worst.scores), "longest": self._longest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._names[:], self._worst.scores, self._longest = state["names"], dict(state["worst"]), state["longest"]
        self._example = None

    def close(self) -> None:
        self._reader, self._example, self._evaluation = DocumentReader("hardest"), None, {}


def _by_source(step: int, split: str, window: SourceSums) -> DataWindow:
    sums = {name: each[0] for name, each in window.read().items() if each[0, 2]}
    losses, scored, trained = np.reshape(list(sums.values()), (-1, 3)).T
    with np.errstate(invalid="ignore"):
        means = losses / scored
    return DataWindow(step=step, split=split, sources=tuple(sums), losses=means, tokens=trained.astype(np.int64))
