"""A checkpoint from around an onset is set aside if its weights are damaged, and only then."""

import math

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file
from transformers import TrainerCallback

from lightning_hstats import HStats, Rewind, SpikeAlerts, Stability, read_run
from lightning_hstats.huggingface import HStatsCallback
from tests.health.recovery.support import BATCHES, adam
from tests.health.recovery.test_huggingface import ROWS, made_for
from tests.support import sharding
from tests.support.runs import fit

pytestmark = pytest.mark.slow


class Fault:
    """Damages one matrix at one moment of a step: "start", "gradients" (before the update) or "end" (after it)."""

    def __init__(self, step, moment, damage):
        self.step, self.moment, self.damage = step, moment, damage

    def at(self, step, moment, weight, optimizer=None):
        if (step, moment) == (self.step, self.moment):
            with torch.no_grad():
                self.damage(weight, optimizer)


class InLightning(Fault, L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.at(batch_idx, "start", module.model.blocks[1].down.weight)

    def on_after_backward(self, trainer, module):
        self.at(trainer.global_step, "gradients", module.model.blocks[1].down.weight)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.at(batch_idx, "end", module.model.blocks[1].down.weight, trainer.optimizers[0])


class InHuggingFace(Fault, TrainerCallback):
    def on_step_begin(self, args, state, control, model, **_):
        self.at(state.global_step, "start", model.model.layers[1].mlp.down_proj.weight)

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.at(state.global_step, "gradients", model.model.layers[1].mlp.down_proj.weight)

    def on_optimizer_step(self, args, state, control, model, optimizer, **_):
        self.at(state.global_step, "end", model.model.layers[1].mlp.down_proj.weight, optimizer)


def settings(stability):
    monitors = [SpikeAlerts(every_n_steps=5), *[Stability()] * stability]
    return {"monitors": monitors, "recovery": Rewind(every_n_steps=10)}


def under_lightning(folder, fault, saved_at, steps, stability):
    saving = ModelCheckpoint(folder / "saved", "{step}", every_n_train_steps=saved_at, save_top_k=-1)
    callbacks = InLightning(*fault), HStats(**settings(stability)), saving
    fit(folder, adam(), BATCHES[:steps], *callbacks, enable_checkpointing=True)
    return folder / f"saved/step={saved_at}.ckpt", folder / f"saved/step={saved_at}.ckpt.spoiled"


def under_hugging_face(folder, fault, saved_at, steps, stability):
    callbacks = InHuggingFace(*fault), HStatsCallback(**settings(stability))
    made_for(folder, ROWS[: 4 * steps], *callbacks, save_strategy="steps", save_steps=saved_at).train()
    return folder / f"checkpoint-{saved_at}", folder / f"spoiled-checkpoint-{saved_at}"


def saved_weights(path):
    return (load_file(path / "model.safetensors") if path.is_dir() else torch.load(path)["state_dict"]).values()


def check(folder, under, fault, saved_at, steps, stability=False):
    """The checkpoint holds the updates of the steps before `saved_at`."""
    in_use, set_aside = under(folder, fault, saved_at, steps, stability)
    (event,) = read_run(folder).rewinds
    is_damaged = fault[0] < saved_at < event.step  # a rewind at that very step comes before the save
    assert is_damaged or all(each.isfinite().all() and each.abs().max() < 1e3 for each in saved_weights(in_use))
    assert (in_use.exists(), set_aside.exists()) == (not is_damaged, is_damaged)
    assert (str(in_use) in event.spoiled_checkpoints) == is_damaged


TRAINERS = pytest.mark.parametrize("under", [under_lightning, under_hugging_face])
NOT_FINITE = {
    "NaN gradients": ("gradients", lambda weight, _: weight.grad.fill_(math.nan)),
    "NaN before the forward pass": ("start", lambda weight, _: weight.fill_(math.nan)),
    "NaN after the update": ("end", lambda weight, _: weight.fill_(math.nan)),
    "weights that overflow": ("end", lambda weight, _: weight.fill_(1e38)),
    "NaN in the optimizer": ("end", lambda weight, optimizer: optimizer.state[weight]["exp_avg"].fill_(math.nan)),
}


@TRAINERS
@pytest.mark.parametrize("step", [21, 22])
@pytest.mark.parametrize("fault", NOT_FINITE)
def test_values_that_are_not_finite(tmp_path, under, step, fault):
    check(tmp_path, under, (step, *NOT_FINITE[fault]), 22, 28)


@TRAINERS
@pytest.mark.parametrize("stability", [False, True])
@pytest.mark.parametrize("step", [19, 20, 21])
def test_a_checkpoint_at_the_step_of_a_snapshot(tmp_path, under, step, stability):
    check(tmp_path, under, (step, *NOT_FINITE["NaN gradients"]), 20, 28, stability)


@pytest.mark.parametrize(
    ("under", "stability"), [(under_lightning, False), (under_lightning, True), (under_hugging_face, False)]
)
@pytest.mark.parametrize(("step", "moment"), [(118, "end"), (119, "start"), (119, "end"), (120, "start"), (120, "end")])
def test_weights_that_have_grown(tmp_path, under, step, moment, stability):
    check(tmp_path, under, (step, moment, lambda weight, _: weight.mul_(100)), 120, 138, stability)


def test_the_checkpoint_of_a_resume_is_kept_if_the_first_update_fails(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 10}
    made_for(tmp_path, ROWS[:80], HStatsCallback(**settings(False)), **saving).train()
    fault = InHuggingFace(20, "start", lambda weight, _: weight.register_hook(lambda grad: grad * math.nan))
    made_for(tmp_path, ROWS[:120], fault, HStatsCallback(**settings(False)), **saving).train(True)
    assert read_run(tmp_path).gave_up.spoiled_checkpoints == ()
    assert sorted(path.name for path in tmp_path.glob("*checkpoint-*")) == ["checkpoint-10", "checkpoint-20"]


def _on_one_rank(folder, step, moment):
    def damage(weight, _):
        if torch.distributed.get_rank() == 1:
            weight.to_local().fill_(math.nan)

    module = sharding.Sharded("fsdp2", lr=1e-3, optimizer=torch.optim.AdamW)
    saving = ModelCheckpoint(folder / "saved", "{step}", every_n_train_steps=22, save_top_k=-1)
    callbacks = InLightning(step, moment, damage), HStats(**settings(False)), saving
    fit(folder, module, BATCHES[:28], *callbacks, enable_checkpointing=True, **sharding.options("fsdp2"))


@pytest.mark.parametrize(
    ("step", "moment", "name"), [(21, "end", "step=22.ckpt.spoiled"), (22, "start", "step=22.ckpt")]
)
def test_damage_in_the_shard_of_one_rank(tmp_path, on_ranks, step, moment, name):
    on_ranks(_on_one_rank, tmp_path, step, moment)
    assert [path.name for path in tmp_path.glob("saved/step=22*")] == [name]
