"""`SignalLog`: collects every step's signals, merges them over ranks and stores them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch.optim import Optimizer

from lightning_hstats.errors import SetupError, whole_number
from lightning_hstats.health.signals.builtin import BUILT_IN, FACTS, LARGEST, RESERVED
from lightning_hstats.health.signals.collector import Collector, StepSummary
from lightning_hstats.health.signals.optimizers import optimizer_facts
from lightning_hstats.health.signals.window import SignalWindow
from lightning_hstats.metrics.mergeable import Mergeable
from lightning_hstats.model.capture.passes import Pass, Step
from lightning_hstats.monitors.base import Context, Monitor
from lightning_hstats.records.alerts import Signals
from lightning_hstats.records.base import Record

MOST_STEPS = 10_000  # in one window, which is allocated at the start


class SignalLog(Monitor):
    """Stores the built-in signals and those that monitors declare as `Signals` records, and judges nothing.

    Args:
        every_n_steps: How often the recorded steps are brought to the host; at most 10,000.
    """

    wants = frozenset({"norms", "gradients"})
    reports_before_saving = needs_training = True

    def __init__(self, *, every_n_steps: int = 25) -> None:
        super().__init__(every_n_steps=whole_number("every_n_steps", every_n_steps, most=MOST_STEPS))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if not name.startswith("_")}

    def start(self, context: Context) -> None:
        super().start(context)
        if taken := [signal.name for signal in context.signals if signal.name in RESERVED]:
            raise SetupError(f"A monitor declares the signal {taken[0]!r}, which is built in. Give it another name.")
        self._declared = (*BUILT_IN, *context.signals)
        self._collector = self._new_collector()
        self._collected: list[StepSummary] = []  # this rank's share of the windows
        self._optimizers: dict[int, Optimizer] = {}
        self._saved: dict[str, Any] | None = None  # what the optimizers held at the latest save
        self._facts: dict[str, float] = {}  # of the step in progress
        self._scheduled_rate = math.nan  # on the first step after a resume
        self._windows = {
            per: SignalWindow([s for s in (*self._declared, *FACTS) if s.per == per], self.every_n_steps)
            for per in ("step", "block")
        }
        for window in self._windows.values():
            window.to(context.device)

    def observe(self, seen: Pass) -> None:
        self._collector.add_pass(seen)

    def before_update(self, optimizer: Optimizer, scaler: Any) -> None:
        if id(optimizer) not in self._optimizers:
            self._optimizers[id(optimizer)] = optimizer
            if "resumed" in self._facts and self._saved:
                now = optimizer_facts(self._optimizers.values())
                lost = self._saved["with_state"] > 0 and not now["with_state"]
                self._facts |= {"optimizer_lost": float(lost), "saved_rate": self._saved["rate"]}
                self._scheduled_rate = now["rate"]

    def note_trial(self) -> None:
        """Mark the step in progress as one that runs on earlier weights."""
        self._facts["trial"] = 1.0

    def end_step(self, step: Step) -> None:
        facts, self._facts = self._facts, {}
        if "saved_rate" in facts and isinstance(step.learning_rate, float) and self._scheduled_rate > 0:
            facts["saved_rate"] *= step.learning_rate / self._scheduled_rate  # recovery's cut is not in the optimizer
        self._collector.add_step(step, facts)

    def flush(self) -> None:
        block_rows = self.context.layers.rows(range(len(self.context.blocks)))
        if steps := self._collector.collect(block_rows):
            self._collected = steps
            rows = max((max(summary.rows) + 1 for step in steps for summary in step.passes), default=0)
            self._windows["step"].update(steps, 1)
            self._windows["block"].update(steps, max(rows, max(block_rows) + 1))

    def windows(self) -> Mapping[str, Mergeable]:
        return self._windows

    def report(self, step: int) -> Iterable[Record]:
        self._collected = []
        signals = self._signals()
        return [signals] if signals else []

    def report_after_error(self, step: int) -> list[Record]:
        """Return what this rank's own windows say, since the other ranks may be anywhere."""
        self.flush()
        return list(self.report(step)) if self.context.ranks.size == 1 else []

    def state_dict(self) -> dict[str, Any]:
        if self._optimizers:
            self._saved = optimizer_facts(self._optimizers.values())
        return {"optimizer": self._saved}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved, self._facts = state["optimizer"], {"resumed": 1.0}

    def close(self) -> None:
        SignalLog.state_dict(self)  # which may still be asked for
        self._optimizers = {}
        self._collector, self._collected = self._new_collector(), []

    def _new_collector(self) -> Collector:
        return Collector(self.context.signals, len(self.context.blocks), self.context.device)

    def _signals(self) -> Signals | None:
        """Return what the windows hold, if they hold a step."""
        steps, per_step, _ = self._windows["step"].read()
        if not len(steps):
            return None
        _, per_layer, ids = self._windows["block"].read()
        depths = per_layer.pop("depth")
        layers = tuple(map(self.context.layers.label, range(depths.shape[1])))
        return Signals(
            step=int(steps[-1]),
            steps=steps,
            per_layer=per_layer,
            per_step={name: values[:, 0] for name, values in per_step.items()},
            largest_ids=np.stack([ids[signal.name] for signal in LARGEST], 1).astype(np.int32),
            declared=self._declared,
            layers=None if all(layer == (row, 0) for row, layer in enumerate(layers)) else layers,
            judged=np.zeros(len(steps), np.int8),
            depths=None if (depths == np.arange(depths.shape[1])).all() else depths,
        )
