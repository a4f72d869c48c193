"""Recovery under the Hugging Face Trainer."""

import json
import math

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import TrainerCallback

from lightning_hstats import Rewind, SpikeAlerts, read_run
from lightning_hstats.huggingface import HStatsCallback
from tests.health.recovery.support import told
from tests.support.families import dict_batches
from tests.support.runs import assert_same_weights, weights
from tests.test_huggingface import Spoiling, both, trainer

pytestmark = pytest.mark.slow

ROWS = [{"input_ids": ids, "labels": ids} for batch in dict_batches(140) for ids in batch["input_ids"]]


def recovering(**options):
    return HStatsCallback([SpikeAlerts(every_n_steps=5)], recovery=Rewind(every_n_steps=10, **options))


def nan(model):
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = math.nan


def made_for(directory, rows, *callbacks, **settings):
    made = trainer(directory, *callbacks, **{"optim": "adamw_torch", "learning_rate": 1e-3} | settings)
    made.train_dataset = rows
    return made


def _check_rewind(directory, **settings):
    ranks, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    rows = 4 * ranks * settings.get("gradient_accumulation_steps", 1)
    fault = Spoiling(19 if rank == ranks - 1 else -1, nan)
    saving = {"save_strategy": "steps", "save_steps": 19, "eval_strategy": "steps", "eval_steps": 19}
    run = made_for(directory / "run", ROWS[: 24 * rows], fault, recovering(), **saving, **settings)
    clean = made_for(directory / "clean", ROWS[: 10 * rows] + ROWS[20 * rows : 24 * rows], **settings)
    run.train(), clean.train()
    assert_same_weights(weights(run.model), weights(clean.model))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("accumulated", [1, 2])
def test_a_rewound_run_equals_one_that_skipped_those_batches(tmp_path, on_ranks, ranks, accumulated):
    if ranks == 1:
        _check_rewind(tmp_path, gradient_accumulation_steps=accumulated)
    else:
        on_ranks(_check_rewind, tmp_path, gradient_accumulation_steps=accumulated, ddp_backend="gloo")
    assert told(read_run(tmp_path / "run").rewinds) == [(20, 10, 1)]
    # The fault came after checkpoint-19 was saved, so it stays and none is saved out of turn.
    assert sorted(path.name for path in tmp_path.glob("run/checkpoint-*")) == ["checkpoint-19", "checkpoint-24"]
    assert all(each.isfinite().all() for each in load_file(tmp_path / "run/checkpoint-19/model.safetensors").values())


def test_a_healthy_run_is_bit_identical(tmp_path):
    both(tmp_path, HStatsCallback(recovery=Rewind(every_n_steps=2)), optim="adamw_torch")


class Rates(TrainerCallback):
    def __init__(self):
        self.used = {}

    def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
        def note(inner, *_):
            self.used[state.global_step] = inner.param_groups[0]["lr"]

        self.hook = optimizer.optimizer.register_step_pre_hook(note)  # the last, so it sees what the update uses

    def on_optimizer_step(self, *_, **__):
        self.hook.remove()


def test_the_schedule_and_a_resume_keep_the_factor(tmp_path):
    settings = {"lr_scheduler_type": "linear", "save_strategy": "steps", "save_steps": 26}
    expected = {step: 1e-3 * (1 - step / 30) * (0.5 if step >= 25 else 1) for step in range(30)}
    made_for(
        tmp_path, ROWS[:120], Spoiling(19, nan), Spoiling(22, nan), recovering(), rates := Rates(), **settings
    ).train()
    assert rates.used == pytest.approx(expected)
    made_for(tmp_path, ROWS[:120], recovering(), rates := Rates(), **settings).train(str(tmp_path / "checkpoint-26"))
    assert rates.used == pytest.approx({step: expected[step] for step in range(26, 30)})
    assert {alert.kind for alert in read_run(tmp_path).alerts} == {"non_finite"}


def test_a_best_checkpoint_from_after_the_onset_is_taken_back(tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 60, "eval_strategy": "steps", "eval_steps": 60}
    settings |= {"load_best_model_at_end": True, "greater_is_better": True}  # so that the spoiled weights are best
    fault = Spoiling(118, lambda model: model.lm_head.weight.data.mul_(30))
    (made := made_for(tmp_path, ROWS[: 4 * 131], fault, recovering(max_rewinds=0), **settings)).train()
    run = read_run(tmp_path)
    assert run.gave_up.spoiled_checkpoints == (str(tmp_path / "checkpoint-120"),)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == [
        f"checkpoint-{run.gave_up.step}",
        "checkpoint-60",
    ]
    stored = json.loads((tmp_path / f"checkpoint-{run.gave_up.step}/trainer_state.json").read_text())
    assert made.state.best_model_checkpoint == stored["best_model_checkpoint"] == str(tmp_path / "checkpoint-60")
    assert torch.linalg.norm(made.model.lm_head.weight) < 5 * torch.linalg.norm(trainer(tmp_path).model.lm_head.weight)


def test_the_state_on_which_recovery_gives_up_is_saved(tmp_path):
    (
        made := made_for(tmp_path, ROWS[:120], Spoiling(19, nan), recovering(max_rewinds=0), save_strategy="steps")
    ).train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-20"]
    assert all(weight.isfinite().all() for weight in weights(made.model.from_pretrained(tmp_path / "checkpoint-20")))
