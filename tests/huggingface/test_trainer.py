"""The Trainer's options that move the weights, start again, or hold validation data."""

import random
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset
from transformers import default_data_collator

from lightning_hstats import JumpNorms, LayerJSD, read_run
from lightning_hstats.huggingface import HStatsCallback
from lightning_hstats.kernels.choice import PassMeter
from lightning_hstats.records.reading.verdict import judge
from tests.support.checks import hook_count, our_threads
from tests.support.runs import assert_same_scalars, assert_same_weights, monitors, weights
from tests.test_huggingface import ROWS, trainer

pytestmark = pytest.mark.slow


def run_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@pytest.mark.parametrize("place", ["our hook", "the model", "the model, later"])
def test_a_search_for_the_batch_size_goes_on_and_leaves_one_run(tmp_path, monkeypatch, place):
    callback = HStatsCallback(monitors(1))
    made = trainer(tmp_path, callback, auto_find_batch_size=True, max_steps=3)

    too_large = []

    def limit(states):
        is_due = place != "the model, later" or made.state.global_step == 1
        if is_due and len(states) > 2 and torch.is_grad_enabled() == (place != "our hook"):
            too_large.append(weakref.ref(states))
            run_out_of_memory()

    if place == "our hook":
        add = PassMeter.add
        monkeypatch.setattr(PassMeter, "add", lambda meter, states: limit(states) or add(meter, states))
    else:
        made.model.model.norm.register_forward_pre_hook(lambda _module, args: limit(args[0]))
    held, get_loader = [], made.get_train_dataloader  # which each attempt calls first
    made.get_train_dataloader = lambda: held.extend(each() for each in too_large) or get_loader()
    made.train()
    assert held == [None] * 3
    run = read_run(tmp_path)
    assert (made.state.train_batch_size, run.status) == (2, "finished")
    assert [(curve.step, curve.counts.sum()) for curve in run.losses] == [(0, 24), (1, 24), (2, 24)]
    assert ("Resumed" in judge(run).text) == (place == "the model, later")


def test_the_last_report_is_of_the_last_weights_and_not_of_the_best(tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2, "max_steps": 6}
    settings |= {"metric_for_best_model": "loss", "greater_is_better": True, "learning_rate": 0.1}
    for loads in (False, True):
        made = trainer(tmp_path / str(loads), HStatsCallback(), load_best_model_at_end=loads, **settings)
        made.train()
    assert made.state.best_global_step < 6
    assert_same_scalars(tmp_path / "True/_hstats", tmp_path / "False/_hstats", rtol=1e-6)


class Counting(Dataset):
    reads = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        Counting.reads += 1
        return ROWS[-1]


class Drawing:
    """A collator with state of its own, which also draws from every global generator."""

    def __init__(self):
        self.calls, self.generator = 0, torch.Generator().manual_seed(0)

    def __call__(self, rows):
        batch = default_data_collator(rows)
        self.calls += 1
        noise = self.calls + random.randrange(9) + np.random.randint(9) + torch.randint(9, (), generator=self.generator)
        batch["labels"][:, 1 + noise % 9] = -100
        return batch


def test_the_default_probe_is_held_out_and_taking_it_changes_nothing(tmp_path):
    trained = []
    for callbacks in ([], [HStatsCallback([LayerJSD()])]):
        made = trainer(tmp_path, *callbacks, max_steps=3)
        made.eval_dataset, made.data_collator = {"a": [row | {"unused": "text"} for row in ROWS[-4:]]}, Drawing()
        made.train()
        trained.append(weights(made.model))
    assert_same_weights(*trained)
    assert read_run(tmp_path).jsd[0].token_ids.tolist() == torch.cat([row["input_ids"] for row in ROWS[-4:]]).tolist()


@pytest.mark.parametrize("data", [Counting(), [{"input_ids": torch.tensor([9999, 1]), "labels": torch.tensor([1, 1])}]])
def test_validation_data_that_run_code_or_do_not_fit_are_no_probe(tmp_path, data):
    made = trainer(tmp_path, HStatsCallback([LayerJSD()]), max_steps=1)
    made.eval_dataset = data
    made.train()
    assert Counting.reads == 0
    assert read_run(tmp_path).jsd[0].token_ids.tolist() == torch.cat([row["input_ids"] for row in ROWS[:4]]).tolist()


def test_an_exception_in_the_evaluation_at_the_start_is_recorded(tmp_path):
    made = trainer(tmp_path, HStatsCallback([JumpNorms()]), eval_on_start=True)
    made.compute_metrics = lambda _: 1 / 0
    with pytest.raises(ZeroDivisionError):
        made.train()
    assert (read_run(tmp_path).error, our_threads(), hook_count(made.model)) == ("ZeroDivisionError", [], 0)
