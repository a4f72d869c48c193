"""The roles of a batch's tensors are worked out once, and again whenever a batch comes in another form."""

import pytest
import torch
import torch.nn.functional as F

from lightning_hstats import Monitor, Recorder
from lightning_hstats.model.discovery import token_source
from tests.support.families import family

ROWS = 3


class Keeping(Monitor):
    wants = frozenset({"losses"})

    def __init__(self):
        super().__init__(every_n_steps=100)
        self.passes = []

    def observe(self, seen):
        self.passes.append(seen)


def batch_of(form, time, generator):
    """Return the batch, and its real tokens, positions and targets."""
    ids = torch.randint(3, 30, (ROWS, time), generator=generator)
    real, position = torch.ones_like(ids, dtype=torch.bool), torch.arange(time).repeat(ROWS, 1)
    batch = {"input_ids": ids, "labels": ids if form == "own ids" else ids.clone()}
    if form == "padded":
        real[0, -2:] = False
        batch |= {"attention_mask": real.long(), "labels": ids.where(real, -100)}
    elif form == "prompt":
        batch["labels"][:, :2] = -100
    elif form == "packed":
        batch["position_ids"] = position = position % 4
    elif form == "mask of ones":
        batch["attention_mask"] = real.long()
    elif form == "with image":
        batch["pixel_values"] = torch.zeros(ROWS, 3, 2, 2)
    targets = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    targets[:, :-1][position[:, 1:] == 0] = -100
    return batch, real, position, targets


def train(folder, batches, after_step=lambda: None):
    model, monitor = family(), Keeping()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with Recorder(model, [monitor], log_dir=folder, probe=False) as recorder:
        for batch in batches:
            recorder.start_batch(batch)
            (loss := model(**{name: each for name, each in batch.items() if name != "pixel_values"}).loss).backward()
            recorder.before_update(optimizer)
            optimizer.zero_grad()
            recorder.end_batch(loss)
            after_step()
    return monitor.passes


def test_each_batch_is_read_in_its_own_form(tmp_path):
    generator = torch.Generator().manual_seed(0)
    forms = [
        "prompt",
        "own ids",
        "plain",
        "padded",
        "plain",
        "packed",
        "mask of ones",
        "padded",
        "with image",
        "prompt",
    ]
    forms = [form for form in forms for _ in range(3)]
    made = [batch_of(form, (9, ROWS + 3, 7)[index % 3], generator) for index, form in enumerate(forms)]
    passes = train(tmp_path, [batch for batch, *_ in made])
    for form, seen, (batch, real, position, targets) in zip(forms, passes, made, strict=True):
        assert torch.equal(seen.tokens.ids, batch["input_ids"]), form
        assert torch.equal(seen.tokens.token_mask, real), form
        assert torch.equal(seen.tokens.position[real], position[real]), form
        assert torch.equal(seen.tokens.targets.clamp_min(-1), targets.clamp_min(-1)), form
        assert seen.has_other_inputs == (form == "with image")


@pytest.mark.parametrize("form", ["plain", "padded", "packed"])
def test_another_length_is_not_another_form(tmp_path, monkeypatch, form):
    generator, searches, counts = torch.Generator().manual_seed(0), [], []
    models_call = token_source.models_call
    monkeypatch.setattr(token_source, "models_call", lambda *args: searches.append(1) or models_call(*args))
    train(tmp_path, [batch_of(form, time, generator)[0] for time in range(6, 14)], lambda: counts.append(len(searches)))
    assert counts == [1] + [2] * 7
