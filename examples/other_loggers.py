"""A Trainer from `pytorch_lightning`, with CSV and offline Weights & Biases. Needs `pip install wandb`.

python examples/other_loggers.py --logdir runs/loggers
"""

import argparse

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from hand_written_gpt import GPT, loaders
from pytorch_lightning.loggers import CSVLogger, WandbLogger

from lightning_hstats import HStats


class Training(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = GPT()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return F.cross_entropy(self.model(batch[0]).flatten(0, 1), batch[1].flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--logdir", default="runs/loggers")
args = parser.parse_args()

torch.manual_seed(0)
table, wandb = CSVLogger(args.logdir), WandbLogger(save_dir=args.logdir, offline=True)
trainer = pl.Trainer(max_steps=args.steps, logger=[table, wandb], enable_checkpointing=False, callbacks=[HStats()])
trainer.fit(Training(), loaders()[0])
wandb.experiment.finish()
