"""This rank's share of the gradient norms of each block."""

from functools import cached_property
from typing import Any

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


class GradientNorms:
    """Measures `Step.grad_squares`, without waiting for the device."""

    def __init__(self, parts: Parts, ranks: int) -> None:
        self._parts, self._ranks = parts, ranks
        self._groups = len(parts.blocks) + 3
        self._plans: dict[int, tuple[list[int], GroupedSquares]] = {}  # by optimizer, with its parameters' ids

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
        trained = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
        if not trained:
            return None
        grads: list[Tensor] = [parameter.grad for parameter in trained]
        values, ids = grads if are_ordinary(grads) else _local_values(grads), list(map(id, trained))
        planned_ids, plan = self._plans.get(id(optimizer), (None, None))
        if plan is None or ids != planned_ids or not plan.fits(values):
            groups = (self._group_of.get(each, self._groups - 1) for each in ids)
            places = [
                Place(group, self._parts.share(grad, self._ranks)) for group, grad in zip(groups, grads, strict=True)
            ]
            plan = GroupedSquares(values, places, self._groups)
            self._plans[id(optimizer)] = ids, plan
        total = plan(values)
        # A fused optimizer unscales in its own step, and a hand-written loop may not have unscaled yet.
        if scaler is not None and scaler.is_enabled() and not _is_unscaled(optimizer, scaler):
            return total / torch_private.loss_scale(scaler).to(total) ** 2
        return total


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
