"""The Trainer under FSDP2 and DeepSpeed, on two CPU ranks that Accelerate is told are GPUs."""

import os
import sys
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

from lightning_hstats import Recorder, read_run
from lightning_hstats.huggingface import HStatsCallback
from lightning_hstats.model.capture.losses import from_head
from tests.callback.test_deepspeed import FOLDER
from tests.huggingface.support import SETTINGS, assert_sound, logged
from tests.support.families import family
from tests.support.models import token_batches
from tests.support.ranks import RankPool
from tests.support.runs import scalars

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not FOLDER.exists(), reason="`make test-slow` installs DeepSpeed")]

# The Trainer deals batches to the ranks in turn, so rank 1's rows are twice as long as rank 0's.
ROWS = [
    {"input_ids": ids, "labels": ids}
    for step in range(8)
    for ids in token_batches(1, length=(20, 40)[step % 2], seed=step)[0].clamp_min(2)
]
LAYOUTS = {
    "ddp": {"use_cpu": True, "ddp_backend": "gloo"},
    "fsdp2": {"fsdp": True, "fsdp_config": {"version": 2}},
    "zero 2": {"deepspeed": 2},
    "zero 3": {"deepspeed": 3},
}


def zero(stage):
    automatic = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    buckets = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000, "stage3_param_persistence_threshold": 0}
    return automatic | {"gradient_clipping": "auto", "zero_optimization": {"stage": stage} | buckets}


@contextmanager
def as_on_gpus():
    from accelerate import DistributedType, PartialState
    from accelerate.state import AcceleratorState

    def backend(_state, cpu, *_):
        return "gloo", DistributedType.MULTI_CPU if cpu else DistributedType.MULTI_GPU

    with patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="cpu"), patch.object(PartialState, "_prepare_backend", backend):
        import deepspeed
        from transformers.integrations.deepspeed import unset_hf_deepspeed_config

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles for minutes
        try:
            yield
        finally:
            unset_hf_deepspeed_config()
            AcceleratorState._reset_state(reset_partial_state=True)


def train(directory, layout, kind, *, watched=True):
    from datasets import Dataset

    from tests.huggingface.test_trl import tokenizer

    with as_on_gpus():
        import transformers
        import trl

        settings = SETTINGS | {"use_cpu": False, "optim": "adamw_torch", "learning_rate": 1e-3, "max_grad_norm": 0.5}
        settings |= {"dataloader_pin_memory": False, "bf16": False} | LAYOUTS[layout]
        if "deepspeed" in settings:
            settings["deepspeed"] = zero(settings["deepspeed"])
        model, callbacks = family("granite"), [HStatsCallback(every_n_steps=2)] if watched else []
        if kind == "SFT":
            data = Dataset.from_dict({"input_ids": [row["input_ids"].tolist() for row in ROWS]})
            arguments = trl.SFTConfig(str(directory), **settings)
            trainer = trl.SFTTrainer(model, arguments, None, data, processing_class=tokenizer(), callbacks=callbacks)
        else:
            arguments = transformers.TrainingArguments(str(directory), **settings)
            trainer = transformers.Trainer(model, arguments, train_dataset=ROWS, callbacks=callbacks)
        with patch.object(from_head, "_LOGIT_BYTES_ON_HOST", 8000):  # by size, the ranks would chunk differently
            trainer.train()
        assert (trainer.is_fsdp_enabled, trainer.is_deepspeed_enabled) == (layout == "fsdp2", "zero" in layout)
    dist.barrier()
    return {name: logged(trainer, name) for name in ("loss", "grad_norm")}


class WithDeepSpeed(RankPool):
    def _start(self):
        """Transformers looks for DeepSpeed when it is imported."""
        with patch.object(sys, "path", [*sys.path, str(FOLDER)]), patch.dict(os.environ, DS_ACCELERATOR="cpu"):
            super()._start()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pool = WithDeepSpeed(2)
    pool.run(train, directory := tmp_path_factory.mktemp("ddp"), "ddp", "Trainer")
    yield pool, directory
    pool.close()


@pytest.mark.parametrize(
    ("layout", "kind"),
    [("fsdp2", "Trainer"), ("fsdp2", "SFT"), ("zero 2", "Trainer"), ("zero 3", "Trainer"), ("zero 3", "SFT")],
)
def test_it_trains_as_without_the_callback_and_logs_what_ddp_logs(tmp_path, ranks, layout, kind):
    pool, ddp = ranks
    theirs = pool.run(train, tmp_path / "run", layout, kind)
    assert theirs == pool.run(train, tmp_path / "bare", layout, kind, watched=False)
    run = assert_sound(tmp_path / "run")
    assert min(theirs[0]["grad_norm"]) > 0.5  # so clipping would show
    for name, values in theirs[0].items():
        np.testing.assert_allclose(run.to_pandas("signals")[name], values, rtol=1e-4)
    found, expected = scalars(tmp_path / "run/_hstats"), scalars(ddp / "_hstats")
    assert min(expected["hstats_jump/step/p50"].values()) > 0
    assert expected.keys() - found.keys() == ({"hstats_update/max_ratio"} if layout == "zero 3" else set())
    for tag in (tag for tag in found if "_cost/" not in tag):
        rtol = 0.02 if tag.endswith(("p50", "p99")) or "hstats_norm/layer" in tag else 2e-3
        np.testing.assert_allclose(list(found[tag].values()), list(expected[tag].values()), rtol, 1e-5, err_msg=tag)


def own_loop(directory, stage):
    with as_on_gpus():
        from accelerate import Accelerator, DeepSpeedPlugin

        config = zero(stage) | {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 1}
        plugin = DeepSpeedPlugin(config | {"gradient_clipping": 0.5})
        accelerator, model = Accelerator(deepspeed_plugin=plugin), family("granite")
        wrapped, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0))
        with Recorder(model, log_dir=directory, every_n_steps=2) as recorder:
            for start in range(4 * dist.get_rank(), len(ROWS), 8):
                ids = torch.stack([row["input_ids"] for row in ROWS[start : start + 4]])
                recorder.start_batch(ids)
                loss = wrapped(input_ids=ids, labels=ids).loss * (ids.shape[1] - 1) / 29  # by its share of the tokens
                accelerator.backward(loss)
                recorder.before_update(optimizer)
                optimizer.step()
                recorder.end_batch(loss, weighted=True)


def test_a_loop_of_ones_own_in_which_accelerate_steps_inside_backward(tmp_path, ranks):
    pool, ddp = ranks
    pool.run(own_loop, tmp_path, 2)
    found, expected = read_run(tmp_path).scalars, read_run(ddp).scalars
    for tag in ("hstats_jump/step/mean", "hstats_update/max_ratio"):
        assert found[tag][0].tolist() == [1, 3]  # the first update was over before we heard of it
        np.testing.assert_allclose(found[tag][1], expected[tag][1][-2:], rtol=2e-3)
