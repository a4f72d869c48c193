"""Whether the optimizer's updates are the right ones, and reach the weights."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_hstats.health.checks import weights
from lightning_hstats.health.checks.family import CheckedRun, Family, Review, some_names
from lightning_hstats.health.checks.rates import Rates
from lightning_hstats.model.discovery.optimizers import hides_gradients, nested_optimizers
from lightning_hstats.model.discovery.parameters import held_by, is_dense
from lightning_hstats.model.discovery.sharding import local_part
from lightning_hstats.model.discovery.special_ids import SpecialIds

_SAMPLE = 2048  # values of a parameter: all of a norm's
_PATIENCE, _PATIENCE_AT_END = 20, 4  # updates at the full rate
_ZERO_STEPS = 50  # a schedule may start with a few
_LEAST_SHARE = 0.8  # of the updates; fewer are a loop that accumulates without telling us


class ZeroRate(Family):
    checks = ("zero_learning_rate",)
    needs_sequences = False

    def review(self, review: Review) -> None:
        rates = review.rates
        is_whole_run = review.is_last and rates.zero_steps == rates.steps > 1 and not rates.may_wait_for_scaler
        if rates.zero_steps >= _ZERO_STEPS or is_whole_run:
            advice = (
                'Step the scheduler after every update (in Lightning, `"interval": "step"`). Check the base learning '
                "rate."
            )
            if rates.peak:
                advice = "The schedule ended before the run did. Give the scheduler the run's actual number of updates."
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
            review.skip("too few steps with a learning rate have run", *self.checks)


@dataclass
class _Unmoved:
    parameter: nn.Parameter
    rates: Rates  # of its group, which may have a schedule of its own
    values: Tensor  # a sample, from before its first update
    gradient: Tensor | None = None  # the same sample, of the latest examined step
    steps_before: int = 0  # of `rates`, when the sample was taken


class LostUpdates(Family):
    checks = ("updates_lost",)
    needs_sequences = False

    def __init__(self, run: CheckedRun, special: SpecialIds) -> None:
        super().__init__(run, special)
        self._unmoved: dict[str, _Unmoved] = {}
        self._met: set[str] = set()
        self._matrices = 0  # among them
        self._rates: dict[tuple[int, int], Rates] = {}  # by optimizer and group
        self._has_stepped = self._has_own_optimizer = self._has_looked = False

    def before_update(self, optimizer: Optimizer, *, is_examined: bool) -> None:
        if is_examined:
            self._sample(optimizer)
        for index, group in enumerate(optimizer.param_groups) if self._unmoved else ():
            rates = self._rates.get((id(optimizer), index))
            if rates is not None:
                rates.note([group])
                rates.end_step()

    def _sample(self, optimizer: Optimizer) -> None:
        self._has_looked = True
        numbered = enumerate(optimizer.param_groups)
        groups = {id(p): index for index, group in numbered for p in group["params"] if p.dtype.itemsize == 2}
        if groups and not _is_torchs_own(optimizer):
            self._has_own_optimizer = True
            return
        for name, parameter in weights.named_parameters(self.run.model).items() if groups else ():
            grad = parameter.grad
            if id(parameter) not in groups or grad is None or not (is_dense(parameter) and is_dense(grad)):
                continue
            if name not in self._met:
                self._met.add(name)
                self._matrices += parameter.ndim > 1
                rates = self._rates.setdefault((id(optimizer), groups[id(parameter)]), Rates(resumed=self.run.resumed))
                self._unmoved[name] = _Unmoved(
                    parameter, rates, weights.sample(parameter, _SAMPLE), steps_before=rates.steps
                )
            if name in self._unmoved and local_part(grad).shape == local_part(parameter).shape:
                self._unmoved[name].gradient = weights.sample(grad, _SAMPLE)

    def review(self, review: Review) -> None:
        for rates in self._rates.values():
            rates.read()
        for name, each in list(self._unmoved.items()):
            # Rounding is finer near zero, so the smallest weights of a matrix move even when most cannot.
            moved = float((weights.sample(each.parameter, _SAMPLE) != each.values).float().mean())
            self._has_stepped |= moved > 0
            if moved > (0.5 if each.parameter.ndim > 1 else 0) or self._is_updated_in_32_bits(each.parameter):
                del self._unmoved[name]
                self._has_stepped = True
        patience = _PATIENCE_AT_END if review.is_last else _PATIENCE
        suspects = {name: each for name, each in self._unmoved.items() if _should_have_moved(each)}
        names = [
            name
            for name, each in suspects.items()
            if each.rates.has_been_at_full_rate
            and min(each.rates.steps_since_rise, each.rates.steps - each.steps_before - 1) >= patience
        ]
        has_stepped = self._has_stepped or any(optimizer.state for optimizer in self.run.optimizers)
        if names and has_stepped:
            self._find(review, names)
        elif self._has_own_optimizer:
            review.skip("the optimizer is not from `torch.optim`, and may compensate for rounding", *self.checks)
        elif suspects or (self._unmoved and not review.rates.peak):
            review.skip("too few steps have run at the full learning rate", *self.checks)
        elif self._has_looked:
            review.passes(*self.checks)

    def _find(self, review: Review, names: list[str]) -> None:
        matrices = [name for name in names if self._unmoved[name].parameter.ndim > 1]
        is_error = 2 * len(matrices) > self._matrices
        first = self._unmoved[(matrices if is_error else names)[0]]
        dtype = str(first.parameter.dtype).removeprefix("torch.")
        advice = (
            'Keep the weights in float32 and use mixed precision ("bf16-mixed", or `bf16=True` on a float32 model), or '
            "use an optimizer with master weights or stochastic rounding."
        )
        if not is_error:
            advice = f"The other weights do learn, so pure {dtype} training often accepts this. {advice}"
        review.find(
            "updates_lost",
            "error" if is_error else "warning",
            f"{'Most' if is_error else 'Some'} weights are stored in {dtype}, and their updates are lost to rounding.",
            evidence=f"{some_names(names)} had gradients, and most of their values did not move at a learning rate of "
            f"{first.rates.peak:.2g}",
            advice=advice,
            layer=weights.first_block(self.run.model, names),
            parameters=tuple(names),
        )

    def _is_updated_in_32_bits(self, parameter: nn.Parameter) -> bool:
        """Torch makes a parameter's moments in its own type, so wider ones show that a master weight stood in."""
        states = (getattr(optimizer, "state", {}).get(parameter, {}) for optimizer in self.run.optimizers)
        moments = (each for state in states for each in state.values() if isinstance(each, Tensor) and each.ndim)
        return any(each.dtype.itemsize > parameter.dtype.itemsize for each in moments)


