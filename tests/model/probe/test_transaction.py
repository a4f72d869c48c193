"""Extra passes leave no trace on a model, whatever state it keeps."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_hstats import DecodingTrace, HStats, HStatsWarning, JumpNorms, Trajectories, read_run
from tests.model.discovery.test_models import Fused
from tests.support import reference, sharding
from tests.support.checks import train_both
from tests.support.families import dict_batches
from tests.support.models import GPT, WORDS, Lit, token_batches
from tests.support.runs import assert_same_weights, fit, monitors, scalars, weights
from tests.support.stateful import KINDS, Stateful, stateful_gpt

BATCHES = token_batches(4)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def assert_probed(directory, steps=4):
    run = read_run(directory)
    assert [record.step for record in run.jsd] == list(range(steps))
    assert all("step" in record.distance for record in run.jumps[1:])


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_state_is_put_back(tmp_path, name):
    train_both(tmp_path, lambda: Lit(stateful_gpt([name])), BATCHES)
    assert_probed(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_models_with_random_kinds_of_state_train_as_without_the_callback(tmp_path, seed):
    chance = random.Random(seed)
    names = chance.sample(sorted(KINDS), 5)
    options = {"accumulate_grad_batches": chance.choice([1, 2]), "val": BATCHES[:1], "num_sanity_val_steps": seed % 2}
    listed = [*monitors(1), Trajectories(every_n_steps=1)]
    if "memory" not in names:
        listed.append(DecodingTrace(prompts=[[1, 2]], mask_id=0, length=2, every_n_steps=1))
    train_both(tmp_path, lambda: Lit(stateful_gpt(names)), BATCHES, HStats(listed), **options)
    assert_probed(tmp_path, 4 // options["accumulate_grad_batches"])


def test_a_router_counts_the_training_tokens_alone(tmp_path):
    module = train_both(tmp_path, lambda: Lit(stateful_gpt(["router_counts"])), BATCHES)
    assert module.model.blocks[0].norm_2[1].load.sum() == 4 * 48


def test_carried_state_is_no_part_of_a_step_jump(tmp_path):
    fit(tmp_path, Lit(stateful_gpt(["memory"]), lr=0), BATCHES, HStats([JumpNorms(every_n_steps=2)]))
    assert scalars(tmp_path)["hstats_jump/step/max"] == {1: 0, 3: 0}


def rwkv():
    from transformers import RwkvConfig, RwkvForCausalLM

    torch.manual_seed(0)
    return RwkvForCausalLM(RwkvConfig(vocab_size=WORDS, hidden_size=16, num_hidden_layers=4, rescale_every=2))


@pytest.mark.slow
def test_rwkv_is_not_rescaled_in_a_checkpoint(tmp_path):
    def saver():
        return [ModelCheckpoint(filename="end", every_n_train_steps=2)]

    train_both(tmp_path / "run", lambda: Lit(rwkv()), dict_batches(2), others=saver, enable_checkpointing=True)
    bare, watched = (torch.load(next((tmp_path / name).rglob("end.ckpt"))) for name in ("run-bare", "run"))
    torch.testing.assert_close(watched["state_dict"], bare["state_dict"], rtol=0, atol=0)
    assert_probed(tmp_path / "run", 2)


def test_the_head_of_a_fused_loss_is_put_back_before_backward(tmp_path):
    def make():
        model = Fused()
        model.head.register_forward_pre_hook(lambda head, _: (head.weight.mul_(2).div_(2), None)[1])
        model.norm = nn.Sequential(model.norm)
        model.head.calls = 0
        model.head.register_forward_hook(lambda head, *_: setattr(head, "calls", head.calls + 1))
        return Lit(model, lambda model, batch: model(batch[:, :-1], labels=batch[:, 1:]))

    module = train_both(tmp_path, make, BATCHES)
    assert module.model.head.calls == 0
    assert read_run(tmp_path).losses[0].mean == pytest.approx(float(module.losses[0]), rel=1e-5)


def test_state_is_put_back_after_an_exception(tmp_path):
    def make():
        module = Lit(stateful_gpt(["counter", "weight_in_eval", "router_counts"]))
        module.model.norm.register_forward_hook(
            lambda norm, *_: None if norm.training or len(module.losses) < 3 else 1 / 0
        )
        return module

    with pytest.warns(HStatsWarning, match="probe pass failed with ZeroDivisionError"):
        train_both(tmp_path, make, BATCHES)


def _sharded(directory, layout):
    names, outcomes = ["router_counts", "counter", "generators", "helper_object"], []
    for place, callbacks in (("bare", []), ("run", [HStats(monitors(1))])):
        module = sharding.Sharded(layout, stateful_gpt(names))
        if layout == "fsdp2":  # as RWKV does, while the blocks are still sharded
            module.model.register_forward_pre_hook(_halve_in_eval)
        fit(directory / place, module, token_batches(8)[dist.get_rank() :: 2], *callbacks, **sharding.options(layout))
        outcomes.append([*weights(module), *module.buffers()])
    assert_same_weights(*outcomes)


def _halve_in_eval(model, _args):
    if not model.training:
        model.blocks[2].mix.weight.div_(2)


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "fsdp"])
def test_state_is_put_back_on_several_ranks(tmp_path, on_ranks, layout):
    on_ranks(_sharded, tmp_path, layout)
    assert_probed(tmp_path / "run")


def test_a_write_that_no_operator_shows_is_named_and_no_more_passes_run(tmp_path):
    passes = []

    def write_unseen(layer, _args):
        if not layer.training:
            passes.append(1)
            layer.weight.detach().numpy()[0] += 1

    def make():
        module = Lit()
        module.model.blocks[1].up.register_forward_pre_hook(write_unseen)
        return module

    with pytest.warns(HStatsWarning, match=r"changed `model\.blocks\.1\.up\.weight`.*snapshots are disabled") as warned:
        train_both(tmp_path, make, BATCHES)
    assert (len(passes), sum(each.category is HStatsWarning for each in warned)) == (1, 1)
    assert not read_run(tmp_path).jsd


def test_state_in_a_closure_is_noticed(tmp_path):
    module, calls = Lit(), []
    module.model.blocks[1].register_forward_hook(lambda _m, _a, output: (calls.append(1), output * len(calls))[1])
    with pytest.warns(HStatsWarning, match="a closure or a global"):
        fit(tmp_path, module, BATCHES, HStats(monitors(1)))
    assert len(calls) == 4 + 2


def test_a_forward_that_logs_adds_nothing_to_the_users_metrics(tmp_path):
    class Logging(Lit):
        def forward(self, ids):
            self.log("rows", float(len(ids)), on_step=False, on_epoch=True, reduce_fx="sum")
            return self.model(ids)

        def training_step(self, batch, batch_idx):
            return self.loss_fn(self, batch)

    train_both(tmp_path, Logging, BATCHES)
    assert scalars(tmp_path)["rows"] == {3: 16}


@pytest.mark.parametrize("listed", [None, monitors(1)], ids=["defaults", "listed"])
@pytest.mark.parametrize("fused", [False, True], ids=["logits", "fused loss"])
def test_without_a_probe_no_module_is_called_and_nothing_is_warned(tmp_path, listed, fused):
    module, modes = Lit(Fused(), lambda m, b: m(b[:, :-1], labels=b[:, 1:]), lr=0) if fused else Lit(lr=0), []
    for layer in module.model.modules():
        layer.register_forward_pre_hook(lambda layer, _: modes.append(layer.training and torch.is_grad_enabled()))
    fit(tmp_path, module, BATCHES[:1], HStats(listed, probe=False))
    run = read_run(tmp_path)
    assert all(modes)
    assert (len(run.jsd), len(run.losses), "step" in run.jumps[0].distance) == (0, 0 if fused else 1, False)
    np.testing.assert_allclose(
        run.jumps[0].norm.mean, reference.of_gpt(GPT(), BATCHES[:1]).values("norm").mean(1), 1e-5
    )


def test_the_kinds_really_change_a_model():
    """Or the tests above would show nothing."""
    for name in KINDS:
        plain, disturbed, x = Stateful(name), Stateful(name), torch.randn(2, 9, 16, generator=torch.Generator())
        with torch.no_grad():
            disturbed.eval()(5 * x[:, :3])
        output = disturbed.train()(x)
        assert not (torch.equal(output, plain(x)) and output.requires_grad), name


@pytest.mark.slow
def test_a_parametrized_module_is_freed_after_its_run(tmp_path):
    """Each has a class of its own, which refers to it."""

    def trained():
        model = GPT()
        nn.utils.parametrizations.weight_norm(model.blocks[0].up)
        fit(tmp_path, Lit(model), BATCHES, HStats())
        return weakref.ref(model.blocks[0].up)

    layer = trained()
    gc.collect()
    assert layer() is None


def test_a_tensor_behind_a_weak_proxy_is_put_back(tmp_path):
    module, calls = Lit(), torch.zeros(1)
    module.model.calls = weakref.proxy(calls)
    module.model.blocks[0].register_forward_hook(lambda *_: (module.model.calls.add_(1), None)[1])
    fit(tmp_path, module, BATCHES, HStats(monitors(1)))
    assert calls == len(BATCHES)
    assert_probed(tmp_path)
