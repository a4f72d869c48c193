"""However Lightning saves, the history holds each update that is in the weights exactly once."""

from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint

from lightning_hstats import HStats, PositionLoss, SpikeAlerts, read_run
from tests.callback.test_execution import Manual
from tests.support.models import Lit, token_batches
from tests.support.runs import fit

BATCHES = token_batches(1) * 8


def at(step, work):
    return lambda trainer, *_: work(trainer) if trainer.fit_loop.epoch_loop.batch_progress.total.ready == step else None


def crash(_trainer):
    raise ZeroDivisionError


def ways(path, batches):
    """Each saves the weights after so many batches. Callbacks that are listed here come before ours."""

    def save(trainer):
        trainer.save_checkpoint(path)

    def saver(**when):
        return ModelCheckpoint(path.parent, path.stem, enable_version_counter=False, **when)

    def stop():
        return LambdaCallback(on_train_batch_start=at(batches + 3, crash))

    on_exception = OnExceptionCheckpoint(path.parent, path.stem)
    return {
        "after a step": ([saver(every_n_train_steps=6), stop()], {}),
        "after a validation": ([saver(), stop()], {"val": BATCHES[:1], "val_check_interval": batches}),
        "before our hook": ([LambdaCallback(on_train_batch_end=at(batches, save)), stop()], {}),
        "at the start of a batch": ([LambdaCallback(on_train_batch_start=at(batches + 1, save)), stop()], {}),
        "on an exception in a step": ([LambdaCallback(on_before_backward=at(batches + 1, crash)), on_exception], {}),
    }


def watching():
    return HStats([SpikeAlerts(every_n_steps=4, ignore="resume"), PositionLoss(every_n_steps=4)])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended")
@pytest.mark.parametrize("setting", ["plain", "accumulating", "manual"])
@pytest.mark.parametrize("way", ways(Path("any"), 0))
def test_each_update_is_in_the_history_once(tmp_path, way, setting):
    per_step, make = 1 + (setting == "accumulating"), Manual if setting == "manual" else Lit
    callbacks, options = ways(
        tmp_path / "saved.ckpt", (3 if (setting, way) == ("manual", "after a step") else 6) * per_step
    )[way]
    options |= {"accumulate_grad_batches": per_step, "enable_checkpointing": True}
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path / "version_0", make(), BATCHES * 2 * per_step, *callbacks, watching(), **options)
    optimizers = 2 if setting == "manual" else 1
    saved = torch.load(tmp_path / "saved.ckpt", weights_only=True)["global_step"] // optimizers
    options |= {"enable_checkpointing": False, "ckpt_path": tmp_path / "saved.ckpt", "max_steps": 12 * optimizers}
    fit(tmp_path / "version_1", make(), BATCHES * 2 * per_step, watching(), **options)
    run = read_run(tmp_path)
    assert run.starts[-1].step == saved
    assert np.concatenate([signals.steps for signals in run.signals]).tolist() == list(range(12))
    curves = [curve for curve in run.losses if curve.split == "train"]
    assert [(curve.step, curve.counts.sum()) for curve in curves] == [(step, 4 * per_step * 48) for step in (3, 7, 11)]


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended")
@pytest.mark.parametrize("make", [Lit, Manual])
def test_the_step_stays_true_over_several_resumes(tmp_path, make):
    path, optimizers = None, 2 if make is Manual else 1
    for number in range(1, 4):
        saver = ModelCheckpoint(tmp_path, f"at-{number}", every_n_train_steps=3 * optimizers)
        options = {"max_steps": 3 * number * optimizers, "ckpt_path": path, "enable_checkpointing": True}
        fit(tmp_path / f"version_{number}", make(), BATCHES * 2, watching(), saver, **options)
        path = saver.best_model_path
    run = read_run(tmp_path)
    assert np.concatenate([signals.steps for signals in run.signals]).tolist() == list(range(9))
    assert not run.abandoned
