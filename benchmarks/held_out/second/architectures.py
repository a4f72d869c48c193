"""Architectures written by hand."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.held_out.common import (
    BOS,
    EOS,
    MASK,
    PAD,
    VOCAB,
    WORDS,
    Lit,
    fit,
    loop,
    next_token,
    pad,
    pairs,
    phrases,
    pretrain,
    rows,
    stream,
    xent,
)
from benchmarks.held_out.layers import GPT, Attention, Block, D, H, causal, heads, merge, mlp, rope


class S4D(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_dt = nn.Parameter(torch.empty(D, 1).uniform_(-5, -2))
        self.log_real = nn.Parameter(torch.full((D, 4), math.log(0.5)))
        self.imag = nn.Parameter(math.pi * torch.arange(4.0).repeat(D, 1))
        self.c, self.skip = nn.Parameter(torch.randn(D, 4, 2)), nn.Parameter(torch.randn(D, 1))
        self.out = nn.Sequential(nn.GELU(), nn.Conv1d(D, 2 * D, 1), nn.GLU(1))

    def forward(self, x):
        u, n = x.mT, x.size(1)
        a = torch.complex(-self.log_real.exp(), self.imag)
        step = a * self.log_dt.exp()
        c = torch.view_as_complex(self.c) * (step.exp() - 1) / a
        kernel = 2 * torch.einsum("dn,dnt->dt", c, (step[..., None] * torch.arange(n)).exp()).real
        y = torch.fft.irfft(torch.fft.rfft(u, 2 * n) * torch.fft.rfft(kernel, 2 * n), 2 * n)[..., :n]
        return self.out(y + u * self.skip).mT


def run_s4d(folder):
    loop(folder, GPT(lambda: Block(S4D())), pairs())


class DeltaNet(Attention):
    def __init__(self):
        super().__init__()
        self.beta, self.out_norm = nn.Linear(D, H), nn.RMSNorm(D // H, eps=1e-5)

    def forward(self, x):
        q, k, v = self.split(x)
        q, k = F.normalize(F.silu(q), dim=-1), F.normalize(F.silu(k), dim=-1)
        beta = self.beta(x).sigmoid().mT[..., None]
        system = torch.eye(x.size(1)) + (beta * k @ k.mT).tril(-1)
        writes = torch.linalg.solve_triangular(system, beta * v, upper=False)
        return self.proj(merge(self.out_norm((q @ k.mT).tril() @ writes)))


def run_deltanet(folder):
    fit(folder, Lit(GPT(lambda: Block(DeltaNet()), tied=True)), pairs())


class AlibiSinks(Attention):
    def __init__(self):
        super().__init__()
        self.sinks = nn.Parameter(torch.zeros(H, 1, 1))
        self.register_buffer("slopes", 2 ** (-8 * torch.arange(1, H + 1) / H).view(H, 1, 1))

    def forward(self, x):
        q, k, v = self.split(x)
        back = torch.arange(x.size(1))[:, None] - torch.arange(x.size(1))
        scores = (q @ k.mT / q.size(-1) ** 0.5 - self.slopes * back).masked_fill((back < 0) | (back > 11), -1e9)
        scores = torch.cat([scores, self.sinks.expand(len(x), H, x.size(1), 1)], -1)
        return self.proj(merge(scores.softmax(-1)[..., :-1] @ v))


def run_alibi_with_sinks_text8(folder):
    loop(folder, GPT(lambda: Block(AlibiSinks()), vocab=27), pairs(110, 4, unit="letters"))


class Switch(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(D, 4, bias=False)
        self.experts = nn.ModuleList(mlp() for _ in range(4))

    def forward(self, x):
        logits = self.router(x * torch.empty_like(x).uniform_(0.99, 1.01) if self.training else x)
        probs = logits.softmax(-1)
        gate, choice = probs.max(-1)
        taken = F.one_hot(choice, 4)
        balance = 4 * (taken.float().mean((0, 1)) * probs.mean((0, 1))).sum()
        self.aux = 0.01 * balance + 1e-3 * logits.logsumexp(-1).square().mean()
        kept = taken.bool() & (taken.cumsum(1) <= 12)  # each row's earliest tokens fill an expert
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            y[kept[..., number]] = expert(x[kept[..., number]])
        return y * gate[..., None]


def run_switch_with_capacity(folder):
    def loss(model, batch):
        return next_token(model, batch) + sum(block.mlp.aux for block in model.blocks)

    fit(folder, Lit(GPT(lambda: Block(ffn=Switch())), loss), pairs())


class Hourglass(GPT):
    def __init__(self):
        super().__init__()
        self.before, self.after = Block(), Block()

    def forward(self, ids):
        x = self.before(self.embed(ids))
        n = x.size(1)
        short = F.avg_pool1d(F.pad(x.mT, (3, 0)), 4).mT  # shifted, so that no group holds a later token
        return self.readout(self.after(x + self.body(short).repeat_interleave(4, 1)[:, :n]))


def run_hourglass(folder):
    loop(folder, Hourglass(), pairs())


class WordLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.drop = nn.Embedding(WORDS, D), nn.Dropout(0.2)
        self.rnns = nn.ModuleList(nn.LSTM(D, D, batch_first=True) for _ in range(2))
        self.decoder = nn.Linear(D, WORDS)
        self.decoder.weight = self.encoder.weight
        nn.init.uniform_(self.encoder.weight, -0.1, 0.1)

    def forward(self, ids, hidden):
        x, new = self.drop(self.encoder(ids)), []
        for rnn, state in zip(self.rnns, hidden, strict=True):
            x, state = rnn(x, state)
            x = self.drop(x)
            new.append(tuple(s.detach() for s in state))
        return self.decoder(x).log_softmax(-1), new


def run_lstm_with_carried_state(folder):
    class Module(Lit):
        hidden = (None, None)

        def training_step(self, batch, batch_idx):
            log_probs, self.hidden = self.model(batch[0], self.hidden)
            return F.nll_loss(log_probs.flatten(0, 1), batch[1].flatten())

    lanes = stream("words")[: 8 * 800].view(8, -1)
    batches = [(lanes[:, i : i + 24], lanes[:, i + 1 : i + 25]) for i in range(0, 720, 24)]
    # The monitor refuses the model without `blocks`, and asks for it.
    fit(folder, Module(WordLSTM()), batches, gradient_clip_val=0.25, options={"blocks": "model.rnns"})


class Medusa(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.residuals = nn.ModuleList(nn.Linear(D, D) for _ in range(3))
        self.heads = nn.ModuleList(copy.deepcopy(base.head).requires_grad_() for _ in range(3))
        for layer in self.residuals:
            nn.init.zeros_(layer.weight)

    def forward(self, ids):
        with torch.no_grad():
            h = self.base.norm(self.base.body(self.base.embed(ids)))
        return torch.stack([head(h + F.silu(r(h))) for r, head in zip(self.residuals, self.heads, strict=True)])


def run_medusa(folder):
    def loss(model, ids):
        return sum(0.8**k * xent(logits[:, : -k - 2], ids[:, k + 2 :]) for k, logits in enumerate(model(ids)))

    loop(folder, Medusa(pretrain(GPT(), pairs(100))), rows(), loss)


def unit(x):
    return F.normalize(x, dim=-1)


class SphereBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.proj = nn.Linear(D, 3 * D, False), nn.Linear(D, D, False)
        self.up, self.down = nn.Linear(D, 4 * D, False), nn.Linear(2 * D, D, False)
        self.alpha, self.sqk = nn.Parameter(torch.full((2, D), 0.05)), nn.Parameter(torch.ones(H, 1, D // H))

    def forward(self, x):
        q, k, v = map(heads, self.qkv(x).chunk(3, -1))
        q, k = (unit(rope(t)) * self.sqk for t in (q, k))
        y = self.proj(merge(F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=(D // H) ** 0.5)))
        x = unit(torch.lerp(x, unit(y), self.alpha[0].abs()))
        u, gate = (self.up(x) * D**0.5).chunk(2, -1)
        return unit(torch.lerp(x, unit(self.down(u * F.silu(gate))), self.alpha[1].abs()))


def run_ngpt(folder):
    class NGPT(GPT):
        def __init__(self):
            super().__init__(SphereBlock)
            del self.norm
            self.sz = nn.Parameter(torch.full((VOCAB,), D**-0.5))

        def readout(self, x):
            return self.head(x) * self.sz * D**0.5

    model = NGPT()

    @torch.no_grad()
    def normalize(step=None):
        for name, p in model.named_parameters():
            if name.endswith("weight"):
                p.copy_(F.normalize(p, dim=0 if "proj" in name or "down" in name else 1))

    normalize()
    loop(folder, model, pairs(), optimizer=torch.optim.Adam(model.parameters(), 0.01), after=normalize)


class HyperBlock(Block):
    def __init__(self):
        super().__init__()
        self.read, self.write = nn.Parameter(torch.eye(2)), nn.Parameter(torch.ones(2, 2))
        self.carry = nn.Parameter(torch.eye(2).repeat(2, 1, 1))

    def forward(self, streams):
        for i, (norm, layer) in enumerate([(self.ln1, self.attn), (self.ln2, self.mlp)]):
            y = layer(norm(torch.einsum("btnd,n->btd", streams, self.read[i])))
            streams = self.carry[i] @ streams + self.write[i][:, None] * y[:, :, None]
        return streams


def run_hyper_connections(folder):
    class Model(GPT):
        def forward(self, ids):
            return self.readout(self.body(self.embed(ids)[:, :, None].repeat(1, 1, 2, 1)).sum(2))

    fit(folder, Lit(Model(HyperBlock)), pairs())


def run_layerskip(folder):
    class Model(GPT):
        def forward(self, ids):
            x, exits = self.embed(ids), []
            for depth, block in enumerate(self.blocks):
                if not self.training or torch.rand(()) >= 0.1 * depth:
                    x = block(x)
                exits.append(self.readout(x))
            return exits

    def loss(model, batch):
        return sum(w * xent(logits, batch[1]) for w, logits in zip([0.1, 0.3, 0.6], model(batch[0]), strict=True))

    loop(folder, Model(depth=3), pairs(), loss)


def run_image_prefix(folder):
    class Captioner(GPT):
        def __init__(self):
            super().__init__()
            self.vision = nn.Conv2d(3, 16, 4, 4).requires_grad_(False)
            self.projector = nn.Sequential(nn.Linear(16, D), nn.GELU(), nn.Linear(D, D))

        def forward(self, input_ids, pixel_values, labels):
            image = self.projector(self.vision(pixel_values).flatten(2).mT)
            logits = self.readout(self.body(torch.cat([image, self.embed(input_ids)], 1)))
            labels = F.pad(labels, (image.size(1), 0), value=-100)
            return {"loss": xent(logits[:, :-1], labels[:, 1:]), "logits": logits}

    pictures = torch.randn(VOCAB, 3, 8, 8)  # one for each first letter
    batches = [{"input_ids": r, "pixel_values": pictures[r[:, 0]], "labels": r} for r in rows()]
    loop(folder, Captioner(), batches, lambda model, batch: model(**batch)["loss"])


def run_torch_encoder_decoder(folder):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.position = nn.Embedding(VOCAB, D, PAD), nn.Embedding(64, D)
            self.transformer = nn.Transformer(D, H, 2, 2, 64, batch_first=True)
            self.generator = nn.Linear(D, VOCAB)

        def forward(self, src, tgt):
            a, b = (self.embed(t) + self.position.weight[: t.size(1)] for t in (src, tgt))
            masks = {"src_key_padding_mask": src == PAD, "memory_key_padding_mask": src == PAD}
            return self.generator(self.transformer(a, b, tgt_mask=~causal(tgt.size(1)), **masks))

    def loss(model, batch):
        src, tgt = batch
        return xent(model(src, tgt[:, :-1]), tgt[:, 1:], ignore_index=PAD, label_smoothing=0.1)

    batches = [
        (pad([list(bytes(p).upper()) for p in group], PAD), pad([[BOS, *p, EOS] for p in group], PAD))
        for group in phrases(size=4)
    ]
    fit(folder, Lit(Model(), loss), batches)


def run_block_diffusion(folder):
    def loss(model, ids):
        """BD3-LM: a noised block sees itself, and the clean copy of the blocks before it."""
        n = ids.size(1)
        block = torch.arange(n) // 4
        same, earlier = block[:, None] == block, block[:, None] > block
        mask = torch.cat([torch.cat([same, earlier], 1), torch.cat([torch.zeros_like(same), same | earlier], 1)])
        rate = torch.empty(len(ids), n // 4).uniform_(0.3, 0.8).repeat_interleave(4, 1)
        masked = torch.rand(ids.shape) < rate
        logits = model(torch.cat([ids.masked_fill(masked, MASK), ids], 1), mask)[:, :n]
        return (F.cross_entropy(logits.mT, ids, reduction="none") * masked / rate).mean()

    loop(folder, GPT(), rows(length=24), loss)


def run_sampled_softmax(folder):
    class Model(GPT):
        def forward(self, ids, targets):
            h = self.norm(self.body(self.embed(ids)))
            if not self.training:
                return xent(self.head(h), targets)
            noise = torch.randint(WORDS, (64,))
            true = (h * self.head.weight[targets]).sum(-1, keepdim=True)
            false = (h @ self.head.weight[noise].T + math.log(WORDS / 64)).masked_fill(
                targets[..., None] == noise, -1e9
            )
            return -torch.cat([true, false], -1).log_softmax(-1)[..., 0].mean()

    loop(folder, Model(vocab=WORDS), pairs(unit="words"), lambda model, batch: model(*batch))
