"""What a report costs on a packed row, which must not grow with the row.

Attention is FlashAttention's operator with `cu_seq_lens`, or FlexAttention with a `BlockMask` that the step passes.
Neither trains on a CPU, so the blocks are frozen, and other arithmetic stands under FlashAttention's name.
"""

import logging
import tempfile
import warnings
from itertools import pairwise
from time import perf_counter

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from lightning_hstats import JumpNorms, LayerJSD, Recorder, Stability, read_run

WIDTH, HEADS, WORDS, DOCUMENT, STEPS = 32, 4, 256, 500, 6


def by_document(q, k, v, starts):
    """All are ``[tokens, heads, width]``."""
    documents = ([each[start:end].transpose(0, 1) for each in (q, k, v)] for start, end in pairwise(starts))
    return torch.cat([F.scaled_dot_product_attention(*each, is_causal=True).transpose(0, 1) for each in documents])


@torch.library.custom_op("stand_in::flash_attn_varlen", mutates_args=())
def flash(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cu_seqlens_q: torch.Tensor, causal: bool) -> torch.Tensor:
    return by_document(q, k, v, cu_seqlens_q.tolist())


@torch.compile(backend="eager")
def compiled_attention(*by_document):
    """In training, FlexAttention is a compiled kernel that skips the other documents."""
    attended = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in by_document), is_causal=True)
    return attended.transpose(1, 2).flatten(0, 1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, states, offsets, mask):
        q, k, v = self.qkv(states[0]).unflatten(1, (3, HEADS, -1)).unbind(1)
        if mask is None:
            attended = torch.ops.stand_in.flash_attn_varlen(q, k, v, offsets, True)
        elif self.training:
            attended = compiled_attention(*(each.unflatten(0, (-1, DOCUMENT)) for each in (q, k, v)))
        else:
            attended = flex_attention(*(each.transpose(0, 1)[None] for each in (q, k, v)), block_mask=mask)
            attended = attended[0].transpose(0, 1)
        return states + self.out(attended.flatten(1))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH).requires_grad_(False)
        self.blocks = nn.ModuleList(Block() for _ in range(4)).requires_grad_(False)
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)

    def forward(self, input_ids, cu_seq_lens_q=None, block_mask=None):
        states = self.embedding(input_ids)
        for block in self.blocks:
            states = block(states, cu_seq_lens_q, block_mask)
        return self.head(self.norm(states))


def packed(kind, tokens):
    ids = torch.randint(WORDS, (1, tokens))
    if kind == "FlashAttention":
        return {"input_ids": ids, "cu_seq_lens_q": torch.tensor([*range(0, tokens, DOCUMENT), tokens])}

    def sees(_row, _head, query, key):
        return (query // DOCUMENT == key // DOCUMENT) & (query >= key)

    return {"input_ids": ids, "block_mask": torch.compile(create_block_mask)(sees, None, None, tokens, tokens, "cpu")}


def seconds_of_probes(kind, tokens):
    """Return the median time of a step's extra passes, when every step takes step jumps, attention and JSD."""
    model, batch, spent = Model(), packed(kind, tokens), []
    optimizer = torch.optim.SGD(model.head.parameters(), 0.01)
    monitors = [each(every_n_steps=1) for each in (JumpNorms, Stability, LayerJSD)]
    model.embedding.register_forward_pre_hook(lambda *_: None if model.training else spent[-1].append(-perf_counter()))
    model.blocks[-1].register_forward_hook(lambda *_: None if model.training else spent[-1].append(perf_counter()))
    with tempfile.TemporaryDirectory() as directory:
        with Recorder(model, monitors, log_dir=directory) as recorder:
            for _ in range(STEPS):
                spent.append([])
                recorder.start_batch(batch)
                loss = F.cross_entropy(model(**batch)[0, :-1], batch["input_ids"][0, 1:])
                loss.backward()
                recorder.before_update(optimizer)
                optimizer.step()
                optimizer.zero_grad()
                recorder.end_batch(loss)
        assert np.isfinite(read_run(directory).signals[-1].per_layer["max_logit"]).all()
    return np.median([sum(each) for each in spent[1:]])


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    lengths = (2_000, 8_000, 32_000)
    print(
        f"\n| a report's extra passes | {' | '.join(f'{tokens:,} tokens' for tokens in lengths)} |\n|---|---|---|---|"
    )
    for kind in ("FlashAttention", "FlexAttention"):
        print(f"| {kind} | {' | '.join(f'{seconds_of_probes(kind, tokens) * 1000:.0f} ms' for tokens in lengths)} |")
