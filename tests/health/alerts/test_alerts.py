"""Alerts from a real Trainer: their signals, their culprit, their files, and stopping."""

import json
import math
import signal
import socket
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lightning_hstats import HStats, HStatsWarning, PositionLoss, SpikeAlerts, read_run
from tests.health.alerts.faults import BATCHES, Faulty
from tests.support import reference, sharding
from tests.support.models import GPT, Letters, Lit, usual_loss
from tests.support.runs import events, fit, scalars


def watch(directory, module, *others, batches=BATCHES, trainer=None, **settings):
    """The alerts that `on_alert` got."""
    heard = []
    callback = HStats([SpikeAlerts(on_alert=heard.append, **settings), PositionLoss()], tokenizer=Letters())
    fit(directory, module, batches, callback, *others, **trainer or {})
    return heard


def test_signals_follow_their_definitions_with_the_gradient_unclipped(tmp_path):
    watch(tmp_path, Lit(), batches=BATCHES[:1], trainer={"gradient_clip_val": 1e-3})
    (signals,), model = read_run(tmp_path).signals, GPT()
    states = reference.block_outputs(model.blocks, lambda: model(BATCHES[0][:, :-1]))[1]
    norms, jumps = np.linalg.norm(states, axis=3), np.linalg.norm(np.diff(states, axis=2), axis=3)[..., 1:]
    expected = {"first_norm": norms[..., 0].max(1)}
    for name, values in (("norm", norms[..., 1:]), ("jump", jumps)):
        expected |= {name: np.exp(np.log(values).mean((1, 2))), f"{name}_max": values.max((1, 2))}
    for name, values in expected.items():
        np.testing.assert_allclose(signals.per_layer[name][0], values, rtol=1e-5, err_msg=name)
    (loss := usual_loss(model, BATCHES[0])).backward()
    gradient = torch.cat([p.grad.flatten() for p in model.parameters()]).double().norm()
    found = [signals.per_step[name][0] for name in ("loss", "grad_norm", "learning_rate")]
    np.testing.assert_allclose(found, [loss.item(), gradient, 0.01], rtol=1e-5)


@pytest.mark.figures
def test_an_alert_names_its_culprit_everywhere(tmp_path, caplog):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=35, save_top_k=-1)
    remover = LambdaCallback(on_train_batch_start=lambda *_: (tmp_path / "step=105.ckpt").unlink(missing_ok=True))
    (alert,) = watch(tmp_path, Faulty(place=(5, 7)), saver, remover, trainer={"enable_checkpointing": True})
    row = BATCHES[110][5, :-1].tolist()
    assert (alert.step, alert.kind, alert.layer, alert.rank, alert.host) == (110, "spike", 1, 0, socket.gethostname())
    assert (alert.epoch, alert.batch_idx, alert.sample, alert.position, alert.token_id) == (0, 110, 5, 7, row[7])
    assert alert.text == tuple(map(Letters().decode, (row[:7], row[7:8], row[8:])))
    assert (alert.learning_rate, Path(alert.checkpoint).name) == (pytest.approx(1e-3), "step=70.ckpt")
    assert alert.summary.endswith("at step 110, and was back to normal at step 111. The change starts in block 1.")
    assert json.loads(Path(alert.batch_file).read_text())["batches"][0]["ids"] == BATCHES[110][:, :-1].tolist()

    assert "HStats alert: spike at step 110" in caplog.text
    (line,) = map(json.loads, (tmp_path / "alerts.jsonl").read_text().splitlines())
    assert (line["version"], line["step"], line["token_id"]) == (1, 110, row[7])
    run, tags = read_run(tmp_path), events(tmp_path).Tags()
    assert run.alerts == [replace(alert, ended="passed", ended_after=1, advice=run.alerts[0].advice)]
    assert "HStats: the alert of step 110 passed after 1 step." in caplog.text
    assert np.concatenate([signals.steps for signals in run.signals]).tolist() == list(range(130))
    assert run.incidents[0].signals.steps[0] < 100
    assert scalars(tmp_path)["hstats_alerts/count"][129] == 1
    for kind in ("images", "tensors"):
        assert any(tag.startswith("hstats_alerts/step_0000110") for tag in tags[kind])

    assert [(each.step, each.layer) for each in SpikeAlerts().replay(run)] == [(110, 1)]
    assert SpikeAlerts(sensitivity=0.01).replay(run) == []


