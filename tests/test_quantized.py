"""bitsandbytes and torchao, on the CPU. The Makefile installs them in a folder of their own."""

import math
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from lightning_hstats import HStatsWarning, Recorder, Rewind, SpikeAlerts, Stability, read_run
from lightning_hstats.health.recovery.forms import plain_parts
from lightning_hstats.huggingface import HStatsCallback
from tests.health.recovery.support import told
from tests.support.families import family
from tests.support.models import GPT, Block, token_batches, usual_loss
from tests.support.ranks import RankPool
from tests.support.runs import assert_same_weights
from tests.test_huggingface import trainer

FOLDER = Path(sys.prefix) / "quantized"
BATCHES = token_batches(40, length=17, words=64)  # float8 needs multiples of 16

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not FOLDER.exists(), reason="`make test-slow` installs them")]


def _set_up():
    warnings.simplefilter("error", HStatsWarning)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)  # or bitsandbytes tries to download one
        import bitsandbytes  # noqa: F401
    torch.compiler.set_stance("force_eager")  # torchao's optimizers compile themselves


def _pool(size):
    pool = RankPool(size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(FOLDER)])
        pool.run(_set_up)
    yield pool.run
    pool.close()


@pytest.fixture(scope="module")
def alone():
    yield from _pool(1)


@pytest.fixture(scope="module")
def on_two():
    yield from _pool(2)


def train(model, optimizer, batches, recorder=None, *, fault_at=None, fault=None, after=lambda model: None):
    for step, batch in enumerate(batches):
        recorder and recorder.start_batch(batch)
        loss = usual_loss(model, batch) * (math.nan if step == fault_at else 1)
        loss.backward()
        recorder and recorder.before_update(optimizer)
        optimizer.step()
        optimizer.zero_grad()
        after(model)
        if step == fault_at and fault:
            fault(model, optimizer)
        recorder and recorder.end_batch(loss)


def bits(model, optimizer):
    state = [each for p in model.parameters() for _, each in sorted(optimizer.state.get(p, {}).items())]
    tensors = [each for each in (*model.parameters(), *state) if isinstance(each, torch.Tensor)]
    return [part.reshape(-1).view(torch.uint8) for tensor in tensors for part in plain_parts(tensor)]


def check_rewind(directory, make, *, back_to=10, fault=None, after=lambda model: None):
    """With the default monitors, a rewound run equals one without us that skipped those batches."""
    batches, at = BATCHES[dist.get_rank() :], 19 if back_to else 4
    ours, clean = make(), make()
    with Recorder(
        ours[0],
        every_n_steps=5,
        extra=[SpikeAlerts(every_n_steps=5)],
        log_dir=directory,
        recovery=Rewind(every_n_steps=10),
    ) as recorder:
        train(*ours, batches[: at + 4], recorder, fault_at=at, fault=fault, after=after)
    train(*clean, batches[:back_to] + batches[at + 1 : at + 4], after=after)
    assert (told(recorder.rewinds), recorder.should_stop) == ([(at + 1, back_to, 1)], False)
    assert_same_weights(bits(*ours), bits(*clean))
    assert all(each.isfinite().all() for p in ours[0].parameters() if p.requires_grad for each in plain_parts(p))


def adam(model):
    return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)


def gpt():
    return GPT(layers=2, width=64, words=64)


def block_norms(directory):
    """Of the latest step on which they were measured."""
    values = np.concatenate([each.per_layer["weight_norm"] for each in read_run(directory).signals])
    return values[~np.isnan(values).all(1)][-1]


def norm_of(parameters):
    return math.sqrt(sum(float(each.detach().double().square().sum()) for each in parameters))


# bitsandbytes.


def _qlora(directory, storage):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    # On some processors, bitsandbytes repacks its weights in eval mode, which needs multiples of 64.
    family(hidden_size=64, intermediate_size=128, head_dim=32).save_pretrained(directory / "base")
    options = {"load_in_8bit": True} if storage is None else {"load_in_4bit": True, "bnb_4bit_quant_storage": storage}
    config, outcomes = BitsAndBytesConfig(bnb_4bit_quant_type="nf4", **options), []
    for callbacks in ([], [HStatsCallback(every_n_steps=2, recovery=Rewind(every_n_steps=2))]):
        base = AutoModelForCausalLM.from_pretrained(directory / "base", quantization_config=config, device_map="cpu")
        torch.manual_seed(0)
        model = get_peft_model(base, LoraConfig(r=4, target_modules=["q_proj", "up_proj"]))
        trainer(directory / "run", *callbacks, model=model, optim="adamw_torch", max_steps=5).train()
        outcomes.append([part.view(torch.uint8) for p in model.parameters() for part in plain_parts(p)])
    assert_same_weights(*outcomes)
    return [norm_of(p for p in block.parameters() if type(p) is nn.Parameter) for block in base.model.layers]


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float16, torch.float32, torch.uint8, None], ids=str)
def test_qlora_is_healthy_and_its_weight_norms_leave_out_the_codes(tmp_path, alone, storage):
    (expected,) = alone(_qlora, tmp_path, storage)
    run = read_run(tmp_path / "run")
    assert (run.status, run.alerts, run.recovery_events, bool(run.jsd)) == ("finished", [], [], True)
    assert [finding.check for finding in run.findings] == ["frozen_random_weights"]  # as this base is
    np.testing.assert_allclose(block_norms(tmp_path / "run"), expected, rtol=1e-5)


