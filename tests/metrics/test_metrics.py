"""The metrics on their own, against NumPy and SciPy, in one process and over ranks."""

import numpy as np
import pytest
import torch

from lightning_hstats.metrics import DeepThinking, LogHistogram, LossByPosition, TokenJumps
from tests.support import reference
from tests.support.models import Lit, token_batches
from tests.support.runs import loader, trainer


def spread_values(seed):
    rng = np.random.default_rng(seed)
    values = 10 ** np.clip(rng.normal(rng.uniform(-6, 6), rng.uniform(0.01, 2), (3, rng.integers(1, 3000))), -11, 11)
    return torch.from_numpy(np.where(rng.random(values.shape) < 0.1 * (seed % 3), 0, values))


@pytest.mark.parametrize("seed", range(20))
def test_any_split_into_updates_gives_the_same_distribution(seed):
    values, whole, pieces = spread_values(seed), LogHistogram(), LogHistogram()
    whole.update(values)
    for piece in values.tensor_split(seed + 2, dim=1):
        pieces.update(piece)
    assert torch.equal(pieces.counts, whole.counts)
    reference.assert_distribution(pieces.distribution(), values.numpy(), rtol=1e-12)


def test_zeros_count_and_non_finite_values_are_counted_apart():
    metric = LogHistogram()
    values = torch.tensor([[0, 0, 0, 8, torch.nan, torch.inf, 1e9, torch.nan]])
    metric.update(values, torch.arange(8) < 6)
    found = {name: float(value) for name, value in metric.compute().items()}
    assert found == {
        "count": 4,
        "mean": 2,
        "p50": 0,
        "p99": pytest.approx(7.76, 0.01),
        "max": 8,
        "zeros": 3,
        "non_finite": 2,
    }


def test_an_empty_histogram_has_no_statistics():
    metric = LogHistogram(2)
    metric.update(torch.zeros(2, 0))
    distribution = metric.distribution()
    assert distribution.count.tolist() == [0, 0]
    assert np.isnan([distribution.mean, distribution.p50, distribution.max]).all()
    assert distribution.headline("x") == {}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_states_give_finite_norms_and_counts_stay_exact_past_2_to_the_24(dtype):
    metric, states = TokenJumps().to(dtype), torch.tensor([4992.0, -4992.0] * 2**19)[None, :, None].to(dtype)
    for _ in range(17):
        metric.update(states)
    assert int(metric.compute()["count"]) == 17 * (2**20 - 1)
    assert float(metric.compute()["mean"]) == 9984


def test_stored_state_comes_back():
    metric, restored = LogHistogram(), LogHistogram()
    metric.update(spread_values(1))
    restored.restore(metric.stored())
    assert all(torch.equal(value, restored.metric_state[name]) for name, value in metric.metric_state.items())


def test_non_finite_losses_leave_the_curve_intact():
    metric, logits = LossByPosition(), torch.zeros(2, 2, 4)
    logits[0, 1] = torch.nan
    metric.update(logits, torch.zeros(2, 2, dtype=torch.long))
    curve = metric.curve(0, "val")
    assert (curve.counts.tolist(), curve.non_finite) == ([2, 1], 1)
    np.testing.assert_allclose(curve.loss, np.log(4))


def test_positions_may_lie_past_the_rows_length():
    metric = LossByPosition()
    metric.update(torch.zeros(1, 4, 2), torch.tensor([[0, 0, 0, -100]]), positions=torch.tensor([[2, 3, 5, 99]]))
    assert metric.compute()["counts"].tolist() == [0, 0, 1, 1, 0, 1]


def test_one_tokens_divergences_need_no_second_dimension():
    metric = DeepThinking()
    metric.update(torch.tensor([0.96, 0.93, 0.85, 0.86, 0.82, 0.78, 0.76, 0.36, 0.08, 0]))
    assert float(metric.compute()["settling_depth"]) == 0.8


class Validating(Lit):
    def __init__(self):
        super().__init__()
        self.jumps, self.curve = TokenJumps(), LossByPosition()

    def validation_step(self, batch, batch_idx):
        states = self.model.hidden(batch[:, :-1])
        self.jumps.update(states)
        self.curve(self.model.head(self.model.norm(states)), batch[:, 1:])

    def on_validation_epoch_end(self):
        self.log_dict({"jump": self.jumps.compute()["mean"], "loss": self.curve.compute()["mean"]})


def test_metrics_work_alone_in_a_validation_step(tmp_path):
    module, batches = Validating(), token_batches(1, length=5) + token_batches(2)
    (logged,) = trainer(tmp_path).validate(module, loader(batches), verbose=False)
    expected = reference.of_gpt(module.model, batches)
    assert logged["jump"] == pytest.approx(expected.values("distance/token")[-1].mean(), rel=1e-5)
    expected.check_loss(module.curve.curve(0, "val"))


def filled(ranks):
    """Each rank has its own number of layers and positions."""
    metrics = LogHistogram(), LossByPosition(), DeepThinking()
    for rank in ranks:
        generator = torch.Generator().manual_seed(rank)
        metrics[0].update(torch.rand(2 + rank, 50, generator=generator) * 10**rank)
        metrics[1].update(torch.randn(2, 4 + 3 * rank, 9, generator=generator), torch.ones(2, 4 + 3 * rank))
        metrics[2].update(torch.rand(4, 9, generator=generator) * torch.tensor([[1], [1], [1], [0]]))
    return [metric.compute() for metric in metrics]


def filled_here():
    return filled([torch.distributed.get_rank()])


def test_compute_merges_ranks_of_different_shapes(on_ranks):
    for computed in on_ranks(filled_here):
        torch.testing.assert_close(computed, filled([0, 1]), rtol=1e-12, atol=0)