def test_a_lasting_change_looks_like_one_block(tmp_path):
    (alert,) = watch(tmp_path, Faulty(range(110, 130), 0.3))
    assert (alert.step, alert.kind, alert.layer, alert.checkpoint) == (110, "drop", 1, None)
    assert "one block" in alert.summary


def test_a_jump_of_the_learning_rate_looks_like_the_whole_model(tmp_path):
    def jump(trainer, *_):
        trainer.optimizers[0].param_groups[0]["lr"] = 3.0 if trainer.global_step >= 110 else 1e-3

    alert = watch(tmp_path, Lit(), LambdaCallback(on_train_batch_start=jump))[0]
    assert 110 <= alert.step <= 112
    assert "whole model" in alert.summary


def test_a_nan_on_the_first_step_names_its_token(tmp_path):
    (alert,) = watch(tmp_path, Faulty([0], math.nan, (2, 4)), batches=BATCHES[:30], trainer={"logger": False})
    assert (alert.step, alert.kind, alert.layer, alert.sample, alert.position) == (0, "non_finite", 1, 2, 4)
    (journal,) = tmp_path.glob("hstats_logs/*/alerts.jsonl")
    assert json.loads(journal.read_text(), parse_constant=pytest.fail)["value"] is None


@pytest.mark.slow
def test_a_token_that_recurs_with_100_times_the_norm_is_in_the_histogram_and_raises_nothing(tmp_path):
    module = Lit(lr=1e-3)
    module.model.embed.weight.data[0] *= 150
    batches = [batch.clone() for batch in BATCHES]
    for step in (3, 40, 105, 125):
        batches[step][1, 6] = 0
    fit(tmp_path, module, batches, HStats())
    run = read_run(tmp_path)
    assert run.jumps[-1].norm.max[0] > 50 * run.jumps[-1].norm.p50[0]
    assert not run.alerts


def test_training_text_brings_no_escape_to_the_terminal(tmp_path, caplog):
    class Hostile:
        def decode(self, ids):
            return "\x1b[2J\n@all" * len(ids)

    fit(tmp_path, Faulty([0], math.inf), BATCHES[:1], HStats([SpikeAlerts()], tokenizer=Hostile()))
    (said,) = [record.message for record in caplog.records if "HStats alert" in record.message]
    assert r"\x1b[2J\n@all" in said
    assert "\x1b" not in said


def test_a_failing_handler_ends_nothing(tmp_path):
    module = Faulty([0], math.nan)
    with pytest.warns(HStatsWarning, match="`on_alert` failed: ZeroDivisionError"):
        fit(tmp_path, module, BATCHES[:30], HStats([SpikeAlerts(on_alert=lambda alert: 1 / 0)]))
    assert (len(module.losses), len(read_run(tmp_path).alerts)) == (30, 1)


def test_a_crash_judges_the_steps_that_were_waiting(tmp_path):
    def crash(trainer, *_):
        assert trainer.global_step < 5

    with pytest.raises(AssertionError):
        watch(tmp_path, Faulty([3], math.nan), LambdaCallback(on_train_batch_start=crash))
    assert json.loads((tmp_path / "alerts.jsonl").read_text())["step"] == 3


@pytest.mark.parametrize("saving", [{"every_n_train_steps": 4}, {}], ids=["by step", "by epoch"])
def test_a_stop_costs_no_good_checkpoint(tmp_path, saving):
    module, saver = Faulty([9], math.nan), ModelCheckpoint(tmp_path / "kept", "{step}", save_last=True, **saving)
    options = {"enable_checkpointing": True, "max_epochs": 50}
    (alert,) = watch(tmp_path, module, saver, batches=BATCHES[:4], trainer=options, stop_on="non_finite")
    assert len(module.losses) == 12
    kept = {path.name: torch.load(path, weights_only=True)["global_step"] for path in (tmp_path / "kept").iterdir()}
    assert kept == {"last.ckpt": 8, "step=8.ckpt": 8, "step=4.ckpt": 4}
    assert torch.load(alert.checkpoint, weights_only=True)["global_step"] == 8