def packed_gpt():
    """Its blocks are frozen and packed into its own type, as FSDP needs."""
    from bitsandbytes.nn import Linear4bit

    model = gpt()
    for block in model.blocks:
        for name in ("up", "down"):
            plain = getattr(block, name)
            packed = Linear4bit(plain.in_features, plain.out_features, quant_type="nf4", quant_storage=torch.float32)
            packed.load_state_dict(plain.state_dict())
            setattr(block, name, packed.to("cpu"))
    model.blocks.requires_grad_(False)
    assert not all(each.isfinite().all() for each in model.parameters())
    return model


def _sharded_codes(directory, layout):
    model = packed_gpt()
    expected = [norm_of(p for p in block.parameters() if type(p) is nn.Parameter) for block in model.blocks]
    if layout == "fsdp2":
        for unit in (*model.blocks, model):
            fully_shard(unit)
    else:
        options = {"auto_wrap_policy": ModuleWrapPolicy([Block]), "use_orig_params": layout == "original parameters"}
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)
    with Recorder(model, [Stability(), SpikeAlerts()], log_dir=directory, probe=False) as recorder:
        train(*adam(model), BATCHES[:5], recorder)
    return expected


@pytest.mark.parametrize("layout", ["fsdp2", "original parameters", "flat parameters"])
def test_codes_are_left_out_when_sharding_has_made_plain_parameters_of_them(tmp_path, on_two, layout):
    expected, _ = on_two(_sharded_codes, tmp_path, layout)
    run = read_run(tmp_path)
    assert (run.status, run.alerts) == ("finished", [])
    if layout == "flat parameters":  # which join the codes with a block's other weights
        assert np.isnan(run.signals[0].per_layer.get("weight_norm", np.nan)).all()
    else:
        np.testing.assert_allclose(block_norms(tmp_path), expected, rtol=1e-5)


# Recovery.


def _packed():
    return adam(packed_gpt())


def _int8_weights():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = gpt()
    quantize_(model.blocks[0].requires_grad_(False), Int8WeightOnlyConfig())
    return adam(model)


def _int8_training():
    from torchao.optim import _AdamW
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    torch.manual_seed(0)
    quantize_((model := gpt()).blocks, int8_weight_only_quantized_training())
    return model, _AdamW(model.parameters(), lr=1e-3)


def _low_bit_optimizer(module, name):
    optimizer = getattr(__import__(module, fromlist=[name]), name)
    return (model := gpt()), optimizer(model.parameters(), lr=1e-3)


def _clear_state(model, optimizer):
    optimizer.state.clear()


def _same_rounding(model):
    torch.manual_seed(0)


RUNS = {
    "4-bit weights": _packed,
    "int8 weights": _int8_weights,
    "int8 training": _int8_training,
    "bitsandbytes' 8-bit Adam": partial(_low_bit_optimizer, "bitsandbytes.optim", "AdamW8bit"),
    "torchao's 8-bit Adam": partial(_low_bit_optimizer, "torchao.optim", "AdamW8bit"),
    "torchao's 4-bit Adam": partial(_low_bit_optimizer, "torchao.optim", "AdamW4bit"),
}


def _seeded_rewind(directory, run, fault):
    def make():
        made = RUNS[run]()
        made[1].register_step_pre_hook(lambda *_: _same_rounding(None))  # int8 training rounds at random
        return made

    check_rewind(directory, make, fault=fault)


@pytest.mark.parametrize("fault", [None, _clear_state])
@pytest.mark.parametrize("run", RUNS)
def test_quantized_weights_and_optimizer_state_go_back(tmp_path, alone, run, fault):
    alone(_seeded_rewind, tmp_path, run, fault)
    run = read_run(tmp_path)
    assert ([alert.step for alert in run.alerts], run.findings) == ([19], [])


def float8():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model = gpt()
    convert_to_float8_training(
        model.blocks, config=Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
    )
    for unit in (*model.blocks, model):
        fully_shard(unit)
    return adam(model)


def _float8_rewind(directory, back_to, overflows):
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp as precompute

    def overflow(model, optimizer):
        """A scale of zero is one that the tensor no longer lists."""
        for parameter in model.parameters():
            plain_parts(parameter)[0].fill_(math.inf)
        precompute(model)

    check_rewind(directory, float8, back_to=back_to, after=precompute, fault=overflow if overflows else None)


@pytest.mark.parametrize("overflows", [False, True])
@pytest.mark.parametrize("back_to", [0, 10])
def test_float8_weights_go_back_with_or_without_their_scale(tmp_path, on_two, back_to, overflows):
    on_two(_float8_rewind, tmp_path, back_to, overflows)


def _float8_norms(directory):
    model, optimizer = float8()
    with Recorder(model, [Stability(), SpikeAlerts()], log_dir=directory) as recorder:
        train(model, optimizer, BATCHES[:5], recorder)
    return [sum(float(plain_parts(p)[0].square().sum()) for p in block.parameters()) for block in model.blocks]


def test_float8_weights_count_in_the_weight_norms(tmp_path, on_two):
    squares = np.sum(on_two(_float8_norms, tmp_path), 0)
    np.testing.assert_allclose(block_norms(tmp_path), np.sqrt(squares), rtol=1e-5)


def _float8_findings(directory, rows, leaks):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    from benchmarks.checks import mistakes, parts

    model = mistakes.seeing(1, mistakes.everything) if leaks else parts.GPT()
    convert_to_float8_training(model.blocks, config=Float8LinearConfig(emulate=True))
    parts.loop(directory, model, parts.text(2, rows=rows, length=33), deep=True)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("leaks", [False, True])
def test_one_scale_for_a_float8_tensor_is_no_leak_and_hides_none(tmp_path, alone, rows, leaks):
    alone(_float8_findings, tmp_path, rows, leaks)
    run = read_run(tmp_path)
    assert [(each.check, each.severity, each.layer) for each in run.findings] == [("future_leak", "error", 1)] * leaks
    assert ("future_leak" in run.checks.passed) != leaks
