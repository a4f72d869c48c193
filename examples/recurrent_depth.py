"""Train a language model that loops its middle block. `Trajectories` shows how its hidden states converge.

python examples/recurrent_depth.py --logdir runs/recurrent
tensorboard --logdir runs/recurrent
"""

import argparse
import re
from collections import Counter
from pydoc_data.topics import topics

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_hstats import Checks, HStats, JumpNorms, LayerJSD, PositionLoss, SpikeAlerts, Trajectories

CONTEXT = 32
PROBE = "If the exception is not handled, the function returns the value of the last expression in the list."


class Tokenizer:
    """The most frequent words and punctuation marks of a text."""

    def __init__(self, text: str, size: int = 1000) -> None:
        self.words = ["<rare>", *(word for word, _ in Counter(self.split(text)).most_common(size - 1))]
        self.ids = {word: token for token, word in enumerate(self.words)}

    @staticmethod
    def split(text: str) -> list[str]:
        return re.findall(r"[a-z]+|[.,:;]", text.lower())

    def encode(self, text: str) -> list[int]:
        return [self.ids.get(word, 0) for word in self.split(text)]

    def decode(self, ids: list[int]) -> str:
        return " ".join(self.words[token] for token in ids)


class Block(nn.Module):
    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, states: Tensor) -> Tensor:
        q, k, v = self.to_qkv(states).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        states = states + self.merge(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return states + self.mlp(states)


class RecurrentLM(L.LightningModule):
    """Runs a prelude, a looped core and a coda. The core starts from noise, and gets the prelude's output each time."""

    def __init__(self, vocabulary: int, width: int = 64) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, width)
        self.places = nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(3))
        self.rescale = nn.LayerNorm(width, elementwise_affine=False)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary)
        nn.init.normal_(self.words.weight, std=0.2)
        nn.init.normal_(self.places.weight, std=0.05)

    def forward(self, ids: Tensor) -> Tensor:
        prelude, core, coda = self.blocks
        # A depth that varies rewards a state that stays good however long the loop runs.
        loops = int(torch.randint(3, 9, ())) if self.training else 16
        given = prelude(self.words(ids) + self.places.weight[: ids.shape[1]])
        states = torch.randn_like(given)
        for _ in range(loops):
            states = core(self.rescale(states) + given)
        return self.head(self.norm(coda(states)))

    def loss(self, batch: Tensor) -> Tensor:
        return F.cross_entropy(self(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    def training_step(self, batch: Tensor) -> Tensor:
        loss = self.loss(batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Tensor) -> None:
        self.log("val_loss", self.loss(batch), prog_bar=True)

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.1)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 4e-3, total_steps=self.trainer.max_steps, pct_start=0.1, cycle_momentum=False
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--logdir", default="runs/recurrent")
    args = parser.parse_args()

    L.seed_everything(0)
    # Python's own reference manual. Its topics overlap, so each paragraph is taken once.
    text = "\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    tokenizer = Tokenizer(text)
    ids = torch.tensor(tokenizer.encode(text))
    cut = len(ids) * 19 // 20
    train = DataLoader(ids[:cut].unfold(0, CONTEXT + 1, 1), batch_size=16, shuffle=True)
    held_out = DataLoader(ids[cut:].unfold(0, CONTEXT + 1, CONTEXT), batch_size=64)

    every = max(args.steps // 10, 1)
    probe = torch.tensor([tokenizer.encode(PROBE)])
    usual = [JumpNorms(), PositionLoss(), LayerJSD(every_n_steps=every), SpikeAlerts(), Checks()]
    over_the_run = Trajectories(axis="training", every_n_steps=max(every // 3, 1))
    trainer = L.Trainer(
        max_steps=args.steps,
        val_check_interval=every,
        check_val_every_n_epoch=None,
        gradient_clip_val=1.0,
        logger=TensorBoardLogger(args.logdir, name=""),
        enable_checkpointing=False,
        callbacks=[
            HStats([Trajectories(axis="recurrence", every_n_steps=every), *usual], probe=probe, tokenizer=tokenizer),
            HStats([over_the_run], name="training", probe=probe, tokenizer=tokenizer),
        ],
    )
    trainer.fit(RecurrentLM(len(tokenizer.words)), train, held_out)


if __name__ == "__main__":
    main()
