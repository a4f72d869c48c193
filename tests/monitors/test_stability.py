"""`Stability` against references that are computed without it."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from scipy.stats import entropy
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from lightning_hstats import HStats, SpikeAlerts, Stability, read_run
from tests.support import sharding
from tests.support.families import dict_batches, family
from tests.support.models import GPT, Lit, token_batches
from tests.support.runs import assert_same_scalars, assert_same_weights, fit, scalars, weights

LOGIT, ENTROPY, LOAD = "hstats_attention/max_logit", "hstats_attention/min_entropy", "hstats_router/max_load"


def signal(directory, name):
    return np.concatenate([(each.per_layer | each.per_step)[name] for each in read_run(directory).signals])


def gpt_logits(model, ids):
    """`[blocks, batch, heads, time, time]` in float64."""
    found = []
    hooks = [block.qkv.register_forward_hook(lambda _m, _a, output: found.append(output)) for block in model.blocks]
    model(ids), [hook.remove() for hook in hooks]
    q, k, _ = torch.stack(found).detach().double().unflatten(-1, (-1, 3, 8)).unbind(-2)
    logits = torch.einsum("lbqhd,lbkhd->lbhqk", q, k) / math.sqrt(8)
    return logits.masked_fill(torch.ones_like(logits, dtype=bool).triu(1), -math.inf)


@pytest.mark.parametrize("chunk", [2**22, 100])
def test_attention_follows_its_definition_on_the_logging_steps_and_the_last(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr("lightning_hstats.functional.attention._CHUNK", chunk)
    module, batches = Lit(lr=0.1), token_batches(5)
    fit(tmp_path, module, batches, HStats([Stability(every_n_steps=2)]))
    logits, logged = gpt_logits(module.model, batches[0][:, :-1]), scalars(tmp_path)
    assert list(logged[LOGIT]) == [1, 3, 4]
    assert logged[LOGIT][4] == pytest.approx(logits.max().item(), rel=1e-5)
    assert logged[ENTROPY][4] == pytest.approx(entropy(logits.softmax(-1), axis=-1).mean((1, 3)).min(), rel=1e-5)
    assert np.isfinite(signal(tmp_path, "max_logit")).all(1).tolist() == [True, True, False, True, False]
    assert LOAD not in logged


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_sdpa_and_eager_attention_give_the_models_own_entropy_without_the_padding(tmp_path, name, side):
    (batch,) = dict_batches(1)
    batch["attention_mask"] = (torch.arange(13) < torch.tensor([[13], [9], [6], [13]])).long()
    batch["attention_mask"] = batch["attention_mask"].flip(1) if side == "left" else batch["attention_mask"]
    settings, tops = {"num_key_value_heads": 1} if name == "llama" else {}, []
    eager = family(name, attn_implementation="eager", **settings).eval()
    shares = torch.stack(eager(**batch, output_attentions=True).attentions).detach().transpose(2, 3)
    expected = entropy(shares[:, batch["attention_mask"].bool()], axis=-1).mean(1).min(1)
    for kind in ("eager", "sdpa")[: 1 + (name != "bloom")]:
        model = family(name, attn_implementation=kind, **settings)
        fit(tmp_path / kind, Lit(model, lr=0), [batch], HStats([Stability(every_n_steps=1)]))
        np.testing.assert_allclose(signal(tmp_path / kind, "min_entropy")[0], expected, rtol=1e-4)
        tops.append(signal(tmp_path / kind, "max_logit")[0])
    np.testing.assert_allclose(tops[0], tops[-1], rtol=1e-4, equal_nan=False)


@pytest.mark.skipif(not hasattr(torch.overrides, "redispatch_function"), reason="this torch hides the inner calls")
def test_torchs_own_attention_layers_are_seen(tmp_path):
    model = GPT()
    model.blocks = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True) for _ in range(2))
    (batch,) = token_batches(1)
    states = model.embed(batch[:, :-1]) + model.places.weight[:12]
    shares = model.blocks[0].self_attn(states, states, states, average_attn_weights=False)[1].detach()
    fit(tmp_path, Lit(model, lr=0), [batch], HStats([Stability()]))
    assert signal(tmp_path, "min_entropy")[0, 0] == pytest.approx(entropy(shares, axis=-1).mean((0, 2)).min(), rel=1e-4)


def test_attention_that_cannot_be_seen_is_said_and_not_logged(tmp_path, caplog):
    fit(tmp_path, Lit(family("mamba")), dict_batches(2), HStats([Stability(every_n_steps=1)]))
    assert caplog.text.count("no attention logits are logged") == 1
    assert {tag for tag in scalars(tmp_path) if "cost" not in tag} == {
        "hstats_update/max_ratio",
        "hstats_gradient/norm",
    }


def test_without_a_probe_the_rest_is_logged_in_silence(tmp_path, caplog):
    fit(tmp_path, Lit(), token_batches(2), HStats([Stability()], probe=False))
    assert {tag for tag in scalars(tmp_path) if "cost" not in tag} == {
        "hstats_update/max_ratio",
        "hstats_gradient/norm",
    }
    assert "attention" not in caplog.text.replace("attention mask", "")


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_the_load_of_experts_is_that_of_the_models_own_router(tmp_path, name):
    model, (batch,) = family(name), dict_batches(1)
    scores = model(**batch, output_router_logits=True).router_logits
    loads = torch.stack([each.topk(2).indices.flatten().bincount(minlength=4) for each in scores]).double()
    fit(tmp_path, Lit(model, lr=0), [batch], HStats([Stability()]))
    np.testing.assert_allclose(signal(tmp_path, "max_load")[0], loads.amax(1) / loads.mean(1), rtol=1e-6)
    assert scalars(tmp_path)[LOAD][0] == pytest.approx(signal(tmp_path, "max_load").max())


def flat(module, of=lambda parameter: parameter):
    return torch.cat([of(parameter).detach().double().flatten() for parameter in module.parameters()])


class Rebinding(torch.optim.SGD):
    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - 0.01 * parameter.grad.sign()


@pytest.mark.slow
@pytest.mark.parametrize(("width", "tolerance"), [(8, 1e-4), (128, 0.05)], ids=["whole", "sampled"])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, Rebinding])
def test_updates_weights_and_gradients_follow_their_definitions(tmp_path, width, tolerance, optimizer):
    module, before, gradients = Lit(GPT(width=width), optimizer=optimizer), [], []

    def note(*_):
        before.append(copy.deepcopy(module.model.blocks))
        parts = (*module.model.blocks, module.model.embed, module.model.head, module.model)
        gradients.append([flat(part, lambda p: p.grad).norm().item() for part in parts])

    callbacks = HStats([Stability(every_n_steps=5)]), LambdaCallback(on_before_optimizer_step=note)
    fit(tmp_path, module, token_batches(5), *callbacks, gradient_clip_val=0.1)
    stages = [[flat(block) for block in blocks] for blocks in (*before, module.model.blocks)]
    ratios = [[float((b - a).norm() / a.norm()) for a, b in zip(*stages[i : i + 2], strict=True)] for i in range(5)]
    np.testing.assert_allclose(signal(tmp_path, "update_ratio"), ratios, rtol=tolerance)
    np.testing.assert_allclose(signal(tmp_path, "weight_norm")[4], [block.norm() for block in stages[-1]], rtol=1e-5)
    found = [signal(tmp_path, f"{part}_grad_norm") for part in ("block", "embedding", "head")]
    np.testing.assert_allclose(np.column_stack(found), np.array(gradients)[:, :-1], rtol=1e-4)
    assert scalars(tmp_path)["hstats_gradient/norm"] == {4: pytest.approx(gradients[-1][-1], rel=1e-4)}
    assert scalars(tmp_path)["hstats_update/max_ratio"] == {4: pytest.approx(max(ratios[-1]), rel=tolerance)}


def test_training_is_as_without_it_and_frozen_blocks_have_no_ratio(tmp_path):
    modules = [Lit(GPT(dropout=0.1)) for _ in range(2)]
    for module, callbacks in zip(modules, ([], [HStats([Stability(every_n_steps=2)])]), strict=True):
        module.model.blocks[0].requires_grad_(False)
        torch.manual_seed(0)
        fit(tmp_path, module, token_batches(6), *callbacks)
    assert_same_weights(*map(weights, modules))
    assert np.isnan(signal(tmp_path, "update_ratio")).all(0).tolist() == [True, False, False]


BATCHES = token_batches(20)


@pytest.mark.parametrize("is_trained", [False, True])
def test_weight_norms_follow_a_parameter_that_is_pruned_in_place(tmp_path, is_trained):
    module = Lit(lr=0)
    block = module.model.blocks[1]
    block.spare = nn.Parameter(torch.full((300,), 5.0), requires_grad=is_trained)

    def prune(trainer, *_):
        block.spare.data = block.spare.data[: 300 if trainer.global_step < 7 else 10]

    fit(
        tmp_path,
        module,
        token_batches(10),
        HStats([Stability(), SpikeAlerts()]),
        LambdaCallback(on_train_batch_start=prune),
    )
    assert signal(tmp_path, "weight_norm")[9, 1] == pytest.approx(float(flat(block).norm()), rel=1e-5)


def test_memory_that_a_frozen_parameter_gives_up_is_freed_at_once(tmp_path):
    module, freed = Lit(), []
    weight = module.model.blocks[0].up.weight.requires_grad_(False)

    def move(*_):
        old = StorageWeakRef(weight.untyped_storage())
        weight.data = weight.data.clone()
        freed.append(old.expired())

    fit(tmp_path, module, token_batches(7), HStats(), LambdaCallback(on_train_batch_start=move))
    assert freed == [True] * 7


def _train(directory, layout):
    module = sharding.Sharded(layout, GPT(width=48 if sharding.LAYOUTS[layout][1] == 1 else 64))
    callback = HStats([Stability(every_n_steps=5), SpikeAlerts()], probe=BATCHES[0])
    fit(directory, module, sharding.share(layout, BATCHES, dist.get_rank()), callback, **sharding.options(layout))


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "tensor", pytest.param("fsdp2 and tensor", marks=pytest.mark.slow)])
def test_ranks_give_the_values_of_one_process(tmp_path, on_ranks, layout):
    size, alike = sharding.LAYOUTS[layout]
    on_ranks(_train, tmp_path / "ranks", layout, size=size)
    callback = HStats([Stability(every_n_steps=5), SpikeAlerts()], probe=BATCHES[0])
    fit(
        tmp_path / "one",
        Lit(GPT(width=48 if alike == 1 else 64)),
        BATCHES,
        callback,
        accumulate_grad_batches=size // alike,
    )
    assert_same_scalars(tmp_path / "ranks", tmp_path / "one", rtol=1e-3)
    for name in (each.name for each in Stability.signals):
        np.testing.assert_allclose(signal(tmp_path / "ranks", name), signal(tmp_path / "one", name), 1e-3, err_msg=name)
