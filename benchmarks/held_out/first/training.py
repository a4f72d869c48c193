"""Objectives and training techniques."""

import math
import random

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.held_out.common import (
    BOS,
    EOS,
    MIDDLE,
    PAD,
    PREFIX,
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
    stream,
    xent,
)
from benchmarks.held_out.layers import GPT, Block, D, H, causal


def run_distillation(folder):
    class Student(Lit):
        def __init__(self):
            super().__init__(GPT())
            self.teacher = pretrain(GPT(depth=3), pairs(40)).requires_grad_(False).eval()

        def training_step(self, batch, batch_idx):
            with torch.no_grad():
                soft = (self.teacher(batch[0]) / 2).softmax(-1).flatten(0, 1)
            logits = self.model(batch[0])
            divergence = F.kl_div((logits / 2).log_softmax(-1).flatten(0, 1), soft, reduction="batchmean")
            return 0.5 * 4 * divergence + 0.5 * xent(logits, batch[1])

    fit(folder, Student(), pairs())


def run_r_drop(folder):
    def loss(model, batch):
        logits = model(batch[0].repeat(2, 1))
        p, q = logits.log_softmax(-1).chunk(2)
        return xent(logits, batch[1].repeat(2, 1), label_smoothing=0.1) + ((p.exp() - q.exp()) * (p - q)).sum(-1).mean()

    loop(folder, GPT(lambda: Block(dropout=0.1)), pairs(size=4), loss)


def run_fill_in_the_middle_with_z_loss(folder):
    def rearrange(text):
        if random.random() < 0.5:
            return [*text, EOS]
        a, b = sorted(random.sample(range(len(text)), 2))
        return [PREFIX, *text[:a], SUFFIX, *text[b:], MIDDLE, *text[a:b], EOS]

    def loss(model, ids):
        logits, targets = model(ids[:, :-1]), ids[:, 1:]
        return xent(logits, targets, ignore_index=PAD) + 1e-4 * logits.logsumexp(-1)[targets != PAD].square().mean()

    loop(folder, GPT(), [pad([rearrange(p) for p in group], PAD) for group in phrases()], loss)


def run_goldfish_loss(folder):
    def loss(model, batch):
        x, y = batch
        dropped = (x * 31 + y * 17 + F.pad(x, (1, -1)) * 7) % 4 == 0
        return xent(model(x), y.masked_fill(dropped, -100))

    fit(folder, Lit(GPT(tied=True), loss), pairs())


def run_nanogpt_with_grad_scaler(folder):
    def get_batch(data):
        starts = torch.randint(len(data) - 33, (4,))
        return torch.stack([data[i : i + 32] for i in starts]), torch.stack([data[i + 1 : i + 33] for i in starts])

    train, val = stream()[:-10000], stream()[-10000:]
    model = GPT(tied=True)
    optimizer, scaler = adamw(model), torch.amp.GradScaler("cpu")
    with record(model, folder) as recorder:
        for step in range(30):
            for group in optimizer.param_groups:
                group["lr"] = 3e-3 * min((step + 1) / 5, 0.55 + 0.45 * math.cos(math.pi * step / 30))
            for micro in range(2):
                batch = get_batch(train)
                recorder.start_batch(batch, epoch=0, batch_idx=2 * step + micro)
                with torch.autocast("cpu", torch.float16):
                    loss = next_token(model, batch)
                scaler.scale(loss / 2).backward()
                if micro == 1:
                    recorder.before_update(optimizer, scaler=scaler)
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad(set_to_none=True)
                recorder.end_batch(loss, accumulating=micro == 0)
            if step % 15 == 14:
                model.eval()
                with recorder.evaluation(split="val", loaders=1), torch.no_grad():
                    batch = get_batch(val)
                    recorder.start_batch(batch, loader=0)
                    next_token(model, batch)
                    recorder.end_batch()
                model.train()


def run_reentrant_checkpointing(folder):
    class Model(GPT):
        def body(self, x):
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=True) if self.training else block(x)
            return x

    data = pairs(62, 4)
    fit(folder, Lit(Model(lambda: Block(dropout=0.1))), data[:60], data[60:], accumulate_grad_batches=2)


def run_sharpness_aware(folder):
    model = GPT()
    optimizer = adamw(model)
    with record(model, folder) as recorder:
        for step, batch in enumerate(pairs()):
            recorder.start_batch(batch, epoch=0, batch_idx=step)
            loss = next_token(model, batch)
            loss.backward()
            saved = [p.detach().clone() for p in model.parameters()]
            norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
            with torch.no_grad():
                for p in model.parameters():
                    p.add_(p.grad * 0.05 / (norm + 1e-12))
            optimizer.zero_grad()
            next_token(model, batch).backward()
            for p, old in zip(model.parameters(), saved, strict=True):
                p.data = old
            recorder.before_update(optimizer)
            optimizer.step()
            optimizer.zero_grad()
            recorder.end_batch(loss)


