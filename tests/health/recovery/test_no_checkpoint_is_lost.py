"""Over faults, saves, kills and resumes, the best checkpoint that is left is no worse than without us."""

import math
import random
from contextlib import suppress
from dataclasses import dataclass

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from lightning_hstats import HStats, Rewind, SpikeAlerts, read_run
from lightning_hstats.huggingface import HStatsCallback
from tests.health.recovery.support import Plant
from tests.health.recovery.test_decisions import batch_at
from tests.health.recovery.test_huggingface import ROWS, made_for, nan, recovering
from tests.support.models import GPT, Lit, usual_loss
from tests.support.runs import fit
from tests.test_huggingface import Spoiling

HELD_OUT = batch_at(10**6)
BATCHES = [batch_at(step) for step in range(170)]


class Killed(BaseException):
    pass


@dataclass
class Plan:
    factor: float  # on one matrix
    onset: int
    save_every: int
    kept: int = 1
    by_score: bool = False
    filename: str = "{step}"
    killed_at: int | None = None
    resumes: bool = True
    steps: int = 170

    @classmethod
    def drawn(cls, seed):
        draw = random.Random(seed)
        plan = cls(draw.choice([4, 100, math.nan]), draw.randrange(105, 135), draw.choice([10, 20, 40]))
        plan.kept, plan.by_score = draw.choice([1, 2]), draw.random() < 0.5
        plan.filename = draw.choice(["{step}", "best"])
        plan.killed_at = draw.choice([None, plan.onset + draw.randrange(1, 25), plan.onset + draw.randrange(1, 25)])
        return plan

    def recovery(self):
        return {"monitors": [SpikeAlerts()], "recovery": Rewind(every_n_steps=20)}


class Counting(Lit):
    def __init__(self):
        super().__init__(GPT(layers=2), optimizer=torch.optim.AdamW)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", usual_loss(self.model, batch))


