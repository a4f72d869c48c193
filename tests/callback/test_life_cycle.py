"""Resuming, saving, copying and ending."""

import copy
import io
import os
import signal
import subprocess
import sys
import time
import weakref

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, WeightAveraging
from lightning.pytorch.tuner import Tuner

from lightning_hstats import HStats, HStatsWarning, JumpNorms, read_run
from tests.support import reference
from tests.support.checks import hook_count, our_threads, train_both
from tests.support.models import GPT, Lit, token_batches
from tests.support.runs import assert_same_scalars, fit, loader, monitors, scalars, trainer

BATCHES = token_batches(3)


def saving(directory, every):
    return ModelCheckpoint(directory, "{step}", every_n_train_steps=every, save_top_k=-1)


def values_of(run, since=0):
    chosen = {tag: pair for tag, pair in run.scalars.items() if not tag.startswith(("hstats_cost", "hstats_alerts"))}
    return {
        tag: (steps[steps >= since].tolist(), values[steps >= since].tolist())
        for tag, (steps, values) in chosen.items()
        if steps[-1] >= since
    }


def test_a_resume_in_mid_window_goes_on_as_the_unbroken_run(tmp_path):
    def callbacks():
        return HStats(monitors(4)), HStats([JumpNorms(every_n_steps=5)], name="second")

    options = {"max_epochs": 3, "enable_checkpointing": True}
    fit(tmp_path / "whole", Lit(), BATCHES, *callbacks(), saving(tmp_path, 3), **options)
    fit(tmp_path / "resumed", Lit(), BATCHES, *callbacks(), ckpt_path=tmp_path / "step=6.ckpt", max_epochs=3)
    for name in ("", "second"):
        whole, resumed = (read_run(tmp_path / place, name=name) for place in ("whole", "resumed"))
        assert resumed.run_id == whole.run_id
        assert values_of(resumed) == values_of(whole, since=6)
    assert [record.step for record in read_run(tmp_path).jumps] == [3, 7, 8]
    assert "second/hstats_jump/token/mean" in scalars(tmp_path / "resumed")


def test_the_probe_is_kept_across_a_resume(tmp_path):
    fit(tmp_path / "first", Lit(), BATCHES, HStats(), saving(tmp_path, 3), enable_checkpointing=True)
    fit(
        tmp_path / "second", Lit(), token_batches(3, seed=5), HStats(), ckpt_path=tmp_path / "step=3.ckpt", max_epochs=2
    )
    assert read_run(tmp_path / "second").jsd[0].token_ids.tolist() == BATCHES[0][:, :-1].flatten().tolist()


@pytest.mark.parametrize("end", [{"max_epochs": 1}, {"max_steps": 3, "max_epochs": -1}], ids=["epochs", "steps"])
def test_what_the_end_of_training_logged_is_not_counted_again(tmp_path, end):
    saver = ModelCheckpoint(tmp_path, "end")
    fit(tmp_path / "first", Lit(), BATCHES, HStats(monitors(4)), saver, enable_checkpointing=True, **end)
    fit(tmp_path / "second", Lit(), BATCHES, HStats(monitors(4)), ckpt_path=tmp_path / "end.ckpt", max_epochs=2)
    steps, tokens = read_run(tmp_path).scalars["hstats_loss/train/tokens"]
    assert (steps.tolist(), tokens.tolist()) == ([2, 3, 5], [3 * 48, 48, 2 * 48])


def test_a_resume_with_other_periods(tmp_path):
    fit(tmp_path / "first", Lit(), BATCHES, HStats(), saving(tmp_path, 3), enable_checkpointing=True, max_epochs=2)
    fit(tmp_path / "second", Lit(), BATCHES, HStats(monitors(2)), ckpt_path=tmp_path / "step=3.ckpt", max_epochs=2)
    run = read_run(tmp_path / "second")
    assert [signals.steps.tolist() for signals in run.signals] == [[3], [4, 5]]
    assert [curve.counts.sum() for curve in run.losses] == [4 * 48, 2 * 48]


def test_a_resume_from_a_checkpoint_made_without_the_callback(tmp_path):
    fit(tmp_path / "first", Lit(lr=0), BATCHES, saving(tmp_path, 3), enable_checkpointing=True)
    fit(tmp_path / "second", Lit(), BATCHES, HStats(monitors(6)), ckpt_path=tmp_path / "step=3.ckpt", max_epochs=2)
    (record,) = read_run(tmp_path / "second").jumps
    assert record.step == 5
    reference.of_gpt(GPT(), BATCHES).check_jumps(record)


def state_size(directory, steps):
    made = fit(
        directory, Lit(lr=0), BATCHES[:1] * steps, HStats(), saving(directory, steps - 1), enable_checkpointing=True
    )
    buffer = io.BytesIO()
    torch.save(torch.load(made.checkpoint_callback.best_model_path, weights_only=True)["callbacks"]["HStats"], buffer)
    return buffer.tell()


@pytest.mark.slow
def test_the_state_is_small_and_does_not_grow_with_the_steps(tmp_path):
    short, long = state_size(tmp_path / "short", 30), state_size(tmp_path / "long", 330)
    assert long < 1.05 * short < 50_000


def test_a_state_of_a_newer_version_is_left_with_a_warning():
    with pytest.warns(HStatsWarning, match="version 99.*Upgrade"):
        HStats().load_state_dict({"version": 99})


