"""The three ways to a token's loss, each against the model's own logits."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_hstats import (
    Checks,
    HStats,
    HStatsWarning,
    JumpNorms,
    LayerJSD,
    Monitor,
    PositionLoss,
    Recorder,
    read_run,
)
from lightning_hstats.kernels.choice import Kernels
from tests.support.models import GPT, Lit, cross_entropy, token_batches
from tests.support.runs import fit

BATCHES = token_batches(6)
CALLS = []  # the type of each output of a `Fused` head


def reference(batches, scale=1.0):
    """The mean loss at each position, and the mean log Z, of an untrained `GPT`."""
    ids = torch.cat(batches)
    with torch.no_grad():
        logits = GPT()(ids[:, :-1]).double() * scale
    return F.cross_entropy(logits.mT, ids[:, 1:], reduction="none").mean(0), float(logits.logsumexp(2).mean())


def assert_curve(curve, batches, scale=1.0):
    losses, log_z = reference(batches, scale)
    assert curve.counts.tolist() == [4 * len(batches)] * 12
    np.testing.assert_allclose(curve.loss, losses, rtol=1e-5)
    assert curve.log_z == pytest.approx(log_z, rel=1e-5)


@pytest.fixture
def scored(monkeypatch):
    """The logits that have been read in full."""
    calls, score = [], Kernels.token_losses
    monkeypatch.setattr(Kernels, "token_losses", lambda *args: (calls.append(1), score(*args))[1])
    return calls


READ = {
    "flat": lambda logits, targets: cross_entropy(logits, targets),
    "classes second": lambda logits, targets: F.cross_entropy(logits.mT, targets),
    "time first": lambda logits, targets: cross_entropy(logits.transpose(0, 1), targets.T),
    "smoothed, scaled and with a z-loss": lambda logits, targets: (
        F.cross_entropy(logits.flatten(0, 1), targets.flatten(), label_smoothing=0.1) / 4
        + 1e-4 * logits.logsumexp(2).square().mean()
    ),
    "by hand": lambda logits, targets: -logits.log_softmax(2).gather(2, targets[..., None]).mean(),
    "other labels": lambda logits, targets: cross_entropy(logits, targets.flip(0)),
}
SCORED = {
    "a temperature": lambda logits, targets: cross_entropy(logits / 0.7, targets),
    "some rows": lambda logits, targets: cross_entropy(logits[:2], targets[:2]),
    "no log-softmax": lambda logits, targets: logits.logsumexp(2).mean(),
    "checkpointed": lambda logits, targets: checkpoint(cross_entropy, logits, targets, use_reentrant=False),
}


@pytest.mark.parametrize("name", READ | SCORED)
def test_the_curve_is_the_next_token_loss_whatever_the_step_computes(tmp_path, scored, name):
    def loss(model, ids):
        return (READ | SCORED)[name](model(ids[:, :-1]), ids[:, 1:])

    fit(tmp_path, Lit(loss_fn=loss, lr=0), BATCHES, HStats([PositionLoss()]))
    assert_curve(read_run(tmp_path).losses[0], BATCHES)
    assert len(scored) == (2 if name in READ else 7)  # the first pass scores the head's output and the model's


def test_log_probabilities_in_16_bits_are_the_models_own_loss(tmp_path, scored):
    def logits(model, ids):
        return model(ids[:, :-1]).bfloat16()

    model = GPT()
    model.head.register_forward_hook(lambda _module, _args, output: output.bfloat16())
    module = Lit(model, lambda model, ids: cross_entropy(logits(model, ids), ids[:, 1:]), lr=0)
    fit(tmp_path, module, BATCHES, HStats([PositionLoss(every_n_steps=1)]))
    assert len(scored) == 2
    own = F.cross_entropy(logits(model, BATCHES[-1]).flatten(0, 1), BATCHES[-1][:, 1:].flatten(), reduction="none")
    expected = own.detach().double().view(len(BATCHES[-1]), -1).mean(0)
    np.testing.assert_allclose(read_run(tmp_path).losses[-1].loss, expected, rtol=1e-6)


def test_a_step_that_changes_its_loss_or_skips_its_backward_pass_is_scored(tmp_path, scored):
    model = GPT()
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with Recorder(model, [PositionLoss()], log_dir=tmp_path) as recorder:
        for step, ids in enumerate(BATCHES):
            recorder.start_batch(ids)
            logits = model(ids[:, :-1])
            loss = cross_entropy(logits / 2 if step == 2 else logits, ids[:, 1:])
            if step != 4:
                loss.backward()
            recorder.before_update(optimizer)
            optimizer.zero_grad()
            recorder.end_batch(loss)
    assert_curve(read_run(tmp_path).losses[0], BATCHES)
    assert len(scored) == 4


@dataclass
class Output:
    loss: torch.Tensor
    log_probs: torch.Tensor | None


class Fused(GPT):
    """It never calls its head. `factor` is on its logits, and `logit_scale` would tell us so."""

    def __init__(self, factor=1.0, gives_log_probs=False, **attributes):
        super().__init__()
        vars(self).update(attributes)
        self.factor, self.gives_log_probs = factor, gives_log_probs
        self.head.register_forward_hook(lambda _module, _args, output: CALLS.append(output.dtype))

    def forward(self, ids, targets):
        logits = F.linear(self.norm(self.hidden(ids)), self.head.weight) * self.factor
        log_probs = -F.cross_entropy(logits.mT, targets, reduction="none")
        return Output(-log_probs.mean(), log_probs if self.gives_log_probs else None)


def fit_fused(folder, model, batches, monitors, **options):
    """Return the calls of the head after the first step."""
    marks = []

    def loss(model, ids):
        marks.append(len(CALLS))
        return model(ids[:, :-1], ids[:, 1:]).loss

    fit(folder, Lit(model, loss, lr=0), batches, HStats(monitors), **options)
    return CALLS[marks[1] :]


def test_a_fused_heads_log_probs_are_read_with_their_log_z(tmp_path):
    calls = fit_fused(tmp_path, Fused(0.25, True, logit_scale=0.25), BATCHES, [PositionLoss()])
    assert calls == []
    assert_curve(read_run(tmp_path).losses[0], BATCHES, 0.25)


def test_otherwise_the_head_runs_on_a_share_of_the_steps_and_on_all_of_validation(tmp_path, caplog):
    batches = token_batches(50)
    calls = fit_fused(tmp_path, Fused(), batches, [PositionLoss()], val=BATCHES)
    curves = {curve.split: curve for curve in read_run(tmp_path).losses}
    assert_curve(curves["train"], [batches[0], *batches[9::10]])
    assert_curve(curves["val"], BATCHES)
    assert len(calls) == 5 + 6
    assert "one training step in 10" in caplog.text


def test_extra_passes_end_before_a_fused_loss(tmp_path, monkeypatch):
    products, linear, model = [], F.linear, Fused(gives_log_probs=True)

    def counted(states, weight, *bias):
        products.append(weight is model.head.weight)
        return linear(states, weight, *bias)

    def loss(model, ids):
        if ids is batches[1]:
            products.clear()
        return model(ids[:, :-1], ids[:, 1:]).loss

    monkeypatch.setattr(F, "linear", counted)
    batches, optimizer = token_batches(25), torch.optim.SGD(model.parameters(), 0.1)
    with Recorder(model, [JumpNorms(every_n_steps=5), Checks()], log_dir=tmp_path) as recorder:
        for ids in batches:
            recorder.start_batch(ids)
            (value := loss(model, ids)).backward()
            recorder.before_update(optimizer)
            optimizer.step(), optimizer.zero_grad()
            recorder.end_batch(value)
    run = read_run(tmp_path)
    assert ("step" in run.jumps[-1].distance, "future_leak" in run.checks.passed) == (True, True)
    assert sum(products) == 24


class WantsLosses(Monitor):
    wants = frozenset({"losses"})

    def observe(self, seen):
        assert seen.losses is not None


@pytest.mark.parametrize("monitors", [[PositionLoss(run_head_every_n_steps=1)], [PositionLoss(), WantsLosses()]])
def test_every_step_can_be_asked_for(tmp_path, monitors):
    fit_fused(tmp_path, Fused(), BATCHES, monitors)
    assert_curve(read_run(tmp_path).losses[0], BATCHES)


def test_the_head_runs_in_the_precision_of_training_where_autocast_is_inside_the_call(tmp_path):
    model = Fused()
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    calls = fit_fused(tmp_path, model, BATCHES, [PositionLoss(run_head_every_n_steps=1)])
    assert calls == [torch.bfloat16] * 5


def test_a_readout_that_does_not_give_the_models_loss_logs_nothing(tmp_path):
    with pytest.warns(HStatsWarning, match="No loss curve and no JSD.*but the model's own is"):
        fit_fused(tmp_path, Fused(0.25), BATCHES, [PositionLoss(), LayerJSD()])
    run = read_run(tmp_path)
    assert (run.losses, run.jsd) == ([], [])
