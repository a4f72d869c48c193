"""Whether gradients are clipped while a loss scaler has them scaled up."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hstats import torch_private
from lightning_hstats.health.checks.family import CheckedRun, Family, Review
from lightning_hstats.model.capture.passes import Step
from lightning_hstats.model.discovery.optimizers import hides_gradients, nested_optimizers
from lightning_hstats.model.discovery.parameters import parameters_of
from lightning_hstats.model.discovery.special_ids import SpecialIds

_MEASURED_STEPS = 3  # between two reviews
_LEAST_SCALE = 64
_SHRUNK = 0.1


class ScaledClipping(Family):
    """Compares one small parameter's gradient after the backward pass with what the optimizer applies."""

    checks = ("clipped_while_scaled",)
    needs_sequences = False

    def __init__(self, run: CheckedRun, special: SpecialIds) -> None:
        super().__init__(run, special)
        self._hooks = ExitStack()
        self._parameter: Any = None
        self._computed: Tensor | None = None  # the norm of its gradient, still scaled
        self._measured: list[Tensor] = []  # the scale; unscaled, that norm, the applied one, and that of all parameters
        self._is_scaled = self._is_done = False

    def start_step(self, steps_seen: int) -> None:
        self.close()
        parameter = self._parameter
        if parameter is not None and parameter.requires_grad and len(self._measured) < _MEASURED_STEPS:
            self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._after_backward))

    def _after_backward(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self._computed = parameter.grad.detach().float().norm()

    def note_scaler(self, optimizer: Optimizer, scaler: Any) -> None:
        self._is_scaled = True
        if self._is_done or hides_gradients(optimizer) or self.run.model.sharding.passes_are_collective:
            return
        parameters = [each for each in parameters_of(optimizer) if _has_plain_gradient(each)]
        if self._parameter is None:
            self._parameter = min(parameters, key=lambda each: (each.ndim < 2, each.numel()), default=None)
        elif self._computed is not None and any(each is self._parameter for each in parameters):
            measure = partial(self._before_step, torch_private.loss_scale(scaler).clone())
            self._hooks.enter_context(nested_optimizers(optimizer)[-1].register_step_pre_hook(measure))

    def _before_step(self, scale: Tensor, optimizer: Optimizer, *_: Any) -> None:
        parameters = [each for each in parameters_of(optimizer) if _has_plain_gradient(each)]
        if self._computed is None or self._parameter is None or not _has_plain_gradient(self._parameter):
            return
        gradients = [each.grad.detach() for each in (self._parameter, *parameters)]
        norms = torch.stack([each.to(scale.device) for each in torch_private.norm_of_each(gradients, torch.float32)])
        if getattr(optimizer, "grad_scale", None) is not None:  # a fused optimizer unscales in its own step
            norms = norms / scale
        self._measured.append(torch.stack([scale, self._computed.to(scale.device) / scale, norms[0], norms[1:].norm()]))

    def end_step(self, step: Step) -> None:
        self.close()

    def close(self) -> None:
        self._hooks.close()
        self._computed = None

    def review(self, review: Review) -> None:
        measured, self._measured = [each.tolist() for each in self._measured], []
        finite = [each for each in measured if all(0 < value < float("inf") for value in each)]
        if not self._is_scaled:
            review.skip("there is no loss scaler", *self.checks)
        elif not finite and not self._is_done:
            review.skip("no update with a loss scaler could be measured", *self.checks)
        if not finite:
            return
        self._is_done, self._parameter = True, None
        # Clipping to a norm near 1 leaves 1 / scale if it comes too early. The limit lies halfway, by the logarithm.
        if all(
            s >= _LEAST_SCALE and applied < _SHRUNK * own and whole < _SHRUNK * s**-0.5
            for s, own, applied, whole in finite
        ):
            scale, own, applied, whole = finite[-1]
            review.find(
                "clipped_while_scaled",
                "error",
                "Gradients are clipped before they are unscaled, which shrinks them to almost zero.",
                evidence=(
                    f"at a loss scale of {scale:,.0f}, the optimizer received {applied / own:.2g} of the gradient, "
                    f"with a norm of {whole:.2g}"
                ),
                advice="Call `scaler.unscale_(optimizer)` before `clip_grad_norm_`.",
            )
        else:
            review.passes(*self.checks)


def _has_plain_gradient(parameter: Any) -> bool:
    return parameter.grad is not None and torch_private.is_plain(parameter.grad) and parameter.grad.is_floating_point()