def test_a_ruinous_update_just_before_a_save_costs_no_good_checkpoint(tmp_path):
    def ruin(trainer, _module, optimizer):
        optimizer.param_groups[0]["lr"] = math.nan if trainer.global_step == 11 else 1e-3

    others = LambdaCallback(on_before_optimizer_step=ruin), ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4)
    (alert,) = watch(tmp_path, Lit(), *others, trainer={"enable_checkpointing": True}, stop_on="non_finite")
    saved = {path.name: torch.load(path, weights_only=True)["state_dict"] for path in tmp_path.glob("*.ckpt")}
    finite = {name: all(t.isfinite().all() for t in state.values()) for name, state in saved.items()}
    assert finite == {"step=8.ckpt": True, "step=12.ckpt": False}
    assert "an older one is safer" in alert.summary


def test_replaced_checkpoints_are_gone_when_training_ends_well(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4)
    watch(tmp_path, Lit(), saver, batches=BATCHES[:12], trainer={"enable_checkpointing": True}, stop_on="non_finite")
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["step=12.ckpt"]


def test_a_stop_does_not_wait_for_min_epochs(tmp_path):
    module = Faulty([1], math.nan)
    watch(tmp_path, module, trainer={"min_epochs": 2, "max_epochs": 2}, stop_on=["non_finite"], every_n_steps=5)
    assert len(module.losses) == 5


@pytest.mark.slow
def test_a_resumed_run_raises_the_alerts_of_the_unbroken_one(tmp_path):
    saver, epochs = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1), {"batches": BATCHES[:36]}
    whole = watch(tmp_path / "whole", Faulty([110, 135]), trainer={"max_epochs": 4}, **epochs)
    watch(tmp_path / "first", Faulty([]), saver, trainer={"max_epochs": 3, "enable_checkpointing": True}, **epochs)
    options = {"max_epochs": 4, "ckpt_path": tmp_path / "step=108.ckpt"}
    resumed = watch(tmp_path / "second", Faulty([110, 135]), trainer=options, **epochs)
    assert [alert.step for alert in whole] == [110, 135]
    assert [replace(a, batch_file=None, checkpoint=None) for a in resumed] == [
        replace(a, batch_file=None) for a in whole
    ]
    assert Path(resumed[0].checkpoint).name == "step=108.ckpt"


def _spike_on_rank_one(directory):
    module = Faulty([104], place=(2, 3), rank=1)
    batches = BATCHES[:: 1 - 2 * dist.get_rank()]
    heard = watch(
        directory, module, batches=batches, trainer=sharding.options("ddp"), stop_on="spike", every_n_steps=10
    )
    return heard, len(module.losses)


def test_a_spike_on_rank_one_is_named_and_stops_all_ranks_on_the_same_step(tmp_path, on_ranks):
    ([alert], steps), (unheard, other_steps) = on_ranks(_spike_on_rank_one, tmp_path)
    assert (steps, other_steps, unheard) == (110, 110, [])
    assert (alert.step, alert.rank, alert.layer, alert.sample, alert.position) == (104, 1, 1, 2, 3)
    assert alert.token_id == BATCHES[::-1][104][2, 3]
    assert "one rank" in alert.summary


def _nan_on(directory, rank):
    return watch(directory, Faulty([2], math.nan, rank=rank), batches=BATCHES[:5], trainer=sharding.options("ddp"))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_nan_is_not_lost_in_the_maximum_whichever_rank_has_it(tmp_path, on_ranks, rank):
    [alert], _ = on_ranks(_nan_on, tmp_path, rank)
    assert (alert.step, alert.kind, alert.rank, alert.layer) == (2, "non_finite", rank, 1)


def _saved_by_a_signal(directory):
    def interrupt(trainer, *_):
        if trainer.global_step == 3:
            signal.signal(signal.SIGUSR2, lambda number, frame: trainer.save_checkpoint(directory / "signal.ckpt"))
            signal.raise_signal(signal.SIGUSR2)

    others = [LambdaCallback(on_before_backward=interrupt)]
    watch(directory, Lit(), *others, batches=BATCHES[:6], trainer=sharding.options("ddp"))


def test_a_checkpoint_from_a_signal_handler_reduces_nothing(tmp_path, on_ranks):
    on_ranks(_saved_by_a_signal, tmp_path)
    assert torch.load(tmp_path / "signal.ckpt", weights_only=True)["callbacks"]["HStats"]["step"] == 3
    assert [signals.step for signals in read_run(tmp_path).signals] == [5]
