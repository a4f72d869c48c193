"""Code that runs only in training mode is never run by an extra pass while training is still to come."""

import pytest
import torch
from torch import nn

from benchmarks.checks import parts
from benchmarks.checks.mistakes import seeing
from lightning_hstats import Checks, HStats, SetupError, read_run
from tests.support.checks import train_both
from tests.support.models import GPT, Lit, token_batches, usual_loss
from tests.support.runs import fit

pytestmark = pytest.mark.slow

BALANCE_LOSSES = []


def note_balance(loss):
    BALANCE_LOSSES.append(loss)


class Router(nn.Module):
    def forward(self, x):
        if self.training:
            note_balance(x.square().mean())
        return x


def with_router():
    def loss(model, batch):
        value = usual_loss(model, batch)
        assert len(BALANCE_LOSSES) == 1
        return value + BALANCE_LOSSES.pop()

    BALANCE_LOSSES.clear()
    model = GPT()
    model.blocks[1].norm_2 = nn.Sequential(model.blocks[1].norm_2, Router())
    return Lit(model, loss)


def with_noise_hook():
    model, generator = GPT(), torch.Generator().manual_seed(1)

    def noise(module, _args, output):
        return output + torch.randn(output.shape, generator=generator) if module.training else output

    model.embed.register_forward_hook(noise)
    return Lit(model)


@pytest.mark.parametrize("deep", [False, True])
@pytest.mark.parametrize("make", [with_router, with_noise_hook])
def test_state_that_only_training_mode_touches_is_left_alone(tmp_path, make, deep):
    train_both(tmp_path, make, token_batches(27), HStats(extra=[Checks(deep=deep)]))
    run = read_run(tmp_path)
    assert run.findings == []
    assert "future_leak" in run.checks.passed


@pytest.mark.parametrize("deep", [False, True])
def test_extra_passes_run_in_training_mode_only_if_deep_and_after_the_last_step(tmp_path, deep):
    module, steps = Lit(), []

    def note(block, _args):
        if block.training and not torch.is_grad_enabled():
            steps.append(module.global_step)

    module.model.blocks[0].register_forward_pre_hook(note)
    callback = HStats(extra=[Checks(deep=deep)])
    fit(tmp_path, module, token_batches(14), callback, max_epochs=2, enable_checkpointing=True)
    assert steps == ([28] * 4 if deep else [])


@pytest.mark.parametrize("host", [parts.loop, parts.lightning])
@pytest.mark.parametrize("deep", [False, True])
def test_a_leak_in_training_mode_alone_needs_deep(tmp_path, host, deep):
    model = seeing(1, lambda block, visible: None if block.training else visible)
    host(tmp_path, model, parts.text(4), deep=deep)
    found = [(each.check, each.layer, each.step) for each in read_run(tmp_path).findings]
    assert found == ([("future_leak", 1, 3)] if deep else [])


@pytest.mark.parametrize("deep", [False, True])
@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_repeated_pass_has_a_cache_only_if_training_had_one(tmp_path, checkpointing, adapted, deep):
    model = parts.hugging_face(use_cache=True)
    if checkpointing:
        model.gradient_checkpointing_enable()
    parts.loop(
        tmp_path, parts.with_lora(model) if adapted else model, list(map(parts.packed, parts.text(2))), deep=deep
    )
    run = read_run(tmp_path)
    assert [each.check for each in run.findings] == ([] if checkpointing else ["document_leak"])
    assert ("document_leak" in run.checks.passed) == checkpointing


def test_deep_must_be_a_flag():
    with pytest.raises(SetupError, match="`deep` must be True or False"):
        Checks(deep="yes")