def test_copies_and_saved_models_feed_nothing_and_need_no_hook(tmp_path):
    def meddle(_trainer, module, batch, _index):
        buffer = io.BytesIO()
        torch.save(module.model, buffer)
        for twin in (copy.deepcopy(module.model), torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)):
            assert torch.equal(twin(batch), copy.deepcopy(twin)(batch))

    def others():
        return [LambdaCallback(on_train_batch_start=meddle), WeightAveraging()]

    train_both(tmp_path / "copied", Lit, BATCHES, others=others)
    fit(tmp_path / "plain", Lit(), BATCHES, HStats(monitors(1)))
    assert_same_scalars(tmp_path / "copied", tmp_path / "plain")


def test_evaluation_and_the_tuner_leave_the_training_figures_alone(tmp_path):
    val, module, callback = token_batches(2, seed=1), Lit(), HStats(monitors(2), probe=BATCHES[0])
    made = trainer(tmp_path / "busy", callback, num_sanity_val_steps=2, val_check_interval=1)
    made.validate(module, loader(val), verbose=False)
    Tuner(made).lr_find(module, loader(BATCHES), loader(val), num_training=3, update_attr=False)
    made.fit(module, loader(BATCHES), loader(val))
    fit(tmp_path / "plain", Lit(), BATCHES, HStats(monitors(2), probe=BATCHES[0]))
    busy, plain = (values_of(read_run(tmp_path / name)) for name in ("busy", "plain"))
    assert {tag: values for tag, values in busy.items() if "/val/" not in tag} == plain


def test_one_callback_serves_a_second_run_afresh(tmp_path):
    callback = HStats(monitors(2))
    for name in ("first", "second"):
        fit(tmp_path / name, Lit(), BATCHES, callback)
    assert_same_scalars(tmp_path / "second", tmp_path / "first")
    assert read_run(tmp_path / "first").run_id != read_run(tmp_path / "second").run_id


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_nothing_outlives_a_fit_that_raises(tmp_path, error):
    def fail(_trainer, _module, _loss):
        if len(module.losses) == 3:
            raise error

    module, made = Lit(), trainer(tmp_path, HStats(), LambdaCallback(on_before_backward=fail), limit_val_batches=0)
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises((RuntimeError, SystemExit)):
        made.fit(module, loader(BATCHES))
    signal.signal(signal.SIGINT, handler)
    assert (hook_count(module), our_threads(), "save_checkpoint" in vars(made)) == (0, [], False)
    assert read_run(tmp_path).signals[0].steps.tolist() == [0, 1]


def test_no_block_output_is_kept_alive(tmp_path):
    module, outputs, alive = Lit(), [], []
    for block in module.model.blocks:
        block.register_forward_hook(lambda _m, _a, output: outputs.append(weakref.ref(output.untyped_storage())))

    def count(*_):
        alive.append(sum(output() is not None for output in outputs))

    fit(tmp_path, module, BATCHES, HStats(monitors(2)), LambdaCallback(on_train_batch_end=count))
    assert alive == [0, 0, 0]


def test_an_unwritable_log_directory_costs_one_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(HStatsWarning, match="Cannot write to") as warned:
        train_both(tmp_path / "run", Lit, BATCHES, HStats(monitors(1), log_dir=tmp_path / "file/below"))
    assert sum(each.category is HStatsWarning for each in warned) == 1
    assert list(scalars(tmp_path / "run")["hstats_jump/token/count"]) == [0, 1, 2]


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 0.0])
def test_states_that_are_not_finite_or_zero_never_raise(tmp_path, value):
    module = Lit(lr=0)
    module.model.blocks[1].register_forward_hook(lambda _m, _a, output: output * 0 + value)
    fit(tmp_path, module, BATCHES, HStats(monitors(3)))
    norm = read_run(tmp_path).jumps[0].norm
    assert (norm.non_finite if value else norm.zeros)[1] == 3 * 48
    assert all(np.isfinite(list(values.values())).all() for values in scalars(tmp_path).values())


_KILLED = """
import sys
from lightning_hstats import HStats
from tests.support.models import Lit, token_batches
from tests.support.runs import fit, monitors
fit(sys.argv[1], Lit(lr=0), token_batches(1) * 100_000, HStats(monitors(1)))
"""


@pytest.mark.slow
def test_a_killed_run_opens_up_to_its_last_whole_record(tmp_path, pytestconfig):
    process = subprocess.Popen([sys.executable, "-c", _KILLED, tmp_path], cwd=pytestconfig.rootpath)
    try:
        while process.poll() is None and sum(os.path.getsize(f) for f in tmp_path.glob("*tfevents*")) < 200_000:
            time.sleep(0.05)
    finally:
        process.kill()
    assert process.wait() == -signal.SIGKILL
    run = read_run(tmp_path)
    assert [record.step for record in run.jumps] == list(range(len(run.jumps)))
    reference.of_gpt(GPT(), token_batches(1)).check_jumps(run.jumps[-1])
    assert not run.skipped


def test_an_older_checkpoint_is_evaluated_at_its_step_and_within_its_run(tmp_path):
    batches, module = token_batches(4), Lit()
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    first = fit(tmp_path, module, batches, HStats(), saver, max_epochs=2, enable_checkpointing=True)
    older = {"ckpt_path": tmp_path / "step=4.ckpt", "weights_only": True, "verbose": False}
    first.test(module, loader(batches), **older)
    first.fit_loop.max_epochs = 3
    first.fit(module, loader(batches))
    trainer(tmp_path, HStats()).validate(Lit(), loader(batches), **older)
    curves = [(curve.split, curve.step) for curve in read_run(tmp_path).losses if curve.split != "test"]
    assert curves == [("val", 4), ("train", 7), ("train", 11)]
