"""Models whose design makes them look as if they had a mistake."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.checks.parts import BOS, GPT, WIDTH, Block, entropy


class ShiftsItsIds(GPT):
    def forward(self, input_ids):
        return super().forward(F.pad(input_ids, (1, -1), value=BOS))


def shifts_its_embeddings():
    model = GPT()
    model.before = nn.ZeroPad2d((0, 0, 1, -1))
    return model


def on_own_ids(model, ids):
    return entropy(model(ids), ids)


class TwoAhead(GPT):
    """An extra block takes the last states and the next token's embedding, and shares the head."""

    def __init__(self, ahead=2):
        super().__init__()
        self.join, self.extra, self.extra_norm = nn.Linear(2 * WIDTH, WIDTH), Block(0.0), nn.LayerNorm(WIDTH)
        self.ahead = ahead

    def forward(self, input_ids):
        time = input_ids.shape[1]
        visible = torch.ones(1, 1, time, time, dtype=torch.bool).tril()
        x = self.embed(input_ids) + self.places(torch.arange(time))
        for block in self.blocks:
            x = block(x, visible)
        further = self.extra(self.join(torch.cat([x, self.embed(input_ids.roll(-1, 1))], 2)), visible)
        return self.head(self.norm(x)), self.head(self.extra_norm(further))


def two_ahead_loss(model, ids):
    first, second = model(ids)
    return entropy(first[:, :-1], ids[:, 1:]) + 0.3 * entropy(second[:, : -model.ahead], ids[:, model.ahead :])


class Float8Linear(nn.Linear):
    """Rounds its input to float8, with one scale for the whole tensor."""

    def forward(self, x):
        scale = 448 / x.detach().abs().max()
        return super().forward(x + ((x * scale).to(torch.float8_e4m3fn).to(x) / scale - x).detach())


def in_float8(model):
    for module in model.blocks.modules():
        if type(module) is nn.Linear:
            module.__class__ = Float8Linear
    return model


class Experts(nn.Module):
    """Each token takes three of eight experts, whose outputs are added in no fixed order, as a GPU's atomics do."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.router, self.dropout = nn.Linear(WIDTH, 8), dropout
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8))
        self.shuffle = iter(torch.rand(10_000, 8).argsort(1).tolist()).__next__

    def forward(self, x):
        flat = x.flatten(0, 1)
        weights, chosen = self.router(flat).softmax(1).topk(3)
        out = torch.zeros_like(flat)
        for index in self.shuffle():
            tokens, slots = (chosen == index).nonzero(as_tuple=True)
            hidden = 4 * self.experts[index](flat[tokens])
            if self.dropout and self.training:
                hidden = hidden * (torch.rand_like(hidden) > self.dropout) / (1 - self.dropout)
            out = out.index_add(0, tokens, hidden * weights[tokens, slots, None])
        return out.view_as(x)


def with_mlps(make, blocks=(0, 1, 2), seed=0):
    model = GPT(seed=seed)
    for index in blocks:
        model.blocks[index].mlp = make()
    return model


class ExpertChoice(nn.Module):
    """Each expert takes the quarter of the tokens that it likes best: of each row, or of the whole batch."""

    def __init__(self, count, *, by_row):
        super().__init__()
        self.router, self.by_row = nn.Linear(WIDTH, count), by_row
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(count))

    def forward(self, x):
        groups = x if self.by_row else x.flatten(0, 1)[None]
        weights, chosen = self.router(groups).sigmoid().topk(max(1, groups.shape[1] // 4), dim=1)
        out = torch.zeros_like(groups)
        for index, expert in enumerate(self.experts):
            places = chosen[..., index, None].expand(-1, -1, WIDTH)
            out = out.scatter_add(1, places, expert(groups.gather(1, places)) * weights[..., index, None])
        return out.view_as(x)
