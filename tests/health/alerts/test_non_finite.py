"""Where values stopped being finite: in the weights, the forward pass, the backward pass or the update."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_hstats import HStats, PositionLoss, SpikeAlerts, Stability, read_run
from tests.health.alerts.faults import BATCHES
from tests.support import sharding
from tests.support.models import GPT, Lit
from tests.support.runs import fit

ONSET, TOKEN = 7, (5, 8)  # the weights' norms are measured after steps 4 and 9


def log_of_negative(values):
    return -values.abs().neg().log()


def root_of_zero(values):
    return values + (values * 0).sqrt()


def spoil(model, path, operation, place=TOKEN):
    def hook(module, _args, output):
        if module.training:
            output = output.clone()
            output[place] = operation(output[place].clone())
        return output

    model.get_submodule(path).register_forward_hook(hook)


def alert_of(directory, fault, model=None, onset=ONSET, **options):
    module = Lit(model, optimizer=torch.optim.AdamW, lr=1e-3)

    def plant(trainer, *_):
        if trainer.global_step == onset:
            with torch.no_grad():
                fault(module.model, trainer)

    callback = HStats([Stability(), PositionLoss(), SpikeAlerts()])
    fit(directory, module, BATCHES[:12], callback, LambdaCallback(on_train_batch_start=plant), **options)
    if options:
        return None
    (alert,), (replayed,) = (run := read_run(directory)).alerts, SpikeAlerts().replay(run)
    assert (alert.kind, alert.step) == ("non_finite", onset)
    assert (replayed.cause, replayed.layer, replayed.summary) == (alert.cause, alert.layer, alert.summary)
    return alert


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "place", "layer", "token"),
    [
        ("blocks.1.up", TOKEN, 1, TOKEN),
        ("blocks.2.down", (3, 0), 2, (3, 0)),
        ("blocks.0.up", ..., 0, (0, 0)),
        ("head", TOKEN, None, TOKEN),
    ],
)
def test_a_forward_operation_is_named_with_its_block_and_token(tmp_path, path, place, layer, token):
    alert = alert_of(tmp_path, lambda model, _: spoil(model, path, log_of_negative, place))
    assert (alert.cause, alert.layer, (alert.sample, alert.position)) == ("forward", layer, token)
    assert alert.token_id == BATCHES[ONSET][token]
    assert "memory" not in alert.advice


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "is_tied", "layer", "words"),
    [
        ("blocks.0.up", False, 0, "of block 0."),
        ("blocks.1.up", True, 1, "of block 1."),
        ("blocks.2.up", False, 2, "of block 2."),
        ("head", False, None, "of the head or the loss."),
        ("head", True, 2, "of block 2, the head or the loss."),
        ("embed", False, None, "of the embedding."),
    ],
)
def test_a_backward_operation_is_named_with_its_block(tmp_path, path, is_tied, layer, words):
    model = GPT()
    if is_tied:
        model.head.weight = model.embed.weight
    alert = alert_of(tmp_path, lambda model, _: spoil(model, path, root_of_zero), model)
    assert (alert.cause, alert.layer, alert.batch_idx, alert.position) == ("backward", layer, ONSET, None)
    assert alert.summary.endswith(f"backward pass {words}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "is_frozen", "words"),
    [
        ("blocks.1.up.weight", False, "Weights of block 1"),
        ("blocks.1.up.weight", True, "Weights of block 1"),
        ("head.weight", False, "Weights outside the blocks"),
    ],
)
def test_one_weight_that_is_not_finite_is_blamed_on_the_weights(tmp_path, name, is_frozen, words):
    weight = (model := GPT()).get_parameter(name).requires_grad_(not is_frozen)
    alert = alert_of(tmp_path, lambda *_: weight[3, 1].fill_(math.nan), model, onset=0 if is_frozen else ONSET)
    assert alert.cause == "weights"
    assert words in alert.summary


def test_an_update_that_is_not_finite_is_blamed_on_the_optimizer(tmp_path):
    def spoil_state(model, trainer):
        trainer.optimizers[0].state[model.blocks[1].up.weight]["exp_avg_sq"].fill_(-1)

    alert = alert_of(tmp_path, spoil_state)
    assert (alert.cause, alert.layer) == ("optimizer", 1)


def _on_second_rank(model, trainer):
    if trainer.global_rank == 1:
        spoil(model, "blocks.1.up", log_of_negative)


def _train_on_ranks(directory):
    alert_of(directory, _on_second_rank, **sharding.options("ddp"))


@pytest.mark.slow
def test_an_operation_that_fails_on_one_rank_is_still_an_operation(tmp_path, on_ranks):
    on_ranks(_train_on_ranks, tmp_path)
    (alert,) = read_run(tmp_path).alerts
    assert (alert.cause, alert.rank, alert.layer, (alert.sample, alert.position)) == ("forward", 1, 1, TOKEN)
