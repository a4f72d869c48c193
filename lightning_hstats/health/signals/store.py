"""Every step's signals, from the device to a `Signals` record that all ranks agree on."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from lightning_hstats.health.signals.builtin import BUILT_IN, FACTS, LARGEST, OF_UPDATES
from lightning_hstats.health.signals.collector import Collector, StepSummary
from lightning_hstats.health.signals.optimizers import optimizer_facts
from lightning_hstats.health.signals.updates import Updates
from lightning_hstats.health.signals.weights import Weights
from lightning_hstats.health.signals.window import SignalWindow
from lightning_hstats.model.capture.passes import Step
from lightning_hstats.model.discovery.layers import Layers
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.records.alerts import Signals
from lightning_hstats.records.signals import Signal


class SignalStore:
    """Add passes and steps, `flush`, merge the `windows` over ranks, and `take` the result.

    Args:
        declared: The signals of the run's monitors.
        steps: How many steps can wait.
    """

    def __init__(
        self, declared: Sequence[Signal], model: Parts, weights: Weights, steps: int, device: torch.device
    ) -> None:
        blocks = len(model.blocks)
        self.declared = (*BUILT_IN, *declared)
        self.collector = Collector(declared, blocks, device)
        self.windows = [
            SignalWindow([signal for signal in (*self.declared, *FACTS, *OF_UPDATES) if signal.per == per], steps).to(
                device
            )
            for per in ("step", "block")
        ]
        self.facts: dict[str, float] = {}  #: of the step in progress; see `FACTS`
        self._blocks = blocks
        self._updates: Updates | None = Updates(model, weights)
        self._collected: list[StepSummary] = []  # this rank's share of the windows
        self._optimizers: dict[int, Optimizer] = {}
        self._saved: dict[str, Any] | None = None  # what the optimizers held at the latest save
        self._scheduled_rate = math.nan  # on the first step after a resume

    def before_update(self, optimizer: Optimizer, rate_scale: Any, *, is_late: bool) -> None:
        """The arguments are those of `Updates.before_update`."""
        assert self._updates is not None
        self._updates.before_update(optimizer, rate_scale, is_late=is_late)
        if id(optimizer) not in self._optimizers:
            self._optimizers[id(optimizer)] = optimizer
            if "resumed" in self.facts and self._saved:
                now = optimizer_facts(self._optimizers.values())
                lost = self._saved["with_state"] > 0 and not now["with_state"]
                self.facts |= {"optimizer_lost": float(lost), "saved_rate": self._saved["rate"]}
                self._scheduled_rate = now["rate"]

    def add_step(self, step: Step) -> None:
        facts, self.facts = self.facts, {}
        if "saved_rate" in facts and isinstance(step.learning_rate, float) and self._scheduled_rate > 0:
            facts["saved_rate"] *= step.learning_rate / self._scheduled_rate  # recovery's cut is not in the optimizer
        assert self._updates is not None
        self.collector.add_step(step, facts | self._updates.take())

    def flush(self, layers: Layers) -> None:
        """Bring the waiting steps to the host, and add them to the windows."""
        block_rows = layers.rows(range(self._blocks))
        if steps := self.collector.collect(block_rows):
            self._collected = steps
            rows = max((max(summary.rows) + 1 for step in steps for summary in step.passes), default=0)
            self.windows[0].update(steps, 1)
            self.windows[1].update(steps, max(rows, max(block_rows) + 1))

    def take(self, layers: Layers) -> tuple[Signals | None, list[StepSummary]]:
        """Empty the windows. Return what they held, if they held a step, and this rank's share of that."""
        (steps, per_step, _), (_, per_layer, ids) = (window.read() for window in self.windows)
        collected, self._collected = self._collected, []
        for window in self.windows:
            window.reset()
        if not len(steps):
            return None, []
        depths = per_layer.pop("depth")
        labels = tuple(map(layers.label, range(depths.shape[1])))
        signals = Signals(
            step=int(steps[-1]),
            steps=steps,
            per_layer=per_layer,
            per_step={name: values[:, 0] for name, values in per_step.items()},
            largest_ids=np.stack([ids[signal.name] for signal in LARGEST], 1).astype(np.int32),
            declared=self.declared,
            layers=None if all(label == (row, 0) for row, label in enumerate(labels)) else labels,
            judged=np.zeros(len(steps), np.int8),
            depths=None if (depths == np.arange(depths.shape[1])).all() else depths,
        )
        return signals, collected

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": optimizer_facts(self._optimizers.values()) if self._optimizers else self._saved}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved, self.facts = state["optimizer"], {"resumed": 1.0}

    def close(self) -> None:
        """Release the model, the optimizers and the batches. The state can still be saved."""
        self._updates = None
        self._saved, self._optimizers = self.state_dict()["optimizer"], {}
        self.collector, self._collected = Collector((), self._blocks, torch.device("cpu")), []
