"""A tokenizer, tiny Hugging Face models and data sets for them."""

import copy
from functools import cache

import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedTokenizerFast,
    PrinterCallback,
    Trainer,
    TrainingArguments,
)

from benchmarks.held_out.common import pretrain, sentences, show, trainer_callbacks

SIZE = 400
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\\n' }}"
    "{% if m['role'] == 'assistant' %}{% generation %}{{ m['content'] + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ m['content'] + '<|im_end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


@cache
def bpe():
    model = Tokenizer(models.BPE())
    model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=SIZE,
        special_tokens=["<pad>", "<s>", "</s>", "<mask>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    model.train_from_iterator(sentences(), trainer)
    return model


def tokenizer(**options):
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "mask_token": "<mask>"}
    return PreTrainedTokenizerFast(tokenizer_object=copy.deepcopy(bpe()), **{**special, **options})


def config(family, **options):
    sizes = {
        "vocab_size": SIZE,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if family == "gpt2":  # PEFT would believe the number of key heads, which GPT-2 ignores
        del sizes["num_key_value_heads"]
    return AutoConfig.for_model(family, **{**sizes, **options})


def fresh(family, **options):
    return AutoModelForCausalLM.from_config(config(family, **options))


@cache
def packed():
    ids = [i for encoding in bpe().encode_batch(sentences()) for i in [*encoding.ids, 2]]
    return torch.tensor(ids).unfold(0, 32, 32)


@cache
def trained_once(family):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return pretrain(fresh(family), packed()[-480:].split(8), lambda model, ids: model(ids, labels=ids).loss)


def base(family):
    """A briefly pretrained model."""
    return copy.deepcopy(trained_once(family))


def blocks(count=120, start=0):
    return [{"input_ids": row, "labels": row} for row in packed()[start : start + count].tolist()]


def halves(count=120):
    """The first words of a sentence, and the next few."""
    split = [s.split() for s in sentences() if len(s.split()) > 9]
    return list({" ".join(w[:4]): " " + " ".join(w[4 : 7 + i % 4]) for i, w in enumerate(split)}.items())[:count]


def completions(tok, count=120):
    """Rows whose prompt is left out of the loss."""
    examples = []
    for prompt, answer in halves(count):
        a, b = tok.encode(prompt), [*tok.encode(answer), tok.eos_token_id]
        examples.append({"input_ids": a + b, "attention_mask": [1] * len(a + b), "labels": [-100] * len(a) + b})
    return examples


def preferences(count=120):
    """The true continuation is preferred to the same in capitals."""
    return Dataset.from_list([{"prompt": p, "chosen": a, "rejected": a.upper()} for p, a in halves(count)])


def arguments(folder, kind=TrainingArguments, **options):
    defaults = {
        "max_steps": 30,
        "per_device_train_batch_size": 4,
        "learning_rate": 3e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
        "gradient_checkpointing": False,
    }
    return kind(output_dir=folder, **{**defaults, **options})


def train(folder, model, data, args=None, kind=Trainer, options=None, **others):
    callbacks = trainer_callbacks(folder, **(options or {}))
    trainer = kind(model=model, args=args or arguments(folder), train_dataset=data, callbacks=callbacks, **others)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    show([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
