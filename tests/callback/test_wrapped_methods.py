"""A subclass may give a wrapped method other arguments and results, and a Trainer keeps its settings."""

from contextlib import suppress

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_hstats import Checks, HStats, SpikeAlerts, read_run
from lightning_hstats.health.recovery.rate import RateCut
from tests.health.recovery.support import BATCHES, Plant, adam, recovering
from tests.support.models import Lit
from tests.support.runs import fit, loader, trainer


class Saving(ModelCheckpoint):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.results, self.reasons = [], []

    def on_train_batch_end(self, trainer, *_):
        metrics = self._monitor_candidates(trainer)
        self.results.append(self._save_topk_checkpoint(trainer, metrics, method="own", callback=None))

    def _save_topk_checkpoint(self, trainer, monitor_candidates, method=None, callback=None):
        previous, self.best_model_path = self.best_model_path, f"{self.dirpath}/{trainer.global_step}.ckpt"
        trainer.save_checkpoint(filepath=self.best_model_path)
        if previous and previous != self.best_model_path:
            self._remove_checkpoint(trainer=trainer, filepath=previous, reason="replaced")
        return method

    def _remove_checkpoint(self, trainer, filepath, reason=None):
        self.reasons.append(reason)
        super()._remove_checkpoint(trainer, filepath)


def test_a_checkpoint_callback_with_other_arguments(tmp_path):
    saving = Saving(tmp_path / "saved")
    fit(tmp_path, adam(), BATCHES[:4], recovering(), saving, enable_checkpointing=True)
    assert (saving.results, saving.reasons) == (["own"] * 4, ["replaced"] * 3)
    assert [path.name for path in tmp_path.glob("saved/*")] == ["4.ckpt"]


def test_a_trainer_and_a_validation_loop_with_other_arguments(tmp_path):
    class Own(L.Trainer):
        def save_checkpoint(self, path=None, *, save="whole"):
            super().save_checkpoint(path or tmp_path / "default.ckpt")
            return save

    class Calling(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            self.results = [trainer.save_checkpoint(), trainer.save_checkpoint(path=tmp_path / "own.ckpt", save="part")]
            self.results.append(trainer.fit_loop.epoch_loop.val_loop.run(1, run=2))

    made = trainer(tmp_path, recovering(), calling := Calling(), limit_val_batches=0)
    made.__class__ = Own
    made.fit_loop.epoch_loop.val_loop.run = lambda first, run: (first, run)
    made.fit(adam(), loader(BATCHES[:2]))
    assert calling.results == ["whole", "part", (1, 2)]
    assert sorted(path.name for path in tmp_path.glob("*.ckpt")) == ["default.ckpt", "own.ckpt"]


def test_a_closure_with_arguments_under_a_lowered_learning_rate():
    class TwoPasses(torch.optim.SGD):
        def step(self, closure):
            return closure(1, backward=False)

    optimizer, cut = TwoPasses([torch.ones(1, requires_grad=True)], lr=1.0), RateCut({"factor": 0.5})
    cut.add(optimizer)
    assert optimizer.step(lambda number, backward: (number, backward)) == (1, False)


class Failing(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        raise ZeroDivisionError


def stopping(name=None):
    return HStats([SpikeAlerts(every_n_steps=5, stop_on="non_finite")], name=name)


STOPS = {
    "an alert": lambda: [stopping()],
    "two callbacks": lambda: [stopping("first"), stopping("second")],
    "recovery": lambda: [recovering(max_rewinds=0)],
    "an exception after the stop": lambda: [stopping(), Failing()],
}


@pytest.mark.parametrize("stop", STOPS)
def test_a_stop_leaves_min_epochs_and_min_steps_as_they_were(tmp_path, stop):
    made = trainer(tmp_path, Plant(2), *STOPS[stop](), min_epochs=2, min_steps=15, max_epochs=3, limit_val_batches=0)
    with suppress(ZeroDivisionError):
        made.fit(adam(), loader(BATCHES[:10]))
    assert (made.global_step, made.min_epochs, made.min_steps) == (5, 2, 15)


def test_after_a_finding_has_stopped_a_fit_the_next_one_waits_for_min_steps(tmp_path):
    class StopsAtOnce(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = True

    callback = HStats([Checks(stop_on="zero_learning_rate")])
    made = trainer(tmp_path, callback, min_steps=130, max_epochs=5, limit_val_batches=0)
    made.fit(Lit(lr=0.0), loader(BATCHES))
    assert (read_run(tmp_path).status, made.global_step < 130) == ("stopped", True)
    made.callbacks = [StopsAtOnce()]
    made.fit(Lit(), loader(BATCHES))
    assert made.global_step == 130
