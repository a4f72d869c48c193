"""A subclass may give a wrapped method other arguments and results, and a Trainer keeps its settings."""

import inspect

import pytest
import torch
from transformers import Trainer, TrainerCallback

from lightning_hstats import PositionLoss, read_run
from lightning_hstats.huggingface import HStatsCallback
from tests.health.recovery.test_huggingface import ROWS, made_for, nan, recovering
from tests.test_huggingface import Spoiling


class RequiresMore(Trainer):
    """It saves by itself, with an argument that the Trainer does not have."""

    def _maybe_log_save_evaluate(self, *_, **__):
        if self.control.should_save:
            self.results.append(self.call_save())
            self.control.should_save = False

    def _save_checkpoint(self, model, trial, tag, **options):
        super()._save_checkpoint(model, trial)
        return tag, options


class RuinsAfterUpdate(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_optimizer_step(self, args, state, control, model, **_):
        if state.global_step == self.step:
            nan(model)


@pytest.mark.parametrize("by_name", [False, True])
def test_save_checkpoint_with_more_arguments(tmp_path, by_name):
    def call_save():
        if by_name:
            return made._save_checkpoint(model=made.model, trial=None, tag="own", save_checkpoint=1, method=2)
        return made._save_checkpoint(made.model, None, "own", save_checkpoint=1, method=2)

    settings = {"save_strategy": "steps", "save_steps": 19}
    made = made_for(tmp_path, ROWS[: 4 * 22], RuinsAfterUpdate(18), recovering(), **settings)
    made.__class__, made.results, made.call_save = RequiresMore, [], call_save
    made.train()
    assert made.results == [("own", {"save_checkpoint": 1, "method": 2})] * 2
    saved = sorted(path.parent.name for path in tmp_path.glob("*checkpoint-*/hstats_state.pt"))
    assert saved == ["checkpoint-20", "checkpoint-22", "spoiled-checkpoint-19"]


class CallsOtherwise(Trainer):
    def evaluate(self, *_, **__):
        return self.evaluation_loop(self.get_eval_dataloader(), "Evaluation", True, None, "eval_own").metrics

    def _evaluate(self, *args, **kwargs):
        return self.evaluate()

    def _run_epoch(self, **arguments):
        self.signature = inspect.signature(self.training_step)
        batch = next(iter(arguments["train_dataloader"]))
        self.own = self.prediction_step(inputs=batch, model=self.model, prediction_loss_only=True, prediction_step=1)
        return super()._run_epoch(**arguments)

    def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None, prediction_step=None):
        return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)


def test_arguments_by_position_or_by_name_and_the_signature(tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 2}
    made = made_for(tmp_path, ROWS[:8], HStatsCallback([PositionLoss(every_n_steps=2)]), **settings)
    made.__class__ = CallsOtherwise
    made.train()
    assert made.signature == inspect.signature(made.training_step)
    assert made.own[0].isfinite()
    assert {curve.split for curve in read_run(tmp_path).losses} == {"train", "val_own"}


def test_a_checkpoint_that_recovery_saves_has_the_trainers_own_arguments(tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 10, "save_total_limit": 1}
    made = made_for(tmp_path, ROWS[:120], Spoiling(22, nan), recovering(max_rewinds=0), **settings)
    made.train()
    stored = [torch.load(path, weights_only=False) for path in tmp_path.glob("checkpoint-*/training_args.bin")]
    assert [each.save_total_limit for each in (made.args, *stored)] == [1, 1, 1]
