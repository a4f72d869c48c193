"""A step's loss, gradient norms and learning rate, gathered over its micro-batches and optimizers."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hstats.health.signals.optimizers import learning_rate
from lightning_hstats.model.capture.passes import Step
from lightning_hstats.model.discovery.optimizers import hidden_gradients, hides_gradients
from lightning_hstats.model.discovery.sharding import local_part


class StepTotals:
    """Nothing here waits for the device. Call `add_loss` without gradients."""

    def __init__(self, device: torch.device, ranks: int) -> None:
        self._device, self._ranks = device, ranks
        self._hiding: Optimizer | None = None  # has updated in this step, and hides its gradients
        self.losses: list[Tensor] = []
        self.measured: dict[int, Tensor | None] = {}  # squared gradient norms by optimizer, until it updates
        self.applied: dict[int, Tensor | None] = {}  # the same, of those that have updated in this step
        self.batches = 0  # that have ended in this step
        self._scaled = False
        self._learning_rate: Any = None

    def add_loss(self, loss: Tensor | float) -> Tensor:
        """Take in a batch's loss, and return it as a scalar."""
        values = local_part(loss) if isinstance(loss, Tensor) else torch.as_tensor(loss)
        # A copy, since the loop may go on to change its own.
        self.losses.append(values.mean(dtype=torch.float32) if values.ndim else values.to(torch.float32, copy=True))
        return self.losses[-1]

    def add_update(self, optimizer: Optimizer, scaler: Any) -> None:
        self._hiding = optimizer if hides_gradients(optimizer) else None
        self._scaled = scaler is not None and scaler.is_enabled()
        self._learning_rate = learning_rate(optimizer)
        self.applied[id(optimizer)] = self.measured.pop(id(optimizer), None)

    def close(self, index: int) -> Step:
        """Return the step, and start the next."""
        losses, squares = self.losses, [square for square in self.applied.values() if square is not None]
        self.losses, self.applied, self.batches = [], {}, 0
        loss = self._total(losses)
        if loss is not None and len(losses) > 1:
            loss = loss / len(losses)
        by_group = self._total(squares)
        whole = None if by_group is None else by_group.sum()
        if self._hiding is not None:
            norm, self._scaled = hidden_gradients(self._hiding)
            whole = None if norm is None else self._total([norm.square() / self._ranks])
            self._hiding = None
        return Step(index, loss, by_group, self._scaled, self._learning_rate, whole)

    def _total(self, parts: list[Tensor]) -> Tensor | None:
        is_async = self._device.type != "cpu"
        parts = [
            part if part.device == self._device else part.to(self._device, non_blocking=is_async) for part in parts
        ]
        return sum(parts[1:], parts[0]) if parts else None
