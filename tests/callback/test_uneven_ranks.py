"""Each call of a sharded module waits for the other ranks, so how often we call one must not follow a rank's data."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

from lightning_hstats import Recorder
from tests.huggingface.support import assert_sound
from tests.support.models import GPT, token_batches

pytestmark = pytest.mark.slow

WORDS = 50_000


@dataclass(frozen=True)
class Settings:
    """An argument that cannot be stored or rebuilt, so each rank probes with a whole call of its own."""

    temperature: float = 1.0


class FusedHead(torch.nn.Linear):
    def forward(self, states, labels=None):
        logits = super().forward(states)
        return logits if labels is None else F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class Fused(GPT):
    def __init__(self):
        super().__init__(layers=2, words=WORDS)
        self.head.__class__ = FusedHead

    def forward(self, input_ids, labels=None, settings=None):
        return {"logits" if labels is None else "loss": self.head(self.norm(self.hidden(input_ids)), labels)}


class Plain(GPT):
    def __init__(self):
        super().__init__(layers=2, words=WORDS)

    def forward(self, input_ids, labels, settings=None):
        logits = super().forward(input_ids)
        return {"logits": logits, "loss": F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())}


def train(directory, kind, lengths, extra):
    model, losses = kind(), []
    for unit in (*model.blocks, model.head, model):
        fully_shard(unit, reshard_after_forward=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    rank = dist.get_rank()
    with Recorder(model, log_dir=directory, every_n_steps=1) as recorder:
        for ids in token_batches(2, rows=2, length=lengths[rank], seed=rank, words=WORDS):
            recorder.start_batch({"input_ids": ids, "labels": ids})
            loss = model(ids, labels=ids, **extra)["loss"]
            loss.backward()
            recorder.before_update(optimizer)
            optimizer.step()
            optimizer.zero_grad()
            recorder.end_batch(loss)
            losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("kind", "lengths", "extra"),
    [(Fused, (100, 200), {}), (Fused, (2, 20), {"settings": Settings()}), (Plain, (100, 10), {"settings": Settings()})],
)
def test_rows_of_other_lengths_on_each_rank(tmp_path, on_ranks, kind, lengths, extra):
    losses = on_ranks(train, tmp_path, kind, lengths, extra)
    run = assert_sound(tmp_path)
    expected = np.average(losses, axis=0, weights=np.array(lengths) - 1)
    np.testing.assert_allclose([curve.mean for curve in run.losses], expected, rtol=1e-5)
    assert len(run.jsd) == 2
