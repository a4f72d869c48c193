import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_hstats.functional.loss import token_losses


@pytest.mark.parametrize("words", [7, 300_000])  # one chunk, and several
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t[:, :-1], lambda t: t.transpose(0, 1), lambda t: t[0]])
def test_losses_and_log_z_of_any_view(words, view):
    generator = torch.Generator().manual_seed(0)
    logits = view(torch.randn(2, 5, words, generator=generator).bfloat16())
    targets = view(torch.randint(words, (2, 5), generator=generator))
    losses, log_z = token_losses(logits, targets)
    expected = cross_entropy(logits.double().flatten(0, -2), targets.flatten(), reduction="none")
    torch.testing.assert_close(losses, expected.view(targets.shape).float(), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(log_z, logits.double().logsumexp(-1).float(), rtol=1e-5, atol=1e-5)


class Allocating(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        self.count += all(result.alias_info is None for result in operator._schema.returns)
        return operator(*args, **kwargs or {})


def test_chunks_allocate_nothing_that_could_fragment_the_heap():
    def allocations(rows):
        logits, targets = torch.zeros(1, rows, 300_000), torch.zeros(1, rows, dtype=torch.long)
        with Allocating() as mode:
            token_losses(logits, targets)
        return mode.count

    assert 0 < allocations(6) == allocations(30)
