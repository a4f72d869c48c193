"""What is trained: a GPT of some size on bytes of English, or GPT-2 small."""

from dataclasses import dataclass
from pydoc_data.topics import topics

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.embedding, self.places = nn.Embedding(size.words, size.width), nn.Embedding(size.length, size.width)
        self.blocks = nn.Sequential(*(Block(size.width) for _ in range(size.blocks)))
        self.norm, self.head = nn.LayerNorm(size.width), nn.Linear(size.width, size.words, bias=False)

    def forward(self, ids):
        return self.head(self.norm(self.blocks(self.embedding(ids) + self.places.weight[: ids.shape[1]])))


class Bytes:
    """With a tokenizer, segment jumps are measured too."""

    def decode(self, ids):
        return "".join(chr(token) if token < 128 else "_" for token in ids)


@dataclass(frozen=True)
class Size:
    blocks: int
    width: int
    rows: int
    length: int
    words: int = 256
    compiled: bool = False
    padded: bool = False  # dicts of ids, mask and labels, in place of a bare tensor

    def batches(self, count):
        text = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, self.length + 1, 7)
        generator = torch.Generator().manual_seed(0)
        for _ in range(count):
            batch = text[torch.randint(len(text), (self.rows,), generator=generator)]
            if self.padded:
                lengths = torch.randint(self.length // 2, self.length + 1, (self.rows, 1), generator=generator)
                real = torch.arange(self.length) < lengths
                ids, labels = batch[:, :-1] * real, batch[:, 1:].where(real, -100)
                batch = {"input_ids": ids, "attention_mask": real.long(), "labels": labels}
            yield batch


SMALL = Size(blocks=4, width=128, rows=16, length=128)  # 0.9M parameters
LARGE = Size(blocks=6, width=384, rows=16, length=128)  # 10.9M
GPT2 = Size(blocks=12, width=768, rows=16, length=1024, words=50_304)


class Training(L.LightningModule):
    def __init__(self, size):
        super().__init__()
        torch.manual_seed(0)
        self.tokenizer, self.model = Bytes(), GPT(size)
        if size.compiled:
            self.model.compile()

    def training_step(self, batch):
        loss = self.validation_step(batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        ids, targets = (
            (batch["input_ids"], batch["labels"]) if isinstance(batch, dict) else (batch[:, :-1], batch[:, 1:])
        )
        return F.cross_entropy(self.model(ids).flatten(0, 1), targets.flatten())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-4, fused=True)
