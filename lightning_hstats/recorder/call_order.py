"""Noticing a plain loop that leaves out one of `Recorder`'s calls, or makes it at the wrong moment."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_hstats.errors import warn
from lightning_hstats.model.discovery.optimizers import hides_gradients
from lightning_hstats.model.discovery.parameters import parameters_of
from lightning_hstats.model.discovery.sharding import is_distributed

_WATCHED_STEPS = 3  # a loop that is right so often stays right; and one may skip an update or lose a batch
_PLACE = "Call it after `backward()`, and before clipping and `optimizer.step()`."


class CallOrder:
    """Warns once of each kind of misuse. It waits for the device only until it has seen a gradient."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._has_gradients = module, False
        self.is_late = False  #: the loop calls `before_update` after its update
        self._told: set[str] = set()
        self._in_batch = False
        self._starts = self._ends = self._steps = self._updates = 0
        self._announced = False  # `before_update` was called in this batch
        self._stepped: set[int] = set()  # the parameters that were updated in this batch before that
        self._hook = register_optimizer_step_post_hook(self._after_optimizer_step)

    def start_batch(self) -> None:
        self._starts += 1
        if self._starts > _WATCHED_STEPS:
            self._check_ends()
        self._in_batch, self._announced = True, False
        self._stepped.clear()

    def before_update(self, optimizer: Optimizer) -> None:
        self._updates += 1
        self._announced = True
        if hides_gradients(optimizer):  # it may also step inside `backward`
            self._has_gradients = True
        elif self._steps < _WATCHED_STEPS:
            self._check_place(optimizer)

    def _check_place(self, optimizer: Optimizer) -> None:
        if any(id(parameter) in self._stepped for parameter in parameters_of(optimizer)):
            self.tell(f"`before_update` was called after `optimizer.step()`, so gradients may be clipped. {_PLACE}")
            self.is_late = True
            self._has_gradients = True  # one message says enough
        elif not self._has_gradients:
            self._has_gradients = any(_has_gradient(parameter) for parameter in self._module.parameters())

    def end_batch(self, *, ends_step: bool) -> None:
        was_started, self._in_batch = self._in_batch, False
        if not was_started:
            self.tell(
                "`end_batch` was called without `start_batch`, so that batch is not monitored. "
                "Call `recorder.start_batch(batch)` before each batch's forward pass."
            )
        self._ends += 1
        if was_started and ends_step:
            self._steps += 1
            if self._steps == _WATCHED_STEPS:
                self._hook.remove()
                self._check_updates()

    def close(self, *, failed: bool) -> None:
        self._hook.remove()
        if not failed:
            self._check_ends()
            if self._steps < _WATCHED_STEPS:
                self._check_updates()

    def tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            warn(message)

    def _check_ends(self) -> None:
        if self._starts and not self._ends:
            self.tell("`end_batch` is never called, so nothing is logged. Call it after each batch and its update.")

    def _check_updates(self) -> None:
        if self._steps and not self._updates:
            self.tell(
                "`before_update` was not called in the first steps, so their gradients and updates are not "
                "monitored. Call `recorder.before_update(optimizer)` between `backward()` and `optimizer.step()`. "
                "For a batch without an update, pass `accumulating=True` to `end_batch`."
            )
        elif self._steps and not self._has_gradients:
            self.tell(
                "`before_update` found no gradients. This happens after `zero_grad()` and before `backward()`. "
                f"{_PLACE}"
            )

    def _after_optimizer_step(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        if self._in_batch and not self._announced:
            self._stepped.update(map(id, parameters_of(optimizer)))


def _has_gradient(parameter: Tensor) -> bool:
    """A sharded gradient counts as it is, since reading all of it would be a collective."""
    grad = parameter.grad
    return grad is not None and (is_distributed(grad) or grad.is_sparse or not grad.numel() or bool(grad.any()))
