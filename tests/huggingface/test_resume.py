"""A resume finds our state, or says that it has not."""

import shutil

import pytest
from transformers import Trainer

from lightning_hstats import HStatsWarning, PositionLoss, read_run
from lightning_hstats.huggingface import HStatsCallback
from lightning_hstats.transformers_private import calling_trainer
from tests.test_huggingface import trainer

pytestmark = pytest.mark.slow


def train(folder, steps, checkpoint=None, **settings):
    """Return the run's id."""
    made = trainer(
        folder, HStatsCallback([PositionLoss()]), max_steps=steps, save_strategy="steps", save_steps=2, **settings
    )
    made.train(resume_from_checkpoint=checkpoint)
    assert made.state.global_step == steps
    return read_run(folder).run_id


@pytest.fixture
def hidden_checkpoint(monkeypatch):
    """The Trainer keeps `resume_from_checkpoint` in no frame of its own."""
    monkeypatch.setattr(
        "lightning_hstats.huggingface.hstats.calling_trainer", lambda kind: (calling_trainer(kind)[0], [])
    )


def test_the_state_is_found_when_another_method_begins_training(tmp_path, monkeypatch):
    def begin(self, *args):
        return type(self.callback_handler).on_train_begin(self.callback_handler, *args)

    def add_callback(self, callback):
        self.callback_handler.on_train_begin = begin.__get__(self)
        self.callback_handler.add_callback(callback)

    first = train(tmp_path / "first", 2)
    monkeypatch.setattr(Trainer, "add_callback", add_callback)
    assert train(tmp_path / "second", 3, tmp_path / "first/checkpoint-2") == first


def test_the_runs_own_checkpoint_is_found_without_the_stack(tmp_path, hidden_checkpoint):
    first = train(tmp_path, 2)
    assert train(tmp_path, 3, True) == first


def test_another_runs_checkpoint_of_that_step_is_not_taken(tmp_path, hidden_checkpoint):
    first, other = train(tmp_path / "first", 2), train(tmp_path / "other", 2, learning_rate=0.5)
    shutil.rmtree(tmp_path / "other/_hstats")
    with pytest.warns(HStatsWarning, match="resumed at step 2, from a checkpoint that could not be found"):
        assert train(tmp_path / "other", 3, tmp_path / "first/checkpoint-2") not in (first, other)


def test_a_damaged_or_missing_state_is_reported_and_training_continues(tmp_path, caplog):
    first, checkpoint = train(tmp_path / "first", 2), tmp_path / "first/checkpoint-2"
    state = checkpoint / "hstats_state.pt"
    state.write_bytes(state.read_bytes()[:100])
    with pytest.warns(HStatsWarning, match="hstats_state.pt could not be read"):
        assert train(tmp_path / "damaged", 3, checkpoint) != first
    state.unlink()
    assert train(tmp_path / "missing", 3, checkpoint) != first
    assert "has no hstats_state.pt" in caplog.text
