"""The lines that end a fit: the verdict on its steps, and how to open the run."""

import shlex
import shutil
import sysconfig
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_hstats.figures.style import visible
from lightning_hstats.outputs.console import inform, say
from lightning_hstats.records.alerts import Incident
from lightning_hstats.records.base import End, Record, Start
from lightning_hstats.records.loss import LossCurve
from lightning_hstats.records.reading.facts import STEP_FIELDS, RunFacts, StepLog
from lightning_hstats.records.reading.objective import losses_differ
from lightning_hstats.records.reading.outcomes import Outcomes
from lightning_hstats.records.reading.validation import ValidationLog
from lightning_hstats.records.reading.verdict import verdict_of
from lightning_hstats.records.views.cards import values_of

_ADDRESS = "http://localhost:6006/#hstats"  # in a narrow window, TensorBoard hides the tab behind an arrow


class Closing(Outcomes):
    """Keeps what those lines need of the records as they pass. Reading a long run back would take minutes.

    Args:
        validation: The state of `validation` from the checkpoint, on a resume.
    """

    def __init__(self, validation: dict[str, Any] | None = None) -> None:
        self.validation = ValidationLog.restored(validation or {})
        self._window_ends: list[int] = []  # of the training curves
        self._window_means: list[float] = []
        self._kept: dict[type[Record], list[Record]] = defaultdict(list)
        self._steps = StepLog()
        self._first_step = self._last_step = 0
        self._end: End | None = None

    def add(self, record: Record) -> None:
        kind, self._last_step = type(record), max(self._last_step, record.step)
        if isinstance(record, Start):
            self._first_step = record.step
        elif isinstance(record, End):
            self._end = record
        elif isinstance(record, Incident):  # its figure's values are large
            record = replace(record, signals=record.signals.part(np.zeros(len(record.signals.steps), bool)))
        elif isinstance(record, LossCurve) and record.split == "train":
            self._window_ends.append(record.step)
            self._window_means.append(record.mean)
        self.validation.add(record)
        if kind in self.KINDS:
            self._kept[kind].append(record)
        elif kind in STEP_FIELDS:
            ((_, *values),) = values_of([record], *STEP_FIELDS[kind])
            self._steps.add(kind, record.step, *values)

    def values(self, kind: type[Record], path: str = "") -> list[tuple[str, Any]]:
        return [("", value) for _, value in values_of(self._kept[kind], path)]  # all are of one branch

    def print(self, directory: str) -> None:
        """Call it after the last record. Only the verdict on a run with a problem is a warning."""
        first, last, steps = self._first_step, self._last_step, self._steps
        has_other_objective = losses_differ(self._window_ends, self._window_means.__getitem__, steps.mean_loss)
        facts = RunFacts(
            outcomes=self,
            steps=steps,
            alerts=self.alerts,
            last_step=last,
            end=self._end,
            validation=self.validation.judge(has_other_objective=has_other_objective, data_changed=self.data_changed),
            missed=steps.describe_missed(first, last),
        )
        verdict = verdict_of(facts)
        report = say if verdict.has_problem else inform
        report(f"HStats: steps {first:,}–{last:,}: {verdict.text[0].lower()}{verdict.text[1:]}")
        command = shlex.join([_tensorboard(), "--logdir", directory])
        inform(visible(f"HStats: run `{command}` and open {_ADDRESS}"))


def _tensorboard() -> str:
    """Return this environment's own command, which has our tab, even if the environment is not activated."""
    own = shutil.which("tensorboard", path=sysconfig.get_path("scripts"))
    return "tensorboard" if own in (None, shutil.which("tensorboard")) else str(own)
