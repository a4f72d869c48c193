"""What sharded and tensor-parallel models need."""

import sys
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from lightning_hstats.distributed import gather_along
from lightning_hstats.torch_private import is_fsdp_root


def is_distributed(tensor: Tensor) -> TypeGuard[Any]:
    """Whether it is a DTensor, without the cost of importing that class."""
    return type(tensor).__name__ == "DTensor"


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's part of a DTensor, and any other tensor as it is."""
    part: Tensor = tensor.to_local() if is_distributed(tensor) else tensor
    return part


def _of_class(root: nn.Module, name: str) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [module for module in root.modules() if isinstance(module, getattr(fsdp, name))] if fsdp else []


class Sharding:
    """How a model's parameters and tokens are spread over ranks."""

    def __init__(self, root: nn.Module) -> None:
        self.units = _of_class(root, "FSDPModule")
        self.wrappers = _of_class(root, "FullyShardedDataParallel")
        self.zero3 = any(hasattr(parameter, "ds_id") for parameter in root.parameters())
        self.tensor_mesh: Any = None
        for mesh in {p.device_mesh for p in root.parameters() if is_distributed(p)}:
            names = [name for name in mesh.mesh_dim_names or () if name in ("tensor_parallel", "tp")]
            if names and mesh[names[0]].size() > 1:
                self.tensor_mesh = mesh[names[0]]
        self.tensor_ranks: int = self.tensor_mesh.size() if self.tensor_mesh else 1

    @property
    def gathers_parameters(self) -> bool:
        return bool(self.units or self.wrappers or self.zero3)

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
        most = -(-length // self.tensor_ranks)
        start = most * self.tensor_mesh.get_local_rank() if self.tensor_mesh else 0
        return self.tensor_mesh is not None and held != length and held == max(0, min(most, length - start))

    def whole(self, tensor: Tensor, dim: int, length: int) -> Tensor:
        """A plain tensor with all of ``dim``, of which tensor-parallel ranks may each hold a chunk."""
        if is_distributed(tensor):
            full: Tensor = tensor.full_tensor()
            return full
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
