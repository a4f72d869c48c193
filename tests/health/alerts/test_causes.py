"""The likely cause of an alert, with faults that are planted in a real Trainer."""

import json
from dataclasses import replace

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lightning_hstats import HStats, Recorder, SpikeAlerts, Stability, read_run
from lightning_hstats.records.reading.verdict import judge
from tests.health.alerts.faults import BATCHES, Faulty
from tests.support.families import dict_batches, family
from tests.support.models import GPT, Lit, usual_loss
from tests.support.runs import fit

pytestmark = pytest.mark.slow


def alerts_of(directory, module, fault=None, batches=BATCHES, every=50):
    """`fault(model, optimizer)` is called before step 110."""

    def plant(trainer, *_):
        if fault and trainer.global_step == 110:
            with torch.no_grad():
                fault(module.model, trainer.optimizers[0])

    callback = HStats([Stability(every_n_steps=every), SpikeAlerts()])
    fit(directory, module, batches, callback, LambdaCallback(on_train_batch_start=plant))
    return read_run(directory).alerts


def adam(model=None, lr=1e-3):
    return Lit(model, lr=lr, optimizer=torch.optim.AdamW)


def lose_variance(_model, optimizer):
    for state in optimizer.state.values():
        state["exp_avg_sq"].zero_()


@pytest.mark.parametrize(
    ("fault", "cause", "evidence"),
    [
        (lambda model, _: model.blocks[1].down.weight.mul_(50), "weights", "weight_norm"),
        (lambda model, _: model.embed.weight[7].mul_(1000), "weights", "outer_weight_norm"),
        (lambda _, optimizer: optimizer.param_groups[0].update(lr=0.1), "learning_rate", "learning_rate"),
        (lose_variance, "optimizer", "update_ratio"),
    ],
)
def test_a_fault_gets_its_cause_with_evidence_and_advice_everywhere(tmp_path, caplog, fault, cause, evidence):
    alert = alerts_of(tmp_path, adam(), fault)[0]
    assert (alert.step, alert.cause, alert.evidence[0].signal) == (110, cause, evidence)
    assert alert.evidence[0].after > 3 * alert.evidence[0].before
    for line in (
        f"likely cause: {cause.replace('_', ' ')}",
        f"evidence: {alert.evidence[0]}",
        f"advice: {alert.advice}",
    ):
        assert line in caplog.text
    line = json.loads((tmp_path / "alerts.jsonl").read_text().splitlines()[0])
    assert (line["cause"], line["advice"], line["evidence"][0]) == (cause, alert.advice, vars(alert.evidence[0]))
    assert SpikeAlerts().replay(read_run(tmp_path))[0].cause == cause


def test_a_batch_of_one_repeated_token_is_data(tmp_path):
    module, batches = adam(), list(BATCHES)
    module.model.embed.weight.data[0] *= 5
    batches[110] = torch.zeros_like(batches[110])
    (alert,) = alerts_of(tmp_path, module, batches=batches)
    assert (alert.step, alert.cause, alert.evidence[0].signal) == (110, "data", "distinct_tokens")


def test_a_glitch_in_one_block_is_blamed_on_that_block_and_not_on_the_batch(tmp_path):
    (alert,) = alerts_of(tmp_path, Faulty())
    assert (alert.layer, alert.cause, alert.ended, alert.ended_after) == (1, "block", "passed", 1)
    assert "one block" in alert.summary
    assert "batch" not in alert.summary + alert.advice


@pytest.mark.parametrize(("name", "by_attention"), [("llama", True), ("qwen3", False)], ids=["plain", "QK-norm"])
def test_a_divergence_is_blamed_on_attention_only_where_its_logits_grow(tmp_path, name, by_attention):
    alerts = alerts_of(tmp_path, adam(family(name, initializer_range=0.02), lr=0.3), batches=dict_batches(50))
    assert alerts[0].raised_at < 25
    assert {alert.cause for alert in alerts} == {"learning_rate", *["attention"] * by_attention}


def test_a_router_that_collapses_is_named(tmp_path):
    model = family("mixtral", num_local_experts=8)

    def collapse(*_):
        model.model.layers[1].mlp.gate.weight.zero_()

    alerts = alerts_of(tmp_path, adam(model, lr=0), collapse, dict_batches(125, rows=8), every=25)
    assert {alert.cause for alert in alerts} == {"router"}
    assert alerts[0].layer == 1


