"""Architectures written by hand."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.held_out.common import (
    MASK,
    VOCAB,
    WORDS,
    Lit,
    fit,
    loop,
    pairs,
    record,
    rows,
    stream,
    xent,
)
from benchmarks.held_out.layers import GPT, Attention, Block, D, causal, heads, merge, mlp, rope
from lightning_hstats import Tokens


class Hyena(nn.Module):
    def __init__(self):
        super().__init__()
        self.inp, self.out = nn.Linear(D, 3 * D), nn.Linear(D, D)
        self.short = nn.Conv1d(3 * D, 3 * D, 3, padding=2, groups=3 * D)
        self.filter = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, D))
        self.skip = nn.Parameter(torch.randn(D, 1))

    def forward(self, x):
        n = x.size(1)
        a, b, v = self.short(self.inp(x).mT)[..., :n].chunk(3, 1)
        t = torch.arange(n)[:, None] / 32
        kernel = (self.filter(torch.cos(t * torch.arange(8) * math.pi)) * torch.exp(-t * torch.linspace(3, 15, D))).T
        v = v * b
        y = torch.fft.irfft(torch.fft.rfft(v, 2 * n) * torch.fft.rfft(kernel, 2 * n), 2 * n)[..., :n]
        return self.out(((y + v * self.skip) * a).mT)


def run_hyena(folder):
    fit(folder, Lit(GPT(lambda: Block(Hyena()), tied=True)), pairs())


class TimeMix(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.rand(3, D))
        self.decay, self.first = nn.Parameter(torch.linspace(-5, 1, D)), nn.Parameter(torch.zeros(D))
        self.key, self.value, self.receptance, self.output = (nn.Linear(D, D, bias=False) for _ in range(4))
        for layer in (self.key, self.receptance, self.output):
            nn.init.zeros_(layer.weight)

    def forward(self, x):
        k, v, r = (torch.lerp(F.pad(x, (0, 0, 1, -1)), x, mix) for mix in self.mix)
        k, v = self.key(k).clamp(max=30).exp(), self.value(v)
        decay, bonus = torch.exp(-self.decay.exp()), self.first.exp()
        top, bottom, out = 0, 0, []
        for kt, vt in zip(k.unbind(1), v.unbind(1), strict=True):
            out.append((top + bonus * kt * vt) / (bottom + bonus * kt))
            top, bottom = decay * top + kt * vt, decay * bottom + kt
        return self.output(self.receptance(r).sigmoid() * torch.stack(out, 1))


def run_rwkv4(folder):
    loop(folder, GPT(lambda: Block(TimeMix())), pairs(length=24))


class LinearAttention(Attention):
    def forward(self, x):
        q, k, v = self.split(x)
        q, k = F.elu(q) + 1, F.elu(k) + 1
        state = torch.einsum("bhtd,bhte->bhtde", k, v).cumsum(2)
        y = torch.einsum("bhtd,bhtde->bhte", q, state) / ((q * k.cumsum(2)).sum(-1, keepdim=True) + 1e-6)
        return self.proj(merge(y))


def run_linear_attention_text8(folder):
    loop(folder, GPT(lambda: Block(LinearAttention()), vocab=27), pairs(110, 4, unit="letters"))


class MetaTokens(GPT):
    """Hymba: learned tokens in front, which a sliding window always sees."""

    def __init__(self):
        super().__init__()
        self.meta = nn.Parameter(0.02 * torch.randn(4, D))

    def forward(self, ids):
        x = torch.cat([self.meta.expand(len(ids), -1, -1), self.embed(ids)], 1)
        i = torch.arange(x.size(1))
        mask = causal(len(i)) & ((i[:, None] - i < 8) | (i < 4))
        return self.readout(self.body(x, mask)[:, 4:])


def run_meta_tokens(folder):
    fit(folder, Lit(MetaTokens()), pairs())


class SharedExperts(nn.Module):
    """DeepSeek-V3: sigmoid scores, a shared expert, and a balancing bias in place of a loss."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(D, 6, bias=False)
        self.experts, self.shared = nn.ModuleList(mlp() for _ in range(6)), mlp()
        self.register_buffer("bias", torch.zeros(6))

    def forward(self, x):
        flat = x.flatten(0, 1)
        scores = self.gate(flat).sigmoid()
        chosen = (scores + self.bias).topk(2).indices
        weights = F.normalize(scores.gather(1, chosen), p=1)
        y = self.shared(flat)
        for number, expert in enumerate(self.experts):
            token, slot = torch.where(chosen == number)
            y = y.index_add(0, token, expert(flat[token]) * weights[token, slot, None])
        if self.training:
            load = chosen.flatten().bincount(minlength=6).float()
            self.bias += 1e-3 * (load.mean() - load).sign()
        return y.view_as(x)


