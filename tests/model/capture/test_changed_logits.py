"""Models that work on their head's output and return only the loss, against their own logits."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_hstats import HStats, HStatsWarning, LayerJSD, PositionLoss, SetupError, inspect_model, read_run
from tests.support import reference
from tests.support.models import GPT, WORDS, Block, Lit, cross_entropy, pair_batches
from tests.support.runs import fit

BATCHES, HELD_OUT = pair_batches(4, words=40), pair_batches(2, seed=1, words=40)
TAILS = {
    "a cap": lambda model, logits: 15 * torch.tanh(logits.float() / 15),
    "a tight cap": lambda model, logits: 3 * logits.div(3).tanh(),
    "a temperature, in place": lambda model, logits: logits.div_(1.01),
    "a bias that starts at zero": lambda model, logits: logits + model.bias,
    "a slice": lambda model, logits: logits[..., :40],
    "a slice and a cap": lambda model, logits: 5 * torch.tanh(logits[..., :40] / 5),
    "a learnt temperature": lambda model, logits: logits * model.bias[0].exp(),
    "nothing": lambda model, logits: logits,
}


class OnlyLoss(GPT):
    """Its final norm is a function, and its head starts at zero."""

    def __init__(self, tail, loss=cross_entropy):
        super().__init__(layers=2)
        del self.norm
        self.tail, self.loss, self.bias = TAILS[tail], loss, nn.Parameter(torch.zeros(WORDS))
        nn.init.zeros_(self.head.weight)

    def read(self, states):
        return self.tail(self, self.head(F.rms_norm(states, states.shape[-1:])))

    def forward(self, ids, targets):
        return self.loss(self.read(self.hidden(ids)), targets)


def train(folder, model, *, compiled=False, accumulate=1, monitors=(PositionLoss, LayerJSD), **options):
    called = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    module = Lit(called, lambda model, batch: model(*batch), lr=2)
    callback = HStats([monitor(every_n_steps=1) for monitor in monitors], **options)
    fit(folder, module, BATCHES, callback, val=HELD_OUT, accumulate_grad_batches=accumulate, num_sanity_val_steps=1)
    return read_run(folder), torch.stack(module.losses).view(-1, accumulate).mean(1)


def assert_losses(run, model, own, first_step=0):
    curves = [curve for curve in run.losses if curve.split == "train"]
    np.testing.assert_allclose([curve.mean for curve in curves], own[first_step:], rtol=1e-5)
    ids, targets = map(torch.cat, zip(*HELD_OUT, strict=True))
    logits = model.read(model.hidden(ids)).detach().double()
    (curve,) = (curve for curve in run.losses if curve.split == "val")
    np.testing.assert_allclose(curve.loss, F.cross_entropy(logits.mT, targets, reduction="none").mean(0), rtol=1e-5)
    assert curve.log_z == pytest.approx(float(logits.logsumexp(2).mean()), rel=1e-5)


def assert_jsd(snapshot, model):
    ids = torch.tensor(snapshot.token_ids).long().view(snapshot.rows.max() + 1, -1)
    states = torch.tensor(reference.block_outputs(model.blocks, lambda: model.hidden(ids))[1]).to(
        next(model.parameters()).dtype
    )
    p = model.read(states.flatten(1, 2)).detach().double().softmax(2)
    middle = (p + p[-1]) / 2
    expected = (torch.xlogy(p, p / middle) + torch.xlogy(p[-1], p[-1] / middle)).sum(2) / (2 * np.log(2))
    assert expected.max() > 1e-4
    np.testing.assert_allclose(snapshot.jsd, expected, rtol=2e-3, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("tail", TAILS)
def test_the_curves_and_the_jsd_are_those_of_the_logits_that_the_loss_takes(tmp_path, tail):
    run, own = train(tmp_path, model := OnlyLoss(tail))
    assert_losses(run, model, own)
    assert_jsd(run.jsd[-1], model)
    assert not torch.overrides.has_torch_function([torch.ones(1)])  # no mode is left open


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits, targets: F.cross_entropy(logits.mT, targets),
        lambda logits, targets: (logits.logsumexp(2) - logits.gather(2, targets[..., None])[..., 0]).mean(),
        lambda logits, targets: F.cross_entropy(logits[targets >= 0], targets[targets >= 0]),
    ],
)
def test_other_ways_to_write_the_loss_under_accumulation(tmp_path, loss):
    run, own = train(tmp_path, model := OnlyLoss("a tight cap", loss), accumulate=2, monitors=[PositionLoss])
    assert_losses(run, model, own)


def test_a_cap_on_the_selected_tokens_alone(tmp_path):
    class Selects(OnlyLoss):
        def forward(self, ids, targets):
            logits = self.head(F.rms_norm(self.hidden(ids), [16]))
            return F.cross_entropy(self.tail(self, logits[:, :-1].flatten(0, 1)), ids[:, 1:].flatten())

    run, _ = train(tmp_path, model := Selects("a tight cap"), monitors=[PositionLoss])
    ids, targets = map(torch.cat, zip(*HELD_OUT, strict=True))
    expected = cross_entropy(model.read(model.hidden(ids)), targets).item()
    assert [curve.mean for curve in run.losses if curve.split == "val"] == pytest.approx([expected], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("tail", ["a slice and a cap", "a bias that starts at zero", "nothing"])
def test_a_compiled_model_has_its_curve_from_the_second_batch_on(tmp_path, tail):
    run, own = train(tmp_path, model := OnlyLoss(tail), compiled=True)
    assert_losses(run, model, own, first_step=tail != "nothing")
    assert_jsd(run.jsd[-1], model)


@pytest.mark.slow
def test_what_cannot_be_repeated_needs_a_readout_fn_in_a_compiled_model(tmp_path):
    with pytest.raises(SetupError, match=r"changes its head's output.*readout_fn"):
        train(tmp_path / "none", OnlyLoss("a learnt temperature"), compiled=True)
    model = OnlyLoss("a learnt temperature")
    run, own = train(tmp_path / "given", model, compiled=True, readout_fn=lambda module, x: module.model.read(x))
    assert_losses(run, model, own, first_step=1)


@pytest.mark.slow
def test_without_the_probe_a_compiled_models_curve_ends_when_the_cap_shows(tmp_path):
    with pytest.warns(HStatsWarning, match="No loss curve.*readout_fn"):
        run, own = train(tmp_path, OnlyLoss("a tight cap"), compiled=True, monitors=[PositionLoss], probe=False)
    assert 0 < len(run.losses) < len(own)
    np.testing.assert_allclose([curve.mean for curve in run.losses], own[: len(run.losses)], rtol=1e-4)


class Tied(OnlyLoss):
    """It has no head."""

    def read(self, states):
        return self.tail(self, F.linear(F.rms_norm(states, states.shape[-1:]), self.embed.weight))

    def __init__(self):
        super().__init__("a tight cap")
        del self.head


def test_a_readout_fn_stands_in_for_the_norm_and_the_head(tmp_path):
    with pytest.raises(SetupError, match="readout_fn"):
        train(tmp_path / "none", Tied())
    run, own = train(tmp_path / "given", model := Tied(), readout_fn=lambda module, states: module.model.read(states))
    assert_losses(run, model, own)
    assert_jsd(run.jsd[-1], model)
    batches = [{"ids": ids, "targets": targets} for ids, targets in HELD_OUT]
    assert_jsd(inspect_model(model, batches, monitors=[LayerJSD()], readout_fn=Tied.read).jsd[-1], model)


def test_a_readout_that_needs_earlier_states_is_used_with_a_warning(tmp_path):
    class BacksOut(OnlyLoss):
        def forward(self, ids, targets):
            return self.loss(self.read(self.hidden(ids) - 0.2 * self.embed(ids)), targets)

    model = BacksOut("a cap")
    nn.init.normal_(model.head.weight)
    with pytest.raises(SetupError, match=r"LayerJSD cannot run.*readout_fn"):
        train(tmp_path / "none", model)
    with pytest.warns(HStatsWarning, match="`readout_fn` does not reproduce the model's logits"):
        run, own = train(tmp_path / "given", model, readout_fn=lambda module, states: module.model.read(states))
    assert_jsd(run.jsd[-1], model)
    np.testing.assert_allclose([curve.mean for curve in run.losses if curve.split == "train"], own, rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("head", "must be a function"),
        (lambda module, states: module.missing(states), "`readout_fn` raised AttributeError"),
        (lambda module, states: states[0], "must return .batch, time, vocabulary."),
        (lambda module, states: states, "returns 16 logits per token, but the model returns 50"),
    ],
)
def test_a_readout_fn_that_cannot_work_is_refused(tmp_path, function, message):
    with pytest.raises(SetupError, match=message):
        train(tmp_path, OnlyLoss("a cap"), readout_fn=function)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(WORDS, 16))

    def forward(self, ids):
        return self.embedding[ids]


class ModulatedOutput(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.modulation = nn.LayerNorm(16), nn.Linear(16, WORDS), nn.Linear(4, 32)
        for parameter in (*self.linear.parameters(), *self.modulation.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, states):
        shift, scale = self.modulation(states.new_ones(1, 1, 4)).chunk(2, dim=2)
        return self.linear(self.norm(states) * (1 + scale) + shift)


class Diffusion(nn.Module):
    """Laid out as MDLM is."""

    def __init__(self):
        super().__init__()
        self.table, self.blocks = Table(), nn.Sequential(Block(16, causal=False), Block(16, causal=False))
        self.read = ModulatedOutput()

    def hidden(self, ids):
        return self.blocks(self.table(ids))

    def forward(self, ids):
        return self.read(self.hidden(ids))


def test_a_head_beside_a_modulated_norm_is_found_and_read_with_the_modulation(tmp_path, caplog):
    caplog.set_level("DEBUG", "lightning.pytorch.hstats")
    hidden = torch.arange(12) % 3 == 0
    batches = [(ids.masked_fill(hidden, WORDS - 1), ids.masked_fill(~hidden, -100)) for ids, _ in BATCHES]
    torch.manual_seed(0)
    model = Diffusion().double()  # its JSD is too small for float32
    fit(tmp_path, Lit(model, lr=1), batches, HStats([LayerJSD(every_n_steps=4), PositionLoss()]))
    assert "final norm model.read.norm, head model.read.linear" in caplog.text
    assert_jsd(read_run(tmp_path).jsd[-1], model)