def under_lightning(folder, plan, watched):
    """Return the held-out loss of each checkpoint that is left, by name."""

    class Kill(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == plan.killed_at:
                raise Killed

    def train(*callbacks, **options):
        ranking = {"monitor": "val_loss", "save_top_k": plan.kept} if plan.by_score else {}
        saving = ModelCheckpoint(folder / "saved", plan.filename, save_on_train_epoch_end=False, **ranking)
        ours = [HStats(**plan.recovery())] if watched else []
        options |= {"val": [HELD_OUT], "val_check_interval": plan.save_every, "check_val_every_n_epoch": None}
        options |= {"max_steps": plan.steps, "max_epochs": -1, "enable_checkpointing": True}
        fit(folder, Counting(), BATCHES, *callbacks, *ours, saving, **options)

    with suppress(Killed):
        train(Plant(plan.onset, fault=lambda model: model.blocks[1].down.weight.data.mul_(plan.factor)), Kill())
    if plan.killed_at and plan.resumes:
        train(ckpt_path=max(folder.glob("saved/*.ckpt"), key=lambda path: path.stat().st_mtime_ns))
    losses, module = {}, Counting()
    for path in folder.glob("saved/*"):
        module.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
        losses[path.name] = usual_loss(module.model, HELD_OUT).nan_to_num(math.inf).item()
    return losses


def under_hugging_face(folder, plan, watched):
    class Kill(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == plan.killed_at:
                raise Killed

    def make(*callbacks):
        settings = {"save_strategy": "steps", "save_steps": plan.save_every, "save_total_limit": plan.kept}
        settings |= {"learning_rate": 1e-2, "max_steps": plan.steps, "per_device_train_batch_size": 16}
        settings["lr_scheduler_type"] = "linear"  # at a constant rate, the last losses differ by several percent
        rows = [{"input_ids": ids, "labels": ids} for batch in BATCHES for ids in batch]
        ours = [HStatsCallback(**plan.recovery())] if watched else []
        return made_for(folder, rows, *callbacks, *ours, **settings)

    fault = Spoiling(plan.onset, lambda model: model.model.layers[1].mlp.down_proj.weight.data.mul_(plan.factor))
    made = make(fault, Kill())
    with suppress(Killed):
        made.train()
    if plan.killed_at and plan.resumes:
        make().train(get_last_checkpoint(folder))
    losses = {}
    for path in folder.glob("*checkpoint-*"):
        made.model.load_state_dict(load_file(path / "model.safetensors"), strict=False)
        losses[path.name] = made.model(HELD_OUT, labels=HELD_OUT).loss.nan_to_num(math.inf).item()
    return losses


TRAINERS = pytest.mark.parametrize("under", [under_lightning, under_hugging_face])
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended")]


@TRAINERS
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_the_best_checkpoint_left_is_no_worse_than_without_us(tmp_path, under, seed):
    plan = Plan.drawn(seed)
    ours, theirs = under(tmp_path / "watched", plan, True), under(tmp_path / "alone", plan, False)
    assert min(ours.values()) <= 1.05 * min(theirs.values())  # a rewind skips batches, so the weights differ a little


def test_a_resume_from_damaged_weights_trains_on_as_it_would_without_us(tmp_path):
    plan = Plan(100, onset=118, save_every=40, kept=2, killed_at=122, steps=150)
    assert under_hugging_face(tmp_path, plan, True).keys() == {"checkpoint-120", "checkpoint-150"}
    run = read_run(tmp_path)
    assert (run.status, run.recovery_events) == ("finished", [])
    assert [(alert.step, alert.checkpoint) for alert in run.alerts] == [(118, str(tmp_path / "checkpoint-80"))]


def test_a_resume_from_ruined_weights_stops_and_keeps_the_good_checkpoint(tmp_path):
    class Ruin(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            if state.global_step == 19:
                nan(model)

        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 20:
                raise Killed

    settings = {"save_strategy": "steps", "save_steps": 10, "save_total_limit": 2}
    with suppress(Killed):
        made_for(tmp_path, ROWS, Ruin(), recovering(), **settings).train()
    made_for(tmp_path, ROWS, recovering(), **settings).train(get_last_checkpoint(tmp_path))
    assert sorted(path.name for path in tmp_path.glob("*checkpoint-*")) == ["checkpoint-10", "spoiled-checkpoint-20"]
    assert get_last_checkpoint(tmp_path) == str(tmp_path / "checkpoint-10")
    assert read_run(tmp_path).gave_up.stop_reason.startswith("no snapshot")


def test_a_best_checkpoint_that_was_overwritten_in_place_is_set_aside_and_another_is_saved(tmp_path):
    class Falling(Counting):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", 1 / self.global_step)

    saving = ModelCheckpoint(tmp_path / "saved", "best", monitor="val_loss")
    fault = Plant(117, fault=lambda model: model.blocks[1].down.weight.data.mul_(8))
    options = {"val": [HELD_OUT], "val_check_interval": 60, "enable_checkpointing": True}
    fit(
        tmp_path,
        Falling(),
        BATCHES[:150],
        fault,
        HStats([SpikeAlerts()], recovery=Rewind(every_n_steps=20)),
        saving,
        **options,
    )
    (event,) = read_run(tmp_path).rewinds
    steps = {path.name: torch.load(path, weights_only=True)["global_step"] for path in tmp_path.glob("saved/*")}
    assert steps == {"best.ckpt": event.step, "best.ckpt.spoiled": 120}
    assert saving.best_model_path == str(tmp_path / "saved/best.ckpt")


@pytest.mark.parametrize("by_score", [False, True])
def test_a_file_that_was_replaced_just_before_a_kill_is_removed_after_the_resume(tmp_path, by_score):
    plan = Plan(1, onset=0, save_every=10, by_score=by_score, killed_at=22, steps=45, resumes=False)
    assert set(under_lightning(tmp_path / "killed", plan, True)) == {"step=10.ckpt", "step=20.ckpt"}
    plan.resumes = True
    assert under_lightning(tmp_path / "a", plan, True).keys() == under_lightning(tmp_path / "b", plan, False).keys()
