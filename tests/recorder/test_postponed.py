"""On an accelerator, a step that only judges or logs leaves that to the next. The CPU stands in for one here."""

from contextlib import suppress

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn

from lightning_hstats import (
    HStats,
    HStatsWarning,
    Monitor,
    PositionLoss,
    Recorder,
    Rewind,
    SpikeAlerts,
    read_run,
    watch,
)
from lightning_hstats.model.discovery import targets
from lightning_hstats.recorder.postponed import Postponed
from tests.callback.test_cost import watched  # noqa: F401
from tests.support.models import GPT, Lit, token_batches, usual_loss
from tests.support.runs import assert_same_scalars, fit

BATCHES = token_batches(40)


@pytest.fixture
def postponing(monkeypatch):
    """Returns how often work was postponed, as a list's length."""
    released, release = [], Postponed.release
    monkeypatch.setattr("lightning_hstats.recorder.postponed.DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(Postponed, "release", lambda self: (released.append(1), release(self))[1])
    return released


def two_passes(model, batch):
    return usual_loss(model, batch[:2]) + usual_loss(model, batch[2:])


def with_lightning(folder, loss=usual_loss, **options):
    module = Lit(GPT(), loss)
    spike = module.model.blocks[1].register_forward_hook(
        lambda _block, _args, output: output * (100 if module.global_step == 18 else 1)
    )
    saving = ModelCheckpoint(folder / "saved", every_n_train_steps=15)
    fit(folder, module, BATCHES, HStats(every_n_steps=5, probe=False), saving, enable_checkpointing=True, **options)
    spike.remove()


def with_watch(folder):
    model = GPT()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    with suppress(KeyboardInterrupt), watch(model, log_dir=folder, every_n_steps=5, probe=False):
        for batch in BATCHES[:20]:
            usual_loss(model, batch).backward(), optimizer.step(), optimizer.zero_grad()
        raise KeyboardInterrupt


RUNS = {
    "plain": with_lightning,
    "accumulating, with two passes": lambda folder: with_lightning(folder, two_passes, accumulate_grad_batches=2),
    "validating": lambda folder: with_lightning(folder, val=BATCHES[:1], val_check_interval=10),
    "a loop that is interrupted": with_watch,
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "plain" else pytest.mark.slow) for name in RUNS]
)
def test_steps_and_values_are_the_same(tmp_path, request, name):
    torch.manual_seed(0)
    RUNS[name](tmp_path / "at once")
    released = request.getfixturevalue("postponing")
    torch.manual_seed(0)
    RUNS[name](tmp_path / "late")

    assert len(released) >= 3
    assert_same_scalars(tmp_path / "late", tmp_path / "at once", rtol=0)
    late, at_once = read_run(tmp_path / "late"), read_run(tmp_path / "at once")
    assert [(each.step, each.kind) for each in late.alerts] == [(each.step, each.kind) for each in at_once.alerts]
    assert late.alerts or name == "a loop that is interrupted"
    for ours, theirs in zip(late.signals, at_once.signals, strict=True):
        np.testing.assert_equal(
            (ours.steps, ours.per_layer, ours.per_step), (theirs.steps, theirs.per_layer, theirs.per_step)
        )


@pytest.mark.slow
def test_all_reads_of_such_steps_come_after_the_next_backward_pass_on_our_own_stream(watched, postponing):  # noqa: F811
    on_own_stream = []
    bare = watched(Lit(), token_batches(2)).waits[1]

    def note(*_):
        on_own_stream.append(torch.cpu.current_stream() is not trainings_stream)

    trainings_stream, numpy = torch.cpu.current_stream(), torch.Tensor.numpy
    late_enough = LambdaCallback(on_train_batch_start=lambda _t, _m, _b, index: index == 130 and on_own_stream.clear())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "numpy", lambda tensor: (note(), numpy(tensor))[1])
        ends = LambdaCallback(on_train_batch_end=lambda t, *_: t.global_step == 180 and on_own_stream.append("end"))
        waits = watched(Lit(GPT(layers=1)), token_batches(185, rows=2), HStats(probe=False), late_enough, ends).waits
    assert [step for step in range(130, 180) if waits[step] != bare] == [150, 175]
    assert set(on_own_stream[: on_own_stream.index("end")]) == {True}


@pytest.mark.parametrize(
    "options",
    [
        {"extra": [SpikeAlerts(every_n_steps=5, stop_on="spike")]},
        {"extra": [SpikeAlerts(every_n_steps=5, on_alert=print)]},
        {"extra": [Monitor(every_n_steps=5)]},
        {"monitors": [type("Mine", (PositionLoss,), {})(every_n_steps=5)], "every_n_steps": None},
        {"recovery": Rewind()},
        {"probe": None},
    ],
    ids=["a stop", "a user's function", "a user's monitor", "a user's subclass", "recovery", "extra passes"],
)
def test_what_needs_an_answer_or_the_model_is_not_postponed(tmp_path, postponing, options):
    model = GPT(layers=1)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    with Recorder(model, log_dir=tmp_path, **{"every_n_steps": 5, "probe": False} | options) as recorder:
        for batch in BATCHES[:6]:
            recorder.start_batch(batch)
            (loss := usual_loss(model, batch)).backward()
            recorder.before_update(optimizer)
            optimizer.step(), optimizer.zero_grad()
            recorder.end_batch(loss)
    assert not postponing


def test_postponed_work_reads_no_tensor_of_the_next_step(tmp_path, postponing, monkeypatch):
    """Our stream does not wait for those."""
    model, laid_out, known_targets = GPT(layers=1), [], targets.known_targets
    monkeypatch.setattr(
        targets, "known_targets", lambda ids, *rest: (laid_out.append(ids), known_targets(ids, *rest))[1]
    )
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with watch(model, [PositionLoss(every_n_steps=5)], log_dir=tmp_path, probe=False):
        for batch in BATCHES[:12]:
            ids, labels = batch[:, :-1].clone(), batch[:, 1:].clone()
            nn.functional.cross_entropy(model(ids).mT, labels).backward(), optimizer.step(), optimizer.zero_grad()
    assert len(postponing) == 2
    assert [len(ids) for ids in laid_out] == [4, 5, 2]  # after the first step, which is laid out at once


def test_a_failed_device_does_not_hide_the_loops_own_error(tmp_path, postponing, monkeypatch):
    model = GPT(layers=1)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

    def train():
        with watch(model, log_dir=tmp_path, every_n_steps=5, probe=False):
            for batch in BATCHES[:5]:
                usual_loss(model, batch).backward(), optimizer.step(), optimizer.zero_grad()
            monkeypatch.setattr(torch.cpu.Stream, "wait_event", lambda *_: 1 / 0)
            raise IndexError

    with pytest.warns(HStatsWarning, match="The last records are lost"), pytest.raises(IndexError):
        train()
    assert read_run(tmp_path).end.error == "IndexError"
