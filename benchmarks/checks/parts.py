"""Small models, learnable text, and three ways to train on it with `Checks`."""

from copy import deepcopy
from functools import cache

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_hstats import Checks, HStats, Recorder

WORDS, WIDTH = 64, 32
PAD, BOS, EOS, MASK = 0, 1, 2, 3


class Tokenizer:
    pad_token_id, bos_token_id, eos_token_id = PAD, BOS, EOS

    def __init__(self, **ids):
        vars(self).update(ids)

    def decode(self, ids):
        return " ".join(map(str, ids))


def text(count, rows=4, length=24, seed=0):
    """Batches of ordinary ids, each of which has three likely successors."""
    generator = torch.Generator().manual_seed(seed)
    steps = torch.tensor([1, 7, 18])[torch.randint(3, (count, rows, length), generator=generator)]
    starts = torch.randint(WORDS, (count, rows, 1), generator=generator)
    return list((starts + steps.cumsum(2)) % (WORDS - 4) + 4)


def windows(length, offset, count=48, words=WORDS):
    """Batches of four rows that are cut from one long random text, starting at ``offset``."""
    stream = torch.randint(4, words, (20_000,), generator=torch.Generator().manual_seed(0))
    return list(stream[offset : offset + count * 4 * length].view(count, 4, length))


def padded(ids, side, pad=PAD, end=None):
    """A batch as a collator makes it: rows of falling length, each closed by `end` if that is given."""
    rows, length = ids.shape
    ids, real = ids.clone(), length - 3 * torch.arange(rows)[:, None]
    mask = torch.arange(length) < real
    if end is not None:
        ids.scatter_(1, real - 1, end)
    ids = ids.masked_fill(~mask, pad)
    if side == "left":
        order = (torch.arange(length) + real) % length
        ids, mask = ids.gather(1, order), mask.gather(1, order)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def packed(ids):
    """Rows of three documents, with restarting positions."""
    positions = torch.cat([torch.arange(size) for size in (7, 9, ids.shape[1] - 16)]).expand_as(ids)
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


def labelled(ids):
    return {"input_ids": ids, "labels": ids.clone()}


class Block(nn.Module):
    """`sees(block, visible)` may change which keys a query sees, and `mixer` is one more layer on the stream."""

    def __init__(self, dropout):
        super().__init__()
        self.norm_1, self.norm_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
        self.dropout, self.mixer = nn.Dropout(dropout), nn.Identity()
        self.sees = lambda block, visible: visible

    def forward(self, x, visible):
        q, k, v = self.qkv(self.norm_1(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, self.sees(self, visible)).transpose(1, 2).flatten(2)
        x = x + self.dropout(self.mix(attended))
        return self.mixer(x + self.mlp(self.norm_2(x)))


class GPT(nn.Module):
    """It honours a padding mask, restarting positions, and a prefix whose tokens all see each other."""

    def __init__(self, dropout=0.0, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(64, WIDTH)
        self.before, self.after = nn.Identity(), nn.Identity()
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(3))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.prefix, self.call = 0, lambda block, *args: block(*args)

    def forward(self, input_ids, attention_mask=None, position_ids=None):
        places = torch.arange(input_ids.shape[1])
        visible = ((places[:, None] >= places) | (places < self.prefix)).expand(len(input_ids), -1, -1)
        if position_ids is not None:
            document = (position_ids == 0).cumsum(1)
            visible = visible & (document[:, :, None] == document[:, None])
        if attention_mask is not None:
            visible = visible & attention_mask[:, None].bool() | torch.eye(len(places), dtype=torch.bool)
        x = self.before(self.embed(input_ids) + self.places(places if position_ids is None else position_ids))
        for block in self.blocks:
            x = self.call(block, x, visible[:, None])
        return self.head(self.norm(self.after(x)))


def hugging_face(family="llama", **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": WORDS, "hidden_size": WIDTH, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS, "use_cache": False}
    if family != "gpt2":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | settings)).train()


