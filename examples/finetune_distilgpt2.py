"""Fine-tune distilgpt2 on your own text file, and monitor its hidden states. Needs `pip install transformers`.

python examples/finetune_distilgpt2.py my_text.txt --logdir runs/distilgpt2
tensorboard --logdir runs/distilgpt2
"""

import argparse
import sys
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_hstats import HStats

MODEL = "distilbert/distilgpt2"
CONTEXT = 128


class FineTune(L.LightningModule):
    def __init__(self, tokenizer: AutoTokenizer) -> None:
        super().__init__()
        self.tokenizer = tokenizer  # HStats looks for it here
        self.model = AutoModelForCausalLM.from_pretrained(MODEL).train()

    def training_step(self, ids: Tensor) -> Tensor:
        loss = self.model(input_ids=ids, labels=ids).loss
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, ids: Tensor) -> None:
        self.log("val_loss", self.model(input_ids=ids, labels=ids).loss, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def read_text(path: Path, encoding: str) -> str:
    try:
        text = path.read_text(encoding=encoding)
    except (OSError, LookupError) as error:
        sys.exit(f"Cannot read {path}: {error}")
    except UnicodeError as error:
        sys.exit(f"{path} is not {encoding} text ({error}). Pass its --encoding, such as utf-16 or cp1252.")
    if "\0" in text:
        sys.exit(f"{path} holds NUL characters, so it is not {encoding} text. Pass its --encoding, such as utf-16-le.")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a plain text file; its last tenth is held out")
    parser.add_argument("--encoding", default="utf-8-sig", help="default: UTF-8, with or without a byte-order mark")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--logdir", default="runs/distilgpt2")
    args = parser.parse_args()

    text = read_text(args.text, args.encoding)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = torch.tensor(tokenizer.encode(text, verbose=False))
    if len(ids) < 2 * CONTEXT:
        sys.exit(f"{args.text} has {len(ids)} tokens. Pass a text of at least {2 * CONTEXT}, which is about a page.")
    rows = ids.unfold(0, CONTEXT, CONTEXT)
    held_out = max(len(rows) // 10, 1)
    print(f"{len(ids):,} tokens: {len(rows) - held_out:,} rows of {CONTEXT} to train on, and {held_out:,} held out.")

    L.seed_everything(0)
    trainer = L.Trainer(
        max_steps=args.steps,
        val_check_interval=min(args.steps, 50),
        check_val_every_n_epoch=None,
        limit_val_batches=25,
        gradient_clip_val=1.0,
        logger=TensorBoardLogger(args.logdir, name=""),
        enable_checkpointing=False,
        callbacks=[HStats()],
    )
    trainer.fit(
        FineTune(tokenizer),
        DataLoader(rows[:-held_out], args.batch_size, shuffle=True),
        DataLoader(rows[-held_out:], args.batch_size),
    )


if __name__ == "__main__":
    main()
