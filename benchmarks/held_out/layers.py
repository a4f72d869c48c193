"""A small GPT whose parts the runs replace."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.held_out.common import VOCAB

D, H = 32, 4


def heads(x):
    return x.unflatten(-1, (H, -1)).transpose(1, 2)


def merge(x):
    return x.transpose(1, 2).flatten(2)


def causal(length):
    return torch.ones(length, length, dtype=torch.bool).tril()


def rope(x):
    half = x.size(-1) // 2
    angle = torch.arange(x.size(-2))[:, None] * 10000 ** (-torch.arange(half) / half)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1).type_as(x)


def mlp(width=D):
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class Attention(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.qkv = nn.Linear(D, 3 * D, bias=False)
        self.proj = nn.Linear(D, D, bias=False)
        self.dropout = dropout

    def split(self, x):
        return map(heads, self.qkv(x).chunk(3, -1))

    def forward(self, x, mask=None):
        q, k, v = self.split(x)
        dropout = self.dropout if self.training else 0.0
        return self.proj(merge(F.scaled_dot_product_attention(rope(q), rope(k), v, mask, dropout, mask is None)))


class Block(nn.Module):
    def __init__(self, mixer=None, ffn=None, dropout=0.0):
        super().__init__()
        self.ln1, self.ln2 = nn.LayerNorm(D), nn.LayerNorm(D)
        self.attn = mixer or Attention(dropout)
        self.mlp = ffn or mlp()
        self.drop = nn.Dropout(dropout)

    def forward(self, x, *args):
        x = x + self.drop(self.attn(self.ln1(x), *args))
        return x + self.drop(self.mlp(self.ln2(x)))


class GPT(nn.Module):
    def __init__(self, block=Block, depth=2, vocab=VOCAB, tied=False):
        super().__init__()
        self.embed = nn.Embedding(vocab, D)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.norm = nn.LayerNorm(D)
        self.head = nn.Linear(D, vocab, bias=False)
        nn.init.normal_(self.embed.weight, std=0.02)
        nn.init.normal_(self.head.weight, std=0.02)
        if tied:
            self.head.weight = self.embed.weight

    def body(self, x, *args):
        for block in self.blocks:
            x = block(x, *args)
        return x

    def readout(self, x):
        return self.head(self.norm(x))

    def forward(self, ids, mask=None):
        x = self.embed(ids)
        return self.readout(self.body(x) if mask is None else self.body(x, mask))
