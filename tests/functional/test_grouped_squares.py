"""Squared norms by group, against sums in float64."""

import pytest
import torch

from lightning_hstats.functional.grouped_squares import GroupedSquares, Place

SHAPES = [(), (1,), (255,), (256,), (3, 100), (2, 128), (2, 3, 4), (9000,), (100, 100), (0,)]


def random_tensors(seed, dtypes):
    generator = torch.Generator().manual_seed(seed)
    picks = torch.randint(1000, (12, 3), generator=generator).tolist()
    tensors = [torch.randn(SHAPES[shape % len(SHAPES)], generator=generator) for shape, _, _ in picks]
    tensors = [each.to(dtypes[pick % len(dtypes)]) for each, (_, pick, _) in zip(tensors, picks, strict=True)]
    places = [None if pick % 7 == 0 else Place(pick % 3, (1, 0.5)[pick % 2]) for _, _, pick in picks]
    return [each.mT if each.ndim > 1 and seed % 2 else each for each in tensors], places


@pytest.mark.parametrize("host", ["cpu", None])
@pytest.mark.parametrize("dtypes", [[torch.float32], [torch.bfloat16], [torch.float16, torch.float32, torch.float64]])
def test_each_group_gets_its_own_squares_and_no_others_infinity(monkeypatch, host, dtypes):
    monkeypatch.setattr("lightning_hstats.functional.devices.HOST", host)
    for seed in range(20):
        tensors, places = random_tensors(seed, dtypes)
        plan = GroupedSquares(tensors, places, 4)
        if seed % 3 == 0:
            tensors[0].fill_(torch.inf)
        expected = torch.zeros(4, dtype=torch.float64)
        for tensor, place in zip(tensors, places, strict=True):
            if place is not None:
                expected[place.group] += place.factor * tensor.double().square().sum()
        torch.testing.assert_close(plan(tensors).double(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("size", [6, 9000])
@pytest.mark.parametrize(
    "change",
    [torch.Tensor.double, torch.Tensor.bfloat16, torch.Tensor.to_sparse, lambda values: values.repeat(2, 1)],
    ids=["wider", "narrower", "sparse", "larger"],
)
def test_a_plan_that_no_longer_fits_raises_or_is_still_right(size, change):
    tensors, places = [torch.full((1, size), 3.0), torch.ones(5)], [Place(0, 1), Place(1, 1)]
    plan = GroupedSquares(tensors, places, 2)
    tensors[0] = change(tensors[0])
    try:
        found = plan(tensors).tolist()
    except RuntimeError:
        return
    assert found == pytest.approx([9 * tensors[0].numel(), 5], rel=1e-5)
