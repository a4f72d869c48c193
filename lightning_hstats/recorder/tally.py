"""A step's loss, gradient norm and learning rate, gathered over its micro-batches and optimizers."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hstats.model.seen import Step
from lightning_hstats.model.sharding import is_distributed


class Tally:
    """Nothing here waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.losses: list[Tensor] = []
        self.measured: dict[int, Tensor | None] = {}  # squared gradient norms by optimizer, until it updates
        self._applied: dict[int, Tensor | None] = {}
        self._scaled = False
        self._learning_rate: Any = None

    def add_loss(self, loss: Tensor | float) -> None:
        loss = torch.as_tensor(loss).detach()
        self.losses.append((loss.to_local() if is_distributed(loss) else loss).float().mean())

    def add_update(self, optimizer: Optimizer, scaler: Any) -> None:
        self._scaled = scaler is not None and scaler.is_enabled()
        rates = [group["lr"] for group in optimizer.param_groups if group.get("lr") is not None]
        # Comparing tensors would wait for the device.
        self._learning_rate = next((rate for rate in rates if isinstance(rate, Tensor)), None)
        if self._learning_rate is None:
            self._learning_rate = max(rates, default=None)
        self._applied[id(optimizer)] = self.measured.pop(id(optimizer), None)

    def close(self, index: int) -> Step:
        losses, squares = self.losses, [square for square in self._applied.values() if square is not None]
        self.losses, self._applied = [], {}
        loss = self._total(losses)
        if loss is not None and len(losses) > 1:
            loss = loss / len(losses)
        return Step(index, loss, self._total(squares), self._scaled, self._learning_rate)

    def _total(self, parts: list[Tensor]) -> Tensor | None:
        return sum(parts[1:], parts[0]).to(self._device, non_blocking=self._device.type != "cpu") if parts else None