def encoder_decoder():
    """Its decoder starts with the start token, as one that is made of two BERTs does."""
    from transformers import BartConfig, BartForConditionalGeneration

    sizes = {"vocab_size": WORDS, "d_model": WIDTH, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
    sizes |= {"encoder_layers": 2, "decoder_layers": 2, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    ids = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS, "decoder_start_token_id": BOS}
    torch.manual_seed(0)
    return BartForConditionalGeneration(BartConfig(**sizes, **ids))


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"]))


def entropy(logits, targets, **settings):
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), **settings)


def usual_loss(model, batch):
    if torch.is_tensor(batch):
        return entropy(model(batch[:, :-1]), batch[:, 1:])
    if hasattr(model, "config"):
        return model(**batch).loss
    logits = model(**{name: value for name, value in batch.items() if name != "labels"})
    return entropy(logits[:, :-1], batch["labels"][:, 1:])


def adam(model, rate=3e-3):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)


@cache
def _pretrained():
    model = hugging_face()
    optimizer = adam(model, 1e-2)
    for ids in text(40, rows=8, seed=5):
        model(**labelled(ids)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def pretrained():
    return deepcopy(_pretrained())


def clear(optimizer):
    optimizer.zero_grad()


def loop(
    folder, model, batches, loss=usual_loss, optimizer=None, after=clear, watched=None, val=(), deep=False, **options
):
    """A plain loop. `after(optimizer)` follows each update."""
    optimizer = optimizer or adam(model)
    with Recorder(watched or model, [Checks(deep=deep)], log_dir=folder, **options) as recorder:
        for index, batch in enumerate(batches):
            recorder.start_batch(batch, epoch=0, batch_idx=index)
            value = loss(model, batch)
            value.backward()
            recorder.before_update(optimizer)
            optimizer.step()
            after(optimizer)
            recorder.end_batch(value)
        with recorder.evaluation(), torch.no_grad():
            for batch in val:
                recorder.start_batch(batch)
                loss(model, batch)
                recorder.end_batch()


class Module(L.LightningModule):
    def __init__(self, model, loss, optimizers):
        super().__init__()
        self.model, self.loss, self.make_optimizers = model, loss, optimizers

    def training_step(self, batch):
        return self.loss(self.model, batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.loss(self.model, batch)

    def configure_optimizers(self):
        return self.make_optimizers(self.model)


def lightning(
    folder, model, batches, loss=usual_loss, optimizers=adam, val=None, tokenizer=None, deep=False, **settings
):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "max_epochs": 1}
    quiet |= {"enable_model_summary": False, "accelerator": "cpu", "limit_val_batches": 1.0 if val else 0}
    trainer = L.Trainer(
        callbacks=[HStats([Checks(deep=deep)], log_dir=folder, tokenizer=tokenizer)], **quiet | settings
    )
    if isinstance(val, dict):
        val = {name: DataLoader(each, batch_size=None) for name, each in val.items()}
    elif val:
        val = DataLoader(val, batch_size=None)
    trainer.fit(Module(model, loss, optimizers), DataLoader(batches, batch_size=None), val)


def trainer(folder, model, batches, **settings):
    """The Hugging Face Trainer, on rows of one length."""
    from transformers import PrinterCallback, Trainer, TrainingArguments

    from lightning_hstats.huggingface import HStatsCallback

    rows = [{name: each[row] for name, each in batch.items()} for batch in batches for row in range(4)]
    defaults = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "learning_rate": 3e-3, "use_cpu": True}
    defaults |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "remove_unused_columns": False}
    arguments = TrainingArguments(f"{folder}/trainer", **defaults | settings)
    made = Trainer(model, arguments, train_dataset=rows, callbacks=[HStatsCallback([Checks()], log_dir=folder)])
    made.remove_callback(PrinterCallback)
    made.train()
