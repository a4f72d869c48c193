import numpy as np
import pytest
import torch
from scipy.special import softmax

from lightning_hstats.functional import settling
from lightning_hstats.functional.unmasking import random_priority, unmask

MASK, WORDS = 3, 11
PROMPTS = torch.tensor([[1, 2, 4], [7, 7, 0], [9, 5, 6]])


def denoise(ids):
    """Each position depends on all tokens, and the mask token is the favourite everywhere."""
    table = torch.randn(WORDS, 20, 20, WORDS, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    logits = table[ids, torch.arange(ids.shape[1])].sum(1)[:, : ids.shape[1]]
    logits[..., MASK] = 100
    return logits


def by_hand(prompt, length, steps, block_length):
    text, history = [MASK] * length, []
    for first in range(0, length, block_length):
        for share in np.array_split(range(block_length), steps // (length // block_length)):
            logits = denoise(torch.tensor([prompt + text]))[0, len(prompt) :].numpy()
            logits[:, MASK] = -np.inf
            chances = softmax(logits, axis=1)
            masked = [place for place in range(first, first + block_length) if text[place] == MASK]
            chosen = sorted(masked, key=chances.max(1).__getitem__, reverse=True)[: len(share)]
            top = [int(chances[place].argmax()) if text[place] == MASK else text[place] for place in range(length)]
            text = [top[place] if place in chosen else text[place] for place in range(length)]
            history.append((top, [place in chosen for place in range(length)]))
    return [list(part) for part in zip(*history, strict=True)]


@pytest.mark.parametrize(
    ("length", "steps", "block_length"),
    [(12, 12, 4), (12, 6, 6), (10, 6, 5), (7, 3, 7), (4, 1, 4), (4, 6, 2), (5, 5, 1)],
)
def test_a_batch_decodes_as_a_plain_loop_over_each_prompt(length, steps, block_length):
    predictions, committed = unmask(
        denoise, PROMPTS, mask_id=MASK, length=length, steps=steps, block_length=block_length
    )
    for row, prompt in enumerate(PROMPTS.tolist()):
        assert [predictions[row].tolist(), committed[row].tolist()] == by_hand(prompt, length, steps, block_length)
    assert (committed.sum(1) == 1).all()
    assert (predictions != MASK).all()


def test_random_choice_keeps_to_blocks_and_to_its_own_generator():
    before = torch.get_rng_state()
    priority = random_priority(PROMPTS, 12, seed=0)
    _, committed = unmask(denoise, PROMPTS, mask_id=MASK, length=12, steps=12, block_length=6, priority=priority)
    assert torch.equal(torch.get_rng_state(), before)
    expected = torch.cat([first + priority[:, first : first + 6].argsort(descending=True) for first in (0, 6)], 1)
    assert torch.equal(committed.int().argmax(2), expected)
    assert len(priority.unique(dim=0)) == 3
    assert torch.equal(random_priority(PROMPTS[1:2], 12, seed=0), priority[1:2])
    assert not torch.equal(random_priority(PROMPTS, 12, seed=1), priority)


def test_confidence_still_ranks_where_probabilities_round_to_one():
    logits = torch.zeros(1, 4, WORDS)
    logits[0, :, 5] = torch.tensor([40.0, 60.0, 50.0, 60.0])
    _, committed = unmask(lambda _: logits, PROMPTS[:1, :0], mask_id=MASK, length=4, steps=4, block_length=4)
    assert committed[0].int().argmax(1).tolist() == [1, 3, 2, 0]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_predict_nothing_and_feed_no_bad_id(value):
    def broken(ids):
        assert (ids >= 0).all()
        return torch.full((*ids.shape, WORDS), value)

    predictions, committed = unmask(broken, PROMPTS, mask_id=MASK, length=4, steps=4, block_length=2)
    assert (predictions == -1).all()
    assert (committed.sum(1) == 1).all()


def test_the_suffix_follows_the_masks_and_the_head_need_not_know_the_mask():
    shown = []

    def constant(ids):
        shown.append(ids.tolist())
        return torch.eye(WORDS)[6].expand(*ids.shape, -1)

    unmask(constant, PROMPTS[:1], mask_id=WORDS, length=2, steps=2, block_length=1, suffix=torch.tensor([8]))
    assert shown == [[[1, 2, 4, WORDS, WORDS, 8]], [[1, 2, 4, 6, WORDS, 8]]]


def test_a_first_prediction_is_not_a_change():
    predictions = torch.tensor([[[5, -1], [5, 2], [6, 3], [5, -1]]])
    assert settling.changed(predictions)[0].int().tolist() == [[0, 0], [0, 0], [1, 1], [1, 0]]
