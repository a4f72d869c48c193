"""This rank's share of the gradient norms of each block."""

from contextlib import suppress
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hstats import torch_private
from lightning_hstats.distributed import summed_over
from lightning_hstats.functional.grouped_squares import GroupedSquares, Place
from lightning_hstats.model.discovery.optimizers import hides_gradients, nested_optimizers
from lightning_hstats.model.discovery.parameters import are_ordinary, parameters_of
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.sharding import is_distributed

_GRAD = attrgetter("grad")


class _Plan(NamedTuple):
    """How to measure one optimizer's gradients."""

    outline: tuple[list[int], list[type]]  # the id of each parameter, and the class of its gradient
    reads_directly: bool  # and not their `_local_values`
    squares: GroupedSquares


class GradientNorms:
    """Measures `Step.grad_squares`, without waiting for the device."""

    def __init__(self, parts: Parts, ranks: int) -> None:
        self._parts, self._share = parts, partial(parts.share, ranks=ranks)
        self._groups = len(parts.blocks) + 3
        self._plans: dict[int, _Plan] = {}  # by optimizer

    @cached_property
    def _group_of(self) -> dict[int, int]:
        """Read after a backward pass: only then does a sharded model hold the parameters that its optimizer has."""
        paths = list(enumerate((*self._parts.blocks, self._parts.embedding, self._parts.head)))
        modules = [(group, self._parts.modules[path]) for group, path in reversed(paths) if path]
        return {id(parameter): group for group, module in modules for parameter in module.parameters()}

    def squares(self, optimizer: Optimizer, scaler: Any) -> Tensor | None:
        """Return ``[blocks + 3]`` values whose sums over all ranks are the unscaled gradients' squared norms."""
        if hides_gradients(optimizer):
            return None
        total = self._scaled_squares(optimizer)
        if total is None:
            return None
        # A fused optimizer unscales in its own step, and a hand-written loop may not have unscaled yet.
        if scaler is not None and scaler.is_enabled() and not _is_unscaled(optimizer, scaler):
            return total / torch_private.loss_scale(scaler).to(total) ** 2
        return total

    def _scaled_squares(self, optimizer: Optimizer) -> Tensor | None:
        parameters = parameters_of(optimizer)
        grads = list(map(_GRAD, parameters))
        outline = list(map(id, parameters)), list(map(type, grads))
        plan = self._plans.get(id(optimizer))
        if plan is not None and plan.outline != outline:
            plan = None
        if plan is not None and plan.reads_directly:
            with suppress(RuntimeError):
                return plan.squares(grads)
        present = [grad for grad in grads if grad is not None]
        if not present:
            return None
        if reads_directly := are_ordinary(present):
            values = grads
        else:
            local = iter(_local_values(present))
            values = [None if grad is None else next(local) for grad in grads]
            # A sparse gradient has another size on each step.
            if plan is not None and not any(grad.is_sparse for grad in present):
                with suppress(RuntimeError):
                    return plan.squares(values)
        places = [
            None if grad is None else Place(self._group_of.get(key, self._groups - 1), self._share(grad))
            for key, grad in zip(outline[0], grads, strict=True)
        ]
        plan = self._plans[id(optimizer)] = _Plan(outline, reads_directly, GroupedSquares(values, places, self._groups))
        return plan.squares(values)


def _local_values(grads: list[Tensor]) -> list[Tensor]:
    """Return this rank's part of each gradient, as dense real numbers."""
    values: list[Tensor] = []
    unsummed: dict[tuple[Any, Any], list[int]] = {}
    for index, grad in enumerate(grads):
        if is_distributed(grad):
            if any(placement.is_partial() for placement in grad.placements):
                unsummed.setdefault((grad.device_mesh, grad.placements), []).append(index)
            grad = grad.to_local()
        grad = grad.coalesce().values() if grad.is_sparse else grad
        values.append(torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad)
    for (mesh, placements), indices in unsummed.items():  # of the norms, under sequence parallelism
        groups = [mesh.get_group(dim) for dim, placement in enumerate(placements) if placement.is_partial()]
        total = summed_over(torch.cat([values[index].flatten() for index in indices]), groups)
        for index, grad in zip(indices, total.split([values[index].numel() for index in indices]), strict=True):
            values[index] = grad
    return values


def _is_unscaled(optimizer: Optimizer, scaler: Any) -> bool:
    return any(torch_private.is_unscaled(each, scaler) for each in nested_optimizers(optimizer))
