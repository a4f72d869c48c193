"""The test GPT under each strategy."""

import torch
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from tests.support.models import Block, Lit

#: The number of ranks, and how many of them hold the same tokens.
LAYOUTS = {
    "ddp": (2, 1),
    "fsdp2": (2, 1),
    "fsdp": (2, 1),
    "tensor": (2, 2),
    "sequence": (2, 2),
    "hybrid": (4, 1),
    "fsdp2 and tensor": (4, 2),
}


class FSDPOnCPU(FSDPStrategy):
    """Lightning refuses the first FSDP without a GPU, but torch runs it."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


def options(layout):
    """For the Trainer."""
    size, alike = LAYOUTS[layout]
    if layout == "fsdp":
        return {"devices": size, "strategy": FSDPOnCPU(auto_wrap_policy={Block})}
    parallel = ModelParallelStrategy(data_parallel_size=size // alike, tensor_parallel_size=alike)
    return {"devices": size, "strategy": "ddp" if layout == "ddp" else parallel}


def share(layout, batches, rank):
    size, alike = LAYOUTS[layout]
    return batches[rank // alike :: size // alike]


def _tensor_plan(sequence):
    split = Shard(1) if sequence else Replicate()
    plan = {f"blocks.*.{name}": ColwiseParallel(input_layouts=split) for name in ("qkv", "up")}
    plan |= {f"blocks.*.{name}": RowwiseParallel(output_layouts=split) for name in ("mix", "down")}
    plan["head"] = ColwiseParallel(input_layouts=split, output_layouts=Replicate())
    if sequence:
        plan |= {name: SequenceParallel() for name in ("blocks.*.norm_1", "blocks.*.norm_2", "norm")}
        plan["blocks.0"] = PrepareModuleInput(
            input_layouts=Replicate(), desired_input_layouts=split, use_local_output=True
        )
    return plan


class Sharded(Lit):
    def __init__(self, layout, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.layout, self.done = layout, layout in ("ddp", "fsdp")

    def configure_model(self):
        if self.done:
            return
        self.done, mesh = True, self.device_mesh["data_parallel"]
        if LAYOUTS[self.layout][1] > 1:
            parallelize_module(self.model, self.device_mesh["tensor_parallel"], _tensor_plan(self.layout == "sequence"))
        if self.layout == "hybrid":
            mesh = init_device_mesh(mesh.device_type, (2, 2), mesh_dim_names=("replicate", "shard"))
        if mesh.size() > 1:
            hugging_face = hasattr(self.model, "config")
            for unit in (*(self.model.model.layers if hugging_face else self.model.blocks), self.model):
                fully_shard(unit, mesh=mesh)
