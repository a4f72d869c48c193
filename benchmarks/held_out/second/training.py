"""Objectives and training techniques."""

import random

import lightning as L
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.held_out.common import (
    BOS,
    EOS,
    MASK,
    MIDDLE,
    PAD,
    PREFIX,
    SEP,
    SUFFIX,
    WORDS,
    Lit,
    adamw,
    fit,
    loop,
    next_token,
    pad,
    pairs,
    phrases,
    pretrain,
    record,
    rows,
    stream,
    xent,
)
from benchmarks.held_out.layers import GPT, Block, causal
from lightning_hstats import Tokens


def run_selective_tokens(folder):
    reference = pretrain(GPT(), pairs(40)).eval()

    def loss(model, batch):
        """Rho-1: train on the tokens whose loss is furthest above a reference's."""
        each = xent(model(batch[0]), batch[1], reduction="none")
        with torch.no_grad():
            excess = each - xent(reference(batch[0]), batch[1], reduction="none")
        return each[excess.topk(int(0.6 * len(each))).indices].mean()

    loop(folder, GPT(), pairs(), loss)


def run_focal_loss_with_temperature(folder):
    def loss(model, batch):
        each = xent(model(batch[0]) / 0.7, batch[1], reduction="none")
        return ((1 - torch.exp(-each)) ** 2 * each).mean()

    fit(folder, Lit(GPT(vocab=WORDS, tied=True), loss), pairs(unit="words"))


