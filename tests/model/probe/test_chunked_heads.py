"""Probes of models that never hold all their logits: the head is called in chunks, or its weight goes into the loss."""

import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_hstats import Checks, HStats, JumpNorms, LayerJSD, PositionLoss, read_run
from tests.support.models import GPT, Lit, pair_batches
from tests.support.runs import fit

pytestmark = pytest.mark.slow

BATCHES = pair_batches(2, length=65)
SPLITS = {
    "flat": lambda each: each.flatten(0, 1).chunk(7),
    "by row": lambda each: each.split(1),
    "along time": lambda each: each.chunk(7, 1),
}


@dataclass
class Weights:
    """An argument that cannot be cut, so the probe must repeat the whole call."""

    of: object


class Chunked(GPT):
    def __init__(self, split, is_fused=False):
        super().__init__()
        self.split, self.is_fused = split, is_fused

    def forward(self, ids, targets, weights=None):
        states = self.norm(self.hidden(ids))
        if weights is not None:
            states = states * weights.of()[..., None]
        chunks = zip(self.split(states), self.split(targets), strict=True)
        return sum(checkpoint(self.loss, *chunk, use_reentrant=False) for chunk in chunks) / targets.numel()

    def loss(self, states, targets):
        logits = F.linear(states, self.head.weight) if self.is_fused else self.head(states)
        return F.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="sum")


def cuttable(model, batch):
    return model(*batch)


def whole(model, batch):
    return model(*batch, weights=Weights(lambda: torch.ones(4, 64)))


def run_of(folder, module):
    fit(folder, module, BATCHES, HStats([PositionLoss(every_n_steps=1), LayerJSD(every_n_steps=1)]))
    return read_run(folder)


@pytest.mark.parametrize("loss", [cuttable, whole])
@pytest.mark.parametrize("split", SPLITS)
def test_a_head_in_chunks_gives_what_one_call_gives(tmp_path, split, loss):
    ours, plain = run_of(tmp_path / "chunked", Lit(Chunked(SPLITS[split]), loss)), run_of(tmp_path / "plain", Lit())
    np.testing.assert_allclose(ours.losses[0].loss, plain.losses[0].loss, rtol=1e-5)
    np.testing.assert_allclose(ours.jsd[-1].jsd, plain.jsd[-1].jsd, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("split", SPLITS)
def test_a_repeated_call_does_not_gather_the_logits_that_training_frees(tmp_path, split):
    made, held = [], []

    def count(_head, _args, logits):
        made.append(weakref.ref(logits.untyped_storage()))
        held.append(sum(each() is not None for each in made))

    model = Chunked(SPLITS[split])
    model.head.register_forward_hook(count)
    fit(tmp_path, Lit(model, whole), BATCHES, HStats([JumpNorms(every_n_steps=1)]))
    assert "step" in read_run(tmp_path).jumps[-1].distance
    assert max(held) == 2  # the first training pass keeps a chunk until the next is made


class CentredOverTime(nn.LayerNorm):
    def forward(self, states):
        return super().forward(states - states.mean(1, keepdim=True))


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_leak_in_the_final_norm_is_found(tmp_path, is_fused):
    model = Chunked(SPLITS["flat"], is_fused)
    model.norm = CentredOverTime(16)
    fit(tmp_path, Lit(model, cuttable), BATCHES, HStats([Checks()]))
    (finding,) = read_run(tmp_path).findings
    assert (finding.check, finding.evidence.endswith("starting after the blocks")) == ("future_leak", True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_final_norm_keeps_the_probe(tmp_path):
    model = Chunked(SPLITS["flat"], is_fused=True)
    model.norm = torch.jit.script(model.norm)
    fit(tmp_path, Lit(model, cuttable), BATCHES, HStats([JumpNorms(every_n_steps=1)], final_norm="model.norm"))
    assert "step" in read_run(tmp_path).jumps[-1].distance
