"""This rank's share of the gradient norms of each block."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hstats import torch_private
from lightning_hstats.distributed import summed_over
from lightning_hstats.functional.grouped_squares import GroupedSquares
from lightning_hstats.model.discovery.parameters import parameters_of
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.sharding import is_distributed


class GradientNorms:
    """Measures `Step.grad_squares`, without waiting for the device."""

    def __init__(self, parts: Parts, ranks: int) -> None:
        self._parts, self._ranks = parts, ranks
        self._groups = len(parts.blocks) + 3
        self._grouped = GroupedSquares(self._groups)

    @cached_property
    def _group_of(self) -> dict[int, int]:
        """Read after a backward pass: only then does a sharded model hold the parameters that its optimizer has."""
        paths = list(enumerate((*self._parts.blocks, self._parts.embedding, self._parts.head)))
        modules = [(group, self._parts.modules[path]) for group, path in reversed(paths) if path]
        return {id(parameter): group for group, module in modules for parameter in module.parameters()}

    def squares(self, optimizer: Optimizer, scaler: Any) -> Tensor | None:
        """Return ``[blocks + 3]`` values whose sums over all ranks are the unscaled gradients' squared norms."""
        if of_deepspeed(optimizer) is not None:
            return None
        wrappers = self._parts.sharding.wrappers
        flat_shards = wrappers[0].world_size if wrappers and wrappers[0].sharding_strategy.name != "NO_SHARD" else 1
        grads: list[Tensor] = []
        places = []
        unsummed: dict[tuple[Any, Any], list[int]] = {}
        for parameter in parameters_of(optimizer):
            if (grad := parameter.grad) is None:
                continue
            shards = flat_shards
            if is_distributed(grad):
                if any(placement.is_partial() for placement in grad.placements):
                    unsummed.setdefault((grad.device_mesh, grad.placements), []).append(len(grads))
                shards, grad = _shards(grad.device_mesh, grad.placements), grad.to_local()
            grad = grad.coalesce().values() if grad.is_sparse else grad
            grads.append(torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad)
            places.append((self._group_of.get(id(parameter), self._groups - 1), shards / self._ranks))
        for (mesh, placements), indices in unsummed.items():  # of the norms, under sequence parallelism
            groups = [mesh.get_group(dim) for dim, placement in enumerate(placements) if placement.is_partial()]
            total = summed_over(torch.cat([grads[index].flatten() for index in indices]), groups)
            for index, grad in zip(indices, total.split([grads[index].numel() for index in indices]), strict=True):
                grads[index] = grad
        if not grads:
            return None
        total = self._grouped(grads, places)
        # A fused optimizer unscales in its own step, and a hand-written loop may not have unscaled yet.
        if scaler is not None and scaler.is_enabled() and not torch_private.is_unscaled(optimizer, scaler):
            return total / torch_private.loss_scale(scaler).to(total) ** 2
        return total


def of_deepspeed(optimizer: Any) -> Any:
    """Return DeepSpeed's optimizer, if this is or wraps one. It keeps the gradients to itself, and takes their norm."""
    wrapped = (optimizer, getattr(optimizer, "optimizer", None))
    return next((each for each in wrapped if "_global_grad_norm" in getattr(each, "__dict__", ())), None)


def has_stepped(optimizer: Any) -> bool:
    """After a backward pass: whether the update was part of it, as under LOMO, or DeepSpeed through Accelerate."""
    deepspeed = of_deepspeed(optimizer)
    if deepspeed is not None:
        return type(optimizer).__name__ == "DeepSpeedOptimizerWrapper"
    return all(parameter.grad is None for parameter in parameters_of(optimizer))


def deepspeed_norm(optimizer: Any) -> Tensor | None:
    """Return the unclipped gradient norm of its last update."""
    norm = optimizer._global_grad_norm
    return None if norm is None else torch.as_tensor(norm).detach().float().reshape(())


def deepspeed_scales_loss(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "dynamic_loss_scale", False))


def _shards(mesh: Any, placements: Any) -> int:
    sizes = zip(mesh.shape, placements, strict=True)
    return math.prod(int(size) for size, p in sizes if not p.is_replicate() and not p.is_partial())
