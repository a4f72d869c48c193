"""The Hugging Face Trainer gives what Lightning gives, and trains as it does without the callback."""

import math
import os
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainingArguments

from lightning_hstats import HStats, JumpNorms, SpikeAlerts, read_run
from lightning_hstats.huggingface import HStatsCallback
from tests.support import families
from tests.support.checks import hook_count, of_documents, our_threads
from tests.support.families import dict_batches, family
from tests.support.models import Lit
from tests.support.runs import assert_same_scalars, assert_same_weights, fit, monitors, weights

pytestmark = pytest.mark.slow

BATCHES = dict_batches(8)
ROWS = [{"input_ids": ids, "labels": ids} for batch in BATCHES for ids in batch["input_ids"]]


def trainer(directory, *callbacks, model=None, **settings):
    defaults = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "optim": "sgd", "learning_rate": 0.01}
    defaults |= {"lr_scheduler_type": "constant", "max_grad_norm": 0, "train_sampling_strategy": "sequential"}
    defaults |= {"save_strategy": "no", "use_cpu": True, "disable_tqdm": True, "report_to": [], "logging_steps": 1}
    with patch.dict(os.environ):
        arguments = TrainingArguments(str(directory), **defaults | settings)
        return Trainer(
            model or family(), arguments, train_dataset=ROWS, eval_dataset=ROWS[:8], callbacks=list(callbacks)
        )


def both(directory, callback, **settings):
    made = [trainer(directory / name, *ours, **settings) for name, ours in (("bare", []), ("run", [callback]))]
    for each in made:
        each.train()
    assert_same_weights(*(weights(each.model) for each in made))
    assert (hook_count(made[1].model), our_threads()) == (hook_count(made[0].model), [])
    assert vars(made[0]).keys() == vars(made[1]).keys()
    return made[1]


@pytest.mark.parametrize("accumulated", [1, 2])
def test_the_values_are_those_under_lightning(tmp_path, caplog, accumulated):
    evaluating = {"eval_strategy": "steps", "eval_steps": 2}
    both(tmp_path, HStatsCallback(monitors(2)), gradient_accumulation_steps=accumulated, **evaluating)
    options = {"val": BATCHES[:2], "val_check_interval": 2 * accumulated, "accumulate_grad_batches": accumulated}
    fit(tmp_path / "lightning", Lit(family()), BATCHES, HStats(monitors(2)), **options)
    assert_same_scalars(tmp_path / "run/_hstats", tmp_path / "lightning", rtol=1e-3)
    assert read_run(tmp_path / "run").status == "finished"
    assert "the step's own loss" not in caplog.text


def check_signals(directory, made):
    (signals,), logged = read_run(directory).signals, [line for line in made.state.log_history if "grad_norm" in line]
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(signals.per_step[name], [line[name] for line in logged], rtol=1e-4)


def test_the_loss_and_the_unclipped_gradient_norm_are_the_trainers_own(tmp_path):
    made = both(tmp_path, HStatsCallback(), max_grad_norm=1e-3, gradient_accumulation_steps=3)
    check_signals(tmp_path / "run", made)


def test_labels_that_the_trainer_takes_out_of_the_call_are_still_read(tmp_path):
    both(tmp_path, HStatsCallback(monitors(1)), label_smoothing_factor=0.1, max_steps=1)
    documents = [(ids, ids[1:]) for ids in BATCHES[0]["input_ids"]]
    of_documents(*families.parts(family()), documents).check_loss(read_run(tmp_path / "run").losses[0], rtol=1e-4)


def test_under_bf16_the_probe_runs_without_autocast(tmp_path):
    jumps = []
    for rate in (1e-6, 1e-5):
        callback = HStatsCallback([JumpNorms(every_n_steps=2)])
        trainer(tmp_path / str(rate), callback, bf16=True, optim="adamw_torch", learning_rate=rate, max_steps=2).train()
        jumps.append(read_run(tmp_path / str(rate)).jumps[0].distance["step"].mean[-1])
    assert jumps[1] / jumps[0] == pytest.approx(10, rel=0.05)


def _on_two(directory):
    made = both(directory, HStatsCallback(monitors(2)), ddp_backend="gloo", max_grad_norm=1e3)
    dist.barrier()
    return made.args.world_size


def test_two_ranks_give_what_one_gives(tmp_path, on_ranks):
    assert on_ranks(_on_two, tmp_path) == [2, 2]
    trainer(tmp_path / "one", HStatsCallback(monitors(2)), gradient_accumulation_steps=2).train()
    assert_same_scalars(tmp_path / "run/_hstats", tmp_path / "one/_hstats", rtol=1e-3)
    for two, one in zip(*(read_run(tmp_path / name).signals for name in ("run", "one")), strict=True):
        for name in ("loss", "grad_norm"):
            np.testing.assert_allclose(two.per_step[name], one.per_step[name], rtol=1e-4)


def test_a_resume_in_mid_window_goes_on(tmp_path):
    trainer(tmp_path, HStatsCallback(monitors(4)), save_strategy="steps", save_steps=3, max_steps=5).train()
    trainer(tmp_path, HStatsCallback(monitors(4))).train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    run = read_run(tmp_path)
    assert [(curve.step, curve.counts.sum()) for curve in run.losses] == [(3, 4 * 48), (7, 4 * 48)]
    assert np.concatenate([signals.steps for signals in run.signals]).tolist() == list(range(8))
    assert not run.alerts


class Spoiling(TrainerCallback):
    def __init__(self, step, spoil):
        self.step, self.spoil = step, spoil

    def on_step_begin(self, args, state, control, model, **kwargs):
        if state.global_step == self.step:
            self.spoil(model)


def test_stop_on_ends_training_and_saves_no_ruined_checkpoint(tmp_path):
    spoiling = Spoiling(4, lambda model: model.model.layers[1].mlp.up_proj.weight.data.fill_(math.nan))
    callback = HStatsCallback([SpikeAlerts(stop_on="non_finite")])
    (made := trainer(tmp_path, spoiling, callback, save_strategy="steps", save_steps=3, save_total_limit=1)).train()
    run = read_run(tmp_path)
    assert (made.state.global_step, run.status) == (6, "stopped")
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-3"]
    assert [(alert.step, alert.layer, alert.checkpoint) for alert in run.alerts] == [
        (4, 1, str(tmp_path / "checkpoint-3"))
    ]


def test_an_exception_is_recorded_and_leaves_nothing_attached(tmp_path):
    made = trainer(tmp_path, Spoiling(2, lambda model: 1 / 0), HStatsCallback())
    with pytest.raises(ZeroDivisionError):
        made.train()
    run = read_run(tmp_path)
    assert (run.status, run.error, run.signals[0].steps.tolist()) == ("failed", "ZeroDivisionError", [0, 1])
    assert (hook_count(made.model), our_threads(), "training_step" in vars(made)) == (0, [], False)
    assert torch.is_grad_enabled()