def _loop(directory, steps, saved=None, lose=None):
    """A plain loop with a warm-up, from a checkpoint of which `lose` names the part that is not restored."""
    model = GPT()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.02, total_iters=30)
    parts = {"weights": model, "optimizer": optimizer, "schedule": schedule}
    for name, part in parts.items() if saved else ():
        if name == "optimizer" == lose:
            saved[name]["state"] = {}
        if name == "schedule" == lose:
            optimizer.param_groups[0]["lr"] = 2e-4
        elif not name == "weights" == lose:
            part.load_state_dict(saved[name])
    with Recorder(model, [SpikeAlerts()], log_dir=directory, state=saved and saved["recorder"]) as recorder:
        for step in steps:
            batch = BATCHES[step - steps[0] if lose == "data" else step].sort().values
            recorder.start_batch(batch)
            (loss := usual_loss(model, batch)).backward()
            recorder.before_update(optimizer)
            optimizer.step(), optimizer.zero_grad(), schedule.step()
            recorder.end_batch(loss)
        return {name: part.state_dict() for name, part in (parts | {"recorder": recorder}).items()}


@pytest.mark.parametrize("at", [60, 105])
@pytest.mark.parametrize(
    ("lose", "signal"),
    [
        (None, None),
        ("optimizer", "optimizer_state"),
        ("schedule", "learning_rate"),
        ("data", "data_position"),
        ("weights", ""),
    ],
)
def test_a_resume_that_loses_something_says_what(tmp_path, at, lose, signal):
    _loop(tmp_path, range(at, at + 20), _loop(tmp_path, range(at)), lose)
    run = read_run(tmp_path)
    assert [(alert.step, alert.cause) for alert in run.alerts] == [(at, "resume")] * bool(lose)
    assert not signal or (run.alerts[0].kind, run.alerts[0].signal) == ("resume", signal)
    assert [alert.step for alert in SpikeAlerts().replay(run)] == [at] * bool(lose)
    if lose:
        verdict = judge(run)
        assert (verdict.level, "Unstable" in verdict.text) == (("unsure", False) if lose == "data" else ("bad", True))


class Stepped(Lit):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.1)]


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended")
@pytest.mark.parametrize(("saving", "step", "signals"), [(None, 10, []), (5, 10, []), (5, 15, ["data_position"])])
def test_a_trainer_resumes_quietly_between_epochs_but_repeats_its_data_within_one(tmp_path, saving, step, signals):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=saving)
    fit(tmp_path / "a", Stepped(), BATCHES[:10], HStats(), saver, max_epochs=2, enable_checkpointing=True)
    fit(tmp_path / "b", Stepped(), BATCHES[:10], HStats(), max_epochs=3, ckpt_path=tmp_path / f"step={step}.ckpt")
    assert [alert.signal for alert in read_run(tmp_path / "b").alerts] == signals


