"""Fine-tunes distilgpt2 on prompts and answers of which some are swapped, and counts those among the worst rows."""

import logging
import random
import re
import tempfile
from pydoc_data.topics import topics

import torch

from lightning_hstats import DataLoss, read_run, watch

MODEL = "distilbert/distilgpt2"
ROWS, SWAPPED, BATCH = 240, 12, 4


def continuing(first, second):
    """An answer that its prompt says little about."""
    return first, second


def repeating(first, second):
    """An answer that follows from its prompt."""
    return f"Repeat:{second}\nAnswer:", second


def examples(task, seed):
    """Return prompts and answers from the halves of sentences of Python's documentation, and which are swapped."""
    text = " ".join(" ".join(topics[name].split()) for name in sorted(topics))
    sentences = [each.split() for each in sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,’-]+\.", text)))]
    draw = random.Random(seed)
    chosen = draw.sample([words for words in sentences if 8 <= len(words) <= 30], ROWS)
    pairs = [
        list(task(" ".join(words[: len(words) // 2]), " " + " ".join(words[len(words) // 2 :]))) for words in chosen
    ]
    swapped = draw.sample(range(ROWS), SWAPPED)
    for one, other in zip(swapped[::2], swapped[1::2], strict=True):
        pairs[one][1], pairs[other][1] = pairs[other][1], pairs[one][1]
    return pairs, swapped


def places_of_swapped(task, seed=0):
    """Return the places of the swapped rows in the list, from 1."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(seed)
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL).train()
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.ndim == 1)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-3)
    pairs, swapped = examples(task, seed)
    with tempfile.TemporaryDirectory() as scratch:
        with watch(model, [DataLoss()], log_dir=scratch, tokenizer=tokenizer, probe=False):
            for start in range(0, ROWS, BATCH):
                rows = [[tokenizer.encode(part) for part in pair] for pair in pairs[start : start + BATCH]]
                batch = {
                    "input_ids": _padded([prompt + answer for prompt, answer in rows], 0),
                    "attention_mask": _padded([[1] * len(prompt + answer) for prompt, answer in rows], 0),
                    "labels": _padded([[-100] * len(prompt) + answer for prompt, answer in rows], -100),
                    "index": list(range(start, start + BATCH)),
                }
                model(**{name: batch[name] for name in ("input_ids", "attention_mask", "labels")}).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        return [place for place, row in enumerate(read_run(scratch).rows, 1) if row.id in swapped]


def _padded(rows, value):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, value)


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch.hstats").setLevel(logging.ERROR)
    for task in (repeating, continuing):
        print(f"{task.__name__}: of {SWAPPED} swapped rows in {ROWS}, at places {places_of_swapped(task)}", flush=True)
