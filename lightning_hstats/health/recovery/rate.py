"""Lowers the learning rate around each `optimizer.step`, and nowhere else.

Schedulers, loops and checkpoints never meet the lower rate, so none of them can lose the cut or apply it twice.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hstats.health.signals.optimizers import learning_rate


class RateCut:
    """An update uses the schedule's rate, held to `ceiling`, times `factor`. Until a cut, no optimizer is touched.

    Args:
        saved: From `state_dict`, on a resume.
    """

    def __init__(self, saved: dict[str, Any]) -> None:
        self.factor = float(saved.get("factor", 1.0))
        self.ceiling: float | None = saved.get("ceiling")  #: on the rate that the signal `learning_rate` shows
        # Release 0.2.0 left the cut in the optimizer between steps, and saved each pair of rates.
        self._uncut = {cut: own for own, cut in saved.get("rates", [])}
        self._optimizers: list[Optimizer] = []
        self._scheduled: dict[Optimizer, list[Any]] = {}  # each group's own rate, while an optimizer steps
        self._hooks, self._hooked = ExitStack(), set[Optimizer]()

    def add(self, optimizer: Optimizer) -> None:
        self._optimizers.append(optimizer)
        for group in optimizer.param_groups:
            if isinstance(group.get("lr"), float):
                group["lr"] = self._uncut.get(group["lr"], group["lr"])
        self._hook()

    def multiply(self, factor: float) -> None:
        self.factor *= factor
        self._hook()

    def hold_to(self, rate: float) -> None:
        """Let no update use more than ``rate``."""
        self.ceiling = rate / self.factor
        self._hook()

    def scale(self, rate: float | Tensor | None) -> Any:
        """Return what all rates are multiplied by while the schedule's is ``rate``."""
        if self.ceiling is None or rate is None:
            return self.factor
        if isinstance(rate, Tensor):
            return self.factor * (self.ceiling / rate).clamp(max=1)
        return self.factor * self.ceiling / rate if rate > self.ceiling else self.factor

    def present_scale(self) -> Any:
        return self.scale(learning_rate(self._optimizers[-1]) if self._optimizers else None)

    def end_step(self) -> None:
        """Put back the rates of a step that has raised."""
        for optimizer in list(self._scheduled):
            self._lift(optimizer)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"factor": self.factor, "ceiling": self.ceiling}
        if not self._optimizers:  # so they still hold the rates that 0.2.0 saved
            state["rates"] = [[own, cut] for cut, own in self._uncut.items()]
        return state

    def close(self) -> None:
        self.end_step()
        self._hooks.close()

    def _hook(self) -> None:
        if self.factor == 1 and self.ceiling is None:
            return
        for optimizer in self._optimizers:
            if optimizer not in self._hooked:
                self._hooked.add(optimizer)
                self._hooks.enter_context(optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step)))
                self._hooks.enter_context(optimizer.register_step_post_hook(torch.compiler.disable(self._lift)))

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._apply(optimizer)
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._at_own_rates(optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):  # the first is the optimizer
            return (args[0], self._at_own_rates(optimizer, args[1]), *args[2:]), kwargs
        return None

    def _at_own_rates(self, optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
        """Lightning runs the training step as a closure within the update, and that may read or set the rate."""

        def run(*args: Any, **kwargs: Any) -> Any:
            self._lift(optimizer)
            result = closure(*args, **kwargs)
            self._apply(optimizer)
            return result

        return run

    def _apply(self, optimizer: Optimizer) -> None:
        self._lift(optimizer)  # a subclass's step may call its base's
        scale, own = self.present_scale(), []
        for group in optimizer.param_groups:
            rate = group.get("lr")
            own.append(rate.clone() if isinstance(rate, Tensor) else rate)
            if isinstance(rate, Tensor):
                rate.mul_(scale)  # in place, for captured graphs
            elif rate is not None:
                group["lr"] = rate * scale
        self._scheduled[optimizer] = own

    def _lift(self, optimizer: Optimizer, *_: Any) -> None:
        for group, own in zip(optimizer.param_groups, self._scheduled.pop(optimizer, ()), strict=False):
            if isinstance(own, Tensor):
                group["lr"].copy_(own)
            elif own is not None:
                group["lr"] = own
