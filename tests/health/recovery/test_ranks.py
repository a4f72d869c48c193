"""Recovery on several ranks."""

import re
from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.optim import ZeroRedundancyOptimizer

from lightning_hstats import SetupError, read_run
from lightning_hstats.health.recovery import host_memory
from tests.health.recovery.support import BATCHES, Plant, adam, check_rewind, recovering, told
from tests.health.recovery.test_trainer import AtEnd, WithBuffers, snapshot_bytes
from tests.support import sharding
from tests.support.models import usual_loss
from tests.support.runs import assert_same_weights, fit, weights

pytestmark = pytest.mark.slow

WHOLE = sum(3 * weight.nbytes for weight in adam().parameters())


def make(layout, **options):
    return sharding.Sharded(layout, **{"lr": 1e-3, "optimizer": torch.optim.AdamW} | options)


def own_batches(layout):
    return sharding.share(layout, BATCHES, dist.get_rank())[:36]


def _rewinding(directory, layout, **options):
    meter, settings = AtEnd(snapshot_bytes), lambda: sharding.options(layout) | {"val": BATCHES[:1]}
    check_rewind(directory, partial(make, layout, **options), own_batches(layout), options=settings, rank=1)
    fit(directory / "memory", make(layout, **options), BATCHES[:9], meter, recovering(2), **sharding.options(layout))
    return meter.value / (3 + 1 / 3)  # the first snapshot holds no moments


@pytest.mark.parametrize(
    "layout",
    [
        "ddp",
        "fsdp2",
        "tensor",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("hybrid", "fsdp2 and tensor")),
    ],
)
def test_a_fault_on_one_rank_rewinds_all_and_they_keep_one_copy_between_them(tmp_path, on_ranks, layout):
    held = on_ranks(_rewinding, tmp_path, layout, size=sharding.LAYOUTS[layout][0])
    assert sum(held) == pytest.approx(WHOLE, rel=0.03 if "and" not in layout else 0.5)
    assert max(held) < 1.3 * sum(held) / len(held)


def test_an_optimizer_that_shards_its_state(tmp_path, on_ranks):
    optimizer = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)
    assert sum(on_ranks(_rewinding, tmp_path, "ddp", optimizer=optimizer)) == pytest.approx(WHOLE, rel=0.03)


def _with_own_buffers(directory):
    def options():
        from lightning.pytorch.strategies import DDPStrategy

        return {"devices": 2, "strategy": DDPStrategy(broadcast_buffers=False)}

    both = check_rewind(directory, lambda: adam(model=WithBuffers()), own_batches("ddp"), options=options)
    assert_same_weights(*(list(module.buffers()) for module in both))
    return float(both[0].model.rebound)


def test_each_rank_gets_its_own_buffers_back(tmp_path, on_ranks):
    first, second = on_ranks(_with_own_buffers, tmp_path)
    assert first != second


def _validating_and_saving(directory, layout):
    """Validation leaves FSDP's root unsharded just before a snapshot."""
    saving = ModelCheckpoint(directory / "saved", every_n_train_steps=1, save_last=True)
    options = {"val": BATCHES[:1], "val_check_interval": 10, "num_sanity_val_steps": 1, "enable_checkpointing": True}
    modules = make(layout), make(layout)
    callbacks = Plant(*range(19, 40), rank=1), recovering(max_rewinds=2), saving
    made = fit(directory / "run", modules[0], own_batches(layout), *callbacks, **options | sharding.options(layout))
    fit(directory / "clean", modules[1], own_batches(layout)[:10], **sharding.options(layout))
    for module in modules[0].modules():
        getattr(module, "reshard", lambda: None)()
    assert_same_weights(*map(weights, modules))
    return made.global_step


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_all_ranks_give_up_on_the_same_step(tmp_path, on_ranks, layout):
    assert on_ranks(_validating_and_saving, tmp_path, layout) == [22, 22]
    assert told(read_run(tmp_path / "run").recovery_events) == [(20, 10, 1), (21, 10, 0.5), (22, 10, 0.5)]


def _refused(directory, layout):
    free_bytes = host_memory.free_bytes
    if layout == "ddp" and dist.get_rank() == 1:
        host_memory.free_bytes = lambda: 1000
    try:
        with pytest.raises(SetupError) as caught:
            fit(directory, make(layout), BATCHES[:3], recovering(), **sharding.options(layout))
    finally:
        host_memory.free_bytes = free_bytes
    return str(caught.value)


@pytest.mark.parametrize(("layout", "message"), [("fsdp", "FSDP1.*FSDP2"), ("ddp", "rank 1's host has")])
def test_a_refusal_reaches_every_rank(tmp_path, on_ranks, layout, message):
    assert all(re.search(message, text) for text in on_ranks(_refused, tmp_path, layout))


def _trial(directory, layout):
    """From step 110 on, the loss of one rank is three times as high, whatever the weights."""

    def loss_of(module, model, batch):
        return usual_loss(model, batch) * (3 if module.global_step >= 110 and dist.get_rank() == 1 else 1)

    module, clean = make(layout), make(layout)
    for each in (module, clean):
        each.loss_fn = partial(loss_of, each)
        each.model.blocks[0].requires_grad_(False)
    batches = sharding.share(layout, BATCHES + BATCHES, dist.get_rank())[:124]
    fit(directory / "run", module, batches, recovering(), **sharding.options(layout))
    fit(directory / "clean", clean, batches[:120] + batches[121:], **sharding.options(layout))
    assert_same_weights(weights(module), weights(clean))


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_all_ranks_try_the_snapshot_on_the_same_step_and_get_their_weights_back(tmp_path, on_ranks, layout):
    on_ranks(_trial, tmp_path, layout)
    run = read_run(tmp_path / "run")
    assert (run.recovery_events, run.alerts[0].step) == ([], 110)
