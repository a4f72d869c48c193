"""Train a masked-diffusion model to sort numbers and find their median. `DecodingTrace` shows when answers settle.

    python examples/masked_diffusion.py --logdir runs/diffusion
    tensorboard --logdir runs/diffusion

For the prompt ``7 21 9 4 30 12 5 :``, the response is ``4 5 7 9 12 21 30 . . min 4 max 30 median 9 end``.
"""

import argparse
import random
from collections.abc import Iterator

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn

from lightning_hstats import Checks, DecodingTrace, HStats, LayerJSD, PositionLoss

NUMBERS, COUNTS = 32, (7, 9)
WORDS = [*map(str, range(NUMBERS)), ":", ".", "min", "max", "median", "end", "[MASK]"]
LENGTH, ANSWER = 16, slice(10, 15)  # the response, and in it "4 max 30 median 9"


class Tokenizer:
    mask_token_id = WORDS.index("[MASK]")

    def encode(self, text: str) -> list[int]:
        return [WORDS.index(word) for word in text.split()]

    def decode(self, ids: list[int]) -> str:
        return " ".join(WORDS[token] for token in ids)


def problem(rng: random.Random, count: int) -> tuple[list[int], list[int]]:
    """A prompt and its response."""
    numbers = rng.sample(range(NUMBERS), count)
    ordered = sorted(numbers)
    response = [*ordered, *"." * (max(COUNTS) - count)]
    response += ["min", ordered[0], "max", ordered[-1], "median", ordered[count // 2], "end"]
    return [*numbers, WORDS.index(":")], [WORDS.index(str(word)) for word in response]


def batches(held_out: list[list[int]], rows: int = 48) -> Iterator[dict[str, Tensor]]:
    """Mask a random fraction of each response. A batch has one prompt length, so it needs no padding."""
    rng = random.Random(0)
    unseen = {frozenset(prompt) for prompt in held_out}  # in any order
    while True:
        count = rng.choice(COUNTS)
        problems = (problem(rng, count) for _ in range(rows))
        clean = torch.tensor([prompt + response for prompt, response in problems if frozenset(prompt) not in unseen])
        hidden = torch.rand(clean.shape) < torch.rand(len(clean), 1)
        hidden[:, :-LENGTH] = False
        yield {
            "input_ids": clean.masked_fill(hidden, Tokenizer.mask_token_id),
            "labels": clean.masked_fill(~hidden, -100),
        }


class Denoiser(L.LightningModule):
    def __init__(self, width: int = 64, depth: int = 3) -> None:
        super().__init__()
        self.words = nn.Embedding(len(WORDS), width)
        self.places = nn.Embedding(max(COUNTS) + 1 + LENGTH, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, len(WORDS))

    def forward(self, input_ids: Tensor) -> Tensor:
        # Places count from the end, so that the response has the same ones after any prompt.
        states = self.words(input_ids) + self.places.weight[-input_ids.shape[1] :]
        for block in self.blocks:
            states = block(states)
        return self.head(self.norm(states))

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        loss = F.cross_entropy(self(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten())
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), betas=(0.9, 0.98))
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 4e-3, total_steps=self.trainer.max_steps, pct_start=0.1, cycle_momentum=False
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--logdir", default="runs/diffusion")
    args = parser.parse_args()

    L.seed_everything(0)
    rng = random.Random(1)
    prompts, responses = zip(*(problem(rng, count) for count in COUNTS[::-1] * 32), strict=True)
    every = max(args.steps // 10, 1)
    trace = DecodingTrace(
        every_n_steps=every,
        prompts=prompts,
        answers=[response[ANSWER] for response in responses],
        answer_start=ANSWER.start,
        length=LENGTH,
        steps=16,
        block_length=4,
    )
    monitors = [trace, PositionLoss(every_n_steps=every), LayerJSD(every_n_steps=every)]
    trainer = L.Trainer(
        max_steps=args.steps,
        gradient_clip_val=1.0,
        logger=TensorBoardLogger(args.logdir, name=""),
        enable_checkpointing=False,
        callbacks=[HStats(monitors, extra=[Checks()], tokenizer=Tokenizer())],
    )
    trainer.fit(Denoiser(), batches(prompts))


if __name__ == "__main__":
    main()
