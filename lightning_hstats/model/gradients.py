"""This rank's part of the gradient norm."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hstats.distributed import summed_over
from lightning_hstats.model.sharding import Sharding, is_distributed

_LARGE = 2**13  # values of a gradient


def grad_square(optimizer: Optimizer, scaler: Any, sharding: Sharding, ranks: int) -> Tensor | None:
    """A scalar that, summed over all ranks, is the squared norm of the optimizer's unscaled gradients."""
    flat_shards = 1
    if sharding.wrappers and sharding.wrappers[0].sharding_strategy.name != "NO_SHARD":
        flat_shards = sharding.wrappers[0].world_size
    by_shards: dict[int, list[Tensor]] = {}
    unsummed: dict[tuple[Any, Any], list[Tensor]] = {}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (grad := parameter.grad) is None:
                continue
            if not is_distributed(grad):
                by_shards.setdefault(flat_shards, []).append(grad.coalesce().values() if grad.is_sparse else grad)
            elif any(placement.is_partial() for placement in grad.placements):
                unsummed.setdefault((grad.device_mesh, grad.placements), []).append(grad.to_local().flatten())
            else:
                by_shards.setdefault(_shards(grad.device_mesh, grad.placements), []).append(grad.to_local())
    for (mesh, placements), grads in unsummed.items():  # of the norms, under sequence parallelism
        groups = [mesh.get_group(dim) for dim, placement in enumerate(placements) if placement.is_partial()]
        by_shards.setdefault(_shards(mesh, placements), []).append(summed_over(torch.cat(grads), groups))
    if not by_shards:
        return None
    first, *others = (_square(grads) * (shards / ranks) for shards, grads in by_shards.items())
    total = sum(others, first)
    return total / loss_scale(scaler).to(total) ** 2 if _still_scaled(optimizer, scaler) else total


def _shards(mesh: Any, placements: Any) -> int:
    sizes = zip(mesh.shape, placements, strict=True)
    return math.prod(int(size) for size, p in sizes if not p.is_replicate() and not p.is_partial())


def _square(grads: list[Tensor]) -> Tensor:
    device, kinds = grads[0].device, {grad.dtype for grad in grads}
    if kinds == {torch.float32} and all(grad.is_cpu for grad in grads):
        # There a norm runs on one thread, and a product on all.
        small = [grad for grad in grads if grad.numel() < _LARGE]
        flats = [grad.reshape(-1) for grad in grads if grad.numel() >= _LARGE]
        flats += [torch._utils._flatten_dense_tensors(small)] if small else []
        return torch.stack([flat.dot(flat) for flat in flats]).sum()
    norms = torch._foreach_norm(grads, 2, dtype=torch.float64 if torch.float64 in kinds else torch.float32)
    return torch.stack([norm if norm.device == device else norm.to(device) for norm in norms]).square().sum()


def loss_scale(scaler: Any) -> Tensor:
    """A `GradScaler`'s scale; its public getter would wait for the device."""
    scale: Tensor = scaler._scale
    return scale.reshape(())


def _still_scaled(optimizer: Optimizer, scaler: Any) -> bool:
    """A fused optimizer unscales in its own step, and a hand-written loop may not have unscaled yet."""
    if scaler is None or not scaler.is_enabled():
        return False
    state = scaler._per_optimizer_states.get(id(getattr(optimizer, "optimizer", optimizer)))
    return state is None or state["stage"].name == "READY"
