"""The monitors in docs/custom-monitors.md, against the states and losses of the same model."""

import re

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from lightning_hstats import HStats, read_run
from tests.support import reference
from tests.support.models import GPT, Lit, token_batches
from tests.support.runs import fit

BATCHES = token_batches(2)
TOKENS = torch.cat(BATCHES)


@pytest.fixture
def run_of(pytestconfig, tmp_path):
    def run(name, module=None, batches=BATCHES):
        text = (pytestconfig.rootpath / "docs/custom-monitors.md").read_text()
        (code,) = (each for each in re.findall(r"```python\n(.*?)```", text, re.DOTALL) if f"class {name}" in each)
        exec(code, found := {})
        assert isinstance(found["callback"], HStats)
        fit(tmp_path, module or Lit(lr=0), batches, found["callback"])
        return read_run(tmp_path)

    return run


def states():
    model = GPT()
    return reference.block_outputs(model.blocks, lambda: model(TOKENS[:, :-1]))[1]


def test_the_signal(run_of):
    energy = states() ** 2
    expected = (energy.max(-1) / energy.sum(-1)).reshape(3, 2, -1).mean(-1).T
    np.testing.assert_allclose(run_of("TopChannel").signals[0].per_layer["top_channel"], expected, rtol=1e-4)


def test_the_monitor_counts_only_supervised_tokens(run_of):
    ids, targets = TOKENS[:, :-1], TOKENS[:, 1:].masked_fill(torch.arange(12) < 5, -100)
    losses = cross_entropy(GPT()(ids).mT, targets, reduction="none")[:, 5:]
    assert 0 < (share := float((losses > 4).float().mean())) < 1
    module = Lit(loss_fn=lambda model, batch: cross_entropy(model(batch[0]).mT, batch[1]), lr=0)
    assert run_of("HardTokens", module, [(ids, targets)]).scalars["mine/hard_tokens"][1] == pytest.approx([share])


def test_the_figure(run_of):
    medians = np.median(np.linalg.norm(states(), axis=-1).reshape(3, -1), axis=1)
    np.testing.assert_allclose(run_of("MedianNorm").charts[0].figures()[0].data[0].y, medians, rtol=0.02)
