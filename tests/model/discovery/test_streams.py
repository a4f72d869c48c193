"""The residual stream is measured, however blocks hand it on and whichever of them run."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_hstats import HStats, read_run
from tests.support import reference, sharding
from tests.support.checks import BOUNDARIES, train_both
from tests.support.models import GPT, Block, Lit, token_batches
from tests.support.runs import assert_same_scalars, fit, monitors

pytestmark = pytest.mark.slow

BATCHES = token_batches(2)


class Branch(Block):
    def forward(self, x):
        return super().forward(x) - x


class Deferred(Block):
    """As in mamba_ssm: the next block does the addition."""

    def forward(self, hidden, residual=None):
        x = hidden if residual is None else hidden + residual
        return super().forward(x) - x, x


class Unnamed(Deferred):
    def forward(self, a, b=None):
        return super().forward(a, b)[::-1]


class WithAux(Block):
    def forward(self, x):
        return x.square().mean(), x[..., :4].softmax(-1), super().forward(x)


class BranchFirst(Block):
    def forward(self, x):
        return (out := super().forward(x)) - x, out


class Passing(Block):
    """Hands a second tensor of the same shape from block to block, which is no part of the stream."""

    def forward(self, x, first):
        return super().forward(x), first


class AddingNorm(nn.LayerNorm):
    def forward(self, x, residual=0):
        return super().forward(x + residual)


def added(model, x):
    for block in model.blocks:
        x = x + block(x)
    return model.norm(x)


def added_in_place(model, x):
    for block in model.blocks:
        x = x.clone()
        x += block(x.clone())
    return model.norm(x)


def deferred(finish):
    def run(model, x):
        pair = (x,)
        for block in model.blocks:
            pair = block(*pair)
        return finish(model.norm, *pair)

    return run


def picked(model, x):
    for block in model.blocks:
        x = block(x)[-1]
    return model.norm(x)


def passed_on(model, x):
    first = x
    for block in model.blocks:
        x, first = block(x, first)
    return model.norm(x)


def fused_norm(norm, a, b):
    return nn.functional.layer_norm(a + b, (16,), norm.weight, norm.bias)


FORMS = {
    "h + block(h)": (Branch, added),
    "h += block(h)": (Branch, added_in_place),
    "(branch, residual)": (Deferred, deferred(lambda norm, a, b: norm(a + b))),
    "(residual, branch), unnamed": (Unnamed, deferred(lambda norm, a, b: norm(a + b))),
    "(branch, residual), added by the norm": (Deferred, deferred(lambda norm, a, b: norm(a, b))),
    "(branch, residual), in a fused norm": (Deferred, deferred(fused_norm)),
    "(aux, aux, h)": (WithAux, picked),
    "(branch, h)": (BranchFirst, picked),
    "(h, other)": (Passing, passed_on),
}


class Reshaped(GPT):
    """The test GPT's function, computed by blocks of another form."""

    def __init__(self, form, soft_cap=False):
        super().__init__()
        self.form, self.soft_cap, self.norm.__class__ = form, soft_cap, AddingNorm
        for block in self.blocks:
            block.__class__ = FORMS[form][0]

    def forward(self, ids):
        logits = self.head(FORMS[self.form][1](self, self.embed(ids) + self.places(torch.arange(ids.shape[1]))))
        return 3 * logits.tanh() if self.soft_cap else logits


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_block_gives_the_values_of_the_ordinary_one(tmp_path, form):
    train_both(tmp_path / "formed", lambda: Lit(Reshaped(form)), BATCHES)
    fit(tmp_path / "plain", Lit(), BATCHES, HStats(monitors(1)))
    assert_same_scalars(tmp_path / "formed", tmp_path / "plain", rtol=1e-3)


@pytest.mark.parametrize("form", ["h + block(h)", "(branch, residual)", "(branch, h)"])
def test_a_soft_cap_is_in_the_readout_of_any_stream(tmp_path, form):
    fit(tmp_path, Lit(Reshaped(form, soft_cap=True), lr=0), BATCHES, HStats())
    logits = 3 * np.tanh(reference.gpt_readouts(GPT(), BATCHES[0][:, :-1]))
    reference.check_jsd(read_run(tmp_path).jsd[0], logits, atol=1e-4)


