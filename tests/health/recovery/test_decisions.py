"""When a finite run is rewound, and when it is better left alone. The model learns to count."""

from contextlib import suppress

import pytest
import torch

from lightning_hstats import Recorder, Rewind, SpikeAlerts, Stability, read_run
from tests.support.models import GPT, usual_loss
from tests.support.runs import assert_same_weights, weights

pytestmark = pytest.mark.slow

ONSET, STEPS = 130, 200


def batch_at(step, stride=1, words=49):
    """Rows that count up by `stride`, with one token in ten at random."""
    generator = torch.Generator().manual_seed(step)
    rows = (torch.randint(words, (16, 1), generator=generator) + stride * torch.arange(13)) % words
    noise = torch.randint(words, rows.shape, generator=generator)
    return 1 + torch.where(torch.rand(rows.shape, generator=generator) < 0.1, noise, rows)


def train(directory, data=batch_at, rate=lambda step: 1e-2, fault=None, resume_at=None, skipped=(), **settings):
    """Return the model and the run. Without a `directory`, nothing watches it."""
    model = GPT(layers=2)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def start(state=None):
        monitors = [Stability(), SpikeAlerts(every_n_steps=10)]
        return Recorder(model, monitors, log_dir=directory, recovery=Rewind(every_n_steps=20, **settings), state=state)

    recorder = directory and start()
    for step in (step for step in range(STEPS) if step not in skipped):
        if step == resume_at:
            state = recorder.state_dict()
            recorder.close()
            recorder = start(state)
        if fault:
            with torch.no_grad():
                fault(model, step)
        optimizer.param_groups[0]["lr"] = rate(step)
        recorder and recorder.start_batch(data(step))
        (loss := usual_loss(model, data(step))).backward()
        recorder and recorder.before_update(optimizer)
        optimizer.step(), optimizer.zero_grad()
        recorder and recorder.end_batch(loss)
        assert not (recorder and recorder.should_stop)
    recorder and recorder.close()
    return model, directory and read_run(directory)


def other_rule(step):
    """The same tokens as before, so only the loss can tell."""
    return batch_at(step, stride=1 if step < ONSET else 3)


def other_tokens(step):
    return batch_at(step) if step < ONSET else batch_at(step, stride=2, words=7)


@pytest.mark.parametrize("data", [other_rule, other_tokens])
def test_new_data_is_called_that_and_costs_only_the_batches_of_the_trials(tmp_path, caplog, data):
    model, run = train(tmp_path, data)
    assert run.recovery_events == []
    assert (run.alerts[0].step, run.alerts[0].cause, run.alerts[0].ended) == (ONSET, "data", "data")
    assert f"the data changed at step {ONSET}" in caplog.text
    trials = [step for each in run.signals for step in each.steps[each.per_step["trial"] == 1]]
    assert 1 <= len(trials) <= 2
    assert_same_weights(weights(model), weights(train(None, data, skipped=trials)[0]))
    assert [(a.step, a.cause, a.ended) for a in SpikeAlerts().replay(run)] == [
        (a.step, a.cause, a.ended) for a in run.alerts
    ]


def test_a_resume_onto_new_data_trains_on(tmp_path):
    model, run = train(tmp_path, other_tokens, resume_at=ONSET)
    assert (run.recovery_events, run.alerts[0].cause, run.alerts[0].ended) == ([], "data", "data")
    assert_same_weights(weights(model), weights(train(None, other_tokens)[0]))


@pytest.mark.parametrize("bad", [other_rule, other_tokens])
def test_a_stretch_of_bad_data_that_leaves_damage_is_rewound_once_it_has_ended(tmp_path, bad):
    def data(step):
        return bad(step) if step < ONSET + 35 else batch_at(step)

    model, run = train(tmp_path, data)
    (event,) = run.rewinds
    assert (event.to_step, event.lr_factor, event.step >= ONSET + 35) == (120, 1, True)
    assert {alert.ended for alert in run.alerts} == {alert.ended for alert in SpikeAlerts().replay(run)} == {"undone"}
    assert_same_weights(weights(model), weights(train(None, skipped=range(120, event.step))[0]))


def test_damage_that_no_norm_shows_is_found_by_the_trial(tmp_path):
    def shuffle(model, step):
        if step == ONSET:
            model.head.weight.copy_(model.head.weight.roll(1, 0))

    _, run = train(tmp_path, fault=shuffle)
    assert ([event.to_step for event in run.rewinds], run.alerts[0].ended) == ([120], "undone")
    assert run.rewinds[0].step % 10 == 1  # one step after a window


def test_an_interrupt_during_a_trial_leaves_the_latest_weights(tmp_path):
    model = GPT(layers=2)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    monitors, recovery = [Stability(), SpikeAlerts(every_n_steps=10)], Rewind(every_n_steps=20)
    with suppress(KeyboardInterrupt), Recorder(model, monitors, log_dir=tmp_path, recovery=recovery) as recorder:
        for step in range(STEPS):
            latest, head = weights(model), model.head.weight.clone()
            recorder.start_batch(other_rule(step))
            if not torch.equal(model.head.weight, head):
                raise KeyboardInterrupt
            (loss := usual_loss(model, other_rule(step))).backward()
            recorder.before_update(optimizer)
            optimizer.step(), optimizer.zero_grad()
            recorder.end_batch(loss)
    assert read_run(tmp_path).status == "failed"
    assert_same_weights(weights(model), latest)


def test_a_cause_in_the_code_is_neither_rewound_nor_called_data(tmp_path):
    def hook(model, step):
        if step == ONSET:
            model.blocks[1].down.register_forward_hook(lambda _module, _args, output: -20 * output)

    _, run = train(tmp_path, fault=hook)
    assert run.recovery_events == []
    assert "data" not in {each for alert in run.alerts for each in (alert.cause, alert.ended)}


@pytest.mark.parametrize("until", [STEPS, ONSET + 20])
def test_too_high_a_rate_goes_straight_back_to_the_last_healthy_one_and_no_lower(tmp_path, until):
    model, run = train(tmp_path, rate=lambda step: 0.5 if ONSET <= step < until else 1e-2)
    (event,) = run.rewinds
    assert (event.step, event.to_step) == (140, 120)
    assert (event.lr_factor, event.max_lr) == pytest.approx((0.02, 1e-2))
    clean, ids = train(None, skipped=range(120, 140))[0], batch_at(STEPS)
    torch.testing.assert_close(model(ids), clean(ids), rtol=0, atol=1e-3)  # the stored rate is a float32


def test_a_schedule_that_restarts_at_its_peak_keeps_its_rate(tmp_path):
    _, run = train(tmp_path, rate=lambda step: 1e-4 if 60 <= step < ONSET else 2e-2)
    assert run.recovery_events == []


def test_with_its_rewinds_used_up_a_run_that_has_not_diverged_trains_on(tmp_path, caplog):
    def scale(model, step):
        if step in (ONSET, 165):
            model.blocks[1].down.weight.mul_(30 if step == ONSET else 5)

    _, run = train(tmp_path, fault=scale, max_rewinds=1)
    assert (len(run.recovery_events), run.status) == (1, "finished")
    assert "because the limit of `max_rewinds=1` is reached" in caplog.text
