"""A checkpoint from between an onset and its rewind is neither the best nor the last."""

import os

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_hstats import read_run
from tests.health.recovery.support import BATCHES, Plant, recovering, scaled, told
from tests.support.models import GPT, Lit
from tests.support.runs import fit

pytestmark = pytest.mark.slow

ONSET, REWIND = 119, 130  # a lasting fault takes 8 steps to count as one


class Scored(Lit):
    """Its score is best on the spoiled weights, and otherwise gets worse with time."""

    def __init__(self):
        super().__init__(lr=1e-3)

    def validation_step(self, batch, batch_idx):
        self.log("score", float(self.global_step - 1000 * is_spoiled(self.state_dict())))
        self.log("val_loss", super().validation_step(batch, batch_idx))


def is_spoiled(state):
    weight = state["model.blocks.1.down.weight"]
    return not weight.norm() < 5 * GPT().blocks[1].down.weight.norm()


def sound(path):
    return not is_spoiled(torch.load(path, weights_only=True)["state_dict"])


def in_use(folder):
    return sorted(folder.glob("*.ckpt"))


def set_aside(folder):
    return sorted(path.name for path in folder.iterdir() if path.suffix != ".ckpt")


def train(directory, *callbacks, steps=REWIND + 1, recovery=None, **options):
    planted = [Plant(ONSET, fault=scaled), recovery or recovering()]
    return fit(directory, Scored(), BATCHES[:steps], *planted, *callbacks, enable_checkpointing=True, **options)


@pytest.mark.parametrize("save_last", [True, "link"])
@pytest.mark.parametrize("kept", [1, -1])
def test_the_latest_and_the_last_are_saved_again(tmp_path, caplog, save_last, kept):
    saving = ModelCheckpoint(tmp_path / "saved", "{step}", every_n_train_steps=41, save_last=save_last, save_top_k=kept)
    train(tmp_path, saving)
    (event,) = read_run(tmp_path).rewinds
    assert str(tmp_path / "saved/step=123.ckpt") in event.spoiled_checkpoints
    names = ["last.ckpt", "step=130.ckpt", *["step=41.ckpt", "step=82.ckpt"] * (kept == -1)]
    assert [path.name for path in in_use(tmp_path / "saved")] == names
    aside = ["last.ckpt.spoiled", "step=123.ckpt.spoiled"] if save_last is True else ["step=123.ckpt.spoiled"]
    assert set_aside(tmp_path / "saved") == aside
    assert "was renamed to step=123.ckpt.spoiled" in caplog.text
    assert all(map(sound, [saving.best_model_path, saving.last_model_path, *in_use(tmp_path / "saved")]))
    assert torch.load(saving.last_model_path, weights_only=True)["global_step"] == REWIND


@pytest.mark.parametrize(("kept", "steps"), [(1, [31]), (2, [31, 62]), (-1, [31, 62, 93])])
@pytest.mark.parametrize("save_last", [True, "link"])
def test_the_best_from_before_comes_back(tmp_path, kept, steps, save_last):
    saving = ModelCheckpoint(tmp_path / "saved", "{step}", monitor="score", save_top_k=kept, save_last=save_last)
    train(tmp_path, saving, val=BATCHES[:1], val_check_interval=31)
    paths = [str(tmp_path / f"saved/step={step}.ckpt") for step in steps]
    assert (saving.best_model_path, saving.best_model_score, list(saving.best_k_models)) == (paths[0], 31, paths)
    assert sorted(map(str, in_use(tmp_path / "saved"))) == [saving.last_model_path, *paths]
    assert all(map(sound, in_use(tmp_path / "saved")))
    stored = torch.load(saving.last_model_path, weights_only=True)["callbacks"][saving.state_key]
    assert stored["best_model_path"] == paths[0]


def test_a_rewind_that_comes_with_the_last_step_or_a_stop_leaves_a_sound_last(tmp_path):
    for name, options in {"end": {"steps": 128}, "stop": {"recovery": recovering(max_rewinds=0)}}.items():
        saving = ModelCheckpoint(tmp_path / name, every_n_train_steps=2, save_last=True)
        train(tmp_path / f"{name}-log", saving, **options)
        assert len(read_run(tmp_path / f"{name}-log").recovery_events) == 1
        assert all(map(sound, [saving.best_model_path, saving.last_model_path, *in_use(tmp_path / name)]))


def test_validation_and_early_stopping_meet_the_restored_weights(tmp_path):
    saving = ModelCheckpoint(tmp_path / "saved", "{step}", monitor="val_loss", save_top_k=-1)
    callbacks = Plant(21), recovering(judged=25), saving, EarlyStopping("val_loss")
    options = {"val": BATCHES[:1], "val_check_interval": 23, "enable_checkpointing": True}
    assert fit(tmp_path, Scored(), BATCHES[:30], *callbacks, **options).global_step == 30
    assert told(read_run(tmp_path).rewinds) == [(23, 10, 1)]
    assert saving.best_model_score.isfinite()
    assert sound(saving.best_model_path)


class SavesAt(L.Callback):
    def __init__(self, batch_idx, path):
        self.batch_idx, self.path = batch_idx, path

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == self.batch_idx:
            trainer.save_checkpoint(self.path)


def test_a_checkpoint_of_the_users_own_is_named_and_kept(tmp_path, caplog):
    """It is saved in the middle of a step, where the rewind has to wait."""
    own, module = tmp_path / "own.ckpt", Scored()
    fit(tmp_path, module, BATCHES[:90], Plant(21, 27), SavesAt(66, own), recovering(), accumulate_grad_batches=3)
    run = read_run(tmp_path)
    assert told(run.rewinds) == [(23, 10, 1), (30, 10, 0.5)]
    assert [event.spoiled_checkpoints for event in run.rewinds] == [(str(own),), ()]
    assert (own.exists(), run.alerts[1].checkpoint) == (True, None)
    assert f"do not resume from it: {own}" in caplog.text
    assert not is_spoiled(module.state_dict())


def test_the_state_on_which_recovery_gives_up_is_saved(tmp_path):
    saving, module = ModelCheckpoint(tmp_path / "saved", save_last=True), Scored()
    fit(tmp_path, module, BATCHES[:40], Plant(19), recovering(max_rewinds=0), saving, enable_checkpointing=True)
    assert sound(saving.best_model_path)
    torch.testing.assert_close(torch.load(saving.last_model_path, weights_only=True)["state_dict"], module.state_dict())


def test_weights_that_could_not_be_restored_are_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_hstats.health.recovery.copies._thawed", lambda *_, **__: 1 / 0)
    saving = ModelCheckpoint(tmp_path / "saved", "{step}", every_n_train_steps=10)
    made = fit(tmp_path, Scored(), BATCHES[:40], Plant(19), recovering(), saving, enable_checkpointing=True)
    event = read_run(tmp_path).gave_up
    assert (made.global_step, event.restored, "ZeroDivisionError" in event.stop_reason) == (20, False, True)
    assert os.listdir(tmp_path / "saved") == ["step=10.ckpt"]
