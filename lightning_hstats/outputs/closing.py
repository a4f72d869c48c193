"""The lines that end a fit: the verdict on its steps, and how to open the run."""

import shlex
from dataclasses import replace

import numpy as np

from lightning_hstats.figures.style import counted
from lightning_hstats.records.alerts import Ending, Incident, Signals, plain
from lightning_hstats.records.base import End, Record, Start
from lightning_hstats.records.findings import Checked, Found
from lightning_hstats.records.jumps import Jumps
from lightning_hstats.records.loss import LossCurve
from lightning_hstats.records.reading.facts import ALL_RULES, RunFacts
from lightning_hstats.records.reading.verdict import verdict_of
from lightning_hstats.records.rewinds import Rewound, as_ended


class Closing:
    """Keeps what those lines need of the records as they pass. Reading a long run back would take minutes."""

    def __init__(self) -> None:
        self._facts = RunFacts()
        self._first_step = self._judged_steps = 0
        self._endings: dict[tuple[int, str], Ending] = {}  # the latest of each alert

    def add(self, record: Record) -> None:
        facts = self._facts
        facts.last_step = max(facts.last_step, record.step)
        if isinstance(record, Start):
            self._first_step = record.step
        elif isinstance(record, End):
            facts.end = record
        elif isinstance(record, Signals):
            self._add_signals(record)
        elif isinstance(record, LossCurve):
            facts.non_finite.add_loss_curve(record.step, record.split, record.non_finite)
        elif isinstance(record, Jumps):
            facts.non_finite.add_jumps(record.step, record.norm.non_finite)
        elif isinstance(record, Incident):
            facts.alerts.append(record.alert)
        elif isinstance(record, Ending):
            self._endings[record.raised_at, record.kind] = record
        elif isinstance(record, Rewound):
            facts.recovery_events.append(record.event)
            facts.gave_up = record.event if record.event.stop_reason else None
        elif isinstance(record, Found):
            facts.findings.append(record.finding)
        elif isinstance(record, Checked):
            facts.checks = record

    def _add_signals(self, record: Signals) -> None:
        facts = self._facts
        facts.non_finite.add_signals(record.steps, record.per_step.get("loss"), record.per_layer.get("norm"))
        facts.labels = {signal.name: signal.label for signal in record.declared if signal.label}
        facts.ignored = record.ignored
        if record.judged is not None:
            self._judged_steps += int(np.count_nonzero(record.judged))
            facts.all_rules_applied |= bool((record.judged == ALL_RULES).any())

    def lines(self, directory: str) -> str:
        facts = self._facts
        missed = facts.last_step + 1 - self._first_step - self._judged_steps
        facts = replace(
            facts,
            alerts=[as_ended(alert, self._endings.values(), facts.recovery_events) for alert in facts.alerts],
            any_judged=self._judged_steps > 0,
            missed=counted(missed, "step") if self._judged_steps and missed > 0 else "",
        )
        verdict, place = verdict_of(facts).text, shlex.quote(directory)
        lines = [
            f"HStats: steps {self._first_step:,}–{facts.last_step:,}: {verdict[0].lower()}{verdict[1:]}",
            f"HStats: to see the run: tensorboard --logdir {place}  (or: lightning-hstats report {place})",
        ]
        return "\n".join(map(plain, lines))
