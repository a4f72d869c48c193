"""Small passes that are laid out together get the layouts that each would get alone."""

import gc
import pickle
from dataclasses import asdict

import pytest
import torch

from lightning_hstats.functional import late
from lightning_hstats.kernels.choice import Kernels
from lightning_hstats.model.discovery import batches
from lightning_hstats.model.discovery.options import Options

CPU, PAD = torch.device("cpu"), 0


def random_batch(generator, extras, shifted, *, clean=False):
    """Each pass has its own kind of labels, so that what holds for one pass cannot stand in for another's."""

    def number(limit):
        return int(torch.randint(limit, (), generator=generator))

    time = 12 if clean else (5, 9)[number(2)]
    text = torch.randint(1, 50 if clean else 6, (3, time + 1), generator=generator)
    kind = "plain" if clean else ("plain", "padded", "marked", "separated", "unrelated")[number(5)]
    is_real = torch.arange(time + 1) < torch.randint(2, time + 2, (3, 1), generator=generator)
    if kind in ("padded", "marked"):
        text = text.where(is_real, PAD)
    elif kind == "separated":
        text[:, 2] = PAD
    labels = text.where(is_real, -100) if kind == "marked" else text + 7 * (kind == "unrelated")
    batch = {"input_ids": text[:, :-1].clone(), "labels": (labels[:, 1:] if shifted else labels[:, :-1]).clone()}
    if "mask" in extras:
        batch["attention_mask"] = (batch["input_ids"] != PAD).long()
    if "positions" in extras:
        batch["position_ids"] = (torch.arange(time) % (3 + number(4))).repeat(3, 1)
    return batch


def read_all(extras, shifted, *arguments, decoder=False, end_id=None):
    generator, notes = torch.Generator().manual_seed(0), batches.BatchNotes()
    reader, found = batches.BatchReader(Options(document_end_id=end_id), Kernels(), *arguments), []
    for index in range(40):
        batch = random_batch(generator, extras, shifted, clean=index == 0)
        found.append(reader.read(batch["input_ids"], CPU, batch, {}, notes, decoder=decoder))
        if notes.open:
            notes.close()
        for tensor in batch.values():  # a loader reuses its buffers
            tensor.fill_(1)
    return found[1:]


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("extras", [(), ("mask",), ("positions",), ("mask", "positions")], ids=str)
@pytest.mark.parametrize(
    ("ids", "options"),
    [((None,), {}), ((PAD,), {}), ((PAD, PAD), {}), ((PAD,), {"decoder": True}), ((None,), {"end_id": 3})],
    ids=["no pad id", "pad id", "pad id ends texts", "decoder", "end id"],
)
def test_late_layouts_equal_those_made_at_once(monkeypatch, shifted, extras, ids, options):
    together = read_all(extras, shifted, *ids, **options)
    monkeypatch.setattr(batches, "_FEW_TOKENS", 0)
    for ours, alone in zip(together, read_all(extras, shifted, *ids, **options), strict=True):
        assert ours.labelled is not None
        assert alone.labelled is None
        torch.testing.assert_close(asdict(ours.tokens), asdict(alone.tokens))
        counted = alone.tokens.targets >= 0
        assert torch.equal(ours.targets_to_score[counted], alone.tokens.targets[counted])


def test_a_pickled_layout_is_whole_and_holds_no_other_pass():
    first, *_ = read_all(("mask",), False, PAD)
    stored = pickle.dumps(first.tokens)
    torch.testing.assert_close(asdict(pickle.loads(stored)), asdict(first.tokens))
    assert len(stored) < 4000


def test_work_is_done_once_for_a_group_and_before_it_grows_too_large():
    calls, waiting = [], late.LateWork()

    def double(values):
        calls.append(len(values))
        return {"twice": 2 * values}

    added = [waiting.add("kind", double, (torch.tensor([index]),), 2**18) for index in range(7)]
    assert calls == [4]
    assert [int(each["twice"]) for each in added] == [0, 2, 4, 6, 8, 10, 12]
    assert calls == [4, 3]


def test_work_that_nobody_keeps_is_freed_without_the_garbage_collector():
    values, waiting = torch.ones(1), late.LateWork()
    gc.disable()
    try:
        waiting.add("kind", dict, (values,), 1)
        freed = torch.multiprocessing.reductions.StorageWeakRef(values.untyped_storage())
        del values
        assert freed.expired()
    finally:
        gc.enable()
