"""Changing one setting, under every host."""

import pytest

from benchmarks.checks import parts
from lightning_hstats import (
    HStats,
    JumpNorms,
    LayerJSD,
    Recorder,
    Rewind,
    SetupError,
    SpikeAlerts,
    Trajectories,
    inspect_model,
    read_run,
)
from tests.support.models import GPT, Lit, token_batches
from tests.support.runs import fit

DEFAULTS = ("JumpNorms", "PositionLoss", "LayerJSD", "SpikeAlerts", "Stability", "Checks", "DataLoss")


def in_lightning(folder, **settings):
    fit(folder, Lit(), token_batches(6), HStats(**settings))


def in_a_loop(folder, **settings):
    model = parts.GPT()
    optimizer = parts.adam(model)
    with Recorder(model, log_dir=folder, **settings) as recorder:
        for batch in parts.text(6):
            recorder.start_batch(batch)
            (loss := parts.usual_loss(model, batch)).backward()
            recorder.before_update(optimizer)
            optimizer.step()
            optimizer.zero_grad()
            recorder.end_batch(loss)


def in_the_trainer(folder, **settings):
    from transformers import Trainer, TrainingArguments

    from lightning_hstats.huggingface import HStatsCallback

    rows = [parts.labelled(row) for ids in parts.text(6) for row in ids]
    arguments = TrainingArguments(folder, 4, 1, use_cpu=True, save_strategy="no", report_to=[], disable_tqdm=True)
    callback = HStatsCallback(log_dir=folder, **settings)
    Trainer(parts.hugging_face(), arguments, train_dataset=rows, callbacks=[callback]).train()


@pytest.mark.slow
@pytest.mark.parametrize("train", [in_lightning, in_a_loop, in_the_trainer])
def test_extra_monitors_join_or_replace_the_defaults_whose_period_can_be_set(tmp_path, train):
    train(tmp_path, extra=[Trajectories(), LayerJSD(every_n_steps=3)], every_n_steps=2)
    run = read_run(tmp_path)
    assert run.starts[0].monitors == (*DEFAULTS, "Trajectories")
    assert [record.step for record in run.jumps] == [record.step for record in run.losses] == [1, 3, 5]
    assert [record.step for record in run.jsd] == [0, 2, 5]
    assert [record.step for record in run.signals] == [5]


def test_extra_monitors_join_a_list_which_keeps_its_periods(tmp_path):
    in_lightning(tmp_path, monitors=[JumpNorms()], extra=[SpikeAlerts()], every_n_steps=2, recovery=Rewind())
    run = read_run(tmp_path)
    assert run.starts[0].monitors == ("JumpNorms", "SpikeAlerts")
    assert [record.step for record in run.jumps] == [5]


def test_inspect_model_takes_extra_monitors():
    run = inspect_model(GPT(), token_batches(1), extra=[LayerJSD(threshold=0.25)])
    assert (run.jsd[0].threshold, len(run.losses)) == (0.25, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"extra": LayerJSD()}, "`extra` must be a list"),
        ({"extra": [LayerJSD(), LayerJSD()]}, "`extra` lists LayerJSD twice"),
        ({"every_n_steps": 0}, "`every_n_steps` must be"),
    ],
)
def test_a_bad_setting_is_refused(settings, message):
    with pytest.raises(SetupError, match=message):
        HStats(**settings)
