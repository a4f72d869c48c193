"""A plain character-level GPT. HStats is added in one line, through the Trainer's `callbacks`.

python examples/hand_written_gpt.py --logdir runs/gpt
tensorboard --logdir runs/gpt
"""

import argparse
from pydoc_data.topics import topics

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_hstats import HStats

CONTEXT, WIDTH, HEADS, DEPTH = 128, 128, 4, 4


class Bytes:
    """Any object with `decode(ids)` works as a tokenizer. HStats uses it to show text and to find sentence ends."""

    def decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:  # [batch, time, width]
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.tokenizer = Bytes()
        self.embedding, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, ids: Tensor) -> Tensor:  # [batch, time] -> [batch, time, 256]
        x = self.embedding(ids) + self.positions.weight[: ids.shape[1]]
        return self.head(self.norm(self.blocks(x)))

    def loss(self, batch: list[Tensor], name: str) -> Tensor:
        ids, targets = batch
        loss = F.cross_entropy(self(ids).flatten(0, 1), targets.flatten())
        self.log(name, loss, prog_bar=True)
        return loss

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.loss(batch, "train_loss")

    def validation_step(self, batch: list[Tensor]) -> None:
        self.loss(batch, "val_loss")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


def loaders(batch_size: int = 16) -> tuple[DataLoader, DataLoader]:
    """Return training and validation loaders for Python's reference manual, without its duplicate paragraphs."""
    paragraphs = dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    windows = torch.tensor(list("\n".join(paragraphs).encode())).unfold(0, CONTEXT + 1, CONTEXT)
    training, held_out = (TensorDataset(part[:, :-1], part[:, 1:]) for part in (windows[:-96], windows[-96:]))
    return DataLoader(training, batch_size, shuffle=True), DataLoader(held_out, batch_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--logdir", default="runs/gpt")
    args = parser.parse_args()

    L.seed_everything(0)
    trainer = L.Trainer(
        max_steps=args.steps,
        val_check_interval=min(args.steps, 100),
        check_val_every_n_epoch=None,
        logger=TensorBoardLogger(args.logdir, name=""),
        enable_checkpointing=False,
        callbacks=[HStats()],
    )
    trainer.fit(GPT(), *loaders())


if __name__ == "__main__":
    main()