def test_thawing_weights_or_a_loss_scalers_overflow_raises_nothing(tmp_path):
    model, scaler = GPT(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    with Recorder(model, [SpikeAlerts(), Stability()], log_dir=tmp_path) as recorder:
        for step, batch in enumerate(BATCHES):
            model.embed.requires_grad_(step >= 105), model.blocks[0].requires_grad_(step >= 105)
            recorder.start_batch(batch)
            scaler.scale((loss := usual_loss(model, batch)) * (1e38 if step == 115 else 1)).backward()
            recorder.before_update(optimizer, scaler)
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            recorder.end_batch(loss)
    run = read_run(tmp_path)
    assert run.signals[4].per_layer["block_grad_norm"][15, 1] == float("inf")
    assert not run.alerts


def test_a_fault_at_the_end_of_a_window_is_told_alike_and_as_soon(tmp_path):
    """Windows of 111 steps end with the fault's step."""
    found = []
    for every in (1, 25, 111):
        heard, module = [], Faulty(range(110, 130))
        monitor = SpikeAlerts(every_n_steps=every, on_alert=lambda _, m=module, h=heard: h.append(len(m.losses)))
        fit(tmp_path / str(every), module, BATCHES, HStats([monitor]))
        (alert,) = read_run(tmp_path / str(every)).alerts
        found.append(replace(alert, batch_file=None))
        assert heard == [125 if every == 25 else 116]
    assert found[0] == found[1] == found[2]
    assert (found[0].cause, found[0].ended, found[0].ended_after) == ("weights", "lasted", 20)


def test_the_entropy_of_the_output_follows_its_definition_and_its_collapse_is_named(tmp_path):
    def reward_one_token(model, batch):
        return -model(batch[:, :-1]).log_softmax(-1)[..., 7].mean()

    module = adam(lr=1e-2)
    module.loss_fn = reward_one_token
    fit(tmp_path, module, BATCHES[:50], HStats([Stability(every_n_steps=25), SpikeAlerts()], probe=BATCHES[0]))
    run = read_run(tmp_path)
    expected = torch.distributions.Categorical(logits=module.model(BATCHES[0][:, :-1]).double()).entropy().mean()
    assert run.signals[-1].per_step["output_entropy"][-1] == pytest.approx(expected.item(), rel=0.02)
    assert ("output_entropy", "collapse") in [(alert.signal, alert.cause) for alert in run.alerts]


def test_an_alert_that_waits_across_a_resume_is_read_back_once(tmp_path):
    model, state = GPT(), None
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for steps in (range(112), range(112, 130)):
        with Recorder(model, [SpikeAlerts()], log_dir=tmp_path, state=state) as recorder:
            for step in steps:
                if step == 110:
                    model.blocks[1].down.weight.data *= 30
                recorder.start_batch(BATCHES[step])
                (loss := usual_loss(model, BATCHES[step])).backward()
                recorder.before_update(optimizer)
                optimizer.step(), optimizer.zero_grad()
                recorder.end_batch(loss)
            state = recorder.state_dict()
    (alert,) = read_run(tmp_path).alerts
    assert (alert.step, alert.ended, alert.ended_after) == (110, "lasted", 20)
    assert "still high at step 115" in alert.summary


@pytest.mark.parametrize("growth", [1.2, 1.5])
def test_a_rate_that_grows_on_each_step_is_the_cause_and_no_batches_are_to_be_skipped(tmp_path, growth):
    def grow(trainer, *_):
        trainer.optimizers[0].param_groups[0]["lr"] = 1e-3 * growth ** max(0, trainer.global_step - 104)

    callback = HStats([Stability(), SpikeAlerts()])
    fit(tmp_path, adam(), BATCHES, callback, LambdaCallback(on_train_batch_start=grow))
    alerts = read_run(tmp_path).alerts
    assert (alerts[0].cause, alerts[0].evidence[0].before) == ("learning_rate", pytest.approx(1e-3))
    assert not any("skip" in alert.advice for alert in alerts)


class TwoOptimizers(Lit):
    """Muon for the blocks' matrices, and AdamW for the rest, with a far higher rate for the embedding."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(loss := usual_loss(self.model, batch))
        for optimizer in self.optimizers():
            optimizer.step(), optimizer.zero_grad()
        return loss

    def configure_optimizers(self):
        matrices = [each for each in self.model.blocks.parameters() if each.ndim == 2]
        rest = [each for each in self.parameters() if each.ndim == 1]
        groups = [{"params": rest, "lr": 1e-4}, {"params": self.model.embed.parameters(), "lr": 0.03}]
        return torch.optim.Muon(matrices, lr=1e-3, ns_steps=1), torch.optim.AdamW(groups)


@pytest.mark.parametrize(
    ("fault", "cause", "rate"),
    [
        (lambda model, _: model.blocks[1].down.weight.mul_(500), "weights", 1e-3),
        (lambda _, muon: muon.param_groups[0].update(lr=0.025), "learning_rate", 0.025),
    ],
)
def test_an_alert_quotes_the_rate_of_its_block(tmp_path, fault, cause, rate):
    alert = alerts_of(tmp_path, TwoOptimizers(), fault)[0]
    assert (alert.cause, alert.learning_rate) == (cause, pytest.approx(rate))
    assert SpikeAlerts().replay(read_run(tmp_path))[0].learning_rate == alert.learning_rate


def test_rates_that_are_tensors_are_quoted_by_block(tmp_path):
    def by_block(_parameters, lr):
        groups = [{"params": block.parameters(), "lr": torch.tensor(lr / 2**i)} for i, block in enumerate(blocks)]
        return torch.optim.SGD(groups)

    module = Faulty([3], float("nan"))
    module.optimizer_class, blocks = by_block, module.model.blocks
    (alert,) = alerts_of(tmp_path, module, batches=BATCHES[:5])
    assert (alert.layer, alert.learning_rate) == (1, pytest.approx(5e-4))
