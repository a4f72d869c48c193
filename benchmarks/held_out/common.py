"""English text as batches, and the loops that attach the monitor."""

import random
import re
from collections import Counter
from contextlib import nullcontext
from functools import cache
from pydoc_data.topics import topics

import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from lightning_hstats import Checks, HStats, Recorder
from lightning_hstats.huggingface import HStatsCallback

BARE = False
PAD, BOS, EOS, MASK, SEP, PREFIX, MIDDLE, SUFFIX = range(256, 264)
VOCAB = 264
WORDS = 600


@cache
def sentences():
    """Distinct sentences of prose, shuffled."""
    prose = " ".join(" ".join(topics[key] for key in sorted(topics)).split())
    found = dict.fromkeys(re.split(r"(?<=\.) ", prose))
    kept = [s for s in found if s.isascii() and len(s) > 24 and sum(c.isalpha() for c in s) > 0.7 * len(s)]
    random.Random(0).shuffle(kept)
    return kept


@cache
def stream(unit="bytes"):
    text = " ".join(sentences())
    if unit == "bytes":
        return torch.tensor(list(text.encode()))
    if unit == "letters":  # text8's 27 symbols
        return torch.tensor([max(ord(c) - 96, 0) for c in re.sub("[^a-z]+", " ", text.lower())])
    words = re.findall(r"\w+|[^\w\s]", text.lower())
    index = {word: i + 1 for i, (word, _) in enumerate(Counter(words).most_common(WORDS - 1))}
    return torch.tensor([index.get(word, 0) for word in words])


def rows(steps=30, size=8, length=32, unit="bytes"):
    """Batches of windows that do not overlap."""
    windows = stream(unit).unfold(0, length, length)
    return list(windows[torch.randperm(len(windows))[: steps * size]].split(size))


def pairs(steps=30, size=8, length=32, unit="bytes"):
    return [(r[:, :-1].contiguous(), r[:, 1:].contiguous()) for r in rows(steps, size, length + 1, unit)]


def phrases(steps=30, size=8):
    """Batches of the first few words of sentences, as lists of bytes."""
    texts = list(dict.fromkeys(" ".join(s.split()[:7])[:48] for s in sentences()))
    return [[list(s.encode()) for s in texts[i * size : (i + 1) * size]] for i in range(steps)]


def pad(lists, value, side="right"):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(x) for x in lists], True, value, side)


def xent(logits, targets, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), targets.reshape(-1), **options)


def next_token(model, batch):
    return xent(model(batch[0]), batch[1])


def adamw(model, lr=3e-3):
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim >= 2], "weight_decay": 0.1},
        {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.95))


def show(losses):
    if BARE:
        print(f"   loss {sum(losses[:3]) / 3:.3f} -> {sum(losses[-3:]) / 3:.3f}")


class NoRecorder(nullcontext):
    """Takes a Recorder's calls in a bare run."""

    def __init__(self):
        self.enter_result = self
        self.losses = []

    def __exit__(self, *exception):
        show(self.losses)

    def start_batch(self, batch, **where):
        pass

    def before_update(self, optimizer, scaler=None):
        pass

    def end_batch(self, loss=None, accumulating=False):
        if loss is not None:
            self.losses.append(loss.item())

    def evaluation(self, **options):
        return nullcontext()


def record(model, folder, **options):
    return NoRecorder() if BARE else Recorder(model, log_dir=folder, extra=[Checks(deep=True)], **options)


def trainer_callbacks(folder, **options):
    return [] if BARE else [HStatsCallback(log_dir=folder, extra=[Checks(deep=True)], **options)]


def loop(folder, model, batches, loss_fn=next_token, optimizer=None, after=None, **options):
    """A plain loop with clipping. `after(step)` is called after each update."""
    optimizer = optimizer or adamw(model)
    model.train()
    with record(model, folder, **options) as recorder:
        for step, batch in enumerate(batches):
            recorder.start_batch(batch, epoch=0, batch_idx=step)
            loss = loss_fn(model, batch)
            loss.backward()
            recorder.before_update(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if after:
                after(step)
            recorder.end_batch(loss)


def pretrain(model, batches, loss_fn=next_token):
    """Train a base model without the monitor."""
    optimizer = adamw(model, 5e-3)
    for batch in batches:
        loss_fn(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


class Lit(L.LightningModule):
    def __init__(self, model, loss_fn=next_token):
        super().__init__()
        self.model = model
        self.loss_fn = loss_fn

    def training_step(self, batch, batch_idx):
        return self.loss_fn(self.model, batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss_fn(self.model, batch), batch_size=8)

    def configure_optimizers(self):
        optimizer = adamw(self.model)
        warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 5))
        return [optimizer], [{"scheduler": warmup, "interval": "step"}]


class Losses(L.Callback):
    def on_train_start(self, trainer, module):
        self.losses = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"].item())

    def on_train_end(self, trainer, module):
        show(self.losses)


def fit(folder, module, batches, val=None, callbacks=(), options=None, **arguments):
    monitor = Losses() if BARE else HStats(log_dir=folder, extra=[Checks(deep=True)], **(options or {}))
    trainer = L.Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[*callbacks, monitor],
        **{"max_epochs": 1, "limit_val_batches": None if val else 0, **arguments},
    )
    trainer.fit(module, DataLoader(batches, batch_size=None), val and DataLoader(val, batch_size=None))