def run_ul2_decoder(folder):
    def denoise(text):
        mode = random.choice([PREFIX, MIDDLE, SUFFIX])
        span = {PREFIX: len(text) // 4, MIDDLE: 3, SUFFIX: len(text) // 2}[mode]
        start = len(text) - span if mode == PREFIX else random.randrange(len(text) - span)
        return [mode, *text[:start], MASK, *text[start + span :], SEP], [*text[start : start + span], EOS]

    def loss(model, batch):
        ids = batch["input_ids"]
        source = (ids == SEP).cumsum(1) == 0
        logits = model(ids, causal(ids.size(1)) | source[:, None, None])
        return xent(logits[:, :-1], batch["labels"][:, 1:])

    batches = []
    for group in phrases():
        examples = [denoise(p) for p in group]
        labels = pad([[-100] * len(a) + b for a, b in examples], -100)
        batches.append({"input_ids": pad([a + b for a, b in examples], PAD), "labels": labels})
    loop(folder, GPT(), batches, loss)


def run_word_dropout_with_weighted_tokens(folder):
    weights = stream("words").bincount(minlength=WORDS).clamp(min=1) ** -0.25

    def loss(model, batch):
        x, y = batch
        return xent(model(x.masked_fill(torch.rand(x.shape) < 0.1, 0)), y, weight=weights)

    loop(folder, GPT(vocab=WORDS), pairs(unit="words"), loss)


def run_checkpointed_sublayers_in_bf16(folder):
    class Recomputed(Block):
        def forward(self, x):
            x = x + checkpoint(lambda h: self.drop(self.attn(self.ln1(h))), x, use_reentrant=False)
            return x + checkpoint(lambda h: self.drop(self.mlp(self.ln2(h))), x, use_reentrant=False)

    data = pairs(32, 4)
    module = Lit(GPT(lambda: Recomputed(dropout=0.1)))
    fit(folder, module, data[:30], data[30:], precision="bf16-mixed", gradient_clip_val=1.0)


class ScheduleFree(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "k": 0, "total": 0.0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["k"] += 1
            lr = group["lr"] * min(1, group["k"] / 5)
            group["total"] += lr**2
            share = lr**2 / group["total"]
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(z=p.clone(), exp_avg_sq=torch.zeros_like(p))
                state["exp_avg_sq"].lerp_(p.grad.square(), 0.01)
                update = p.grad / ((state["exp_avg_sq"] / (1 - 0.99 ** group["k"])).sqrt() + 1e-8)
                p.lerp_(state["z"], share).add_(update, alpha=lr * (0.9 * (1 - share) - 1))
                state["z"].sub_(update, alpha=lr)


def run_schedule_free_random_windows(folder):
    windows = stream()[:60000].unfold(0, 33, 1)
    drawn = (windows[torch.randint(len(windows), (4,))] for _ in range(110))
    model = GPT(tied=True)
    loop(folder, model, ((r[:, :-1], r[:, 1:]) for r in drawn), optimizer=ScheduleFree(model.parameters(), 5e-3))


def run_manual_muon_and_adamw(folder):
    class Module(Lit):
        def __init__(self):
            super().__init__(GPT())
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            loss = next_token(self.model, batch)
            self.manual_backward(loss)
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()
            return loss

        def configure_optimizers(self):
            matrices = {n: p for n, p in self.model.named_parameters() if n.startswith("blocks") and p.ndim == 2}
            others = [p for n, p in self.model.named_parameters() if n not in matrices]
            return torch.optim.Muon(matrices.values(), lr=0.02, ns_steps=3), torch.optim.AdamW(others, 3e-3)

    fit(folder, Module(), pairs())


def run_lisa(folder):
    model = pretrain(GPT(depth=3), pairs(40))
    optimizer = adamw(model, 1e-3)

    def resample(step):
        if step % 5 == 4:
            model.blocks.requires_grad_(False)
            random.choice(model.blocks).requires_grad_(True)

    resample(4)
    loop(folder, model, pairs(), optimizer=optimizer, after=resample)


def run_chunked_head_loss(folder):
    class Model(GPT):
        def forward(self, ids):
            return self.norm(self.body(self.embed(ids)))

    def loss(model, batch):
        def piece(states, targets):
            return xent(model.head(states).float(), targets, reduction="sum")

        chunks = zip(model(batch[0]).chunk(4, 1), batch[1].chunk(4, 1), strict=True)
        return sum(checkpoint(piece, h, y, use_reentrant=False) for h, y in chunks) / batch[1].numel()

    fit(folder, Lit(Model(), loss), pairs(15), max_epochs=2)


def run_fabric_token_weighted_accumulation(folder):
    fabric, model = L.Fabric(accelerator="cpu"), GPT()
    model, optimizer = fabric.setup(model, adamw(model))
    batches = [pad([[BOS, *p, EOS] for p in group], PAD) for group in phrases(60, 4)]
    tokens = 0
    with record(model, folder) as recorder:
        for index, ids in enumerate(batches):
            recorder.start_batch(ids, epoch=0, batch_idx=index)
            total = xent(model(ids[:, :-1]), ids[:, 1:], ignore_index=PAD, reduction="sum")
            count = (ids[:, 1:] != PAD).sum()
            tokens += count
            fabric.backward(total)
            if index % 2:
                for p in model.parameters():
                    p.grad /= tokens
                recorder.before_update(optimizer)
                fabric.clip_gradients(model, optimizer, max_norm=1.0)
                optimizer.step()
                optimizer.zero_grad()
                tokens = 0
            recorder.end_batch(total / count, accumulating=index % 2 == 0)


def run_int4_training_with_pruning(folder):
    class FakeQuantized(nn.Module):
        def __init__(self, weight):
            super().__init__()
            self.register_buffer("kept", weight.abs() > weight.abs().median())

        def forward(self, w):
            w = w * self.kept
            scale = w.abs().amax(1, keepdim=True).clamp(min=1e-6) / 7
            return w + ((w / scale).round() * scale - w).detach()

    model = pretrain(GPT(), pairs(40))
    for layer in [m for m in model.blocks.modules() if isinstance(m, nn.Linear)]:
        nn.utils.parametrize.register_parametrization(layer, "weight", FakeQuantized(layer.weight))
    loop(folder, model, pairs(), optimizer=adamw(model, 1e-3))


def run_patch_level_training(folder):
    class Model(GPT):
        def forward(self, ids):
            return self.readout(self.body(self.embed(ids).unflatten(1, (-1, 4)).mean(2)))

    def loss(model, ids):
        """Each patch of four tokens predicts all tokens of the next."""
        log_probs = model(ids)[:, :-1].log_softmax(-1)
        return -log_probs.gather(-1, ids[:, 4:].unflatten(1, (-1, 4))).mean()

    # The monitor refuses the model without `batch_fn`, and asks for one id for each state.
    loop(folder, Model(), rows(length=64), loss, batch_fn=lambda ids: Tokens(ids=ids[:, ::4]))
