import pytest
import torch
from torch.nn.functional import cross_entropy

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