def run_ema_and_length_curriculum(folder):
    class Module(Lit):
        def __init__(self):
            super().__init__(GPT())
            average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
            self.ema = torch.optim.swa_utils.AveragedModel(self.model, multi_avg_fn=average).requires_grad_(False)

        def training_step(self, batch, batch_idx):
            length = min(32, 8 + self.global_step // 10 * 4)
            return next_token(self.model, [t[:, :length] for t in batch])

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.ema.update_parameters(self.model)

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", next_token(self.ema, batch), batch_size=4)

    data = pairs(112, 4)
    fit(folder, Module(), data[:110], data[110:], val_check_interval=55)


def run_gradual_unfreezing(folder):
    model = pretrain(GPT(depth=3), pairs(40))
    stages = [*reversed(model.blocks), model.embed]
    groups = [{"params": [*model.head.parameters(), *model.norm.parameters()]}]
    groups += [{"params": list(part.parameters()), "lr": 2e-3 / 2.6**i} for i, part in enumerate(stages)]
    for part in stages:
        part.requires_grad_(False)

    def unfreeze(step):
        if step % 6 == 5 and stages:
            stages.pop(0).requires_grad_(True)

    loop(folder, model, pairs(), optimizer=torch.optim.AdamW(groups, 2e-3), after=unfreeze)


def run_fabric_packed_documents(folder):
    def loss_fn(model, batch):
        document = (batch["position_ids"] == 0).cumsum(1)
        mask = (document[:, :, None] == document[:, None]) & causal(document.size(1))
        return xent(model(batch["input_ids"], mask[:, None]), batch["labels"])

    documents = [[BOS, *p, EOS] for group in phrases(40) for p in group]
    columns = {
        "input_ids": [i for d in documents for i in d[:-1]],
        "labels": [i for d in documents for i in d[1:]],
        "position_ids": [i for d in documents for i in range(len(d) - 1)],
    }
    columns = {key: torch.tensor(value[: 30 * 4 * 64]).view(30, 4, 64) for key, value in columns.items()}
    fabric, model = L.Fabric(accelerator="cpu"), GPT()
    model, optimizer = fabric.setup(model, adamw(model))
    with record(model, folder) as recorder:
        for step in range(30):
            batch = {key: value[step] for key, value in columns.items()}
            recorder.start_batch(batch, epoch=0, batch_idx=step)
            loss = loss_fn(model, batch)
            fabric.backward(loss)
            recorder.before_update(optimizer)
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()
            recorder.end_batch(loss)


def run_mup_with_stochastic_depth(folder):
    class DropPath(nn.Module):
        def forward(self, x):
            return x * x.new_empty(len(x), 1, 1).bernoulli_(0.8) / 0.8 if self.training else x

    class Model(GPT):
        def forward(self, ids):
            return self.readout(self.body(10 * self.embed(ids))) / 2

    model = Model(depth=3)
    nn.init.zeros_(model.head.weight)
    for block in model.blocks:
        block.drop = DropPath()
        nn.init.zeros_(block.attn.qkv.weight[:D])
    hidden = {name: p for name, p in model.named_parameters() if name.startswith("blocks") and p.ndim == 2}
    others = [p for name, p in model.named_parameters() if name not in hidden]
    groups = [{"params": list(hidden.values()), "lr": 5e-3}, {"params": others}]
    loop(folder, model, pairs(), optimizer=torch.optim.Adam(groups, 1e-2))


def run_stock_encoder_time_first(folder):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.position = nn.Embedding(WORDS, D), nn.Embedding(32, D)
            layer = nn.TransformerEncoderLayer(D, H, 64, dropout=0.2)
            self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
            self.decoder = nn.Linear(D, WORDS)
            for p in self.encoder.parameters():
                if p.ndim > 1:
                    nn.init.xavier_uniform_(p)

        def forward(self, src):
            x = self.embed(src) + self.position.weight[: len(src), None]
            return self.decoder(self.encoder(x, nn.Transformer.generate_square_subsequent_mask(len(src))))

    model = Model()
    batches = [(x.T.contiguous(), y.T.contiguous()) for x, y in pairs(unit="words")]
    loop(folder, model, batches, optimizer=torch.optim.SGD(model.parameters(), 1.0))
