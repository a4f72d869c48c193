"""Layers that get their weights late, and updates that come early or not at all."""

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn

from lightning_hstats import HStats, HStatsWarning, Recorder, Rewind, read_run
from tests.huggingface.support import assert_sound
from tests.support.models import GPT, WORDS, Lit, token_batches, usual_loss
from tests.support.runs import assert_same_scalars, fit

BATCHES = token_batches(5)  # the weights' norms are taken on the fifth step


def lazy(place):
    model = GPT()
    if place == "blocks":
        for block in model.blocks:
            block.up = nn.LazyLinear(32)
    elif place == "head":
        model.head = nn.LazyLinear(WORDS)
    else:
        model.blocks[1].spare = nn.LazyLinear(3)
    return model


def loop(directory, model, update, scaler=None, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with Recorder(model, log_dir=directory, every_n_steps=1, **options) as recorder:
        for batch in BATCHES:
            recorder.start_batch(batch)
            loss = usual_loss(model, batch)
            (scaler.scale(loss) if scaler else loss).backward()
            recorder.before_update(optimizer, scaler)
            update(optimizer)
            optimizer.zero_grad()
            recorder.end_batch(loss)
    return read_run(directory)


def check_all_is_logged(run):
    assert [record.step for record in run.jumps if "step" in record.distance] == [0, 1, 2, 3, 4]
    assert len(run.losses) == len(run.jsd) == len(run.scalars["hstats_update/max_ratio"][0]) == 5


@pytest.mark.slow
@pytest.mark.parametrize("place", ["blocks", "head", "never called"])
def test_lazy_layers_under_lightning(tmp_path, place):
    losses = []
    for callbacks in ([], [HStats(every_n_steps=1, recovery=Rewind(every_n_steps=1))]):
        torch.manual_seed(0)
        fit(tmp_path, module := Lit(lazy(place)), BATCHES, *callbacks)
        losses.append(module.losses)
    assert losses[0] == losses[1]
    check_all_is_logged(assert_sound(tmp_path))


def test_lazy_layers_in_a_loop_are_rewound(tmp_path):
    model, steps = lazy("blocks"), iter(range(5))

    def update(optimizer):
        optimizer.step()
        if next(steps) == 1:
            model.blocks[0].up.weight.data.fill_(torch.nan)

    assert loop(tmp_path, model, update, recovery=Rewind(every_n_steps=1)).recovery_events
    assert model.blocks[0].up.weight.isfinite().all()


def test_updates_inside_backward_are_measured_from_the_second_on(tmp_path):
    def step_at_once(parameter):
        parameter.data.add_(parameter.grad, alpha=-0.01)
        parameter.grad = None

    model = GPT()
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step_at_once)
    with pytest.warns(HStatsWarning, match="found no gradients"):
        early = loop(tmp_path / "early", model, torch.optim.SGD.step)
    usual = loop(tmp_path / "usual", GPT(), torch.optim.SGD.step)
    for tag in ("hstats_jump/step/mean", "hstats_update/max_ratio"):
        assert early.scalars[tag][0].tolist() == [1, 2, 3, 4]
        np.testing.assert_allclose(early.scalars[tag][1], usual.scalars[tag][1][1:], rtol=1e-4)
    assert not early.findings


def test_an_update_that_the_loss_scaler_skips_is_no_jump_of_zero(tmp_path):
    scaler, model, steps = torch.amp.GradScaler("cpu"), GPT(), iter(range(5))
    model.head.weight.register_hook(lambda grad: grad * torch.inf if next(steps) == 2 else grad)
    run = loop(tmp_path, model, lambda optimizer: (scaler.step(optimizer), scaler.update()), scaler)
    for tag in ("hstats_jump/step/mean", "hstats_update/max_ratio"):
        assert run.scalars[tag][0].tolist() == [0, 1, 3, 4]


class EverySecond:
    """A wrapper that accumulates, and does not say so."""

    def __init__(self, optimizer):
        self.optimizer, self.param_groups, self.state, self.calls = optimizer, optimizer.param_groups, {}, 0

    def step(self):
        self.calls += 1
        if self.calls % 2 == 0:
            self.optimizer.step()

    def zero_grad(self):
        if self.calls % 2 == 0:
            self.optimizer.zero_grad()


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["accelerate", "unknown"])
def test_updates_that_a_wrapper_skips_are_no_steps(tmp_path, wrapper):
    from accelerate import Accelerator

    batches, model = token_batches(12), GPT()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    optimizer = accelerator.prepare(optimizer) if wrapper == "accelerate" else EverySecond(optimizer)
    with Recorder(model, log_dir=tmp_path / "loop", every_n_steps=1) as recorder:
        for batch in batches:
            with accelerator.accumulate(model):
                recorder.start_batch(batch)
                accelerator.backward(loss := usual_loss(model, batch))
                recorder.before_update(optimizer)
                optimizer.step()
                optimizer.zero_grad()
                recorder.end_batch(loss)
    fit(tmp_path / "trainer", Lit(), batches, HStats(every_n_steps=1), accumulate_grad_batches=2)
    run = read_run(tmp_path / "loop")
    assert (recorder.step, run.findings, "gradients_not_cleared" in run.checks.passed) == (6, [], True)
    assert_same_scalars(tmp_path / "loop", tmp_path / "trainer")


def test_the_scaler_inside_fabrics_wrapper_is_found(tmp_path):
    precision = L.fabric.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    fabric, model, steps = L.Fabric(accelerator="cpu", plugins=precision), GPT(), iter(range(5))
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), 0.01))
    model.head.weight.register_hook(lambda grad: grad * torch.inf if next(steps) == 2 else grad)
    with Recorder(model, log_dir=tmp_path, every_n_steps=1) as recorder:
        for batch in BATCHES:
            recorder.start_batch(batch)
            fabric.backward(loss := usual_loss(model, batch))
            recorder.before_update(optimizer)
            optimizer.step()
            optimizer.zero_grad()
            recorder.end_batch(loss)
    run = read_run(tmp_path)
    assert (run.scalars["hstats_jump/step/mean"][0].tolist(), run.alerts) == ([0, 1, 3, 4], [])
    usual_loss(fresh := GPT(), BATCHES[0]).backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in fresh.parameters()])
    assert run.signals[0].per_step["grad_norm"][0] == pytest.approx(float(norm), rel=1e-4)
