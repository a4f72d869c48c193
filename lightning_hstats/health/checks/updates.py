"""Whether the optimizer's updates are the right ones, and reach the weights."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_hstats.health.checks import weights
from lightning_hstats.health.checks.family import CheckedRun, Family, Review, some_names
from lightning_hstats.model.discovery.sharding import local_part
from lightning_hstats.model.discovery.special_ids import SpecialIds

_SAMPLE = 2048  # values of a parameter: all of a norm's
_PATIENCE, _PATIENCE_AT_END = 20, 4  # updates at the full rate
_ZERO_STEPS = 50  # a schedule may start with a few
_LEAST_SHARE = 0.8  # of the updates; fewer are a loop that accumulates without telling us


class ZeroRate(Family):
    checks = ("zero_learning_rate",)

    def review(self, review: Review) -> None:
        rates = review.rates
        is_whole_run = review.is_last and rates.zero_steps == rates.steps > 1 and not rates.may_wait_for_scaler
        if rates.zero_steps >= _ZERO_STEPS or is_whole_run:
            advice = 'Step the scheduler after every update (in Lightning, `"interval": "step"`), and check the rate.'
            if rates.peak:
                advice = "The schedule has ended before the run. Give it the run's true number of updates."
            review.find(
                "zero_learning_rate",
                "error",
                "The learning rate stays at 0, so the model is not being trained.",
                evidence=f"it was 0 for every parameter on the last {rates.zero_steps:,} steps",
                advice=advice,
            )
        elif rates.peak:
            review.passes(*self.checks)
        else:
            review.skip("too few steps with a learning rate have run to tell", *self.checks)


@dataclass
class _Unmoved:
    parameter: nn.Parameter
    group: dict[str, Any]  # of the optimizer
    values: Tensor  # a sample, from before its first update
    gradient: Tensor | None = None  # the same sample, of the latest examined step
    steps_before: int | None = None  # of the run, at the first review


class LostUpdates(Family):
    checks = ("updates_lost",)

    def __init__(self, run: CheckedRun, special: SpecialIds) -> None:
        super().__init__(run, special)
        self._unmoved: dict[str, _Unmoved] = {}
        self._met: set[str] = set()
        self._has_stepped = self._has_own_optimizer = self._has_looked = False

    def before_update(self, optimizer: Optimizer, *, is_examined: bool) -> None:
        if not is_examined:
            return
        self._has_looked = True
        groups = {id(p): group for group in optimizer.param_groups for p in group["params"] if p.dtype.itemsize == 2}
        if groups and not _is_torchs_own(optimizer):
            self._has_own_optimizer = True
            return
        for name, parameter in weights.named_parameters(self.run.model).items() if groups else ():
            grad = parameter.grad
            if (
                id(parameter) not in groups
                or grad is None
                or not (weights.is_dense(parameter) and weights.is_dense(grad))
            ):
                continue
            if name not in self._met:
                self._met.add(name)
                self._unmoved[name] = _Unmoved(parameter, groups[id(parameter)], weights.sample(parameter, _SAMPLE))
            if name in self._unmoved and local_part(grad).shape == local_part(parameter).shape:
                self._unmoved[name].gradient = weights.sample(grad, _SAMPLE)

    def review(self, review: Review) -> None:
        for name, each in list(self._unmoved.items()):
            each.steps_before = review.steps_seen - 1 if each.steps_before is None else each.steps_before
            if not torch.equal(weights.sample(each.parameter, _SAMPLE), each.values):
                del self._unmoved[name]
                self._has_stepped = True
        patience = _PATIENCE_AT_END if review.is_last else _PATIENCE
        suspects = {name: each for name, each in self._unmoved.items() if _should_have_moved(each)}
        names = [name for name, each in suspects.items() if review.steps_seen - (each.steps_before or 0) > patience]
        has_stepped = self._has_stepped or any(optimizer.state for optimizer in self.run.optimizers)
        if names and has_stepped and review.rates.has_been_at_full_rate and review.rates.steps_since_rise >= patience:
            dtype = str(suspects[names[0]].parameter.dtype).removeprefix("torch.")
            review.find(
                "updates_lost",
                "error",
                f"Some weights are kept in {dtype}, where their updates are too small to change them at all.",
                evidence=f"{some_names(names)} had gradients, and did not move at a rate of {review.rates.peak:.2g}",
                advice='Keep the weights in float32 and use mixed precision ("bf16-mixed", or `bf16=True` on a float32 '
                "model), or use an optimizer with master weights or stochastic rounding.",
                layer=weights.first_block(self.run.model, names),
                parameters=tuple(names),
            )
        elif self._has_own_optimizer:
            review.skip("the optimizer is not one of torch's, and may make up for rounding", *self.checks)
        elif suspects:
            review.skip("too few steps have run at the full learning rate to tell", *self.checks)
        elif self._has_looked:
            review.passes(*self.checks)


def _should_have_moved(unmoved: _Unmoved) -> bool:
    """Most of an embedding's rows have no gradient, and a group may be frozen by its rate."""
    rate = float(unmoved.group.get("lr") or 0) or float(unmoved.group.get("initial_lr") or 0)
    return rate > 0 and unmoved.gradient is not None and float((unmoved.gradient != 0).float().mean()) > 0.5


