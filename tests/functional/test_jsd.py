import numpy as np
import pytest
import torch

from lightning_hstats.functional import jsd as module
from lightning_hstats.functional.jsd import deep_from, jsd, layer_jsd, settling_depth
from tests.support import reference


@pytest.mark.parametrize("seed", range(12))
def test_it_is_scipys_divergence_in_bits_and_symmetric(seed):
    generator = torch.Generator().manual_seed(seed)
    first, second = torch.randn(2, 7, 3**seed % 60_000 + 1, generator=generator) * 2.0 ** (seed % 7 - 2)
    expected = reference.layer_jsd(torch.stack([first, second]))[0]
    np.testing.assert_allclose(jsd(first, second), expected, atol=1e-5)
    np.testing.assert_allclose(jsd(second + 100, first), expected, atol=2e-5)
    np.testing.assert_allclose(jsd(first.double(), second.double()), expected, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_identical_disjoint_and_infinite_logits_stay_in_range(dtype):
    first = torch.tensor([[1, 2, 3], [6e4, 0, 0], [0, 0, -torch.inf], [0, -torch.inf, -torch.inf]], dtype=dtype)
    second = torch.tensor([[1, 2, 3], [0, 6e4, 0], [0, 0, -torch.inf], [-torch.inf, 0, 0]], dtype=dtype)
    np.testing.assert_allclose(jsd(first, second), [0, 1, 0, 1], atol=1e-6)


def test_the_readout_gets_a_bounded_number_of_rows(monkeypatch):
    monkeypatch.setattr(module, "_LOGITS_AT_ONCE", 100)
    generator = torch.Generator().manual_seed(0)
    states, head, sizes = torch.randn(3, 23, 4, generator=generator), torch.randn(4, 20, generator=generator), []
    divergence = layer_jsd(states, lambda rows: sizes.append(len(rows)) or rows @ head, 20)
    np.testing.assert_allclose(divergence, reference.layer_jsd(states @ head), atol=1e-6)
    assert max(sizes) == 5
    assert not divergence[-1].any()


def test_a_token_settles_where_it_first_reaches_the_threshold():
    example = torch.tensor([0.96, 0.93, 0.85, 0.86, 0.82, 0.78, 0.76, 0.36, 0.08, 0])
    others = torch.tensor([[0.5, *[0.9] * 8, 0], [0.9] * 9 + [0], [torch.nan] + [0] * 9])
    assert settling_depth(torch.cat([example[None], others]).T, 0.5).tolist() == [8, 1, 10, 0]
    assert (deep_from(10, 0.8), deep_from(10, 0.85), deep_from(100, 0.55)) == (8, 9, 55)
