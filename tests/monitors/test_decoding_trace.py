"""Decoding traces from a real Trainer."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F

from lightning_hstats import DecodingTrace, HStats, SetupError, read_run
from tests.support import sharding
from tests.support.checks import train_both
from tests.support.models import GPT, WORDS, Lit, cross_entropy, token_batches
from tests.support.runs import fit, scalars

MASK, RIGHT, WRONG = 0, 7, 8
PROMPTS = [[3, 4, 5], [6], [9, 10, 11]]


def masked(ids):
    hidden = torch.arange(ids.shape[1]) % 3 == 1
    return {"input_ids": ids.masked_fill(hidden, MASK), "labels": ids.masked_fill(~hidden, -100)}


BATCHES = list(map(masked, token_batches(2)))


def masked_loss(model, batch):
    return cross_entropy(model(batch["input_ids"]), batch["labels"])


def denoising(model=None):
    return Lit(model or GPT(causal=False), masked_loss)


class Scripted(GPT):
    """It is surest on the left. With `k` places committed, it is right if bit `k` of the prompt's first id is set."""

    def forward(self, ids):
        logits = super().forward(ids)
        done = 5 - (ids == MASK).sum(1).clamp_max(5)
        token = torch.where((ids[:, 0] >> done) % 2 == 1, RIGHT, WRONG)
        return logits * 0 + F.one_hot(token, WORDS)[:, None] * (20.0 - torch.arange(ids.shape[1]))[:, None]


def test_a_scripted_denoiser_settles_exactly_where_its_script_says(tmp_path):
    prompts = [[0b11111], [0b11010, 2], [0b10000], [0b01111, 2, 2]]  # the first step is the lowest bit
    trace = DecodingTrace(prompts=prompts, answers=[[RIGHT]] * 4, answer_start=4, mask_id=MASK, length=5)
    fit(tmp_path, denoising(Scripted(causal=False)), BATCHES, HStats([trace]))
    _, record = read_run(tmp_path).decoding
    assert record.settled.tolist() == [1, 4, 5, 0]
    assert record.right[1].tolist() == [False, True, False, True, True]
    assert record.changed[1, :, 4].tolist() == [False, True, True, True, False]
    assert (record.committed == np.eye(5, dtype=bool)).all()
    logged = {tag.split("/")[1]: values[1] for tag, values in scalars(tmp_path).items() if "decoding" in tag}
    assert logged == pytest.approx({"accuracy": 0.75, "settled_at": 10 / 15, "first_match": 8 / 15, "committed_at": 1})


class Words:
    """As SentencePiece does, it puts spaces only between tokens."""

    def decode(self, ids):
        return " ".join(f"w{token}" for token in ids)


def test_a_wrong_answer_is_shown_with_its_spaces(tmp_path):
    trace = DecodingTrace(prompts=[[0b00001]], answers=[[RIGHT, RIGHT]], mask_id=MASK, length=5)
    fit(tmp_path, denoising(Scripted(causal=False)), BATCHES, HStats([trace], tokenizer=Words()))
    assert "it gave “w7 w8”" in read_run(tmp_path).decoding[-1].figures()[0].layout.title.text


def decode_alone(model, prompt, length, block_length):
    """One commit per step, in a plain loop."""
    tokens, history = [MASK] * length, []
    for step in range(length):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens]))[0, len(prompt) :].double()
        logits[:, MASK] = -torch.inf
        confidence, best = logits.softmax(1).max(1)
        history.append([token or int(guess) for token, guess in zip(tokens, best, strict=True)])
        start = step // block_length * block_length
        place = max((i for i in range(start, start + block_length) if tokens[i] == MASK), key=lambda i: confidence[i])
        tokens[place] = int(best[place])
    return history


def tracing(**options):
    return HStats([DecodingTrace(prompts=PROMPTS, mask_id=MASK, length=6, block_length=3, every_n_steps=1, **options)])


def test_prompts_of_different_lengths_decode_as_each_does_alone(tmp_path):
    module = train_both(tmp_path, denoising, BATCHES, tracing())
    expected = [decode_alone(module.model, prompt, 6, 3) for prompt in PROMPTS]
    assert read_run(tmp_path).decoding[-1].predictions.tolist() == expected


def test_random_choice_has_its_own_generator(tmp_path):
    train_both(tmp_path, denoising, BATCHES, tracing(choice="random"))
    first, second = read_run(tmp_path).decoding
    assert (first.committed == second.committed).all()
    assert (first.committed.sum(1) == 1).all()
    assert not (first.committed == np.eye(6, dtype=bool)).all()


def greedy(module, prompt):
    ids, history = prompt, torch.full((4, 4), -1)
    torch.rand(1)  # a sampler's own random numbers must not be training's
    for step in range(4):
        ids = torch.cat([ids, module.model(ids[None])[0, -1:].argmax(-1)])
        history[step:, step] = ids[-1]
    return history, torch.eye(4, dtype=torch.bool)


def test_a_users_own_left_to_right_sampler(tmp_path):
    trace = DecodingTrace(prompts=PROMPTS, length=4, sampler=greedy)
    module = train_both(tmp_path, Lit, token_batches(2), HStats([trace]))
    _, record = read_run(tmp_path).decoding
    assert record.predictions.tolist() == [greedy(module, torch.tensor(prompt))[0].tolist() for prompt in PROMPTS]
    assert not record.changed.any()


def _on_two(directory, layout):
    module = sharding.Sharded(layout, GPT(causal=False), masked_loss)
    fit(directory, module, BATCHES[dist.get_rank() :: 2], tracing(), **sharding.options(layout))


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_two_ranks_give_what_one_gives(tmp_path, on_ranks, layout):
    on_ranks(_on_two, tmp_path / "two", layout)
    fit(tmp_path / "one", denoising(), BATCHES, tracing(), accumulate_grad_batches=2)
    [two], [one] = (read_run(tmp_path / name).decoding for name in ("two", "one"))
    assert (two.predictions.tolist(), two.committed.tolist()) == (one.predictions.tolist(), one.committed.tolist())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 7, "block_length": 3}, "multiple of `block_length`"),
        ({"length": 6, "block_length": 3, "steps": 5}, "multiple of the number of blocks"),
        ({"length": 4, "answers": [[1, 2]] * 3, "answer_start": 3}, "fit in the generated `length` of 4"),
        ({"answers": [[1]]}, "1 items for 3 prompts"),
        ({"prompts": "one string"}, "must be a list"),
        ({"prompts": ["text"]}, "needs a tokenizer"),
        ({"prompts": [[WORDS]]}, "the model has 50 tokens"),
        ({"mask_id": None}, "Pass `mask_id=`"),
        ({"length": 300}, "could not decode 300 tokens"),
        ({"sampler": lambda module, prompt: prompt}, "must return .predictions, committed."),
    ],
)
def test_bad_input_is_refused_at_the_start(tmp_path, options, message):
    module = denoising()
    with pytest.raises(SetupError, match=message):
        fit(tmp_path, module, BATCHES, HStats([DecodingTrace(**{"prompts": PROMPTS, "mask_id": MASK} | options)]))
    assert len(module.losses) <= 1