def _is_torchs_own(optimizer: Any) -> bool:
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):  # a trainer's wrapper
        if type(optimizer).__name__.startswith(("DeepSpeed", "BF16", "FP16")):
            return False
        optimizer = optimizer.optimizer
    return type(optimizer).__module__.startswith("torch.optim")


@dataclass
class _Interval:
    """From one update of an optimizer to its next."""

    parameter: Tensor  # a small one that had a gradient
    held: list[Tensor] = field(default_factory=list)  # before each backward pass: whether it had one that is not zero
    was_cleared: bool = False


class StaleGradients(Family):
    checks = ("gradients_not_cleared",)

    def __init__(self, run: CheckedRun, special: SpecialIds) -> None:
        super().__init__(run, special)
        self._open: dict[int, _Interval] = {}  # by optimizer
        self._closed: dict[int, list[list[Tensor]]] = {}  # `held` of each interval; empty if it was cleared

    def before_backward(self) -> None:
        for interval in self._open.values():
            grad = interval.parameter.grad
            if grad is None:
                interval.was_cleared = True
            elif not interval.was_cleared:
                interval.held.append(local_part(grad).any())

    def before_update(self, optimizer: Optimizer, *, is_examined: bool) -> None:
        interval = self._open.pop(id(optimizer), None)
        if interval is not None and (interval.was_cleared or interval.held):
            self._closed.setdefault(id(optimizer), []).append([] if interval.was_cleared else interval.held)
        if interval is not None and interval.parameter.grad is not None and not is_examined:
            self._open[id(optimizer)] = _Interval(interval.parameter)
            return
        held = weights.held_by([optimizer])  # master weights are left out: their gradients are overwritten
        own = (parameter for parameter in self.run.model.root.parameters() if id(parameter) in held)
        parameters = [p for p in own if p.grad is not None and weights.is_dense(p.grad)]
        if parameters:
            self._open[id(optimizer)] = _Interval(min(parameters, key=Tensor.numel))

    def review(self, review: Review) -> None:
        closed, self._closed = self._closed, {}
        if not closed:
            review.skip("no backward pass was seen between two updates", *self.checks)
        for intervals in closed.values():
            stale = sum(bool(held) and bool(torch.stack(held).all()) for held in intervals)
            if stale < _LEAST_SHARE * len(intervals):
                review.passes(*self.checks)
            elif len(intervals) >= _PATIENCE_AT_END or "gradients_not_cleared" not in review.passed_before:
                review.find(
                    "gradients_not_cleared",
                    "error",
                    "Gradients are not cleared between steps, so each update also applies all those before it.",
                    evidence=f"on {stale:,} of {len(intervals):,} steps, backward added to used gradients",
                    advice="Call `optimizer.zero_grad()` once in every step, after `optimizer.step()`.",
                )
