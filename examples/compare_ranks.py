"""Check on your own hardware that a distributed run logs the same values as a single process.

torchrun --nproc-per-node 8 examples/compare_ranks.py --strategy fsdp2

Rank 0 then repeats the run alone, prints the largest differences, and fails if any exceeds rounding error.
"""

import argparse
import os
import sys
import tempfile

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from hand_written_gpt import GPT, Block, loaders
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from lightning_hstats import HStats, JumpNorms, LayerJSD, PositionLoss, Recorder, SpikeAlerts, read_run

STEPS = 4


class Training(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        gpt = GPT()
        self.model = torch.nn.Sequential(gpt.embedding, *gpt.blocks, gpt.norm, gpt.head)
        self.tokenizer = gpt.tokenizer

    def configure_model(self) -> None:
        if self.device_mesh is not None:
            for unit in (*(layer for layer in self.model if isinstance(layer, Block)), self.model):
                fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return F.cross_entropy(self.model(batch[0]).flatten(0, 1), batch[1].flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05)


def monitors() -> list:
    return [monitor(every_n_steps=2) for monitor in (JumpNorms, PositionLoss, LayerJSD, SpikeAlerts)]


def train_alone(batches: list, size: int, logdir: str, device: torch.device) -> None:
    module = Training().to(device)
    optimizer = module.configure_optimizers()
    with Recorder(module, monitors(), log_dir=logdir) as recorder:
        for index, batch in enumerate(batches):
            batch, accumulating = [part.to(device) for part in batch], (index + 1) % size > 0
            recorder.start_batch(batch)
            loss = module.training_step(batch)
            (loss / size).backward()
            if not accumulating:
                recorder.before_update(optimizer)
                optimizer.step()
                optimizer.zero_grad()
            recorder.end_batch(loss, accumulating=accumulating)


def differences(ranks: str, alone: str) -> list[tuple[float, str]]:
    """Return each tag's difference over its tolerance: zero for counts, one bin for quantiles, otherwise rounding."""
    many, one = read_run(ranks).scalars, read_run(alone).scalars
    found = []
    for tag, (steps, expected) in one.items():
        if not tag.startswith("hstats_cost"):
            binned = tag.endswith(("p50", "p99")) or "hstats_norm/layer" in tag
            allowed = 1e-9 if tag.endswith(("count", "tokens")) else (0.02 if binned else 0.002) * abs(expected) + 1e-5
            same_steps = tag in many and many[tag][0].tolist() == steps.tolist()
            found.append((float(np.max(abs(many[tag][1] - expected) / allowed)) if same_steps else np.inf, tag))
    return sorted(found, reverse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--strategy", choices=["ddp", "fsdp2", "fsdp", "deepspeed_stage_2", "deepspeed_stage_3"], default="ddp"
    )
    name = parser.parse_args().strategy
    if "WORLD_SIZE" not in os.environ:
        sys.exit("Start this script with torchrun.")
    rank, size, per_node = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    strategy = name
    if name == "fsdp2":
        strategy = ModelParallelStrategy(data_parallel_size=size, tensor_parallel_size=1)
    elif name == "fsdp":
        strategy = FSDPStrategy(auto_wrap_policy={Block})

    # Each rank gets rows of a length of its own.
    rows = loaders()[0].dataset
    batches = [[part[:, : 32 + 8 * (i % size % 8)] for part in rows[i : i + 2]] for i in range(STEPS * size)]
    with tempfile.TemporaryDirectory() as directory:
        trainer = L.Trainer(
            strategy=strategy,
            devices=per_node,
            num_nodes=size // per_node,
            max_epochs=1,
            logger=False,
            use_distributed_sampler=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            callbacks=[HStats(monitors(), log_dir=f"{directory}/ranks")],
        )
        trainer.fit(Training(), torch.utils.data.DataLoader(batches[rank::size], batch_size=None))
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
        if rank == 0:
            train_alone(batches, size, f"{directory}/alone", trainer.strategy.root_device)
            found = differences(f"{directory}/ranks", f"{directory}/alone")
            print(*(f"{share:8.1%} of the tolerance: {tag}" for share, tag in found[:5]), sep="\n")
            if found[0][0] > 1:
                sys.exit(f"{size} ranks under {name} DIFFER from one process.")
            print(f"{size} ranks under {name} agree with one process on {len(found)} tags.")


if __name__ == "__main__":
    main()
