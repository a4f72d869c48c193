"""Losses that are read from the graph belong to the right tokens, however the step lays them out."""

import pytest
import torch
from torch import nn

from benchmarks.checks.parts import GPT, WIDTH, WORDS, entropy, text
from lightning_hstats import Monitor, Recorder


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 2, WIDTH) for _ in range(2))

    def forward(self, src):
        x = self.embed(src)
        for layer in self.layers:
            x = layer(x, nn.Transformer.generate_square_subsequent_mask(len(src)))
        return self.head(x)


class Losses(Monitor):
    wants = frozenset({"losses"})

    def __init__(self):
        super().__init__()
        self.seen = []

    def observe(self, seen):
        self.seen.append(seen.losses[:, :-1])


@pytest.mark.parametrize("kind", [TimeFirst, GPT])
def test_a_first_batch_of_one_row_does_not_hide_that_the_loss_is_time_first(tmp_path, kind):
    model, losses, expected = kind(), Losses(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Recorder(model, [losses], log_dir=tmp_path) as recorder:
        for ids in (text(1, rows=1)[0], *text(2)):
            batch = ids.T.contiguous() if kind is TimeFirst else ids
            recorder.start_batch(batch)
            logits = model(batch) if kind is TimeFirst else model(batch).transpose(0, 1)
            each = entropy(logits[:-1], ids.T[1:], reduction="none")
            each.mean().backward()
            recorder.before_update(optimizer)
            optimizer.step()
            optimizer.zero_grad()
            recorder.end_batch(each.mean())
            expected.append(each.detach().view(-1, len(ids)).T)
    torch.testing.assert_close(losses.seen, expected)
