"""Each refusal says what to do. Done to the letter, that gives a run with the right numbers."""

import re

import numpy as np
import pytest
import torch
from torch import nn

from lightning_hstats import HStats, JumpNorms, LayerJSD, PositionLoss, SetupError, Tokens, Trajectories, read_run
from tests.support import reference
from tests.support.models import GPT, WORDS, Letters, Lit, cross_entropy, token_batches
from tests.support.runs import fit

pytestmark = pytest.mark.filterwarnings("ignore:.*JumpNorms logs no step jumps")  # before the refusal
BATCHES = token_batches(2)
IDS = torch.cat(BATCHES)[:, :-1]


def sliced(batch):
    return Tokens(batch[:, :-1], targets=batch[:, 1:])


def through_the_model(module, tokens):
    return module.model(tokens.ids)


def plain():
    return Lit(lr=0)


class Unstacked(GPT):
    """Its blocks are of three classes, in no container."""

    def __init__(self):
        super().__init__()
        for name, block in zip(("early", "middle", "late"), self._modules.pop("blocks"), strict=True):
            block.__class__ = type(name, (type(block),), {})
            self.add_module(name, block)

    blocks = property(lambda self: [self.early, self.middle, self.late])


def unstacked():
    return Lit(Unstacked(), lr=0)


def twins():
    module = plain()
    module.twin = GPT(seed=1)
    return module


def with_silent_modules():
    """A longer list of like modules runs first, and returns nothing."""

    class Silent(nn.Linear):
        def forward(self, ids):
            return None

    def forward(ids):
        for each in module.model.silent:
            each(ids)
        return GPT.forward(module.model, ids)

    module = plain()
    module.model.silent, module.model.forward = nn.ModuleList(Silent(64, 64) for _ in range(5)), forward
    return module


def in_parts():
    """The step calls the parts of the model, and not the model."""

    def loss(model, batch):
        x = model.embed(batch[:, :-1]) + model.places.weight[:12]
        for block in model.blocks:
            x = block(x)
        return cross_entropy(model.head(model.norm(x)), batch[:, 1:])

    return Lit(loss_fn=loss, lr=0)


def picky():
    """The step's call fails in eval mode."""

    class Picky(GPT):
        def forward(self, ids, train=False):
            assert self.training or not train
            return super().forward(ids)

    return Lit(Picky(), lambda model, batch: cross_entropy(model(batch[:, :-1], train=True), batch[:, 1:]), lr=0)


class Alphabet(Letters):
    def encode(self, text):
        return [ord(letter) - ord("A") for letter in text]


NAMED = {"blocks": "model.blocks", "final_norm": "model.norm", "head": "model.head"}
CASES = {
    "no stack": (unstacked, {}, "no stack of blocks", {"blocks": ["model.early", "model.middle", "model.late"]}),
    "two models": (twins, {}, "2 models", {"model": "model"}),
    "one block for a list": (plain, {"blocks": "model.norm"}, "pass the list", {"blocks": "model.blocks"}),
    "no hidden states": (
        with_silent_modules,
        {"blocks": "model.silent"},
        "no hidden states",
        {"blocks": "model.blocks"},
    ),
    "the wrong last block": (plain, {"blocks": ["model.blocks.0"]}, "does not reproduce the model's logits", NAMED),
    "ids of another length": (plain, {"batch_fn": Tokens}, "Cannot match the blocks' output", {"batch_fn": sliced}),
    "no Tokens": (plain, {"batch_fn": lambda batch: batch}, "must return `Tokens`", {"batch_fn": sliced}),
    "no call": (in_parts, {}, "no call to repeat", {"forward_fn": through_the_model}),
    "a pass that raises": (picky, {}, "A probe pass raised", {"forward_fn": through_the_model}),
    "a forward_fn without blocks": (
        plain,
        {"forward_fn": lambda module, tokens: module.model.head(module.model.embed(tokens.ids))},
        "ran none of the blocks",
        {"forward_fn": through_the_model},
    ),
    "text without a tokenizer": (plain, {"probe": "DEFGH"}, "needs a tokenizer", {"tokenizer": Alphabet()}),
    "a tokenizer that only decodes": (
        plain,
        {"probe": "DEFGH", "tokenizer": Letters()},
        "needs a tokenizer with `encode",
        {"tokenizer": Alphabet()},
    ),
    "a probe without rows": (plain, {"probe": BATCHES[0][0]}, "two dimensions", {"probe": BATCHES[0][:1]}),
}


def listed():
    return [JumpNorms(every_n_steps=2), PositionLoss(every_n_steps=2), LayerJSD(every_n_steps=2)]


