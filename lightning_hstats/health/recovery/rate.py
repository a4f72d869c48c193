"""A factor on the learning rate that any schedule keeps.

A scheduler may compute the next rate from the last, or from the step alone. So it must never meet our factor: that is
lifted when an optimizer has stepped, and applied again when the trainer's step ends, where loggers can see it. A loop
that sets rates between steps gets the factor only just before each update.
"""

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class RateFactor:
    """While the factor is 1, no optimizer is touched.

    Args:
        saved: From `state_dict`, on a resume.
    """

    def __init__(self, saved: dict[str, Any]) -> None:
        self.factor = float(saved.get("factor", 1.0))
        self._set_between_steps = bool(saved.get("set_between_steps", False))
        self._saved_rates = {applied: own for own, applied in saved.get("rates", [])}
        self._optimizers: list[Optimizer] = []
        self._applied: dict[Optimizer, list[tuple[Any, Any]]] = {}  # by group: the schedule's rate, and ours
        self._left: dict[Optimizer, list[float | None]] = {}  # the rates when the last step ended
        self._hooks, self._hooked = ExitStack(), set[Optimizer]()

    def add(self, optimizer: Optimizer) -> None:
        """Take on an optimizer. One that was saved between steps holds the factor already."""
        self._optimizers.append(optimizer)
        rates = _plain_rates(optimizer)
        if any(rate in self._saved_rates for rate in rates):
            self._applied[optimizer] = [(self._saved_rates.get(rate, rate), rate) for rate in rates]

    def before_update(self, optimizer: Optimizer) -> None:
        self._set_between_steps |= self._left.pop(optimizer, rates := _plain_rates(optimizer)) != rates
        self._apply(optimizer)

    def end_step(self) -> None:
        for optimizer in self._optimizers:
            # A tensor cannot be checked for changes without waiting for the device.
            shown = not self._set_between_steps and None not in _plain_rates(optimizer)
            (self._apply if shown else self._lift)(optimizer)
            self._left[optimizer] = _plain_rates(optimizer)

    def multiply(self, factor: float) -> None:
        """Change the factor, between steps."""
        for optimizer in self._optimizers:
            self._lift(optimizer)
        self.factor *= factor
        self.end_step()

    def state_dict(self) -> dict[str, Any]:
        pairs = [pair for groups in self._applied.values() for pair in groups]
        rates = [[float(own), float(applied)] for own, applied in pairs if isinstance(applied, float)]
        return {"factor": self.factor, "set_between_steps": self._set_between_steps, "rates": rates}

    def close(self) -> None:
        """Take the hooks off. The rates stay as they are."""
        self._hooks.close()

    def _apply(self, optimizer: Optimizer) -> None:
        if self.factor == 1:
            return
        if optimizer not in self._hooked:
            self._hooked.add(optimizer)
            self._hooks.enter_context(optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step)))
            self._hooks.enter_context(optimizer.register_step_post_hook(torch.compiler.disable(self._lift)))
        self._lift(optimizer)
        self._applied[optimizer] = []
        for group in optimizer.param_groups:
            if isinstance(own := group.get("lr"), Tensor):
                own = own.clone()
                group["lr"].mul_(self.factor)
            elif own is not None:
                group["lr"] = own * self.factor
            self._applied[optimizer].append((own, group["lr"].clone() if isinstance(own, Tensor) else group.get("lr")))

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer in self._applied:  # the loop may have set a rate since
            self._apply(optimizer)

    def _lift(self, optimizer: Optimizer, *_: Any) -> None:
        for group, (own, applied) in zip(optimizer.param_groups, self._applied.pop(optimizer, ()), strict=False):
            if own is None:
                continue
            # A rate that was set in the meantime came from ours if it is nearer to that than to the schedule's.
            now, between = group["lr"], own * math.sqrt(self.factor)
            if isinstance(now, Tensor):
                now.copy_(torch.where(now == applied, own, torch.where(now < between, now / self.factor, now)))
            else:
                group["lr"] = own if now == applied else now / self.factor if now < between else now


def _plain_rates(optimizer: Optimizer) -> list[Any]:
    return [None if isinstance(rate := group.get("lr"), Tensor) else rate for group in optimizer.param_groups]