def _should_have_moved(unmoved: _Unmoved) -> bool:
    """Most of an embedding's rows have no gradient, and a group may be frozen by its rate."""
    if unmoved.gradient is None or not unmoved.rates.peak:
        return False
    return float((unmoved.gradient != 0).float().mean()) > 0.5


def _is_torchs_own(optimizer: Any) -> bool:
    innermost = nested_optimizers(optimizer)[-1]
    return type(innermost).__module__.startswith("torch.optim") and not hides_gradients(optimizer)


@dataclass
class _Interval:
    """From one update of an optimizer to its next."""

    parameter: Tensor  # a small one that had a gradient
    held: list[Tensor] = field(default_factory=list)  # before each backward pass: whether it had one that is not zero
    was_cleared: bool = False


class StaleGradients(Family):
    checks = ("gradients_not_cleared",)
    needs_sequences = False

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
        held = held_by([optimizer])  # master weights are left out: their gradients are overwritten
        own = (parameter for parameter in self.run.model.root.parameters() if id(parameter) in held)
        parameters = [p for p in own if p.grad is not None and is_dense(p.grad)]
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
                    "Gradients are not cleared between steps, so each update also applies all earlier gradients.",
                    evidence=(
                        f"on {stale:,} of {len(intervals):,} steps, `backward()` added to the previous update's "
                        "gradients"
                    ),
                    advice="Call `optimizer.zero_grad()` once in every step, after `optimizer.step()`.",
                )
