"""On CUDA. `make gpu` runs these and the GPU benchmark."""

import subprocess
import sys

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lightning_hstats import HStats, read_run
from tests.support.models import GPT, Lit, token_batches
from tests.support.runs import assert_same_scalars, assert_same_weights, fit, monitors, weights

pytestmark = pytest.mark.gpu

BATCHES = token_batches(6)


def test_values_are_those_of_the_cpu(tmp_path):
    for device in ("cpu", "cuda"):
        fit(tmp_path / device, Lit(), BATCHES, HStats(monitors(2)), accelerator=device, val=BATCHES[:2])
    assert_same_scalars(tmp_path / "cuda", tmp_path / "cpu", rtol=2e-3)


@pytest.mark.parametrize("mode", [None, "default", "reduce-overhead"])
def test_both_kernel_paths_agree_also_under_compile_and_cuda_graphs(tmp_path, monkeypatch, mode):
    for path in ("torch", "triton"):
        monkeypatch.setenv("HSTATS_KERNELS", path)
        module = Lit()
        if mode:
            module.model.compile(mode=mode)
        fit(tmp_path / path, module, BATCHES, HStats(monitors(2)), accelerator="cuda")
    assert_same_scalars(tmp_path / "triton", tmp_path / "torch", rtol=2e-3)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "16-mixed"])
def test_deterministic_training_is_bit_identical(tmp_path, precision):
    outcomes = []
    try:
        for callbacks in ([], [HStats(monitors(1))]):
            torch.manual_seed(0)
            module = Lit(GPT(dropout=0.2))
            fit(tmp_path, module, BATCHES, *callbacks, accelerator="cuda", deterministic=True, precision=precision)
            outcomes.append([*weights(module), torch.cuda.get_rng_state()])
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same_weights(*outcomes)
    assert [record.step for record in read_run(tmp_path).jsd] == list(range(6))


def test_steps_that_do_not_log_never_sync(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_hstats.model.capture.backlog.MOST_PASSES", 2)  # so that those steps count passes too

    def strict(trainer, *_):
        torch.cuda.set_sync_debug_mode("error" if 0 < trainer.global_step < 5 else "default")

    before = LambdaCallback(on_train_batch_start=strict)
    after = LambdaCallback(on_train_batch_end=lambda *_: torch.cuda.set_sync_debug_mode("default"))
    try:
        fit(tmp_path, Lit(), BATCHES, before, HStats(monitors(6)), after, accelerator="cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert read_run(tmp_path).losses[0].counts.sum() == 6 * 48


def test_records_that_are_made_during_the_next_step_are_the_same(tmp_path, monkeypatch):
    def keep_busy(*_):
        torch.cuda._sleep(10**8)  # so that a read on the wrong stream would come too early

    for name, devices in (("late", ("cuda",)), ("at once", ())):
        monkeypatch.setattr("lightning_hstats.recorder.postponed.DEVICE_TYPES", devices)
        callbacks = HStats(every_n_steps=5, probe=False), LambdaCallback(on_before_backward=keep_busy)
        fit(tmp_path / name, Lit(), token_batches(20), *callbacks, accelerator="cuda")
    assert_same_scalars(tmp_path / "late", tmp_path / "at once", rtol=1e-4)


def test_nccl_before_any_update_and_after_a_resume(tmp_path):
    options = {"accelerator": "cuda", "devices": torch.cuda.device_count(), "strategy": "ddp_spawn"}
    options |= {"val": BATCHES[:2], "num_sanity_val_steps": 1, "enable_checkpointing": True}
    fit(tmp_path / "first", Lit(), BATCHES, HStats(monitors(4)), ModelCheckpoint(tmp_path, "end"), **options)
    fit(
        tmp_path / "second",
        Lit(),
        BATCHES,
        HStats(monitors(4)),
        ckpt_path=tmp_path / "end.ckpt",
        max_epochs=2,
        **options,
    )
    tokens = read_run(tmp_path).scalars["hstats_loss/train/tokens"][1]
    assert tokens.sum() == 12 * 48 * options["devices"]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "fsdp", "deepspeed_stage_2", "deepspeed_stage_3"])
def test_all_gpus_agree_with_one(pytestconfig, strategy):
    if "deepspeed" in strategy:
        pytest.importorskip("deepspeed")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=gpu"]
    script = [pytestconfig.rootpath / "examples/compare_ranks.py", "--strategy", strategy]
    assert "agree with one process" in subprocess.check_output([*torchrun, *script], text=True)
