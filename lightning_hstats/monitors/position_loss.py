"""`PositionLoss`: the loss against the length of the context."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from lightning_hstats.errors import SetupError, whole_number
from lightning_hstats.metrics import LossByPosition
from lightning_hstats.metrics.loss_by_position import document_groups
from lightning_hstats.metrics.mergeable import Mergeable
from lightning_hstats.model.capture.backlog import Backlog, joined
from lightning_hstats.model.capture.passes import Pass
from lightning_hstats.model.probe.probe import NoProbe
from lightning_hstats.monitors.base import Context, Monitor
from lightning_hstats.outputs.console import say
from lightning_hstats.records.base import Record

_HEAD_PERIOD = 10  # steps; a pass through the head is about 7% of the step of a 1B model
_LEAST_HEAD_RUNS = 5  # in a window


class _Windows(NamedTuple):
    document: LossByPosition  # by position in the document
    answer: LossByPosition  # by position in a run of supervised tokens that follows masked ones


class PositionLoss(Monitor):
    """Logs the loss by token position, with a power-law fit, the in-context score and log Z.

    Args:
        every_n_steps: How often to log the training curve. Each validation or test run logs its own curve.
        run_head_every_n_steps: Only used with a fused loss that returns neither logits nor log-probabilities. HStats
            then runs the head itself, at this interval. The default is 10, or less if `every_n_steps` is below 50. Pass
            1 to count every training token. Validation and test curves always count every token.

    Example:
        >>> from lightning_hstats import HStats
        >>> callback = HStats(extra=[PositionLoss(every_n_steps=100)])
    """

    wants = frozenset({"losses"})
    may_be_late = True

    def __init__(self, *, every_n_steps: int = 50, run_head_every_n_steps: int | None = None) -> None:
        super().__init__(every_n_steps=every_n_steps)
        if run_head_every_n_steps is None:
            run_head_every_n_steps = max(1, min(_HEAD_PERIOD, self.every_n_steps // _LEAST_HEAD_RUNS))
        self.run_head_every_n_steps = whole_number("run_head_every_n_steps", run_head_every_n_steps, most=every_n_steps)

    def start(self, context: Context) -> None:
        super().start(context)
        self._training = self._new_windows()
        self._backlog = Backlog()
        self._evaluation: dict[str, _Windows] = {}  # of the splits that are being evaluated
        self._of_split: dict[str, _Windows] = {}  # made once: only the garbage collector frees a metric
        self._told_empty: set[str] = set()
        self._has_curves = False  # then a run's last few steps may well have had no pass through the head

    def check(self) -> None:
        if (reason := self.context.description.no_losses) is not None:
            raise SetupError(reason) if reason else NoProbe

    def observe(self, seen: Pass) -> None:
        if seen.split == "train" and self._backlog.add(seen):
            self.flush()

    def flush(self) -> None:
        _add(self._training, self._backlog.take())

    def windows(self) -> Mapping[str, Mergeable]:
        return {"train": self._training.document, "train/answer": self._training.answer}

    def report(self, step: int) -> Iterable[Record]:
        return self._curves(step, {} if self.context.inspecting else {"train": self._training})

    def evaluation_windows(self, splits: Sequence[str]) -> Sequence[Mergeable]:
        self._of_split |= {split: self._new_windows() for split in splits if split not in self._of_split}
        self._evaluation = {split: self._of_split[split] for split in splits}
        windows = [window for windows in self._evaluation.values() for window in windows]
        for window in windows:
            window.reset()
        return windows

    def observe_evaluation(self, seen: Pass) -> None:
        _add(self._evaluation[seen.split], [seen])

    def report_evaluation(self, step: int) -> Iterable[Record]:
        return self._curves(step, self._evaluation)

    def _new_windows(self) -> _Windows:
        return _Windows(*(LossByPosition().to(self.context.device) for _ in _Windows._fields))

    def _curves(self, step: int, windows: Mapping[str, _Windows]) -> list[Record]:
        if self.context.ranks.rank or self.context.description.no_losses or self.context.description.divided_by:
            return []
        curves: list[Record] = []
        drops_first_step = self.context.description.latest_seen == -1  # start-up has corrected the targets since
        for split, window in windows.items():
            curve = window.document.curve(step, split, causal=self.context.description.causal)
            answer = window.answer.curve(step, split) if self.context.description.causal else None
            if answer is not None and answer.counts.size:
                curve = replace(curve, answer=answer)
            if curve.counts.size or curve.non_finite:
                curves.append(curve)
                self._has_curves |= split == "train"
            elif split not in self._told_empty and not (split == "train" and (self._has_curves or drops_first_step)):
                self._told_empty.add(split)
                say(
                    f"HStats: no loss curve for {split} at step {step}, because no pass had both logits and known "
                    "targets. If the data has targets, pass `batch_fn`. With a Recorder, call `start_batch` and "
                    "`end_batch`."
                )
        return curves


def _add(windows: _Windows, passes: list[Pass]) -> None:
    if scored := [seen for seen in passes if seen.losses is not None]:
        columns = ((s.losses, s.log_z, s.tokens.targets, s.tokens.position, s.tokens.follows) for s in scored)
        losses, log_z, targets, position, follows = map(joined, zip(*columns, strict=True))
        length = max(seen.tokens.ids.shape[1] for seen in scored)
        group = document_groups(targets, position)
        windows.document.add(losses, log_z, targets, position, length=length, group=group)
        index = torch.arange(len(targets), device=targets.device)
        goes_on = follows & (targets >= 0).roll(1)
        in_answer = index - index.masked_fill(goes_on, 0).cummax(0).values
        of_answers = targets.masked_fill(in_answer >= position, -1)
        windows.answer.add(losses, log_z, of_answers, in_answer, length=length, group=group)