def assert_right(run, *, probed=True):
    model = GPT()
    _, states = reference.block_outputs(model.blocks, lambda: model(IDS))
    reference.assert_distribution(run.jumps[-1].norm, np.linalg.norm(states, axis=-1).reshape(3, -1))
    assert run.losses[-1].mean == pytest.approx(cross_entropy(model(IDS), torch.cat(BATCHES)[:, 1:]).item(), rel=1e-5)
    assert bool(run.jsd) == probed
    if probed:
        rows = torch.tensor(run.jsd[-1].token_ids).view(len(set(run.jsd[-1].rows)), -1).long()
        reference.check_jsd(run.jsd[-1], reference.gpt_readouts(model, rows))


@pytest.mark.slow
@pytest.mark.parametrize(("make", "given", "message", "advised"), CASES.values(), ids=CASES)
def test_the_argument_that_a_refusal_names_mends_the_run(tmp_path, make, given, message, advised):
    with pytest.raises(SetupError, match=message) as refusal:
        fit(tmp_path / "refused", make(), BATCHES, HStats(listed(), **given))
    assert all(re.search(rf"`{name}\b", str(refusal.value)) for name in advised)
    fit(tmp_path / "run", make(), BATCHES, HStats(listed(), **given | advised))
    assert_right(read_run(tmp_path / "run"))


def test_no_probe_is_the_other_way_past_a_pass_that_raises(tmp_path):
    with pytest.raises(SetupError, match="`probe=False`"):
        fit(tmp_path / "refused", picky(), BATCHES, HStats(listed()))
    fit(tmp_path / "run", picky(), BATCHES, HStats(listed(), probe=False))
    assert_right(read_run(tmp_path / "run"), probed=False)


def test_one_hot_inputs(tmp_path):
    def make():
        module = Lit(loss_fn=lambda model, batch: cross_entropy(model(batch[:, :-1]), batch[:, 1:].argmax(-1)), lr=0)
        table, module.model.embed = module.model.embed.weight, nn.Linear(WORDS, 16, bias=False)
        module.model.embed.weight.data = table.data.T
        return module

    def forward(module, tokens):
        return module.model(nn.functional.one_hot(tokens.ids, WORDS).float())

    batches, advised = [nn.functional.one_hot(batch, WORDS).float() for batch in BATCHES], {}
    in_turn = {"batch_fn": lambda batch: sliced(batch.argmax(-1)), "head": "model.head", "forward_fn": forward}
    for name, value in in_turn.items():
        with pytest.raises(SetupError, match=f"`{name}"):
            fit(tmp_path / name, make(), batches, HStats(listed(), **advised))
        advised[name] = value
    fit(tmp_path / "run", make(), batches, HStats(listed(), **advised))
    assert_right(read_run(tmp_path / "run"))


def test_a_first_batch_of_padding(tmp_path):
    batches = [torch.zeros_like(BATCHES[0]), *BATCHES]

    def options():
        return {"monitors": [LayerJSD()], "batch_fn": lambda batch: Tokens(batch[:, :-1], mask=batch[:, :-1] > 0)}

    with pytest.raises(SetupError, match="Pass a `probe`"):
        fit(tmp_path / "refused", plain(), batches, HStats(**options()))
    fit(tmp_path / "run", plain(), batches, HStats(**options(), probe=BATCHES[0]))
    reference.check_jsd(read_run(tmp_path / "run").jsd[-1], reference.gpt_readouts(GPT(), IDS[:4]))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_blocks_are_compiled_instead(tmp_path):
    scripted, compiled = plain(), plain()
    for index, block in enumerate(compiled.model.blocks):
        scripted.model.blocks[index] = torch.jit.trace(scripted.model.blocks[index], torch.zeros(4, 12, 16))
        compiled.model.blocks[index] = torch.compile(block, backend="eager")
    with pytest.raises(SetupError, match=r"`torch\.compile` is supported"):
        fit(tmp_path / "refused", scripted, BATCHES, HStats(listed()))
    fit(tmp_path / "run", compiled, BATCHES, HStats(listed()))
    assert_right(read_run(tmp_path / "run"))


def test_a_second_monitor_of_one_class_goes_into_a_named_callback(tmp_path):
    with pytest.raises(SetupError, match="another HStats, with a `name`"):
        HStats([*listed(), JumpNorms(every_n_steps=1)])
    fit(tmp_path, plain(), BATCHES, HStats(listed()), HStats([JumpNorms(every_n_steps=1)], name="often"))
    assert_right(read_run(tmp_path, name=""))
    assert [record.step for record in read_run(tmp_path, name="often").jumps] == [0, 1]


def test_a_model_without_recurrence_is_followed_along_depth(tmp_path):
    with pytest.raises(SetupError, match='Pass `axis="depth"`'):
        fit(tmp_path / "refused", plain(), BATCHES, HStats([Trajectories(axis="recurrence")]))
    fit(tmp_path / "run", plain(), BATCHES, HStats([Trajectories(axis="depth")]))
    assert read_run(tmp_path / "run").paths[-1].points.tolist() == [0, 1, 2]
