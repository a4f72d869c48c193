"""Norms of weights and gradients follow a plan, which must notice when the model changes under it."""

import numpy as np
import pytest
import torch
from torch import nn

from lightning_hstats import Recorder, SpikeAlerts, Stability, read_run
from tests.support.models import GPT, token_batches, usual_loss


def train(folder, model, change=lambda: None, trained=None):
    """Return each signal's values over 10 steps. ``change`` is called before step 6."""
    optimizer = torch.optim.SGD(trained or model.parameters(), 0.01)
    with Recorder(model, [Stability(), SpikeAlerts()], log_dir=folder) as recorder:
        for step, batch in enumerate(token_batches(10)):
            if step == 6:
                change()
            recorder.start_batch(batch)
            (loss := usual_loss(model, batch)).backward()
            recorder.before_update(optimizer)
            optimizer.step(), model.zero_grad() if trained is None else optimizer.zero_grad()
            recorder.end_batch(loss)
    run = read_run(folder)
    assert not run.alerts
    (signals,) = run.signals
    return signals.per_layer | signals.per_step


def norm_of(parameters):
    return float(torch.cat([each.detach().double().flatten() for each in parameters]).norm())


def test_a_parameter_that_blocks_share_counts_in_each(tmp_path):
    model = GPT()
    for block in model.blocks[1:]:
        block.up, block.down = model.blocks[0].up, model.blocks[0].down
    logged = train(tmp_path, model)["weight_norm"][9]
    np.testing.assert_allclose(logged, [norm_of(block.parameters()) for block in model.blocks], rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_a_part_may_change_its_type_during_the_run(tmp_path, dtype):
    model = GPT()
    model.extra = nn.Linear(1000, 100)
    nn.init.normal_(model.extra.weight)
    logged = train(tmp_path, model, lambda: model.extra.to(dtype))["outer_weight_norm"][9]
    outer = (each for name, each in model.named_parameters() if not name.startswith("blocks"))
    np.testing.assert_allclose(logged, norm_of(outer), rtol=1e-5)


def test_a_head_that_is_thawed_without_an_optimizer_has_no_gradient_norm(tmp_path):
    model = GPT()
    model.head.requires_grad_(False)
    trained = [each for each in model.parameters() if each.requires_grad]
    logged = train(tmp_path, model, model.head.requires_grad_, trained)["head_grad_norm"]
    np.testing.assert_equal(logged, [0] * 6 + [np.nan] * 4)


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_a_quantized_attribute_does_not_disable_the_probe(tmp_path):
    model = GPT()
    model.table = torch.quantize_per_tensor(torch.randn(4), 0.1, 0, torch.qint8)
    assert np.isfinite(train(tmp_path, model)["max_logit"][0]).all()


def test_an_embedding_that_no_optimizer_holds_has_no_gradient_norm_though_the_model_is_cleared(tmp_path):
    model = GPT()
    optimizer = torch.optim.SGD([*model.blocks.parameters(), *model.head.parameters()], 0.01)
    with Recorder(model, [Stability(), SpikeAlerts()], log_dir=tmp_path) as recorder:
        for batch in token_batches(4):
            recorder.start_batch(batch)
            (loss := usual_loss(model, batch)).backward()
            recorder.before_update(optimizer)
            optimizer.step(), model.zero_grad()
            recorder.end_batch(loss)
    logged = read_run(tmp_path).signals[0].per_step
    assert np.isnan(logged["embedding_grad_norm"]).all()
    assert (logged["head_grad_norm"] > 0).all()