@pytest.mark.parametrize("form", ["h + block(h)", "(branch, residual)"])
def test_the_stream_is_found_in_a_compiled_model_without_a_probe(tmp_path, form):
    torch.compiler.reset()
    module = Lit(torch.compile(Reshaped(form), backend="aot_eager", fullgraph=True), lr=0)
    fit(tmp_path, module, BATCHES, HStats(monitors(2), probe=False))
    reference.of_gpt(GPT(), BATCHES).check_jumps(read_run(tmp_path).jumps[0], rtol=1e-4)


def test_a_scaled_branch_after_a_norm_outside_the_block(tmp_path):
    class Outside(GPT):
        def __init__(self):
            super().__init__()
            self.before = nn.ModuleList(nn.LayerNorm(16) for _ in self.blocks)

        def stream(self, ids):
            states = [self.embed(ids)]
            for norm, block in zip(self.before, self.blocks, strict=True):
                states.append(states[-1] + 0.5 * block(norm(states[-1])))
            return states[1:]

        def forward(self, ids):
            return self.head(self.norm(self.stream(ids)[-1]))

    fit(tmp_path, Lit(Outside(), lr=0), BATCHES[:1], HStats(monitors(1)))
    states = torch.stack(Outside().stream(BATCHES[0][:, :-1])).detach()
    run = read_run(tmp_path)
    reference.assert_distribution(run.jumps[0].norm, states.norm(dim=-1).flatten(1).numpy())
    reference.check_jsd(run.jsd[0], GPT().head(GPT().norm(states)).flatten(1, 2).detach().numpy())


class Dropping(GPT):
    """In training, it skips the blocks that the first id of a batch names in binary."""

    def hidden(self, ids):
        x = self.embed(ids) + self.places(torch.arange(ids.shape[1]))
        for index, block in enumerate(self.blocks):
            if not self.training or not int(ids[0, 0]) >> index & 1:
                x = block(x)
            else:
                x = x + 0 * sum(p.sum() for p in block.parameters())  # so that DDP finds each parameter used
        return x


def skipping(*masks):
    batches = token_batches(len(masks))
    for batch, mask in zip(batches, masks, strict=True):
        batch[0, 0] = mask
    return batches


def check_skipped(directory, batches):
    model, norms = Dropping(layers=4), [[] for _ in range(4)]
    for index, block in enumerate(model.blocks):
        block.register_forward_hook(lambda _m, _a, out, index=index: norms[index].append(out.detach().norm(dim=-1)))
    for batch in batches:
        model(batch[:, :-1])
    (record,) = read_run(directory).jumps
    assert record.norm.count.tolist() == [48 * len(each) for each in norms]
    np.testing.assert_allclose(record.norm.mean, [torch.cat(each).mean() if each else np.nan for each in norms], 1e-5)


@pytest.mark.parametrize("masks", [(0, 2, 0, 2), (2, 0, 1, 12), (8, 8, 8, 8)], ids=["odd", "the first too", "always"])
def test_a_skipped_block_leaves_the_others_in_their_rows(tmp_path, masks):
    train_both(tmp_path, lambda: Lit(Dropping(layers=4), lr=0), skipping(*masks), HStats(monitors(4, BOUNDARIES)))
    check_skipped(tmp_path, skipping(*masks))


def _dropping_on_two(directory, batches):
    module = Lit(Dropping(layers=4), lr=0)
    fit(directory, module, batches[dist.get_rank() :: 2], HStats(monitors(2)), **sharding.options("ddp"))


def test_ranks_may_skip_different_blocks(tmp_path, on_ranks):
    on_ranks(_dropping_on_two, tmp_path, skipping(2, 1, 8, 0))
    check_skipped(tmp_path, skipping(2, 1, 8, 0))