def run_loss_free_moe(folder):
    loop(folder, GPT(lambda: Block(ffn=SharedExperts())), pairs())


class MegaByte(nn.Module):
    def __init__(self):
        super().__init__()
        self.global_embed, self.local_embed = nn.Embedding(VOCAB, D // 4), nn.Embedding(VOCAB, D)
        self.global_start, self.local_start = nn.Parameter(torch.randn(1, 1, D)), nn.Parameter(torch.randn(1, 1, D))
        self.global_model, self.local_model = nn.Sequential(Block(), Block()), nn.Sequential(Block())
        self.to_local = nn.Linear(D // 4, D)
        self.norm, self.head = nn.LayerNorm(D), nn.Linear(D, VOCAB)

    def forward(self, ids):
        """The output at t predicts byte t: both models shift their own inputs."""
        b, n = ids.shape
        patches = self.global_embed(ids).reshape(b, n // 4, D)
        context = self.global_model(torch.cat([self.global_start.expand(b, 1, D), patches[:, :-1]], 1))
        local = self.local_embed(ids).reshape(-1, 4, D)
        local = torch.cat([self.local_start.expand(len(local), 1, D), local[:, :-1]], 1)
        x = self.local_model(local + self.to_local(context.reshape(-1, 4, D // 4)))
        return self.head(self.norm(x)).reshape(b, n, VOCAB)


def run_megabyte(folder):
    def tokens(ids):
        """The monitor refuses the model without this, and asks for one id for each patch's state."""
        return Tokens(ids=ids[:, ::4])

    loop(folder, MegaByte(), rows(), lambda model, ids: xent(model(ids), ids), batch_fn=tokens)


class MemoryAttention(Attention):
    def forward(self, x, memory):
        q, k, v = self.split(torch.cat([memory, x], 1))
        m = memory.size(1)
        return self.proj(merge(F.scaled_dot_product_attention(rope(q)[:, :, m:], rope(k), v, causal(k.size(2))[m:])))


class TransformerXL(GPT):
    def forward(self, ids, mems=None):
        x, new = self.embed(ids), []
        for i, block in enumerate(self.blocks):
            new.append(x.detach())
            x = block(x, block.ln1(mems[i]) if mems else x[:, :0])
        return self.readout(x), new


def run_transformer_xl(folder):
    class Module(Lit):
        mems = None

        def training_step(self, batch, batch_idx):
            logits, self.mems = self.model(batch[0], self.mems)
            return xent(logits, batch[1])

    lanes = stream()[: 8 * 1000].view(8, -1)
    batches = [(lanes[:, i : i + 32], lanes[:, i + 1 : i + 33]) for i in range(0, 960, 32)]
    fit(folder, Module(TransformerXL(lambda: Block(MemoryAttention()))), batches, gradient_clip_val=0.25)


class MultiToken(GPT):
    """DeepSeek-V3's extra block, which is given the next token and predicts the one after it."""

    def __init__(self):
        super().__init__()
        self.hnorm, self.enorm = nn.RMSNorm(D), nn.RMSNorm(D)
        self.join, self.extra = nn.Linear(2 * D, D, bias=False), Block()

    def forward(self, ids):
        e = self.embed(ids)
        h = self.body(e)
        ahead = self.extra(self.join(torch.cat([self.hnorm(h[:, :-1]), self.enorm(e[:, 1:])], -1)))
        return self.readout(h), self.readout(ahead)


def run_sequential_multi_token(folder):
    def loss(model, batch):
        main, ahead = model(batch[0])
        return xent(main, batch[1]) + 0.3 * xent(ahead, batch[1][:, 1:])

    loop(folder, MultiToken(), pairs(), loss)


class ValueAttention(Attention):
    def __init__(self):
        super().__init__()
        self.lambdas = nn.Parameter(torch.tensor([0.5, 0.5]))
        nn.init.zeros_(self.proj.weight)

    def forward(self, x, extra):
        q, k, v = self.split(x)
        q, k = (rope(F.rms_norm(t, t.shape[-1:])) for t in (q, k))
        v = self.lambdas[0] * v + self.lambdas[1] * heads(extra)
        return self.proj(merge(F.scaled_dot_product_attention(q, k, v, is_causal=True)))


class Speedrun(GPT):
    def __init__(self):
        super().__init__(lambda: Block(ValueAttention()), depth=3)
        self.values = nn.ModuleList(nn.Embedding(VOCAB, D) for _ in range(3))
        self.skip = nn.Parameter(torch.ones(()))
        nn.init.zeros_(self.head.weight)

    def forward(self, ids, targets):
        x = early = self.blocks[0](F.rms_norm(self.embed(ids), (D,)), self.values[0](ids))
        x = self.blocks[1](x, self.values[1](ids))
        x = self.blocks[2](x + self.skip * early, self.values[2](ids))
        return xent(30 * torch.sigmoid(self.readout(x) / 7.5), targets)


def run_speedrun_with_muon(folder):
    model = Speedrun()
    matrices = {name: p for name, p in model.named_parameters() if name.startswith("blocks") and p.ndim == 2}
    muon = torch.optim.Muon(matrices.values(), lr=0.02, ns_steps=3)
    adam = torch.optim.Adam([p for name, p in model.named_parameters() if name not in matrices], lr=0.01)
    with record(model, folder) as recorder:
        for step, batch in enumerate(pairs()):
            recorder.start_batch(batch, epoch=0, batch_idx=step)
            loss = model(*batch)
            loss.backward()
            for optimizer in (adam, muon):
                recorder.before_update(optimizer)
                optimizer.step()
            model.zero_grad()
            recorder.end_batch(loss)


class BitLinear(nn.Linear):
    def forward(self, x):
        x = F.rms_norm(x, x.shape[-1:])
        scale = 127 / x.abs().amax(-1, keepdim=True).clamp(min=1e-5)
        x = x + ((x * scale).round().clamp(-128, 127) / scale - x).detach()
        w, unit = self.weight, self.weight.abs().mean().clamp(min=1e-5)
        return F.linear(x, w + ((w / unit).round().clamp(-1, 1) * unit - w).detach())


def run_bitnet(folder):
    def block():
        attention = Attention()
        attention.qkv, attention.proj = BitLinear(D, 3 * D, False), BitLinear(D, D, False)
        return Block(attention, nn.Sequential(BitLinear(D, 4 * D, False), nn.SiLU(), BitLinear(4 * D, D, False)))

    fit(folder, Lit(GPT(block)), pairs())


class RecurrentDepth(GPT):
    """Huginn: a core that loops a random number of times from noise, with gradients through the last two."""

    def __init__(self):
        super().__init__()
        self.prelude, self.adapter, self.core_norm = Block(), nn.Linear(2 * D, D), nn.RMSNorm(D)

    def iterate(self, state, e):
        return self.core_norm(self.body(self.adapter(torch.cat([state, e], -1))))

    def forward(self, ids):
        e = self.prelude(self.embed(ids) * D**0.5)
        state = 0.1 * torch.randn_like(e)
        with torch.no_grad():
            for _ in range(int(torch.randint(3, ())) if self.training else 2):
                state = self.iterate(state, e)
        return self.readout(self.iterate(self.iterate(state, e), e))


def run_recurrent_depth(folder):
    loop(folder, RecurrentDepth(), pairs(size=4))


def run_prefix_lm(folder):
    class PrefixLM(GPT):
        def forward(self, ids, prefix_lengths):
            seen = torch.arange(ids.size(1)) < prefix_lengths[:, None]
            return super().forward(ids, causal(ids.size(1)) | seen[:, None, None])

    batches = []
    for x, y in pairs():
        lengths = torch.randint(4, 20, (len(x),))
        labels = y.masked_fill(torch.arange(32) < lengths[:, None] - 1, -100)
        batches.append({"input_ids": x, "labels": labels, "prefix_lengths": lengths})
    loop(folder, PrefixLM(), batches, lambda model, b: xent(model(b["input_ids"], b["prefix_lengths"]), b["labels"]))


def run_masked_diffusion(folder):
    def loss(model, ids):
        rate = 0.05 + 0.95 * torch.rand(len(ids), 1)
        masked = torch.rand(ids.shape) < rate
        logits = model(torch.where(masked, MASK, ids), torch.ones(ids.size(1), ids.size(1), dtype=torch.bool))
        each = F.cross_entropy(logits[masked], ids[masked], reduction="none")
        return (each / rate.expand_as(ids)[masked]).sum() / ids.numel()

    fit(folder, Lit(GPT(), loss), rows())


def run_adaptive_softmax(folder):
    class Model(GPT):
        def __init__(self):
            super().__init__(vocab=WORDS)
            self.head = nn.AdaptiveLogSoftmaxWithLoss(D, WORDS, [50, 200], div_value=2)

        def forward(self, ids, targets):
            return self.head(self.norm(self.body(self.embed(ids))).flatten(0, 1), targets.flatten()).loss

    loop(folder, Model(), pairs(unit="words"), lambda model, batch: model(*batch))
