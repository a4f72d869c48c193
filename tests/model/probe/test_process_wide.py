"""Extra passes leave the process's generators, flags and hooks to the rest of the program."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from random import random as imported_random

import numpy as np
import pytest
import torch
from numpy.random import rand as imported_rand
from torch import nn

from lightning_hstats import HStats, Recorder, read_run
from tests.support.checks import train_both
from tests.support.models import GPT, WORDS, Lit, token_batches, usual_loss
from tests.support.runs import fit, monitors, scalars

pytestmark = pytest.mark.slow

BATCHES = token_batches(3)
WAIT = 60  # seconds, after which a thread is taken to hang


def seeded_draw():
    torch.manual_seed(5)
    return float(torch.rand(()))


def forked_draw():
    with torch.random.fork_rng():
        return seeded_draw()


DRAWS = {
    "python": lambda: random.gauss(0, 1),
    "python, imported": lambda: imported_random(),
    "numpy": lambda: np.random.normal(),
    "numpy, imported": lambda: imported_rand(),
    "torch": lambda: float(torch.rand(())),
    "torch, in place": lambda: float(torch.empty(()).normal_()),
}
MODEL_DRAWS = DRAWS | {"torch, seeded": seeded_draw, "torch, forked": forked_draw}


def seed_all():
    random.seed(3), np.random.seed(3), torch.manual_seed(3)


def in_extra_passes(model, work):
    model.blocks[1].register_forward_pre_hook(lambda block, _: None if block.training else (work(), None)[1])
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", DRAWS)
def test_a_thread_that_draws_during_a_pass_gets_the_numbers_that_it_would_have(tmp_path, name, dtype):
    drawn = []
    with ThreadPoolExecutor(1) as other:
        model = in_extra_passes(GPT().to(dtype), lambda: drawn.append(other.submit(DRAWS[name]).result(WAIT)))
        seed_all()
        loop(tmp_path, model)
    seed_all()
    assert len(drawn) > 5
    assert drawn == [DRAWS[name]() for _ in drawn]


@pytest.mark.parametrize("name", MODEL_DRAWS)
def test_a_model_that_draws_in_eval_mode_trains_as_without_us_and_has_no_false_step_jump(tmp_path, name):
    def make():
        model = GPT(dropout=0.1)
        model.blocks[1].register_forward_hook(lambda m, _, x: x if m.training else x * (2 + MODEL_DRAWS[name]()))
        return Lit(model, lr=0)

    train_both(tmp_path, make, BATCHES)
    assert set(scalars(tmp_path)["hstats_jump/step/max"].values()) == {0}


def test_a_global_generator_that_the_model_holds_is_put_back(tmp_path):
    def make():
        model = GPT()
        model.draws = [random.random, np.random.rand]
        return Lit(in_extra_passes(model, lambda: [draw() for draw in model.draws]))

    train_both(tmp_path, make, BATCHES)
    assert read_run(tmp_path).jsd


def loop(folder, model, batches=BATCHES, during=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with Recorder(model, log_dir=folder, every_n_steps=1) as recorder:
        for batch in batches:
            recorder.start_batch(batch)
            loss = usual_loss(model, batch)
            during()
            loss.backward()
            recorder.before_update(optimizer)
            optimizer.step()
            optimizer.zero_grad()
            recorder.end_batch(loss)


def flags():
    return torch.backends.mha.get_fastpath_enabled(), torch.get_float32_matmul_precision(), torch.autograd.backward


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, WORDS)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True) for _ in range(2))

    def forward(self, ids):
        x, mask = self.embed(ids), nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


def test_the_attention_fast_path_stays_on_for_other_threads(tmp_path):
    seen = []
    loop(tmp_path, in_extra_passes(Encoder(), lambda: seen.append(torch.backends.mha.get_fastpath_enabled())))
    assert set(seen) == {True}
    assert len(scalars(tmp_path)["hstats_attention/max_logit"]) == 3


def test_two_recorders_whose_passes_overlap_leave_all_as_it_was(tmp_path):
    meeting = threading.Barrier(2, timeout=WAIT)

    def meet():
        meeting.wait()
        torch.rand(()), random.random()

    models = [in_extra_passes(GPT(), meet) for _ in range(2)]
    torch.set_float32_matmul_precision("medium")
    try:
        before, states = (flags(), random.random, torch.manual_seed), (torch.get_rng_state(), random.getstate())
        with ThreadPoolExecutor(2) as pool:
            for run in [pool.submit(loop, tmp_path / str(i), m, during=meeting.wait) for i, m in enumerate(models)]:
                run.result()
        assert (flags(), random.random, torch.manual_seed) == before
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    assert [len(read_run(tmp_path / name).losses) for name in "01"] == [3, 3]


def test_a_backward_function_that_was_taken_in_a_batch_works_later_and_in_other_threads(tmp_path):
    taken, weight = [], torch.ones((), requires_grad=True)

    def take():
        taken.append(torch.autograd.backward)
        with ThreadPoolExecutor(1) as other:
            other.submit(lambda: (2 * weight).backward()).result()

    loop(tmp_path, GPT(), during=take)
    taken[0](3 * weight)
    assert weight.grad == 3 * 2 + 3


@pytest.mark.parametrize("change", ["restored", "wrapped"])
def test_backward_is_heard_again_after_someone_else_has_changed_it(tmp_path, monkeypatch, change):
    original, wrapped = torch.autograd.backward, []
    monkeypatch.setattr(torch.autograd, "backward", original)

    def meddle():
        ours = torch.autograd.backward
        wrapped.append(ours is not original)
        if len(wrapped) == 1:
            torch.autograd.backward = original if change == "restored" else lambda *a, **k: ours(*a, **k)

    loop(tmp_path, GPT(), during=meddle)
    assert wrapped == [True] * 3
    assert (torch.autograd.backward is original) == (change == "restored")


@pytest.mark.parametrize("always_call", [True, False])
@pytest.mark.parametrize("where", ["head", ""])
def test_a_context_that_hooks_open_and_close_is_closed_after_a_pass(tmp_path, where, always_call):
    module, depth = Lit(), []
    hooked = module.model.get_submodule(where)
    hooked.register_forward_pre_hook(lambda *_: depth.append(1))
    hooked.register_forward_hook(lambda *_: (depth.pop(), None)[1], always_call=always_call)
    fit(tmp_path, module, BATCHES, HStats(monitors(1)))
    assert depth == []
    assert len(read_run(tmp_path).jsd) == 3


def test_trls_activation_offloading_is_off_after_a_run(tmp_path, monkeypatch):
    from trl.models.activation_offloading import get_act_offloading_ctx_manager

    module = Lit()
    with monkeypatch.context() as patch:  # TRL asks for an accelerator
        patch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cpu"))
        get_act_offloading_ctx_manager(module.model, use_pin_memory=False, use_streams=False)
    fit(tmp_path, module, BATCHES, HStats(monitors(1)))
    assert torch.ones(1, requires_grad=True).exp().grad_fn._raw_saved_result.unpack_hook is None


def test_a_model_that_turns_the_end_of_a_pass_into_its_own_error_is_still_probed(tmp_path):
    class Wrapping(GPT):
        def forward(self, ids):
            try:
                return super().forward(ids)
            except Exception as error:
                raise RuntimeError("the forward pass failed") from error

    train_both(tmp_path, lambda: Lit(Wrapping()), BATCHES)
    assert len(read_run(tmp_path).jsd) == 3
