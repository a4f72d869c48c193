"""The benchmark's models and texts. Every model maps ``input_ids`` to logits."""

import re
import sysconfig
from collections import Counter
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY = 512  # the bytes, and the most common words
WIDTH, DEPTH, HEADS, LONGEST, EXPERTS = 48, 4, 2, 128, 8
PRETRAINED = "distilbert/distilgpt2"
_PIECE = re.compile(rb" ?[A-Za-z]+|.", re.DOTALL)


@cache
def texts() -> dict[str, str]:
    """English prose, Python source and tables of character codes, all from the standard library."""
    library = Path(sysconfig.get_path("stdlib"))
    return {
        "prose": "\n".join(topics[name] for name in sorted(topics)),
        "code": "\n".join(path.read_text() for path in sorted(library.glob("asyncio/*.py"))),
        "tables": "\n".join(path.read_text() for path in sorted(library.glob("encodings/cp12*.py"))),
    }


@cache
def token_ids(text: str, model: str) -> torch.Tensor:
    if model == "distilgpt2":
        from transformers import AutoTokenizer

        return torch.tensor(AutoTokenizer.from_pretrained(PRETRAINED).encode(texts()[text], verbose=False))
    counts = Counter(piece for piece in _PIECE.findall(texts()["prose"].encode()) if len(piece) > 1)
    words = {word: [256 + index] for index, (word, _) in enumerate(counts.most_common(VOCABULARY - 256))}
    return torch.tensor(
        [token for piece in _PIECE.findall(texts()[text].encode()) for token in words.get(piece, piece)]
    )


class Experts(nn.Module):
    """Two of eight small experts per token, with the load-balancing loss of the Switch Transformer."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.router = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, EXPERTS, bias=False)
        self.up, self.down = nn.Linear(WIDTH, EXPERTS * 24), nn.Linear(EXPERTS * 24, WIDTH)
        self.preference, self.imbalance = torch.zeros(EXPERTS), torch.zeros(())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.norm(x)
        scores = (self.router(x) + self.preference).softmax(-1)
        chosen = torch.zeros_like(scores).scatter(-1, scores.topk(2).indices, 1.0)
        self.imbalance = EXPERTS * (chosen.mean((0, 1)) * scores.mean((0, 1))).sum()
        hidden = F.gelu(self.up(x)).unflatten(-1, (EXPERTS, -1))
        return self.down((hidden * (chosen * scores)[..., None]).flatten(-2))


class Block(nn.Module):
    def __init__(self, variant: str) -> None:
        super().__init__()
        self.qk_norm = variant == "gpt_qk_norm"
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        if variant == "gpt_experts":
            self.mlp = Experts()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if self.qk_norm:
            q, k = F.rms_norm(q, q.shape[-1:]), F.rms_norm(k, k.shape[-1:])
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    """Layer norm, learned positions, GELU, and the initialisation of GPT-2."""

    def __init__(self, variant: str) -> None:
        super().__init__()
        self.drop = 0.1 if variant == "gpt_block_drop" else 0.0
        self.embedding, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.blocks = nn.ModuleList(Block(variant) for _ in range(DEPTH))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        x = self.embedding(input_ids) + self.positions.weight[: input_ids.shape[1]]
        for index, block in enumerate(self.blocks):
            if not (index and self.training and self.drop and torch.rand(()) < self.drop):
                x = block(x)
        return self.head(self.norm(x))


def build(name: str) -> tuple[nn.Module, nn.Embedding, nn.ModuleList]:
    """A model, its token embedding and its blocks."""
    if name.startswith("gpt"):
        model = GPT(name)
        return model, model.embedding, model.blocks
    from transformers import AutoModelForCausalLM, GPTNeoXConfig, LlamaConfig

    if name == "distilgpt2":
        model = AutoModelForCausalLM.from_pretrained(PRETRAINED, use_cache=False).train()
        return model, model.transformer.wte, model.transformer.h
    config = (GPTNeoXConfig if name == "neox" else LlamaConfig)(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=128,
        num_hidden_layers=DEPTH,
        num_attention_heads=HEADS,
        use_cache=False,
    )
    model = AutoModelForCausalLM.from_config(config)
    return model, model.get_input_embeddings(), model.base_model.layers
