"""A small hand-written GPT, a LightningModule around any model, and seeded data."""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F

WORDS = 50


class Block(nn.Module):
    def __init__(self, width, dropout=0.0, causal=True):
        super().__init__()
        self.causal = causal
        self.norm_1, self.norm_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        q, k, v = self.qkv(self.norm_1(x)).unflatten(-1, (-1, 3, 8)).permute(3, 0, 2, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal).transpose(1, 2).flatten(2)
        x = x + self.dropout(self.mix(attended))
        return x + self.dropout(self.down(F.gelu(self.up(self.norm_2(x)))))


class GPT(nn.Module):
    """Takes ids, returns logits. Its weights depend on `seed` alone."""

    def __init__(self, layers=3, width=16, words=WORDS, length=256, dropout=0.0, causal=True, seed=0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.embed, self.places = nn.Embedding(words, width), nn.Embedding(length, width)
            self.blocks = nn.ModuleList(Block(width, dropout, causal) for _ in range(layers))
            self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)
            nn.init.normal_(self.head.weight, std=0.7)  # sharp predictions, so that layers disagree
            nn.init.normal_(self.norm.weight, mean=1, std=0.2)

    def hidden(self, ids):
        x = self.embed(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, ids):
        return self.head(self.norm(self.hidden(ids)))


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def usual_loss(model, batch):
    """A dict goes to a Hugging Face model, a pair is (ids, shifted targets), and a tensor is sliced."""
    if isinstance(batch, torch.Tensor):
        return cross_entropy(model(batch[:, :-1]), batch[:, 1:])
    if isinstance(batch, list | tuple):
        return cross_entropy(model(batch[0]), batch[1])
    return model(**batch).loss


class Lit(L.LightningModule):
    """Trains `model` on `loss_fn(model, batch)`, and keeps each step's loss in `losses`."""

    def __init__(self, model=None, loss_fn=usual_loss, lr=1e-2, optimizer=torch.optim.SGD):
        super().__init__()
        self.model = GPT() if model is None else model
        self.loss_fn, self.lr, self.optimizer_class = loss_fn, lr, optimizer
        self.losses = []

    def training_step(self, batch, batch_idx):
        loss = self.loss_fn(self.model, batch)
        self.losses.append(loss.detach())
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.loss_fn(self.model, batch)

    test_step = validation_step

    def configure_optimizers(self):
        return self.optimizer_class([p for p in self.parameters() if p.requires_grad], lr=self.lr)


def token_batches(count, rows=4, length=13, seed=0, words=WORDS):
    """Bare tensors of ids from 1 up, so that 0 can pad."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(1, words, (rows, length), generator=generator) for _ in range(count)]


def pair_batches(count, **kwargs):
    return [(ids[:, :-1].clone(), ids[:, 1:].clone()) for ids in token_batches(count, **kwargs)]


class Letters:
    """A tokenizer in which id 1 is a full stop and id 2 a new line."""

    def decode(self, ids):
        return "".join({1: ".", 2: "\n"}.get(i) or chr(ord("A") + i) for i in ids)
