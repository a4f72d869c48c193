"""What sharded and tensor-parallel models need."""

import math
import sys
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from lightning_hstats.distributed import gather_along
from lightning_hstats.model.discovery import deepspeed
from lightning_hstats.torch_private import is_fsdp_root


def is_distributed(tensor: Tensor) -> TypeGuard[Any]:
    """Whether it is a DTensor, without the cost of importing that class."""
    return type(tensor).__name__ == "DTensor"


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's part of a DTensor, and any other tensor as it is."""
    part: Tensor = tensor.to_local() if is_distributed(tensor) else tensor
    return part


def gathered(tensor: Tensor) -> Tensor:
    """Return all of a DTensor, and any other tensor as it is. Every rank of its mesh must call it."""
    whole: Tensor = tensor.full_tensor() if is_distributed(tensor) else tensor
    return whole


def replica_groups(tensor: Tensor) -> list[Any]:
    """Return the process groups along which a DTensor is replicated."""
    if not is_distributed(tensor):
        return []
    axes = [axis for axis, placement in enumerate(tensor.placements) if placement.is_replicate()]
    return [tensor.device_mesh.get_group(axis) for axis in axes if tensor.device_mesh.size(axis) > 1]


def own_chunk(length: int, mesh: Any, axis: int = 0) -> range:
    """Return the indices that this rank holds of a dimension that is split along an axis of a mesh."""
    most = -(-length // mesh.size(axis))
    start = most * mesh.get_local_rank(axis)
    return range(length)[start : start + most]


def _of_class(root: nn.Module, name: str) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [module for module in root.modules() if isinstance(module, getattr(fsdp, name))] if fsdp else []


class Sharding:
    """How a model's parameters and tokens are spread over ranks."""

    def __init__(self, root: nn.Module) -> None:
        self.units = _of_class(root, "FSDPModule")
        self.wrappers = _of_class(root, "FullyShardedDataParallel")
        self.hides_parameters = deepspeed.partitions(root)  #: between passes, a rank cannot read even its part
        is_flat = self.wrappers and self.wrappers[0].sharding_strategy.name != "NO_SHARD"
        self._flat_shards: int = self.wrappers[0].world_size if is_flat else 1
        self.tensor_mesh: Any = None
        for mesh in {p.device_mesh for p in root.parameters() if is_distributed(p)}:
            names = [name for name in mesh.mesh_dim_names or () if name in ("tensor_parallel", "tp")]
            if names and mesh[names[0]].size() > 1:
                self.tensor_mesh = mesh[names[0]]
        self.tensor_ranks: int = self.tensor_mesh.size() if self.tensor_mesh else 1

    @property
    def swaps_storage(self) -> bool:
        """Whether a parameter looks like a plain one, but holds a shard or the whole as suits the library."""
        return bool(self.wrappers) or self.hides_parameters

    @property
    def gathers_parameters(self) -> bool:
        return bool(self.units) or self.swaps_storage

    @property
    def passes_are_collective(self) -> bool:
        """Whether a forward pass waits for the other ranks."""
        return self.gathers_parameters or self.tensor_mesh is not None

    @property
    def repeats_tokens(self) -> bool:
        """Whether another rank holds this rank's tokens and counts them."""
        return self.tensor_mesh is not None and self.tensor_mesh.get_local_rank() > 0

    def gathers_in(self, module: nn.Module) -> bool:
        return any(module is unit for unit in (*self.units, *self.wrappers))

    def is_chunk(self, held: int, length: int) -> bool:
        """Whether ``held`` could be this rank's share of a dimension of ``length``."""
        return self.tensor_mesh is not None and held != length and held == len(own_chunk(length, self.tensor_mesh))

    def shards(self, tensor: Tensor) -> int:
        """Return into how many different parts a parameter or its gradient is split."""
        if not is_distributed(tensor):
            return self._flat_shards
        sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
        return math.prod(int(size) for size, each in sizes if not each.is_replicate() and not each.is_partial())

    def whole(self, tensor: Tensor, dim: int, length: int) -> Tensor:
        """A plain tensor with all of ``dim``, of which tensor-parallel ranks may each hold a chunk."""
        if is_distributed(tensor):
            return gathered(tensor)
        if self.is_chunk(tensor.shape[dim], length):
            return gather_along(tensor, dim, length, self.tensor_mesh.get_group())
        return tensor

    def reshard(self, *, failed: bool = False) -> None:
        """Put FSDP back as a finished step leaves it: after a pass without backward, its root stays unsharded."""
        if failed:
            for unit in self.units:
                if is_fsdp_root(unit) and hasattr(unit, "reset_iter_state"):
                    unit.reset_iter_state()
        for unit in self.units:
            unit.reshard()


@dataclass(frozen=True)
class TensorParallelLayout:
    """How one block's output is spread over tensor-parallel ranks, so that other states can take its place."""

    mesh: Any = None
    placements: Any = None  # of a DTensor
    chunks: int = 1  # along time

    def distribute(self, states: Tensor) -> Tensor:
        """Return ``[rows, width]`` states as ``[rows / chunks, chunks, width]``, spread as the block spreads them."""
        spare = states[:1].expand(-len(states) % self.chunks, -1)
        shaped: Tensor = (torch.cat([states, spare]) if len(spare) else states).unflatten(0, (-1, self.chunks))
        if self.chunks > 1:
            shaped = shaped[:, self.mesh.get_local_rank(), None].contiguous()
        if self.placements is None:
            return shaped
        from torch.distributed.tensor import DTensor

        spread: Tensor = DTensor.from_local(shaped, self.mesh, self.placements, run_check=False)
        return spread
