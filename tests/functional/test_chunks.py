import weakref

import pytest
import torch

from lightning_hstats.functional.chunks import concat_chunks


@pytest.mark.parametrize("size", [1, 3, 7])
@pytest.mark.parametrize("dim", [0, 2])
def test_it_equals_cat(size, dim):
    values = torch.randn(7, 2, 7, 4, generator=torch.Generator().manual_seed(0))
    same, positive = concat_chunks(((part, part[..., 0] > 0) for part in values.split(size, dim)), 7, dim)
    torch.testing.assert_close(same, values, rtol=0, atol=0)
    torch.testing.assert_close(positive, values[..., 0] > 0)


def test_earlier_chunks_are_freed():
    made, alive = [], []

    def chunks():
        for _ in range(6):
            alive.append(sum(each() is not None for each in made))
            made.append(weakref.ref(part := torch.ones(2)))
            yield (part,)

    concat_chunks(chunks(), 12, 0)
    assert max(alive) == 1


def test_missing_chunks_leave_no_unset_values():
    with pytest.raises(ValueError, match="4, not 5"):
        concat_chunks([(torch.ones(2),), (torch.ones(2),)], 5, 0)
